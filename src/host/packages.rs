//! dpkg and apt. Their locks are waited for and never broken, and dpkg is never interrupted.

use std::fs::File;
use std::path::Path;
use std::time::Duration;

use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;
use tokio::time::{Instant, sleep};

use super::exec::Command;
use super::{journal, progress};
use crate::base::time::{Micros, show_duration};
use crate::protocol::{Code, Failure, fail};

const LOCKS: [&str; 2] = ["/var/lib/dpkg/lock-frontend", "/var/lib/dpkg/lock"];
pub const LOCK_PATIENCE: Duration = Duration::from_secs(600);
const NO_DEADLINE: Duration = Duration::from_secs(365 * 86_400);
const ENVIRONMENT: [(&str, &str); 2] = [("DEBIAN_FRONTEND", "noninteractive"), ("NEEDRESTART_SUSPEND", "1")];
const KEEP_EDITS: [&str; 2] = ["--force-confdef", "--force-confold"];

#[derive(Debug, PartialEq)]
pub struct Identity {
    pub name: String,
    pub version: String,
    pub architecture: String,
}

pub struct Installed {
    pub version: String,
    pub configured: bool,
}

pub async fn installed(package: &str) -> Result<Option<Installed>, Failure> {
    let query = Command::new("dpkg-query").args([
        "--show",
        "--showformat=${db:Status-Status} ${Version}",
        "--",
        package,
    ]);
    let finished = query.finish().await?;
    if finished.code() == Some(1) {
        return Ok(None);
    }
    Ok(match finished.success()?.split_once(' ') {
        None | Some(("not-installed" | "config-files", _)) => None,
        Some((status, version)) => {
            Some(Installed { version: version.into(), configured: status == "installed" })
        }
    })
}

pub async fn identify(deb: &Path) -> Result<Identity, Failure> {
    let show = Command::new("dpkg-deb")
        .args(["--show", "--showformat=${Package} ${Version} ${Architecture}"])
        .arg(deb);
    let finished = show.finish().await?;
    match finished.stdout.split(' ').collect::<Vec<_>>()[..] {
        [name, version, architecture] => {
            Ok(Identity { name: name.into(), version: version.into(), architecture: architecture.into() })
        }
        _ => Err(finished.transcript.failure(Code::BadDownload, "the download is not a Debian package")),
    }
}

pub async fn architecture() -> Result<String, Failure> {
    Ok(Command::new("dpkg").arg("--print-architecture").read().await?.trim().into())
}

pub async fn is_older(version: &str, than: &str) -> Result<bool, Failure> {
    let finished = Command::new("dpkg").args(["--compare-versions", version, "lt", than]).finish().await?;
    if finished.code() == Some(1) { Ok(false) } else { finished.success().map(|_| true) }
}

/// The locks are fcntl's. That the files exist says nothing.
fn lock_holder() -> Option<i32> {
    LOCKS.iter().find_map(|path| {
        let mut lock = libc::flock {
            l_type: libc::F_WRLCK as _,
            l_whence: libc::SEEK_SET as _,
            l_start: 0,
            l_len: 0,
            l_pid: 0,
        };
        fcntl(File::open(path).ok()?, FcntlArg::F_GETLK(&mut lock)).ok()?;
        (i32::from(lock.l_type) != libc::F_UNLCK).then_some(lock.l_pid)
    })
}

pub async fn wait_for_lock(patience: Duration) -> Result<(), Failure> {
    let (start, mut named) = (Instant::now(), None);
    while let Some(pid) = lock_holder() {
        let holder = std::fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default();
        let holder = format!("{} (pid {pid})", holder.trim());
        if start.elapsed() > patience {
            fail!(Busy, "{holder} has held the dpkg lock for over {}", show_duration(patience));
        }
        if named.replace(pid) != Some(pid) {
            progress::report(&format!("waiting for the dpkg lock, which {holder} holds"));
        }
        sleep(Duration::from_millis(250)).await;
    }
    Ok(())
}

/// Runs again for as long as it loses a race for one of the locks. apt's lists have one that no option waits for.
async fn with_lock(mut attempt: impl AsyncFnMut() -> Result<(), Failure>) -> Result<(), Failure> {
    let lost_race = |line: &String| {
        ["locked by another process", "Could not get lock"].iter().any(|sign| line.contains(sign))
    };
    let start = Instant::now();
    loop {
        wait_for_lock(LOCK_PATIENCE.saturating_sub(start.elapsed())).await?;
        match attempt().await {
            Err(failure) if !failure.log_tail.iter().any(lost_race) => return Err(failure),
            Err(failure) if start.elapsed() > LOCK_PATIENCE => {
                return Err(Failure { code: Code::Busy, ..failure });
            }
            Err(_) => sleep(Duration::from_secs(1)).await,
            Ok(()) => return Ok(()),
        }
    }
}

/// Only for a process that nothing cancels, and that is outside the agent's unit.
pub async fn dpkg(arguments: &[&str]) -> Result<(), Failure> {
    let command = Command::new("dpkg").args(KEEP_EDITS).args(arguments).deadline(NO_DEADLINE);
    let command = ENVIRONMENT.iter().fold(command, |command, (name, value)| command.env(name, value));
    with_lock(async || command.clone().run().await).await
}

/// Runs in a unit of its own, so it goes on to its end even if the task or the agent does not.
pub async fn apt_get(arguments: &[&str]) -> Result<(), Failure> {
    with_lock(async || {
        let (unit, since) =
            (format!("gpuaas-apt-{}.service", uuid::Uuid::new_v4().simple()), Some(Micros::now()));
        let finished = Command::new("systemd-run")
            .args(["--quiet", "--wait", "--collect", "--unit", &unit])
            .args(ENVIRONMENT.map(|(name, value)| format!("--setenv={name}={value}")))
            .args(["--setenv=LC_ALL=C.UTF-8", "--", "apt-get", "--yes", "--quiet", "--no-remove"])
            .args(KEEP_EDITS.map(|option| format!("-oDpkg::Options::={option}")))
            .args(arguments)
            .deadline(NO_DEADLINE)
            .finish()
            .await?;
        if finished.code() == Some(0) {
            return Ok(());
        }
        let log = journal::Query { unit: Some(&unit), since, tail: 80, ..Default::default() };
        Err(log.failure(Code::CommandFailed, &format!("apt-get {} failed", arguments.join(" "))).await)
    })
    .await
}

/// A stale list is no reason to give up, since the package may be on it all the same.
pub async fn install(packages: &[&str]) -> Result<(), Failure> {
    if let Err(failure) = apt_get(&["update"]).await {
        progress::report(&failure.message);
    }
    apt_get(&[&["install"], packages].concat()).await
}
