//! Environment files and systemd services.

mod control;
mod env_file;
mod install;
mod steps;

pub use steps::{Step, removals_for, remove_if_still_hers, transfer_files};

use super::Context;
use crate::catalog::services::{RuntimeName, ServiceStatus};
use crate::catalog::values::Username;
use crate::host::accounts::{self, Account};
use crate::host::systemd::{self, Systemd};
use crate::protocol::{Code, Failure, fail};
use crate::state::records::{ManagedEnvFile, ManagedService, service_unit};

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

/// For finding its log. `None` if the account has gone.
async fn service_uid(name: &RuntimeName, cx: &Context) -> Option<u32> {
    let service: ManagedService = cx.state().get(name).ok()??;
    Some(account(&service.user).await.ok()?.uid)
}

/// Whoever can edit a service's environment can run anything as its user.
fn check_reader(file: &ManagedEnvFile, service: &ManagedService) -> Result<(), Failure> {
    match file.owner.as_ref().filter(|owner| &***owner != "root" && **owner != service.user) {
        Some(owner) if service.env_files.contains(&file.name) => {
            let (file, name, user) = (&file.name, &service.name, &service.user);
            fail!(
                Conflict,
                "{owner} would own the environment file {file}, which the service {name} reads as {user}"
            )
        }
        _ => Ok(()),
    }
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
