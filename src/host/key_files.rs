//! Finding, reading and writing the files from which sshd takes a user's keys.
//!
//! Inside a home all of it happens as the user, which a root-squashed export needs and which makes a
//! planted link worthless.

use std::ffi::CString;
use std::fs::File;
use std::io::{Read as _, Write as _};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Component, Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{OFlag, open, openat, renameat};
use nix::sys::stat::{Mode, fchmod, fstat};
use nix::unistd::{Gid, Uid, UnlinkatFlags, initgroups, setegid, seteuid, unlinkat};
use serde::{Deserialize, Serialize};

use super::accounts::Account;
use super::authorized_keys::Edit;
use super::exec::{self, Command};
use super::isolated::Job;
use super::paths::{FOLDER, create_subfolder, subfolder};
use crate::base::file::folder_of;
use crate::protocol::{Because, Failure, fail};

const SSHD_DEFAULT: &str = ".ssh/authorized_keys .ssh/authorized_keys2";
const FILE_BYTES: u64 = 1 << 20;
const WRITABLE_BY_OTHERS: Mode = Mode::S_IWGRP.union(Mode::S_IWOTH);

/// The per-user files that sshd reads for an account. Keys are added to the first.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct KeyFiles {
    pub account: Account,
    pub paths: Vec<PathBuf>,
}

impl KeyFiles {
    /// Asks sshd. Where it cannot say, its defaults are used and the second value says why.
    pub async fn locate(account: &Account) -> Result<(Self, Option<String>), Failure> {
        let (setting, doubt) = match sshd_setting(&account.name).await {
            Ok(setting) => (setting, None),
            Err(cause) => (
                SSHD_DEFAULT.into(),
                Some(format!("keys go in ~/.ssh/authorized_keys, unconfirmed by sshd: {cause}")),
            ),
        };
        let paths: Vec<_> = setting.split(' ').filter_map(|pattern| expand(pattern, account)).collect();
        if paths.is_empty() {
            fail!(
                Unsupported,
                "sshd has `AuthorizedKeysFile {setting}`, which names no file of {}'s own",
                account.name
            );
        }
        Ok((Self { account: account.clone(), paths }, doubt))
    }

    pub fn is_in_home(&self, path: &Path) -> bool {
        path.starts_with(&self.account.home)
    }

    /// The edit that each file gets.
    pub fn edits(&self, edit: &Edit) -> impl Iterator<Item = (&PathBuf, Edit)> {
        self.paths.iter().zip([edit.clone()].into_iter().chain(std::iter::repeat(edit.removals_only())))
    }

    /// Runs `work` on the folder that holds `path`, as whoever should be acting there.
    fn in_folder<T: Default>(
        &self,
        path: &Path,
        access: Access,
        work: impl FnOnce(&OwnedFd, &mut Looseness) -> Result<T, Failure>,
    ) -> Result<(T, Looseness), Failure> {
        let (top, _identity) = match self.is_in_home(path) {
            true => (self.account.home.as_path(), Some(ActingAs::user(&self.account)?)),
            false => (folder_of(path), None),
        };
        if access != Access::Look && !self.is_in_home(path) {
            std::fs::create_dir_all(top).cannot(format!("create {}", top.display()))?;
        }
        let mut loose = Looseness::default();
        let mut folder = match open(top, FOLDER, Mode::empty()) {
            Err(Errno::ENOENT) if access == Access::Look => return Ok(Default::default()),
            opened => opened.cannot(format!("open {}", top.display()))?,
        };
        loose.home = self.is_in_home(path) && check_mode(&folder, access == Access::AddAndTightenHome, top)?;
        let mut shown = top.to_owned();
        for name in folder_of(path).strip_prefix(top).unwrap_or(Path::new("")) {
            shown.push(name);
            folder = match (subfolder(&folder, name, &shown)?, access) {
                (Some(inner), _) => inner,
                (None, Access::Look) => return Ok((T::default(), loose)),
                (None, _) => create_subfolder(&folder, name, 0o700, &shown)?,
            };
            loose.inside |= check_mode(&folder, access != Access::Look, &shown)?;
        }
        Ok((work(&folder, &mut loose)?, loose))
    }
}

