//! The steps that the service tasks share.

use std::fmt;
use std::time::Duration;

use crate::base::time::Micros;
use crate::catalog::services::RuntimeName;
use crate::catalog::values::Username;
use crate::handlers::Context;
use crate::host::systemd::{self, Systemd};
use crate::host::tree::Owner;
use crate::host::{env_files, journal};
use crate::protocol::{Code, Failure};
use crate::state::records::{ManagedEnvFile, ManagedService, service_unit};

/// A service that lasts this long has started.
const PROVING_TIME: Duration = Duration::from_secs(2);

pub struct Step(pub RuntimeName, pub(super) Action);

pub(super) enum Action {
    WriteEnvFile { content: String, owner: Owner },
    RemoveEnvFile,
    WriteUnit(String),
    SetEnabled(bool),
    Reload,
    Start,
    Restart,
    Stop,
    Remove,
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(name, action) = self;
        let verb = match action {
            Action::WriteEnvFile { .. } => return write!(f, "write {}", env_files::path(name).display()),
            Action::RemoveEnvFile => return write!(f, "remove {}", env_files::path(name).display()),
            Action::Reload => return f.write_str("reload systemd"),
            Action::WriteUnit(_) => "write",
            Action::SetEnabled(true) => "enable",
            Action::SetEnabled(false) => "disable",
            Action::Start => "start",
            Action::Restart => "restart",
            Action::Stop => "stop",
            Action::Remove => "stop and remove",
        };
        write!(f, "{verb} {}", service_unit(name))
    }
}

impl Step {
    pub async fn take(self, cx: &Context) -> Result<(), Failure> {
        let Self(name, action) = self;
        let unit = service_unit(&name);
        match action {
            Action::WriteEnvFile { content, owner } => env_files::write(&name, &content, owner),
            Action::RemoveEnvFile => {
                env_files::remove(&name).and_then(|()| Ok(cx.state().forget::<ManagedEnvFile>(&name)?))
            }
            Action::WriteUnit(content) => systemd::write_unit(&unit, &content),
            Action::SetEnabled(enabled) => Systemd::connect().await?.set_enabled(&unit, enabled).await,
            Action::Reload => reload(&name, cx).await,
            Action::Start | Action::Restart => start(&unit, super::service_uid(&name, cx).await).await,
            Action::Stop => Systemd::connect().await?.stop(&unit).await,
            Action::Remove => {
                let systemd = Systemd::connect().await?;
                if systemd.state(&unit).await?.is_live() {
                    systemd.stop(&unit).await?;
                }
                systemd.remove(&unit).await?;
                Ok(cx.state().forget::<ManagedService>(&name)?)
            }
        }
    }
}

/// Notes which run of the service predates the new unit, so that it is restarted once, whatever crashes.
async fn reload(name: &RuntimeName, cx: &Context) -> Result<(), Failure> {
    let systemd = Systemd::connect().await?;
    systemd.reload().await?;
    let running = systemd.state(&service_unit(name)).await?.invocation;
    match cx.state().get::<ManagedService>(name)? {
        Some(record) if record.needs_reload => Ok(cx.state().put(&ManagedService {
            needs_reload: false,
            outdated_run: Some(running),
            ..record
        })?),
        _ => Ok(()),
    }
}

async fn start(unit: &str, uid: Option<u32>) -> Result<(), Failure> {
    let (systemd, since) = (Systemd::connect().await?, Some(Micros::now()));
    if systemd.restart(unit).await? {
        let started = systemd.state(unit).await?;
        tokio::time::sleep(PROVING_TIME).await;
        let later = systemd.state(unit).await?;
        if later.is_running() && later.invocation == started.invocation {
            return Ok(());
        }
    }
    // Or systemd would go on restarting it behind a task that said it had failed.
    systemd.stop(unit).await?;
    let log = journal::Query { unit: Some(unit), uid, since, tail: 80, ..Default::default() };
    Err(log.failure(Code::CommandFailed, &format!("{unit} ended at once")).await)
}

/// What must go with a user: a service of hers would start again as whoever next has her name or uid.
pub fn removals_for(user: &Username, cx: &Context) -> Result<Vec<Step>, Failure> {
    let services = cx.state().all::<ManagedService>()?.into_iter().filter(|service| service.user == *user);
    let services = services.map(|service| Step(service.name, Action::Remove));
    Ok(services
        .chain(files_of(user, cx)?.into_iter().map(|name| Step(name, Action::RemoveEnvFile)))
        .collect())
}

/// Looks again, since another task may have given the name to someone else since the plan.
pub async fn remove_if_still_hers(step: Step, user: &Username, cx: &Context) -> Result<(), Failure> {
    let still_hers = removals_for(user, cx)?.iter().any(|hers| hers.to_string() == step.to_string());
    if still_hers { step.take(cx).await } else { Ok(()) }
}

/// For a user whose ids are changing.
pub fn transfer_files(user: &Username, to: Owner, cx: &Context) -> Result<(), Failure> {
    files_of(user, cx)?.iter().try_for_each(|name| env_files::give(name, to))
}

fn files_of(user: &Username, cx: &Context) -> Result<Vec<RuntimeName>, Failure> {
    let files = cx.state().all::<ManagedEnvFile>()?.into_iter();
    Ok(files.filter(|file| file.owner.as_ref() == Some(user)).map(|file| file.name).collect())
}
