//! Which labs exist, and whose they are.
//!
//! A lab is a folder. Its owner holds a lock on that folder, which the kernel frees however the
//! owner ends. So a lab that is neither locked nor marked as kept has been abandoned.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::cgroup::Cgroup;

const LABS: &str = "/var/lib/gpuaas-lab";
const KEPT: &str = "kept";

pub fn folder(name: &str) -> Result<PathBuf> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-_".contains(c);
    ensure!(
        !name.is_empty() && name.chars().all(allowed),
        "`{name}` cannot name a lab: use letters, digits, `-` and `_`"
    );
    Ok(Path::new(LABS).join(name))
}

/// The right to remove a lab.
pub struct Claim {
    name: String,
    _lock: File,
}

impl Claim {
    /// Makes the folder of a new lab. An abandoned lab of that name gives way.
    pub fn new(name: &str) -> Result<Self> {
        let folder = folder(name)?;
        let _registry = lock_registry()?;
        remove_if_abandoned(name)?;
        ensure!(!folder.exists(), "the lab `{name}` is already up; `cargo xtask lab down` removes it");
        fs::create_dir(folder)?;
        Self::try_take(name)?.context("another process took the new lab")
    }

    fn try_take(name: &str) -> Result<Option<Self>> {
        let lock = File::open(folder(name)?)?;
        match lock.try_lock() {
            Ok(()) => Ok(Some(Self { name: name.to_owned(), _lock: lock })),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error.into()),
        }
    }

    pub fn keep(&self) -> Result<()> {
        Ok(fs::write(folder(&self.name)?.join(KEPT), "")?)
    }

    pub fn remove(self) -> Result<()> {
        // Mounts and namespaces belong to the lab's processes, and end with them.
        Cgroup::of_lab(&self.name)?.destroy()?;
        let folder = folder(&self.name)?;
        fs::remove_dir_all(&folder).with_context(|| format!("cannot remove {}", folder.display()))
    }
}

/// Removes the lab of this name, if there is one. Fails if a running process owns it.
pub fn down(name: &str) -> Result<()> {
    let _registry = lock_registry()?;
    if !folder(name)?.exists() {
        return Ok(());
    }
    match Claim::try_take(name)? {
        Some(claim) => claim.remove(),
        None => bail!("the lab `{name}` belongs to a process that is still running"),
    }
}

/// Removes the labs whose owners died without removing or keeping them.
pub fn sweep() -> Result<()> {
    let _registry = lock_registry()?;
    for entry in fs::read_dir(LABS)? {
        remove_if_abandoned(&entry?.file_name().to_string_lossy())?;
    }
    Ok(())
}

fn remove_if_abandoned(name: &str) -> Result<()> {
    let folder = folder(name)?;
    match Claim::try_take(name) {
        Ok(Some(claim)) if folder.exists() && !folder.join(KEPT).exists() => claim.remove(),
        // Its owner may be removing it at this moment.
        Err(error) if folder.exists() => Err(error),
        _ => Ok(()),
    }
}

/// Held while claiming, so that nobody takes a folder between its creation and its lock.
fn lock_registry() -> Result<File> {
    let lock = || {
        // Private, because machines' disks hold set-uid files and keys.
        DirBuilder::new().recursive(true).mode(0o700).create(LABS)?;
        let registry = File::open(LABS)?;
        registry.lock().map(|()| registry)
    };
    lock().with_context(|| format!("cannot lock {LABS} (the lab needs root)"))
}
