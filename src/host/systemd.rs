//! systemd, through its D-Bus API.

use std::path::Path;

use futures_util::StreamExt;
use zbus_systemd::systemd1::{ManagerProxy, UnitProxy};
use zbus_systemd::zbus::{self, Connection, OwnedObjectPath};

use crate::protocol::{Because, Failure, fail};

pub fn is_running() -> bool {
    Path::new("/run/systemd/system").is_dir()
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
        let manager = ManagerProxy::new(&bus).await.cannot("reach systemd")?;
        Ok(Self { bus, manager })
    }

    /// Running, or on its way up or down.
    pub async fn is_live(&self, unit: &str) -> Result<bool, Failure> {
        let state = async {
            UnitProxy::new(&self.bus, self.manager.load_unit(unit.into()).await?).await?.active_state().await
        };
        Ok(!["inactive", "failed"]
            .contains(&state.await.cannot(format!("ask systemd about {unit}"))?.as_str()))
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
