//! Environment files and systemd services.

mod control;
mod env_file;
mod install;
mod steps;

pub use steps::{Step, removals_for};

use super::Context;
use crate::catalog::services::{RuntimeName, ServiceStatus};
use crate::catalog::values::Username;
use crate::host::accounts::{self, Account};
use crate::host::systemd::{self, Systemd};
use crate::protocol::{Code, Failure, fail};
use crate::state::records::{ManagedService, service_unit};

/// `None` if there is no such service. One that the ledger does not know is someone else's.
fn managed(name: &RuntimeName, cx: &Context) -> Result<Option<ManagedService>, Failure> {
    let record = cx.state().get(name)?;
    if record.is_none() && systemd::read_unit(&service_unit(name))?.is_some() {
        fail!(NotManaged, "the agent did not install {}", service_unit(name));
    }
    Ok(record)
}

async fn account(name: &Username) -> Result<Account, Failure> {
    let found = accounts::resolve_accounts(&[name.to_string()]).await?.pop();
    found.ok_or_else(|| Code::NotFound.with(format!("there is no user {name} on this node")))
}

async fn status(name: &RuntimeName) -> Result<ServiceStatus, Failure> {
    let (systemd, unit) = (Systemd::connect().await?, service_unit(name));
    let (state, process) = (systemd.state(&unit).await?, systemd.process(&unit).await?);
    Ok(ServiceStatus {
        verified: true,
        name: name.clone(),
        installed: state.loaded,
        enabled: systemd.is_enabled(&unit).await?,
        active_state: state.active_state,
        sub_state: state.sub_state,
        main_pid: process.pid,
        restarts: process.restarts,
        logs: None,
        unit,
    })
}
