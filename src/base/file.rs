//! Files that are replaced whole or not at all.

use std::fs::{self, DirBuilder, File, OpenOptions, Permissions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

pub const PRIVATE: u32 = 0o600;
pub const PUBLIC: u32 = 0o644;

/// New content that is on disk beside its destination. Dropping it leaves the destination as it was.
pub struct Staged {
    temporary: PathBuf,
    destination: PathBuf,
}

impl Staged {
    pub fn new(destination: &Path, content: &[u8], mode: u32) -> io::Result<Self> {
        // sudo, systemd and sshd all pass over a name of this shape. It is fixed, so crashes cannot pile them up.
        let name = destination.file_name().unwrap_or_default().to_string_lossy();
        let temporary = destination.with_file_name(format!(".{name}.new"));
        remove(&temporary)?;
        let mut file = OpenOptions::new().write(true).create_new(true).mode(mode).open(&temporary)?;
        let staged = Self { temporary, destination: destination.to_owned() };
        file.set_permissions(Permissions::from_mode(mode))?;
        file.write_all(content)?;
        file.sync_all()?;
        Ok(staged)
    }

    pub fn path(&self) -> &Path {
        &self.temporary
    }

    pub fn commit(self) -> io::Result<()> {
        fs::rename(&self.temporary, &self.destination)?;
        File::open(folder_of(&self.destination))?.sync_all()
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.temporary);
    }
}

pub fn replace(path: &Path, content: impl AsRef<[u8]>, mode: u32) -> io::Result<()> {
    Staged::new(path, content.as_ref(), mode)?.commit()
}

/// Removes a file that may not be there.
pub fn remove(path: &Path) -> io::Result<()> {
    if_exists(fs::remove_file(path)).map(drop)
}

pub fn if_exists<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Makes a folder for the owner alone, under parents that anyone may cross.
pub fn create_private_folder(path: &Path) -> io::Result<()> {
    fs::create_dir_all(folder_of(path))?;
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Takes a lock that lasts as long as the file is open. `None` means that another process has it.
pub fn try_lock(path: &Path) -> io::Result<Option<File>> {
    let file = OpenOptions::new().append(true).create(true).mode(PRIVATE).open(path)?;
    match file.try_lock() {
        Ok(()) => Ok(Some(file)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => Err(error),
    }
}
