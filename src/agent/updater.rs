//! The process that replaces or removes the agent: a copy of the old binary, in a unit of its own.
//!
//! It may be killed at any point, and starts again from what is on disk.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::identity::{Enrollment, Identity, Stored};
use crate::base::file;
use crate::base::time::Micros;
use crate::host::containers::compose;
use crate::host::installation::{
    self, PACKAGE, PROGRAM, Phase, UNIT, UPDATE_LOG, UPDATER, Update, UpdateFolder,
};
use crate::host::systemd::Systemd;
use crate::host::{env_files, journal, packages, progress};
use crate::protocol::{Because, Code, Failure, fail};

/// An update that has been cut this often is given up.
const MOST_STARTS: u32 = 4;
/// A new agent that systemd has had to start again this often is not waited for any longer.
const MOST_RESTARTS: u32 = 3;
/// A new agent that confirms must also stay up for this long.
const STEADY: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Work {
    Update,
    Uninstall,
}

pub async fn run(work: Work, state_folder: &Path) -> Result<(), Failure> {
    match work {
        Work::Update => progress::capture(Rc::new(log), update(&UpdateFolder::of(state_folder))).await?,
        Work::Uninstall => {
            progress::capture(Rc::new(|line| eprintln!("{line}")), uninstall(state_folder)).await?
        }
    }
    installation::remove_updater().await
}

fn log(line: &str) {
    eprintln!("{line}");
    let _ = fs::create_dir_all(file::folder_of(Path::new(UPDATE_LOG)));
    let _ = OpenOptions::new()
        .create(true)
        .append(true)
        .open(UPDATE_LOG)
        .and_then(|mut log| writeln!(log, "{} {line}", Micros::now()));
}

async fn update(folder: &UpdateFolder) -> Result<(), Failure> {
    let Some(mut update) = folder.read()? else { return Ok(()) };
    update.starts += 1;
    if update.starts > MOST_STARTS && matches!(update.phase, Phase::Installing | Phase::OnTrial) {
        update.phase = Phase::RollingBack { cause: format!("the update was cut short {MOST_STARTS} times") };
    }
    loop {
        folder.write(&update)?;
        let roll_back = |failure: Failure| {
            failure.log_tail.iter().for_each(|line| log(line));
            Phase::RollingBack { cause: failure.message }
        };
        update.phase = match &update.phase {
            Phase::Installing => match packages::wait_for_lock(packages::LOCK_PATIENCE).await {
                Err(busy) if update.starts == 1 => Phase::NotStarted { cause: busy.message },
                _ => {
                    log(&format!("installing {} over {}", update.version, update.previous_version));
                    let installed = install(&folder.new_package(), &update.version).await;
                    installed.map_or_else(
                        |failure| Phase::RollingBack { cause: failure.message },
                        |()| Phase::OnTrial,
                    )
                }
            },
            Phase::OnTrial => trial(folder, &update).await.map_or_else(roll_back, |()| Phase::Held),
            Phase::RollingBack { cause } => {
                log(&format!("rolling back to {}: {cause}", update.previous_version));
                Phase::RolledBack { cause: restore(folder, &update, cause).await? }
            }
            Phase::Held | Phase::RolledBack { .. } | Phase::NotStarted { .. } => break,
        };
    }
    log(if update.phase == Phase::Held { "the update has held" } else { "the update was given up" });
    [folder.new_package(), folder.previous_package()]
        .iter()
        .try_for_each(|deb| file::remove(deb))
        .cannot("tidy up")
}

