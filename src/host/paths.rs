//! Reaching a folder by a way that no tenant can bend.

use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use nix::NixPath;
use nix::errno::Errno;
use nix::fcntl::{OFlag, open, openat};
use nix::sys::stat::{FileStat, Mode, fchmod, fstat, mkdirat};
use serde::{Deserialize, Serialize};

use crate::base::file::if_exists;
use crate::catalog::values::TenantId;
use crate::protocol::{Because, Code, Failure, fail};

pub const FOLDER: OFlag = OFlag::O_RDONLY.union(OFlag::O_DIRECTORY).union(OFlag::O_CLOEXEC);

/// Opens a folder that is not a symlink. `None` if nothing is there.
pub fn subfolder(
    parent: impl AsFd,
    name: &(impl NixPath + ?Sized),
    shown: &Path,
) -> Result<Option<OwnedFd>, Failure> {
    match openat(parent, name, FOLDER | OFlag::O_NOFOLLOW, Mode::empty()) {
        Err(Errno::ENOENT) => Ok(None),
        Err(Errno::ELOOP | Errno::ENOTDIR) => {
            fail!(Policy, "{} is a symlink or a file, not a folder", shown.display())
        }
        opened => opened.map(Some).cannot(format!("open {}", shown.display())),
    }
}

/// Makes a folder with exactly this mode, and opens it.
pub fn create_subfolder(
    parent: impl AsFd,
    name: &(impl NixPath + ?Sized),
    mode: u32,
    shown: &Path,
) -> Result<OwnedFd, Failure> {
    let (action, mode) = (format!("create {}", shown.display()), Mode::from_bits_truncate(mode));
    let made = match mkdirat(&parent, name, mode) {
        Err(Errno::EEXIST) => false,
        made => made.map(|()| true).cannot(&action)?,
    };
    let folder = subfolder(parent, name, shown)?.ok_or(Errno::ENOENT).cannot(&action)?;
    if made {
        fchmod(&folder, mode).cannot(action)?;
    }
    Ok(folder)
}

/// A path strictly beneath a root that the node's settings allow.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Confined {
    root: PathBuf,
    relative: PathBuf,
}

impl Confined {
    pub fn new(path: &Path, roots: &[PathBuf]) -> Result<Self, Failure> {
        let beneath = |root: &PathBuf| {
            Some(Self { root: root.clone(), relative: path.strip_prefix(root).ok()?.into() })
        };
        let holds_a_root = roots.iter().any(|root| root.starts_with(path));
        roots.iter().filter(|_| !holds_a_root).find_map(beneath).ok_or_else(|| {
            let roots: Vec<_> = roots.iter().map(|root| root.to_string_lossy()).collect();
            Code::Policy.with(format!(
                "{} is not beneath one of {} (GPUAAS_DATA_ROOTS)",
                path.display(),
                roots.join(", ")
            ))
        })
    }

    pub fn path(&self) -> PathBuf {
        self.root.join(&self.relative)
    }

    /// The path as the mount table would have it. The root is the administrator's, and may be a symlink.
    pub fn real_path(&self) -> PathBuf {
        self.root.canonicalize().unwrap_or_else(|_| self.root.clone()).join(&self.relative)
    }

    pub fn file_name(&self) -> &std::ffi::OsStr {
        self.relative.file_name().unwrap_or_default()
    }

    /// Opens the folder above, by a way with no symlink and nothing that a tenant can write to.
    /// `None` if it is missing and `create` is not set.
    pub fn open_parent(&self, create: bool) -> Result<Option<OwnedFd>, Failure> {
        let mut shown = self.root.clone();
        if create {
            std::fs::create_dir_all(&shown).cannot(format!("create {}", shown.display()))?;
        }
        let root = if_exists(open(&shown, FOLDER, Mode::empty()).map_err(Into::into));
        let mut next = root.cannot(format!("open {}", shown.display()))?;
        let mut names = self.relative.parent().into_iter().flatten();
        while let Some(folder) = next {
            if tenant_can_write(&fstat(&folder).cannot(format!("inspect {}", shown.display()))?) {
                fail!(
                    Policy,
                    "a tenant can write to {}, so nothing beneath it is safe to use",
                    shown.display()
                );
            }
            let Some(name) = names.next() else { return Ok(Some(folder)) };
            shown.push(name);
            next = if create {
                Some(create_subfolder(folder, name, 0o755, &shown)?)
            } else {
                subfolder(folder, name, &shown)?
            };
        }
        Ok(None)
    }
}

/// A sticky folder is safe: a tenant can add to it, but cannot move what is ours.
fn tenant_can_write(folder: &FileStat) -> bool {
    let is_tenant = |id: u32| TenantId::try_from(i64::from(id)).is_ok();
    let mode = Mode::from_bits_truncate(folder.st_mode);
    let open = mode.contains(Mode::S_IWOTH) || (mode.contains(Mode::S_IWGRP) && is_tenant(folder.st_gid));
    is_tenant(folder.st_uid) || (open && !mode.contains(Mode::S_ISVTX))
}
