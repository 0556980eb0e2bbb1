//! The files from which services take their environment.

use std::os::unix::fs::{MetadataExt, chown};
use std::path::{Path, PathBuf};

use super::tree::Owner;
use crate::base::file::{self, Staged};
use crate::protocol::{Because, Failure};

pub const FOLDER: &str = "/etc/gpuaas/env";

pub fn path(name: &str) -> PathBuf {
    Path::new(FOLDER).join(format!("{name}.env"))
}

pub fn is_in_place(name: &str, content: &str, owner: Owner) -> Result<bool, Failure> {
    let (path, action) = (path(name), format!("read the environment file {name}"));
    let Some(found) = file::if_exists(path.symlink_metadata()).cannot(&action)? else { return Ok(false) };
    let sound =
        found.is_file() && found.len() == content.len() as u64 && found.mode() & 0o7777 == file::PRIVATE;
    Ok(sound
        && Owner { uid: found.uid(), gid: found.gid() } == owner
        && std::fs::read(path).cannot(action)? == content.as_bytes())
}

pub fn write(name: &str, content: &str, owner: Owner) -> Result<(), Failure> {
    let write = || {
        std::fs::create_dir_all(FOLDER)?;
        let staged = Staged::new(&path(name), content.as_bytes(), file::PRIVATE)?;
        chown(staged.path(), Some(owner.uid), Some(owner.gid))?;
        staged.commit()
    };
    write().cannot(format!("write {}", path(name).display()))
}

pub fn give(name: &str, owner: Owner) -> Result<(), Failure> {
    let given = file::if_exists(chown(path(name), Some(owner.uid), Some(owner.gid)));
    given.map(drop).cannot(format!("change the owner of {}", path(name).display()))
}

pub fn remove(name: &str) -> Result<(), Failure> {
    file::remove(&path(name)).cannot(format!("remove {}", path(name).display()))
}
