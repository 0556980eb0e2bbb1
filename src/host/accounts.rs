//! Users and groups, through the shadow tools.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, MutexGuard};
use tokio::time::{Instant, sleep};

use super::exec::Command;
use crate::protocol::{Because, Code, Failure};

/// How long to wait for someone else's hold on the account files.
const LOCK_PATIENCE: Duration = Duration::from_secs(45);
const NO_HOME: &str = "/nonexistent";
const NO_GROUP: &str = "65534";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Account {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub home: PathBuf,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Group {
    pub name: String,
    pub gid: u32,
    pub members: Vec<String>,
}

fn parse_accounts(text: &str) -> Vec<Account> {
    let parse = |line: &str| match line.split(':').collect::<Vec<_>>()[..] {
        [name, _, uid, gid, _, home, _] => Some(Account {
            name: name.into(),
            uid: uid.parse().ok()?,
            gid: gid.parse().ok()?,
            home: home.into(),
        }),
        _ => None,
    };
    text.lines().filter_map(parse).collect()
}

fn parse_groups(text: &str) -> Vec<Group> {
    let parse = |line: &str| match line.split(':').collect::<Vec<_>>()[..] {
        [name, _, gid, members] => {
            let members = members.split_terminator(',').map(String::from).collect();
            Some(Group { name: name.into(), gid: gid.parse().ok()?, members })
        }
        _ => None,
    };
    text.lines().filter_map(parse).collect()
}

fn read(path: &str) -> Result<String, Failure> {
    Ok(String::from_utf8_lossy(&std::fs::read(path).cannot(format!("read {path}"))?).into_owned())
}

pub fn local_accounts() -> Result<Vec<Account>, Failure> {
    Ok(parse_accounts(&read("/etc/passwd")?))
}

pub fn local_account(name: &str) -> Result<Option<Account>, Failure> {
    Ok(local_accounts()?.into_iter().find(|account| account.name == name))
}

pub fn local_groups() -> Result<Vec<Group>, Failure> {
    Ok(parse_groups(&read("/etc/group")?))
}

/// Whether sshd would let the account in: it has a shadow entry that is neither locked nor set to expire.
pub fn is_open(name: &str) -> Result<bool, Failure> {
    Ok(read("/etc/shadow")?.lines().any(|line| match line.split(':').collect::<Vec<_>>()[..] {
        [entry, hash, _, _, _, _, _, expiry, ..] => {
            entry == name && !hash.starts_with('!') && expiry.is_empty()
        }
        _ => false,
    }))
}

/// Accounts with these names or uids from any source, LDAP included.
pub async fn resolve_accounts(keys: &[String]) -> Result<Vec<Account>, Failure> {
    Ok(parse_accounts(&getent("passwd", keys).await?))
}

pub async fn resolve_groups(keys: &[String]) -> Result<Vec<Group>, Failure> {
    Ok(parse_groups(&getent("group", keys).await?))
}

/// A child process, because a directory server can hang a lookup.
async fn getent(database: &str, keys: &[String]) -> Result<String, Failure> {
    const SOME_KEY_NOT_FOUND: i32 = 2;
    let lookup = Command::new("getent").args([database, "--"]).args(keys).deadline(Duration::from_secs(20));
    let finished = lookup.finish().await?;
    if finished.code() == Some(SOME_KEY_NOT_FOUND) { Ok(finished.stdout) } else { finished.success() }
}

/// The right to change accounts. The shadow tools misbehave when run side by side.
pub struct Editor {
    _turn: MutexGuard<'static, ()>,
}

pub async fn editor() -> Editor {
    static TURN: Mutex<()> = Mutex::const_new(());
    Editor { _turn: TURN.lock().await }
}

impl Editor {
    pub async fn create_group(&self, name: &str, gid: u32) -> Result<(), Failure> {
        self.tool("groupadd", ["--gid", &gid.to_string()], name).await
    }

    pub async fn rename_group(&self, from: &str, to: &str) -> Result<(), Failure> {
        self.tool("groupmod", ["--new-name", to], from).await
    }

    pub async fn delete_group(&self, name: &str) -> Result<(), Failure> {
        self.tool("groupdel", [""; 0], name).await
    }

    /// The password is `*`, not useradd's `!`, for which an sshd without PAM refuses keys too.
    pub async fn create(&self, account: &Account, groups: &[u32]) -> Result<(), Failure> {
        let (uid, gid, groups) = (account.uid.to_string(), account.gid.to_string(), join(groups));
        let ids = [
            "--uid",
            &uid,
            "--gid",
            &gid,
            "--groups",
            &groups,
            "--home-dir",
            &account.home.to_string_lossy(),
        ];
        let rest = [
            "--shell",
            "/bin/bash",
            "--password",
            "*",
            "--expiredate",
            "",
            "--no-create-home",
            "--no-user-group",
            // This only keeps useradd from handing out subordinate ids. They start at 100000, where they are
            // other tenants' uids, and whatever ran under them would outlast a revocation.
            "--system",
            "--key",
            "SYS_UID_MAX=199999",
        ];
        self.tool("useradd", ids.iter().chain(&rest), &account.name).await
    }

    pub async fn set_groups(&self, name: &str, groups: &[u32]) -> Result<(), Failure> {
        self.tool("usermod", ["--groups", &join(groups)], name).await
    }

    /// Changes no file's owner. usermod would, through any mount in the home, so it is shown no home.
    pub async fn set_ids(&self, account: &Account) -> Result<(), Failure> {
        let (uid, gid) = (account.uid.to_string(), account.gid.to_string());
        self.tool("usermod", ["--uid", &uid, "--gid", &gid, "--home", NO_HOME], &account.name).await?;
        self.set_home(&account.name, &account.home).await
    }

    pub async fn set_home(&self, name: &str, home: &Path) -> Result<(), Failure> {
        self.tool("usermod", [OsStr::new("--home"), home.as_os_str()], name).await
    }

    pub async fn open(&self, name: &str) -> Result<(), Failure> {
        self.tool("usermod", ["--password", "*", "--expiredate", ""], name).await
    }

    /// Locking the password would leave keys working. An expiry in the past closes every way in.
    pub async fn close(&self, name: &str) -> Result<(), Failure> {
        self.tool("usermod", ["--password", "!", "--expiredate", "1"], name).await
    }

    /// Removes the account alone.
    pub async fn delete(&self, account: &Account, keep_namesake_group: bool) -> Result<(), Failure> {
        if keep_namesake_group {
            // userdel takes a primary group of the same name with it.
            self.tool("usermod", ["--gid", NO_GROUP, "--home", NO_HOME], &account.name).await?;
        }
        self.tool("userdel", [""; 0], &account.name).await
    }

    async fn tool(
        &self,
        program: &str,
        options: impl IntoIterator<Item = impl AsRef<OsStr>>,
        name: &str,
    ) -> Result<(), Failure> {
        let command = Command::new(program).args(options).args(["--", name]).streamed();
        let start = Instant::now();
        loop {
            let finished = command.clone().finish().await?;
            let locked = finished.code() != Some(0)
                && finished.transcript.lines().any(|line| line.contains("cannot lock"));
            if !locked {
                return finished.success().map(drop);
            } else if start.elapsed() > LOCK_PATIENCE {
                return Err(finished.failure(Code::Busy));
            }
            sleep(Duration::from_millis(500)).await;
        }
    }
}

fn join(ids: &[u32]) -> String {
    ids.iter().map(u32::to_string).collect::<Vec<_>>().join(",")
}
