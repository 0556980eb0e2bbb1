//! The mount table. Reading it touches no mounted file system, so it cannot hang.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use crate::protocol::{Because, Failure};

/// Anything else is taken to be shared with other machines, which errs on the side of keeping data.
const LOCAL_TYPES: [&str; 12] = [
    "bcachefs", "btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "ramfs", "rootfs", "tmpfs", "xfs", "zfs",
];

#[derive(Debug, PartialEq)]
pub struct Mount {
    pub point: PathBuf,
    pub file_system: String,
    pub source: String,
}

impl Mount {
    pub fn is_local(&self) -> bool {
        LOCAL_TYPES.contains(&self.file_system.as_str())
    }
}

pub struct Table(pub Vec<Mount>);

impl Table {
    pub fn read() -> Result<Self, Failure> {
        Ok(Self::parse(&std::fs::read("/proc/self/mountinfo").cannot("read the mount table")?))
    }

    fn parse(mountinfo: &[u8]) -> Self {
        let parse = |line: &[u8]| {
            let fields: Vec<_> = line.split(|&byte| byte == b' ').collect();
            let separator = fields.iter().position(|field| field == b"-")?;
            let text =
                |index: usize| Some(String::from_utf8_lossy(&unescape(fields.get(index)?)).into_owned());
            let point = OsString::from_vec(unescape(fields.get(4)?)).into();
            Some(Mount { point, file_system: text(separator + 1)?, source: text(separator + 2)? })
        };
        Self(mountinfo.split(|&byte| byte == b'\n').filter_map(parse).collect())
    }

    /// Whether `path`, which must hold no symlink, is a mount point or lies on or under shared storage.
    pub fn is_shared(&self, path: &Path) -> bool {
        let holder = self.0.iter().filter(|mount| path.starts_with(&mount.point));
        // The last of the longest, since a later mount covers an earlier one at the same place.
        holder
            .max_by_key(|mount| mount.point.as_os_str().len())
            .is_none_or(|mount| !mount.is_local() || mount.point == path)
    }
}

/// The kernel writes a space as `\040`.
fn unescape(mut field: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    loop {
        let (byte, rest) = match field {
            [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', rest @ ..] => {
                ((a - b'0') << 6 | (b - b'0') << 3 | (c - b'0'), rest)
            }
            [byte, rest @ ..] => (*byte, rest),
            [] => return bytes,
        };
        bytes.push(byte);
        field = rest;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shared_storage_is_told_from_local() {
        let table = Table::parse(
            b"1 0 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n\
              2 1 0:9 / /mnt/my\\040team rw - nfs4 nas:/team rw\n\
              3 1 8:1 /srv/x /home/bo rw - ext4 /dev/sda1 rw\n\
              4 1 8:2 / /data rw - xfs /dev/sdb rw\n\
              5 4 0:7 / /data rw - lustre mds:/fs rw\n",
        );
        for (path, shared) in [
            ("/home/ana", false),
            ("/mnt/my team/ana", true),
            ("/mnt/my teams", false),
            ("/home/bo", true),
            ("/data/ana", true),
        ] {
            assert_eq!(table.is_shared(Path::new(path)), shared, "{path}");
        }
    }
}
