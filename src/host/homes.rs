//! Making, looking at and removing home folders.

use std::fs;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{lchown, symlink};
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::AtFlags;
use nix::sys::stat::{Mode, SFlag, fchmod, fstat, fstatat};
use nix::unistd::{UnlinkatFlags, unlinkat};
use serde::{Deserialize, Serialize};

use super::isolated::Job;
use super::mounts;
use super::paths::{Confined, create_subfolder, subfolder};
use super::tree::{self, Owner, Report, Treatment};
use crate::base::file::if_exists;
use crate::protocol::{Because, Failure, fail};

const LONG_WALK: Duration = Duration::from_secs(24 * 3600);

#[derive(Serialize, Deserialize)]
pub struct Inspect(pub Confined);

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Found {
    /// `None` if there is no such folder.
    pub owner: Option<Owner>,
    pub shared: bool,
}

impl Job for Inspect {
    const NAME: &str = "inspect-home";
    type Output = Found;

    fn action(&self) -> String {
        format!("inspect {}", self.0.path().display())
    }

    /// Does not open the home, which root may not do on a squashed export.
    fn perform(self) -> Result<Found, Failure> {
        let shared = mounts::Table::read()?.is_shared(&self.0.real_path());
        let stat = self
            .0
            .open_parent(false)?
            .map(|parent| fstatat(parent, self.0.file_name(), AtFlags::AT_SYMLINK_NOFOLLOW));
        let stat = match stat {
            None | Some(Err(Errno::ENOENT)) => return Ok(Found { owner: None, shared }),
            Some(stat) => stat.cannot(self.action())?,
        };
        if SFlag::from_bits_truncate(stat.st_mode) & SFlag::S_IFMT != SFlag::S_IFDIR {
            fail!(Policy, "{} is a symlink or a file, not a folder", self.0.path().display());
        }
        Ok(Found { owner: Some(Owner { uid: stat.st_uid, gid: stat.st_gid }), shared })
    }
}

/// Leaves a home that belongs to `owner`. The folder itself changes hands last, so a cut run is seen as unfinished.
#[derive(Serialize, Deserialize)]
pub struct Create {
    pub home: Confined,
    pub owner: Owner,
}

impl Job for Create {
    const NAME: &str = "create-home";
    const DEADLINE: Duration = LONG_WALK;
    type Output = ();

    fn action(&self) -> String {
        format!("give {} to uid {}", self.home.path().display(), self.owner.uid)
    }

    fn perform(self) -> Result<(), Failure> {
        let path = self.home.path();
        let parent = self.home.open_parent(true)?.ok_or(Errno::ENOENT).cannot(self.action())?;
        let folder = create_subfolder(parent, self.home.file_name(), 0o700, &path)?;
        let stat = fstat(&folder).cannot(self.action())?;
        if stat.st_uid == 0 {
            let inside = PathBuf::from(format!("/proc/self/fd/{}", folder.as_raw_fd()));
            copy_skeleton(Path::new("/etc/skel"), &inside, self.owner)
                .cannot(format!("fill {}", path.display()))?;
            fchmod(&folder, Mode::from_bits_truncate(0o700)).cannot(self.action())?;
        } else {
            let transfer =
                Treatment::Transfer { from: Owner { uid: stat.st_uid, gid: stat.st_gid }, to: self.owner };
            tree::walk(folder.try_clone().cannot(self.action())?, &path, transfer, &mut Report::default())?;
        }
        tree::give(&folder, self.owner).cannot(self.action())
    }
}

/// Going by path is safe here: no one but root can enter the folder yet. What is there already stays.
fn copy_skeleton(from: &Path, to: &Path, owner: Owner) -> io::Result<()> {
    for entry in if_exists(fs::read_dir(from))?.into_iter().flatten() {
        let entry = entry?;
        let (source, target, kind) = (entry.path(), to.join(entry.file_name()), entry.file_type()?);
        if target.symlink_metadata().is_ok() {
            continue;
        } else if kind.is_dir() {
            fs::create_dir(&target)?;
            fs::set_permissions(&target, entry.metadata()?.permissions())?;
            copy_skeleton(&source, &target, owner)?;
        } else if kind.is_symlink() {
            symlink(fs::read_link(&source)?, &target)?;
        } else {
            fs::copy(&source, &target)?;
        }
        lchown(&target, Some(owner.uid), Some(owner.gid))?;
    }
    Ok(())
}

#[derive(Serialize, Deserialize)]
pub struct Delete(pub Confined);

impl Job for Delete {
    const NAME: &str = "delete-home";
    const DEADLINE: Duration = LONG_WALK;
    type Output = ();

    fn action(&self) -> String {
        format!("delete {}", self.0.path().display())
    }

    fn perform(self) -> Result<(), Failure> {
        let path = self.0.path();
        if mounts::Table::read()?.is_shared(&self.0.real_path()) {
            fail!(Policy, "{} is a mount point or on shared storage, so it is never deleted", path.display());
        }
        let Some(parent) = self.0.open_parent(false)? else { return Ok(()) };
        let Some(folder): Option<OwnedFd> = subfolder(&parent, self.0.file_name(), &path)? else {
            return Ok(());
        };
        let mut report = Report::default();
        tree::walk(folder, &path, Treatment::DeleteAll, &mut report)?;
        if let Some(mount) = report.mounts.first() {
            fail!(Busy, "{} is a mount and was left untouched; unmount it and revoke again", mount.display());
        }
        unlinkat(parent, self.0.file_name(), UnlinkatFlags::RemoveDir).cannot(self.action())
    }
}
