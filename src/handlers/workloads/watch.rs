//! Waiting for a workload to come up, and saying why it did not.

use std::collections::BTreeSet;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::{containers, missing};
use crate::base::time::show_duration;
use crate::catalog::gpu::{Answer, Survey};
use crate::catalog::workloads::{Kind, Readiness};
use crate::handlers::Context;
use crate::host::containers::{Container, Engine, readiness};
use crate::host::transcript::Transcript;
use crate::host::{gpu, progress};
use crate::protocol::{Code, Failure, fail};
use crate::state::workloads::Workload;

/// How long containers must stay as they are, after a start, before their state is believed.
const STEADY: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(300);
/// A service may well crash once or twice while its database starts.
const MOST_RESTARTS: u32 = 3;

/// Starts a container. In a project, also waits until the services that depend on it could use it.
pub async fn start(engine: &Engine, workload: &Workload, container: &Container) -> Result<(), Failure> {
    engine.start(&container.id, container.name()).await?;
    while workload.kind == Kind::Project
        && engine.inspect(&container.id).await?.is_some_and(|now| now.health() == Some("starting"))
    {
        sleep(POLL).await;
    }
    Ok(())
}

/// Returns the containers once each is up and has exactly its GPUs, and the probe, if any, has had its answer.
pub async fn until_ready(
    engine: &Engine,
    workload: &Workload,
    readiness: Option<&Readiness>,
    cx: &Context,
) -> Result<Vec<Container>, Failure> {
    let mut watch = Watch::begin(engine, workload, cx.has_begun()).await?;
    watch.until_up().await?;
    confirm_gpus(engine, &watch.containers).await?;
    for container in watch.containers.iter().filter(|container| container.host_config.privileged) {
        cx.warn(format!(
            "container {} is privileged, so it can open every GPU of the host",
            container.name()
        ));
    }
    if let Some(readiness) = readiness {
        watch.until_answered(readiness).await?;
    }
    Ok(watch.containers)
}

struct Watch<'a> {
    engine: &'a Engine,
    workload: &'a Workload,
    containers: Vec<Container>,
    /// As they were at the first look.
    first: Vec<Container>,
    steady_at: Instant,
}

impl<'a> Watch<'a> {
    async fn begin(engine: &'a Engine, workload: &'a Workload, just_started: bool) -> Result<Self, Failure> {
        let containers = containers(engine, workload).await?;
        let steady_at = Instant::now() + if just_started { STEADY } else { Duration::ZERO };
        Ok(Self { engine, workload, first: containers.clone(), containers, steady_at })
    }

    /// Looks again, and returns whether nothing had changed for long enough before this look.
    async fn look(&mut self) -> Result<bool, Failure> {
        let (asked_at, now) = (Instant::now(), containers(self.engine, self.workload).await?);
        let phase = |it: &Container| (it.state.status.clone(), it.state.started_at.clone());
        if !now.iter().map(phase).eq(self.containers.iter().map(phase)) {
            self.steady_at = Instant::now() + STEADY;
        }
        self.containers = now;
        Ok(asked_at >= self.steady_at)
    }

    async fn until_up(&mut self) -> Result<(), Failure> {
        loop {
            let is_steady = self.look().await?;
            if let Some(service) = missing(self.workload, &self.containers).next() {
                fail!(NotFound, "the container of {service} is gone; launch {} again", self.workload.name);
            }
            let is_lost = |it: &&Container| self.keeps_crashing(it) || (is_steady && !self.is_sound(it));
            if let Some(container) = self.containers.iter().find(is_lost) {
                return Err(post_mortem(self.engine, container).await);
            }
            if is_steady && self.containers.iter().all(|container| container.health() != Some("starting")) {
                return Ok(());
            }
            sleep(POLL).await;
        }
    }

    fn keeps_crashing(&self, container: &Container) -> bool {
        let first = self.first.iter().find(|first| first.id == container.id);
        container.restart_count > first.map_or(0, |first| first.restart_count) + MOST_RESTARTS
    }

