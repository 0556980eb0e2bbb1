//! Walking a tenant's files as root: by descriptor, through no symlink, across no mount, to any depth.

use std::ffi::{CString, OsStr};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::dir::Dir;
use nix::errno::Errno;
use nix::fcntl::{AtFlags, OFlag, OpenHow, ResolveFlag, open, openat, openat2};
use nix::sys::stat::{FileStat, Mode, SFlag, fstat};
use nix::unistd::{Gid, Uid, UnlinkatFlags, fchownat, unlinkat};
use serde::{Deserialize, Serialize};

use super::isolated::Job;
use super::mounts;
use super::paths::FOLDER;
use crate::protocol::{Because, Failure};

/// Where any user can leave files.
const TEMPORARY_FOLDERS: [&str; 6] =
    ["/tmp", "/var/tmp", "/dev/shm", "/run/lock", "/var/spool/cron", "/var/mail"];

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Owner {
    pub uid: u32,
    pub gid: u32,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Treatment {
    DeleteAll,
    Count {
        uid: u32,
    },
    /// A folder of hers that holds someone else's files goes to root instead.
    Delete {
        uid: u32,
    },
    Transfer {
        from: Owner,
        to: Owner,
    },
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Report {
    /// How many entries the treatment applied to.
    pub matched: u64,
    /// The mount points that were met and left alone.
    pub mounts: Vec<PathBuf>,
}

/// One open folder on the way down. Only the deepest holds a descriptor.
struct Level {
    name: CString,
    stat: FileStat,
    unvisited: Vec<CString>,
}

/// Treats everything inside `top`, but not `top` itself.
pub fn walk(top: OwnedFd, shown: &Path, treatment: Treatment, report: &mut Report) -> Result<(), Failure> {
    let mut levels =
        vec![Level::enter(&top, CString::default()).cannot(format!("read {}", shown.display()))?];
    let mut folder = top;
    while let Some(level) = levels.last_mut() {
        let (name, outcome) = if let Some(name) = level.unvisited.pop() {
            let outcome = visit(&mut folder, &mut levels, &name, treatment);
            (name, outcome)
        } else if let (Some(finished), Some(above)) = (levels.pop(), levels.last()) {
            let outcome = leave(&mut folder, &finished, above, treatment);
            (finished.name, outcome)
        } else {
            break;
        };
        let path = || {
            let names = levels.iter().skip(1).map(|level| &level.name).chain([&name]);
            names.fold(shown.to_owned(), |path, name| path.join(OsStr::from_bytes(name.as_bytes())))
        };
        match outcome {
            Ok(matched) => report.matched += u64::from(matched),
            Err(Errno::ENOENT) => {}
            Err(Errno::EXDEV | Errno::EBUSY) => {
                report.mounts.push(path().to_string_lossy().into_owned().into())
            }
            Err(error) => return Err(error).cannot(format!("clear {}", path().display())),
        }
    }
    Ok(())
}

impl Level {
    fn enter(folder: &OwnedFd, name: CString) -> nix::Result<Self> {
        let mut listing = Dir::openat(folder, ".", FOLDER, Mode::empty())?;
        let mut unvisited =
            listing.iter().map(|entry| Ok(entry?.file_name().to_owned())).collect::<nix::Result<Vec<_>>>()?;
        unvisited.retain(|name| ![c".", c".."].contains(&name.as_c_str()));
        Ok(Self { name, stat: fstat(folder)?, unvisited })
    }
}

/// Treats a file, or steps into a folder.
fn visit(
    folder: &mut OwnedFd,
    levels: &mut Vec<Level>,
    name: &CString,
    treatment: Treatment,
) -> nix::Result<bool> {
    // This refuses a mount point, bind mounts included, without touching what is mounted there.
    let how = OpenHow::new()
        .flags(OFlag::O_PATH | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC)
        .resolve(ResolveFlag::RESOLVE_NO_XDEV);
    let entry = openat2(&*folder, name.as_c_str(), how)?;
    let stat = fstat(&entry)?;
    if !is_folder(&stat) {
        return treatment.apply(folder, name, &entry, &stat);
    }
    levels.push(Level::enter(&entry, name.clone())?);
    *folder = entry;
    Ok(false)
}

/// Steps back out of a folder whose content is done, and treats the folder itself.
fn leave(folder: &mut OwnedFd, finished: &Level, above: &Level, treatment: Treatment) -> nix::Result<bool> {
    // If the folder was moved or deleted meanwhile, `..` leads somewhere that we have no business.
    let parent = openat(&*folder, "..", FOLDER, Mode::empty()).map_err(|_| Errno::ESTALE)?;
    let reached = fstat(&parent)?;
    if (reached.st_dev, reached.st_ino) != (above.stat.st_dev, above.stat.st_ino) {
        return Err(Errno::ESTALE);
    }
    let entry = std::mem::replace(folder, parent);
    treatment.apply(folder, &finished.name, &entry, &finished.stat)
}

fn is_folder(stat: &FileStat) -> bool {
    SFlag::from_bits_truncate(stat.st_mode) & SFlag::S_IFMT == SFlag::S_IFDIR
}

impl Treatment {
    fn apply(self, parent: &OwnedFd, name: &CString, entry: &OwnedFd, stat: &FileStat) -> nix::Result<bool> {
        let kind = if is_folder(stat) { UnlinkatFlags::RemoveDir } else { UnlinkatFlags::NoRemoveDir };
        let delete =
            |if_not_empty: &dyn Fn() -> nix::Result<()>| match unlinkat(parent, name.as_c_str(), kind) {
                Err(Errno::ENOTEMPTY) => if_not_empty(),
                other => other,
            };
        match self {
            Self::DeleteAll => delete(&|| Ok(()))?,
            Self::Count { uid } if uid == stat.st_uid => {}
            Self::Delete { uid } if uid == stat.st_uid => delete(&|| give(entry, Owner { uid: 0, gid: 0 }))?,
            Self::Transfer { from, to } if from.uid == stat.st_uid => {
                give(entry, Owner { gid: if stat.st_gid == from.gid { to.gid } else { stat.st_gid }, ..to })?;
            }
            Self::Count { .. } | Self::Delete { .. } | Self::Transfer { .. } => return Ok(false),
        }
        Ok(true)
    }
}

pub fn give(entry: &OwnedFd, to: Owner) -> nix::Result<()> {
    fchownat(entry, "", Some(Uid::from_raw(to.uid)), Some(Gid::from_raw(to.gid)), AtFlags::AT_EMPTY_PATH)
}

/// Treats a user's files in the temporary folders that are on this machine's own storage.
#[derive(Serialize, Deserialize)]
pub struct Sweep(pub Treatment);

impl Job for Sweep {
    const NAME: &str = "sweep";
    const DEADLINE: Duration = Duration::from_secs(600);
    type Output = Report;

    fn action(&self) -> String {
        "go through the temporary folders".into()
    }

    fn perform(self) -> Result<Report, Failure> {
        const ATTEMPTS: usize = 3;
        let (table, mut report) = (mounts::Table::read()?, Report::default());
        for path in
            TEMPORARY_FOLDERS.map(Path::new).into_iter().filter(|path| !table.is_shared(&path.join("-")))
        {
            // Other users' folders come and go under the walk.
            for attempt in 1..=ATTEMPTS {
                let walked = match open(path, FOLDER, Mode::empty()) {
                    Err(Errno::ENOENT) => break,
                    opened => {
                        walk(opened.cannot(format!("open {}", path.display()))?, path, self.0, &mut report)
                    }
                };
                if walked.is_ok() || attempt == ATTEMPTS {
                    walked?;
                    break;
                }
            }
        }
        Ok(report)
    }
}

#[cfg(test)]
mod tests {
    use nix::sys::stat::mkdirat;

    use super::*;

    #[test]
    fn deleting_follows_no_link_and_reaches_any_depth() {
        let scratch = tempfile::tempdir().unwrap();
        let (home, outside) = (scratch.path().join("home"), scratch.path().join("outside"));
        std::fs::create_dir_all(outside.join("keep")).unwrap();
        std::fs::create_dir(&home).unwrap();
        std::os::unix::fs::symlink(&outside, home.join("link")).unwrap();
        let open_home = || open(&home, FOLDER, Mode::empty()).unwrap();
        (0..5000).fold(open_home(), |folder, _| {
            mkdirat(&folder, "d", Mode::S_IRWXU).unwrap();
            openat(&folder, "d", FOLDER, Mode::empty()).unwrap()
        });

        let mut report = Report::default();
        walk(open_home(), &home, Treatment::DeleteAll, &mut report).unwrap();

        assert_eq!((report.matched, home.read_dir().unwrap().count()), (5001, 0));
        assert!(outside.join("keep").exists());
    }
}
