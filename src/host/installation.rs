//! The agent's own package, and the files through which the agent and the updater agree on an update.
//!
//! The updater is the old release and the agent may be any later one, so these files are a stored format.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::packages::{self, Installed};
use super::systemd::{self, Systemd};
use super::unit_syntax;
use crate::base::file;
use crate::protocol::{Because, Failure, fail};

pub const PACKAGE: &str = "gpuaas-node-agent";
pub const UNIT: &str = "gpuaas-node-agent.service";
pub const PROGRAM: &str = "/usr/bin/gpuaas-node-agent";
pub const UPDATE_LOG: &str = "/var/log/gpuaas/update.log";
const UPDATER_UNIT: &str = "gpuaas-node-agent-updater.service";
/// Not in the state folder, which may be mounted `noexec`.
pub const UPDATER: &str = "/usr/lib/gpuaas-node-agent-updater";

/// Fails unless this process is the packaged service, since nothing else can be replaced or removed.
pub async fn require_packaged() -> Result<Installed, Failure> {
    let Some(installed) = packages::installed(PACKAGE).await? else {
        fail!(Unsupported, "this agent was not installed from the {PACKAGE} package");
    };
    if Systemd::connect().await?.process(UNIT).await?.pid != Some(std::process::id()) {
        fail!(Unsupported, "this agent is not running as {UNIT}");
    }
    Ok(installed)
}

/// Whether a process runs the file that is installed now, and not one that dpkg has since replaced.
pub fn runs_installed_program(pid: u32) -> bool {
    let identity = |path: &str| std::fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
    identity(&format!("/proc/{pid}/exe")).is_some_and(|running| Some(running) == identity(PROGRAM))
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Update {
    pub task_id: String,
    pub version: String,
    pub previous_version: String,
    pub reconnect_seconds: u32,
    /// How often the updater has started on it.
    pub starts: u32,
    pub phase: Phase,
}

/// Only the updater moves an update on, so a reconnect and a rollback cannot both win.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    Installing,
    /// The new package is in, and its agent must confirm.
    OnTrial,
    RollingBack {
        cause: String,
    },
    Held,
    RolledBack {
        cause: String,
    },
    /// The dpkg lock never came free, so nothing was changed.
    NotStarted {
        cause: String,
    },
}

impl Phase {
    pub fn is_final(&self) -> bool {
        matches!(self, Self::Held | Self::RolledBack { .. } | Self::NotStarted { .. })
    }
}

/// Holds the latest update. It stays until the next one, so that its task can read the outcome after any crash.
pub struct UpdateFolder(pub PathBuf);

impl UpdateFolder {
    pub fn of(state_folder: &Path) -> Self {
        Self(state_folder.join("update"))
    }

    pub fn new_package(&self) -> PathBuf {
        self.0.join("new.deb")
    }

    pub fn previous_package(&self) -> PathBuf {
        self.0.join("previous.deb")
    }

    /// The new agent makes this once it has reconnected.
    pub fn confirmation(&self) -> PathBuf {
        self.0.join("confirmed")
    }

    pub fn read(&self) -> Result<Option<Update>, Failure> {
        let json =
            file::if_exists(std::fs::read(self.0.join("update.json"))).cannot("read the update's state")?;
        json.map(|json| serde_json::from_slice(&json)).transpose().cannot("read the update's state")
    }

    pub fn write(&self, update: &Update) -> Result<(), Failure> {
        let json = serde_json::to_vec_pretty(update).cannot("write the update's state")?;
        file::replace(&self.0.join("update.json"), json, file::PRIVATE).cannot("write the update's state")
    }
}

/// Makes the running program the updater.
pub fn copy_self_as_updater() -> Result<(), Failure> {
    let program = std::fs::read("/proc/self/exe").cannot("read the running agent")?;
    file::replace(Path::new(UPDATER), program, 0o700).cannot(format!("write {UPDATER}"))
}

pub async fn updater_is_live() -> Result<bool, Failure> {
    Ok(Systemd::connect().await?.state(UPDATER_UNIT).await?.is_live())
}

/// The unit is enabled until its work is done, so the work goes on after a power loss.
pub async fn start_updater(work: &str, state_folder: &Path) -> Result<(), Failure> {
    let command = unit_syntax::command([UPDATER, "updater", work, &state_folder.to_string_lossy()]);
    let unit = format!(
        "# Managed by gpuaas, and removed when its work is done.\n\
         [Unit]\nDescription=gpuaas node agent {work}\nAfter=dbus.service\nStartLimitIntervalSec=0\n\
         ConditionPathExists={UPDATER}\n\n\
         [Service]\nType=exec\nExecStart={command}\nRestart=on-failure\nRestartSec=5\n\n\
         [Install]\nWantedBy=multi-user.target\n"
    );
    let systemd = Systemd::connect().await?;
    systemd::write_unit(UPDATER_UNIT, &unit)?;
    systemd.set_enabled(UPDATER_UNIT, true).await?;
    // The link that enables it must be on disk before dpkg begins.
    let wants = systemd::unit_path("multi-user.target.wants");
    std::fs::File::open(wants)
        .and_then(|folder| folder.sync_all())
        .cannot(format!("enable {UPDATER_UNIT}"))?;
    systemd.reload().await?;
    if !systemd.state(UPDATER_UNIT).await?.is_live() && !systemd.restart(UPDATER_UNIT).await? {
        fail!(HostError, "{UPDATER_UNIT} did not start");
    }
    Ok(())
}

pub async fn remove_updater() -> Result<(), Failure> {
    Systemd::connect().await?.remove(UPDATER_UNIT).await?;
    file::remove(Path::new(UPDATER)).cannot(format!("remove {UPDATER}"))
}