async fn sshd_setting(user: &str) -> Result<String, Failure> {
    let Some(sshd) = exec::find("sshd") else { fail!(Unsupported, "it is not installed") };
    let sshd = Command::new(&sshd.to_string_lossy());
    let for_user = format!("user={user},host=localhost,addr=127.0.0.1");
    // -T applies Match blocks, but wants /run/sshd, which a socket-activated sshd may not have made yet.
    let settings = match sshd.clone().args(["-T", "-C", &for_user]).read().await {
        Ok(settings) => settings,
        Err(first) => sshd.arg("-G").read().await.map_err(|_| first)?,
    };
    match settings.lines().find_map(|line| line.strip_prefix("authorizedkeysfile ")) {
        Some(setting) => Ok(setting.into()),
        None => fail!(Unsupported, "it printed no AuthorizedKeysFile"),
    }
}

/// `None` unless the pattern names one file that is this user's alone.
fn expand(pattern: &str, account: &Account) -> Option<PathBuf> {
    let pattern = pattern.strip_prefix("~/").unwrap_or(pattern);
    let (mut path, mut personal) = (String::new(), !pattern.starts_with('/'));
    let mut characters = pattern.chars();
    while let Some(character) = characters.next() {
        match if character == '%' { characters.next() } else { None } {
            None | Some('%') => {
                path.push(character);
                continue;
            }
            Some('h') => path.push_str(account.home.to_str()?),
            Some('u') => path.push_str(&account.name),
            Some('U') => path.push_str(&account.uid.to_string()),
            Some(_) => return None,
        }
        personal = true;
    }
    let path = account.home.join(path);
    let plain = !pattern.contains(['*', '?']) && path.components().all(|part| part != Component::ParentDir);
    (personal && plain && pattern != "none").then_some(path)
}

#[derive(Clone, Copy, PartialEq)]
enum Access {
    Look,
    Add,
    AddAndTightenHome,
}

/// What others can write to. sshd ignores the file if either is set.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Looseness {
    pub home: bool,
    pub inside: bool,
}

/// Whether others can write to it, after tightening it if asked.
fn check_mode(entry: impl AsFd, tighten: bool, shown: &Path) -> Result<bool, Failure> {
    let mode =
        Mode::from_bits_truncate(fstat(&entry).cannot(format!("inspect {}", shown.display()))?.st_mode);
    let loose = mode.intersects(WRITABLE_BY_OTHERS);
    if loose && tighten {
        fchmod(entry, mode - WRITABLE_BY_OTHERS).cannot(format!("make {} private", shown.display()))?;
    }
    Ok(loose && !tighten)
}

/// Changes the effective ids only. The real uid stays root's, so the user cannot signal or trace us.
struct ActingAs;

impl ActingAs {
    fn user(account: &Account) -> Result<Self, Failure> {
        let action = format!("act as {}", account.name);
        let (name, gid) = (CString::new(account.name.as_str()).cannot(&action)?, Gid::from_raw(account.gid));
        initgroups(&name, gid)
            .and_then(|()| setegid(gid))
            .and_then(|()| seteuid(Uid::from_raw(account.uid)))
            .cannot(action)?;
        Ok(Self)
    }
}

impl Drop for ActingAs {
    fn drop(&mut self) {
        let _ = seteuid(Uid::from_raw(0)).and_then(|()| setegid(Gid::from_raw(0)));
    }
}

fn read_file(folder: &OwnedFd, path: &Path, loose: &mut Looseness) -> Result<Vec<u8>, Failure> {
    let (name, action) = (path.file_name().unwrap_or_default(), format!("read {}", path.display()));
    let flags = OFlag::O_RDONLY | OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK | OFlag::O_CLOEXEC;
    let file = match openat(folder, name, flags, Mode::empty()) {
        Err(Errno::ENOENT) => return Ok(Vec::new()),
        Err(Errno::ELOOP) => fail!(Policy, "{} is a symlink, which the agent never follows", path.display()),
        opened => File::from(opened.cannot(&action)?),
    };
    let metadata = file.metadata().cannot(&action)?;
    if !metadata.is_file() || metadata.len() > FILE_BYTES {
        fail!(Policy, "{} is not an ordinary file of at most 1 MiB", path.display());
    }
    loose.inside |= check_mode(&file, false, path)?;
    let mut content = Vec::new();
    file.take(FILE_BYTES).read_to_end(&mut content).cannot(action)?;
    Ok(content)
}

