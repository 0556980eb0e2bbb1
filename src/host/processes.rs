//! Finding and ending processes.

use std::fmt;
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::{Pid, Uid, setresuid};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use super::isolated::Job;
use crate::catalog::values::TenantId;
use crate::protocol::{Because, Failure, fail};

const GRACE: Duration = Duration::from_secs(2);
const KILL_DEADLINE: Duration = Duration::from_secs(20);

pub struct Process {
    pub pid: u32,
    parent: u32,
    name: String,
    real_uid: u32,
    saved_uid: u32,
}

impl Process {
    /// `None` once it has exited, though it may not have been reaped.
    fn read(pid: u32) -> Option<Self> {
        let status = std::fs::read(format!("/proc/{pid}/status")).ok()?;
        let status = String::from_utf8_lossy(&status);
        let field = |name: &str| status.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
        if field("State:")?.starts_with(['Z', 'X']) && field("Threads:")? == "1" {
            return None;
        }
        let mut uids = field("Uid:")?.split('\t').map(|uid| uid.parse().ok());
        let (real_uid, saved_uid) = (uids.next()??, uids.nth(1)??);
        Some(Self {
            pid,
            parent: field("PPid:")?.parse().ok()?,
            name: field("Name:")?.into(),
            real_uid,
            saved_uid,
        })
    }
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (pid {})", self.name, self.pid)
    }
}

pub fn all() -> impl Iterator<Item = Process> {
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| Process::read(entry.file_name().to_str()?.parse().ok()?))
}

pub fn of_user(uid: u32) -> Vec<Process> {
    all().filter(|process| process.real_uid == uid || process.saved_uid == uid).collect()
}

/// The first few, for a message.
pub fn list(processes: &[Process]) -> String {
    let named: Vec<_> = processes.iter().take(5).map(ToString::to_string).collect();
    named.join(", ") + if processes.len() > named.len() { " and more" } else { "" }
}

/// Kills a child and all beneath it. Each is stopped first, so that none can fork out of sight.
pub fn kill_tree(root: u32) {
    let pid = |pid: u32| Pid::from_raw(pid.cast_signed());
    let (mut tree, mut found) = (Vec::new(), vec![root]);
    while !found.is_empty() {
        found.iter().for_each(|&member| _ = kill(pid(member), Signal::SIGSTOP));
        tree.append(&mut found);
        found.extend(all().filter(|p| tree.contains(&p.parent) && !tree.contains(&p.pid)).map(|p| p.pid));
    }
    tree.iter().for_each(|&member| _ = kill(pid(member), Signal::SIGKILL));
    let _ = killpg(pid(root), Signal::SIGKILL);
}

/// Asks, then kills, until the user has no process.
pub async fn end_all(uid: u32) -> Result<(), Failure> {
    let start = Instant::now();
    SignalUser { uid, forcefully: false }.run().await?;
    loop {
        let left = of_user(uid);
        if left.is_empty() {
            return Ok(());
        } else if start.elapsed() > KILL_DEADLINE {
            fail!(
                Busy,
                "processes of uid {uid} outlive SIGKILL, perhaps stuck on a device or mount: {}",
                list(&left)
            );
        } else if start.elapsed() > GRACE {
            SignalUser { uid, forcefully: true }.run().await?;
        }
        sleep(Duration::from_millis(50)).await;
    }
}

/// Signals all of a user's processes in one system call, which a fork bomb cannot outrun.
#[derive(Serialize, Deserialize)]
pub struct SignalUser {
    uid: u32,
    forcefully: bool,
}

impl Job for SignalUser {
    const NAME: &str = "signal-user";
    type Output = ();

    fn action(&self) -> String {
        format!("signal the processes of uid {}", self.uid)
    }

    fn perform(self) -> Result<(), Failure> {
        if let Err(cause) = TenantId::try_from(i64::from(self.uid)) {
            fail!(Policy, "cannot {}: {cause}", self.action());
        }
        // The effective uid reaches the user's processes. The other two, being no one's, keep them from reaching us.
        let no_one = Uid::from_raw(u32::MAX - 1);
        setresuid(no_one, Uid::from_raw(self.uid), no_one).cannot(self.action())?;
        match kill(Pid::from_raw(-1), if self.forcefully { Signal::SIGKILL } else { Signal::SIGTERM }) {
            Err(Errno::ESRCH | Errno::EPERM) => Ok(()),
            other => other.cannot(self.action()),
        }
    }
}
