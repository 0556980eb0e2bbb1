//! systemd, through its D-Bus API.

use std::path::{Path, PathBuf};

use futures_util::StreamExt;
use zbus_systemd::systemd1::{ManagerProxy, ServiceProxy, UnitProxy};
use zbus_systemd::zbus::proxy::CacheProperties;
use zbus_systemd::zbus::{self, Connection, OwnedObjectPath};

use crate::base::file;
use crate::protocol::{Because, Failure, fail};

pub fn is_running() -> bool {
    Path::new("/run/systemd/system").is_dir()
}

pub fn unit_path(unit: &str) -> PathBuf {
    Path::new("/etc/systemd/system").join(unit)
}

pub fn read_unit(unit: &str) -> Result<Option<Vec<u8>>, Failure> {
    file::if_exists(std::fs::read(unit_path(unit))).cannot(format!("read {unit}"))
}

pub fn write_unit(unit: &str, content: &str) -> Result<(), Failure> {
    file::replace(&unit_path(unit), content, file::PUBLIC).cannot(format!("write {unit}"))
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct UnitState {
    pub loaded: bool,
    pub active_state: String,
    pub sub_state: String,
    /// A job is queued, as when a start waits for the network.
    pub pending: bool,
    /// New at each start. Empty if it has not run.
    pub invocation: String,
}

impl UnitState {
    /// Running, or on its way up or down.
    pub fn is_live(&self) -> bool {
        self.pending || !["inactive", "failed"].contains(&self.active_state.as_str())
    }

    pub fn is_running(&self) -> bool {
        self.active_state == "active"
    }
}

pub struct Process {
    pub pid: Option<u32>,
    /// Automatic ones, since it was last started on request.
    pub restarts: u32,
}

/// A connection for the length of one task, so that an idle agent holds none.
pub struct Systemd {
    bus: Connection,
    manager: ManagerProxy<'static>,
}

impl Systemd {
    pub async fn connect() -> Result<Self, Failure> {
        if !is_running() {
            fail!(Unsupported, "this host is not running systemd");
        }
        let bus = Connection::system().await.cannot("reach the system bus")?;
        let manager = ManagerProxy::builder(&bus).cache_properties(CacheProperties::No).build().await;
        Ok(Self { manager: manager.cannot("reach systemd")?, bus })
    }

    pub async fn version(&self) -> Result<String, Failure> {
        self.manager.version().await.cannot("ask systemd for its version")
    }

    pub async fn state(&self, unit: &str) -> Result<UnitState, Failure> {
        let read = async {
            let proxy = UnitProxy::new(&self.bus, self.manager.load_unit(unit.into()).await?).await?;
            zbus::Result::Ok(UnitState {
                loaded: proxy.load_state().await? == "loaded",
                active_state: proxy.active_state().await?,
                sub_state: proxy.sub_state().await?,
                pending: proxy.job().await?.0 != 0,
                invocation: hex::encode(proxy.invocation_id().await?),
            })
        };
        read.await.cannot(format!("ask systemd about {unit}"))
    }

    pub async fn process(&self, service: &str) -> Result<Process, Failure> {
        let read = async {
            let proxy = ServiceProxy::new(&self.bus, self.manager.load_unit(service.into()).await?).await?;
            let pid = Some(proxy.main_pid().await?).filter(|pid| *pid != 0);
            zbus::Result::Ok(Process { pid, restarts: proxy.n_restarts().await? })
        };
        read.await.cannot(format!("ask systemd about {service}"))
    }

    pub async fn is_enabled(&self, unit: &str) -> Result<bool, Failure> {
        if !unit_path(unit).exists() {
            return Ok(false);
        }
        Ok(self.manager.get_unit_file_state(unit.into()).await.cannot(format!("ask systemd about {unit}"))?
            == "enabled")
    }

    pub async fn set_enabled(&self, unit: &str, enabled: bool) -> Result<(), Failure> {
        let units = vec![unit.to_owned()];
        match enabled {
            true => self
                .manager
                .enable_unit_files(units, false, false)
                .await
                .map(drop)
                .cannot(format!("enable {unit}")),
            false => self
                .manager
                .disable_unit_files(units, false)
                .await
                .map(drop)
                .cannot(format!("disable {unit}")),
        }
    }

    pub async fn reload(&self) -> Result<(), Failure> {
        self.manager.reload().await.cannot("reload systemd")
    }

    /// Starts or restarts, past any rate limit that earlier failures reached. Returns whether the job was done.
    pub async fn restart(&self, unit: &str) -> Result<bool, Failure> {
        self.reset_failed(unit).await;
        self.job(self.manager.restart_unit(unit.into(), "replace".into()))
            .await
            .cannot(format!("start {unit}"))
    }

    pub async fn stop(&self, unit: &str) -> Result<(), Failure> {
        self.job(self.manager.stop_unit(unit.into(), "replace".into()))
            .await
            .cannot(format!("stop {unit}"))
            .map(drop)
    }

    /// Does not wait. A unit with no process is not an error.
    pub async fn kill(&self, unit: &str) {
        let _ = self.manager.kill_unit(unit.into(), "all".into(), nix::libc::SIGKILL).await;
    }

    /// Leaves no trace of a unit file of ours. What the unit runs is not stopped.
    pub async fn remove(&self, unit: &str) -> Result<(), Failure> {
        if unit_path(unit).exists() {
            self.set_enabled(unit, false).await?;
            file::remove(&unit_path(unit)).cannot(format!("remove {unit}"))?;
        }
        self.reload().await?;
        self.reset_failed(unit).await;
        Ok(())
    }

    /// An orderly one. Returns once it is under way.
    pub async fn reboot(&self) -> Result<(), Failure> {
        self.manager
            .start_unit("reboot.target".into(), "replace-irreversibly".into())
            .await
            .map(drop)
            .cannot("reboot")
    }

    /// It fails only for a unit that is not loaded, which has nothing to reset.
    async fn reset_failed(&self, unit: &str) {
        let _ = self.manager.reset_failed_unit(unit.into()).await;
    }

    /// Queues a job and waits for it. Returns whether it was done.
    async fn job(&self, queue: impl Future<Output = zbus::Result<OwnedObjectPath>>) -> zbus::Result<bool> {
        let mut removed = self.manager.receive_job_removed().await?;
        let job = queue.await?;
        while let Some(signal) = removed.next().await {
            let ended = signal.args()?;
            if ended.job == job {
                return Ok(ended.result == "done");
            }
        }
        Err(std::io::Error::other("the system bus went away").into())
    }
}