/// Leaves the package configured and its agent started, whatever state dpkg was in.
async fn install(deb: &Path, version: &str) -> Result<(), Failure> {
    // This finishes what an interrupted dpkg left. If another package cannot be configured, ours still may.
    if let Err(failure) = packages::dpkg(&["--configure", "--pending"]).await {
        log(&format!("going on, although {failure}"));
    }
    if let Err(failure) = packages::dpkg(&["--install", &deb.to_string_lossy()]).await {
        if !failure.log_tail.iter().any(|line| line.contains("dependency problems")) {
            return Err(failure);
        }
        packages::install(&["--fix-broken"]).await.map_err(|_| failure)?;
    }
    if !packages::installed(PACKAGE).await?.is_some_and(|found| found.configured && found.version == version)
    {
        fail!(VerificationFailed, "dpkg does not list {version} as installed");
    }
    start_installed_agent().await
}

/// The package does this too, unless the host's policy forbids it or its scripts are broken.
async fn start_installed_agent() -> Result<(), Failure> {
    let systemd = Systemd::connect().await?;
    let (state, process) = (systemd.state(UNIT).await?, systemd.process(UNIT).await?);
    if !(state.is_running() && process.pid.is_some_and(installation::runs_installed_program)) {
        systemd.reload().await?;
        systemd.restart(UNIT).await?;
    }
    Ok(())
}

async fn trial(folder: &UpdateFolder, update: &Update) -> Result<(), Failure> {
    let (start, systemd) = (Instant::now(), Systemd::connect().await?);
    let restarts_before = systemd.process(UNIT).await?.restarts;
    let cause = loop {
        let process = systemd.process(UNIT).await?;
        if folder.confirmation().exists() {
            sleep(STEADY).await;
            if process.pid.is_some() && systemd.process(UNIT).await?.pid == process.pid {
                return Ok(());
            }
            file::remove(&folder.confirmation()).cannot("withdraw the confirmation")?;
        }
        if process.restarts >= restarts_before + MOST_RESTARTS {
            break "the new agent keeps exiting".into();
        }
        if start.elapsed().as_secs() >= update.reconnect_seconds.into() {
            break format!("the new agent did not reconnect within {} s", update.reconnect_seconds);
        }
        sleep(Duration::from_millis(200)).await;
    };
    let log = journal::Query { unit: Some(UNIT), tail: 30, ..Default::default() };
    Err(Failure { message: cause, ..log.failure(Code::RolledBack, "").await })
}

/// Returns the cause, with a word more if the package could not be put back whole.
async fn restore(folder: &UpdateFolder, update: &Update, cause: &str) -> Result<String, Failure> {
    let Err(failure) = install(&folder.previous_package(), &update.previous_version).await else {
        return Ok(cause.into());
    };
    // An agent that answers matters more than a tidy dpkg: it is the only way in.
    let program = fs::read(UPDATER).cannot("read the previous agent")?;
    file::replace(Path::new(PROGRAM), program, 0o755).cannot("put the previous agent back")?;
    start_installed_agent().await?;
    Ok(format!(
        "{cause}; only the program was put back, since the previous package did not install: {failure}"
    ))
}

async fn uninstall(state_folder: &Path) -> Result<(), Failure> {
    // These stay if a forced uninstall has left something in them.
    let _ = [env_files::FOLDER, compose::files::INSTALLED].map(fs::remove_dir);
    let _ = packages::dpkg(&["--configure", "--pending"]).await;
    packages::dpkg(&["--purge", PACKAGE]).await?;
    // The package stops it too, unless the host's policy forbids that.
    let systemd = Systemd::connect().await?;
    if systemd.state(UNIT).await?.is_live() {
        systemd.stop(UNIT).await?;
    }
    // The package knows only the default folder. Another may hold more than is ours, so it is not deleted whole.
    let ours = [
        Identity::FILE,
        Enrollment::FILE,
        "state.db",
        "state.db-wal",
        "state.db-shm",
        "link.json",
        "agent.lock",
        "enroll.lock",
    ];
    ours.iter()
        .try_for_each(|name| file::remove(&state_folder.join(name)))
        .cannot("remove the agent's state")?;
    let _ = fs::remove_dir_all(UpdateFolder::of(state_folder).0);
    let _ = fs::remove_dir(state_folder);
    Ok(())
}