fn replace_file(folder: &OwnedFd, path: &Path, content: &[u8], mode: Mode) -> std::io::Result<()> {
    let name = path.file_name().unwrap_or_default();
    // Unique, since other nodes may be writing to the same shared home.
    let temporary = format!(".gpuaas-{}", uuid::Uuid::new_v4().simple());
    let flags = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_CLOEXEC;
    let mut file = File::from(openat(folder, temporary.as_str(), flags, mode)?);
    let mut write = || {
        fchmod(&file, mode)?;
        file.write_all(content)?;
        file.sync_all()?;
        renameat(folder, temporary.as_str(), folder, name)?;
        Ok(nix::unistd::fsync(folder)?)
    };
    write().inspect_err(|_| _ = unlinkat(folder, temporary.as_str(), UnlinkatFlags::NoRemoveDir))
}

#[derive(Serialize, Deserialize)]
pub struct Read(pub KeyFiles);

impl Job for Read {
    const NAME: &str = "read-keys";
    /// One for each path. A missing file is empty.
    type Output = Vec<(Vec<u8>, Looseness)>;

    fn action(&self) -> String {
        format!("read the keys of {}", self.0.account.name)
    }

    fn perform(self) -> Result<Self::Output, Failure> {
        let read = |path: &PathBuf| {
            self.0.in_folder(path, Access::Look, |folder, loose| read_file(folder, path, loose))
        };
        self.0.paths.iter().map(read).collect()
    }
}

#[derive(Serialize, Deserialize)]
pub struct Write {
    pub files: KeyFiles,
    pub edit: Edit,
    pub may_tighten_home: bool,
}

impl Job for Write {
    const NAME: &str = "write-keys";
    type Output = ();

    fn action(&self) -> String {
        format!("write the keys of {}", self.files.account.name)
    }

    fn perform(self) -> Result<(), Failure> {
        for (path, edit) in self.files.edits(&self.edit) {
            let access = match (edit.adds_keys(), self.may_tighten_home) {
                (false, _) => Access::Look,
                (true, false) => Access::Add,
                (true, true) => Access::AddAndTightenHome,
            };
            // sshd reads as the user, so a file of root's must be readable by all.
            let mode = Mode::from_bits_truncate(if self.files.is_in_home(path) { 0o600 } else { 0o644 });
            self.files.in_folder(path, access, |folder, loose| {
                let content = read_file(folder, path, loose)?;
                let edited = edit.apply(&content);
                if edited != content || (loose.inside && edit.adds_keys()) {
                    replace_file(folder, path, &edited, mode).cannot(format!("write {}", path.display()))?;
                }
                Ok(())
            })?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_file_of_the_users_own_is_used() {
        let ana = Account { name: "ana".into(), uid: 20001, gid: 20001, home: "/home/ana".into() };
        for (pattern, path) in [
            (".ssh/authorized_keys", Some("/home/ana/.ssh/authorized_keys")),
            ("%h/.ssh/keys", Some("/home/ana/.ssh/keys")),
            ("~/.ssh/keys", Some("/home/ana/.ssh/keys")),
            ("/etc/ssh/keys/%u", Some("/etc/ssh/keys/ana")),
            ("/keys/%U%%", Some("/keys/20001%")),
            ("/etc/ssh/everyone", None),
            ("/etc/ssh/%%u", None),
            ("../everyone", None),
            ("/keys/%u/*", None),
            ("none", None),
        ] {
            assert_eq!(expand(pattern, &ana), path.map(PathBuf::from), "{pattern}");
        }
    }
}