    /// A project may have services that do one job and end. A lone container is there to keep running.
    fn is_sound(&self, container: &Container) -> bool {
        let may_end = self.workload.kind == Kind::Project
            && ["", "no", "on-failure"].contains(&&*container.host_config.restart_policy.name);
        let has_ended = container.is_down() && container.has_ever_started();
        !has_failed(container) && (container.is_running() || (may_end && has_ended))
    }

    async fn until_answered(&mut self, check: &Readiness) -> Result<(), Failure> {
        let limit = Duration::from_secs(check.timeout_seconds.into());
        let (deadline, mut last_cause) = (Instant::now() + limit, String::new());
        while let Some(container) = self.containers.first() {
            let Err(cause) = readiness::probe(container, check).await else { break };
            if Instant::now() >= deadline {
                let circumstance = format!(
                    "container {} was not ready within {}: {cause}",
                    container.name(),
                    show_duration(limit)
                );
                let log_tail = last_words(self.engine, container).await.lines().map(String::from).collect();
                return Err(Failure { log_tail, ..Code::Timeout.with(circumstance) });
            }
            if cause != last_cause {
                progress::report(&format!("not ready yet: {cause}"));
                last_cause = cause;
            }
            sleep(POLL).await;
            self.until_up().await?;
        }
        Ok(())
    }
}

pub fn has_failed(container: &Container) -> bool {
    container.health() == Some("unhealthy") || (container.is_down() && container.state.exit_code != 0)
}

async fn last_words(engine: &Engine, container: &Container) -> Transcript {
    Transcript::of(&engine.logs(container, 80, 64 << 10).await.unwrap_or_default())
}

/// Leads with the most telling line of the container's log.
pub async fn post_mortem(engine: &Engine, container: &Container) -> Failure {
    let fate = match container.state.exit_code {
        _ if container.health() == Some("unhealthy") => "fails its health check".into(),
        _ if container.state.out_of_memory => "ran out of memory; raise its limit".into(),
        _ if container.restart_count > 0 => {
            format!("keeps exiting, and was restarted {} times", container.restart_count)
        }
        _ if !container.is_down() || !container.has_ever_started() => {
            format!("is {}", container.state.status)
        }
        0 => "exited with 0; give it a command that keeps running".into(),
        code => format!("exited with {code}"),
    };
    last_words(engine, container)
        .await
        .failure(Code::CommandFailed, &format!("container {} {fate}", container.name()))
}

/// Looks inside each container, since an engine may drop a request for devices without a word, and a stale
/// CDI spec may lead to someone else's GPU. A container with the wrong ones is stopped.
pub async fn confirm_gpus(engine: &Engine, containers: &[Container]) -> Result<(), Failure> {
    let survey = match containers.iter().any(|container| !container.labels().gpus().is_empty()) {
        true => Some(gpu::survey().await?),
        false => None,
    };
    for container in containers.iter().filter(|container| container.is_running()) {
        let Some(seen) = container.gpu_minors()? else { continue };
        let granted = container.labels().gpus().into_iter().map(|uuid| minor_of(&uuid, survey.as_ref()));
        let granted: BTreeSet<_> = granted.collect::<Result<_, _>>()?;
        if seen != granted && !(container.host_config.privileged && seen.is_superset(&granted)) {
            engine.stop(container, Some(0)).await?;
            fail!(
                VerificationFailed,
                "container {} was granted {} but had {}, so it was stopped; check {} and the host's CDI spec",
                container.name(),
                device_files(&granted),
                device_files(&seen),
                engine.runtime
            );
        }
    }
    Ok(())
}

fn minor_of(uuid: &str, survey: Option<&Survey>) -> Result<u32, Failure> {
    let mut answers =
        survey.iter().flat_map(|survey| survey.gpus.values()).flat_map(|sighting| &sighting.answer);
    match answers.find(|answer| answer.uuid == uuid) {
        Some(Answer { reading, .. }) => Ok(reading.minor),
        None => fail!(VerificationFailed, "{uuid} does not answer the driver; node.inventory says more"),
    }
}

fn device_files(minors: &BTreeSet<u32>) -> String {
    let files: Vec<_> = minors.iter().map(|minor| format!("/dev/nvidia{minor}")).collect();
    if files.is_empty() { "no GPU".into() } else { files.join(", ") }
}
