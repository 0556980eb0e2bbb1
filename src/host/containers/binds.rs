//! Whether a folder or file of the host may be given to a container.

use nix::errno::Errno;
use nix::fcntl::AtFlags;
use nix::sys::stat::{SFlag, fstatat};
use serde::{Deserialize, Serialize};

use crate::host::isolated::Job;
use crate::host::paths::Confined;
use crate::protocol::{Because, Failure, fail};

/// A job, since the source may be on a network mount that is dead.
#[derive(Serialize, Deserialize)]
pub struct Check(pub Confined);

impl Job for Check {
    const NAME: &str = "check-bind-source";
    type Output = ();

    fn action(&self) -> String {
        format!("inspect {}", self.0.path().display())
    }

    fn perform(self) -> Result<(), Failure> {
        let (path, parent) = (self.0.path(), self.0.open_parent(false)?);
        let inspect = |parent| fstatat(parent, self.0.file_name(), AtFlags::AT_SYMLINK_NOFOLLOW);
        let found = match parent.ok_or(Errno::ENOENT).and_then(inspect) {
            // An engine would make it, and the workload's data would land under the mount that was meant.
            Err(Errno::ENOENT) => {
                fail!(
                    NotFound,
                    "{} does not exist: create it, or mount the storage that holds it",
                    path.display()
                )
            }
            found => found.cannot(self.action())?,
        };
        match SFlag::from_bits_truncate(found.st_mode) & SFlag::S_IFMT {
            SFlag::S_IFDIR | SFlag::S_IFREG => Ok(()),
            _ => fail!(
                Policy,
                "{} is a symlink, socket or device, and only a folder or file is mounted",
                path.display()
            ),
        }
    }
}
