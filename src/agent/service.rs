//! `run`: the agent as a service.

use std::fs::File;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, bail};
use sd_notify::NotifyState;
use tokio::sync::{Notify, watch};
use tokio::task::spawn_local;
use tokio::time::sleep;

use super::admission::Gate;
use super::backoff::Backoff;
use super::engine::Engine;
use super::enroll::{self, NoAnswer};
use super::execution::Shared;
use super::identity::{Enrollment, Identity, Stored};
use super::outbox::Outbox;
use super::renewal::Renewal;
use super::settings::{self, Settings};
use super::status::LinkLog;
use super::{gpu_watch, link};
use crate::base::{file, process};
use crate::handlers::{self, Node};
use crate::protocol::wire::Hello;
use crate::state::State;

pub const LOCK_FILE: &str = "agent.lock";

pub async fn run(settings: Settings, version: &'static str) -> anyhow::Result<()> {
    process::start_logging(settings.log_level);
    let mut stop = std::pin::pin!(process::stop_signal()?);
    let folder = &settings.state_dir;
    file::create_private_folder(folder).with_context(|| format!("cannot create {}", folder.display()))?;
    let _only_agent = lock(folder).await?;
    let state = State::open(folder)?;
    let link_log = LinkLog::new(folder);
    process::notify(NotifyState::Ready);
    spawn_local(feed_watchdog());

    let enrollment = tokio::select! {
        enrollment = become_enrolled(&settings) => enrollment?,
        () = &mut stop => return Ok(()),
    };
    let identity =
        Identity::load(folder)?.with_context(|| format!("{} has no {}", folder.display(), Identity::FILE))?;
    let gate = Gate::new(identity, enrollment.node_name.clone());
    let renewal = Renewal {
        folder: folder.clone(),
        controller: settings.controller.clone().unwrap_or_else(|| enrollment.controller.clone()),
        identity: gate.identity.clone(),
        enrollment: watch::Sender::new(enrollment),
        refused: Notify::new(),
    };
    tracing::info!(version, node = gate.node_name, controller = %renewal.controller, "starting");
    let events = link::start(
        renewal,
        Hello { agent_version: version.into(), task_types: gate.registry.task_types() },
    )?;

    let node = Rc::new(Node {
        id: gate.node_id.clone(),
        version,
        state,
        policy: settings.policy(),
        state_folder: std::path::absolute(folder)?,
        settings_file: settings::file_path(),
        credential_file: folder.join(Enrollment::FILE),
        arriving: Default::default(),
        connected: false.into(),
        acknowledged: Notify::new(),
    });
    let shared = Rc::new(Shared {
        node: node.clone(),
        gate,
        outbox: Outbox::default(),
        stopping: Default::default(),
        reported_gpus: None.into(),
    });
    let engine = Engine::resume(shared.clone(), link_log)?;
    spawn_local(gpu_watch::run(shared.clone(), settings.gpu_check_interval));
    spawn_local(async move { shared.outbox.send_forever(&shared.node.state).await });
    spawn_local(handlers::workloads::restore(node.clone()));
    spawn_local(async move { handlers::uninstall_once_reported(&node).await });
    engine.run(events, stop).await;
    tracing::info!("stopped");
    Ok(())
}

/// Waits a moment, since `status` takes the lock briefly to see whether an agent has it.
pub async fn lock(folder: &Path) -> anyhow::Result<File> {
    let path = folder.join(LOCK_FILE);
    for _ in 0..20 {
        if let Some(lock) =
            file::try_lock(&path).with_context(|| format!("cannot lock {}", path.display()))?
        {
            return Ok(lock);
        }
        sleep(Duration::from_millis(50)).await;
    }
    bail!("another agent is running on {}", folder.display())
}

async fn feed_watchdog() {
    while let Some(limit) = sd_notify::watchdog_enabled() {
        process::notify(NotifyState::Watchdog);
        sleep(limit / 4).await;
    }
}

async fn become_enrolled(settings: &Settings) -> anyhow::Result<Enrollment> {
    let (mut backoff, mut said_so) = (Backoff::default(), false);
    loop {
        if let Some(enrollment) = Enrollment::load(&settings.state_dir)? {
            return Ok(enrollment);
        }
        if settings.enrollment_token.is_some() {
            match enroll::enroll(settings).await {
                Err(error) if error.is::<NoAnswer>() => tracing::warn!("cannot enroll yet: {error}"),
                verdict => return verdict,
            }
            sleep(backoff.pause()).await;
        } else {
            if !std::mem::replace(&mut said_so, true) {
                let waiting = "not enrolled; waiting for the command that `gpuaas tokens create` prints";
                tracing::info!("{waiting}");
                process::notify(NotifyState::Status(waiting));
            }
            sleep(Duration::from_millis(500)).await;
        }
    }
}
