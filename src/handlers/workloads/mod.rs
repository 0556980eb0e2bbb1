//! Containers and Compose projects.
//!
//! A launch is granted GPUs before it makes anything, and writes them on each container as a label. Whenever
//! no launch is under way, the containers that exist decide what the workload holds: see [`settle`].

mod compose;
mod control;
mod launch;
mod oci;
mod remove;
mod restore;
mod runtimes;
mod watch;

use std::path::Path;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::timeout;

pub use self::restore::restore;
use super::Policy;
use crate::catalog::workloads::{ContainerStatus, Kind, ProjectStatus, Runtime, ServiceStatus, WorkloadName};
use crate::host::containers::compose::files;
use crate::host::containers::{Container, Engine, binds, labels};
use crate::host::isolated::Job;
use crate::host::paths::Confined;
use crate::protocol::{Code, Failure, fail};
use crate::state::State;
use crate::state::gpus::Tenure;
use crate::state::workloads::{Bind, Workload};

/// How long another task waits to hear from a workload's runtime, before it takes the ledger's word.
const RECONCILE_DEADLINE: Duration = Duration::from_secs(10);
/// Of all of a workload's containers together, so that even escaped as JSON they fit in a result.
const LOG_BYTES: usize = 160 << 10;

/// The workload's containers, in the order in which they start.
async fn containers(engine: &Engine, workload: &Workload) -> Result<Vec<Container>, Failure> {
    let mut containers = engine.containers(labels::WORKLOAD, &workload.name).await?;
    // An image that was committed from the container passes its labels on.
    containers.retain(|container| workload.kind == Kind::Project || container.name() == &*workload.name);
    containers.sort_by_key(|container| {
        let place = workload.services.iter().position(|service| service == service_of(container, workload));
        (place, container.name().to_owned())
    });
    Ok(containers)
}

fn service_of<'a>(container: &'a Container, workload: &Workload) -> &'a str {
    container.labels().service().filter(|_| workload.kind == Kind::Project).unwrap_or(container.name())
}

/// Whatever goes by this name in the runtime, whoever made it.
async fn namesakes(engine: &Engine, kind: Kind, name: &WorkloadName) -> Result<Vec<Container>, Failure> {
    if kind == Kind::Container {
        return Ok(engine.container_named(name).await?.into_iter().collect());
    }
    let mut containers = engine.containers(labels::PROJECT, name).await?;
    containers.retain(|container| container.labels().workload().is_none_or(|owner| owner == &**name));
    Ok(containers)
}

/// An engine may finish creating a container after its launch was cancelled and undone. That one never ran.
fn is_stray(container: &Container, name: &WorkloadName) -> bool {
    container.labels().workload() == Some(name) && !container.has_ever_started()
}

/// For a name that the ledger does not have.
async fn refuse_strangers(kind: Kind, name: &WorkloadName) -> Result<(), Failure> {
    for runtime in Runtime::ALL {
        if let Ok(engine) = Engine::connect(runtime).await
            && namesakes(&engine, kind, name).await?.iter().any(|container| !is_stray(container, name))
        {
            fail!(NotManaged, "the agent did not make the {kind} {name} in {runtime}, so it leaves it alone");
        }
    }
    Ok(())
}

fn expect_kind(workload: &Workload, kind: Kind) -> Result<(), Failure> {
    if workload.kind != kind {
        fail!(Conflict, "{} is a {}, and this task is for a {kind}", workload.name, workload.kind);
    }
    Ok(())
}

fn recorded(name: &WorkloadName, state: &State) -> Result<Workload, Failure> {
    state.get(name)?.ok_or_else(|| Code::NotFound.with(format!("there is no workload {name} on this node")))
}

/// Leaves the workload holding what these containers have, and nothing else.
fn settle(workload: &Workload, containers: &[Container], state: &State) -> Result<(), Failure> {
    let gpus: Vec<_> = containers.iter().flat_map(|container| container.labels().gpus()).collect();
    let mounts =
        containers.iter().flat_map(|container| &container.mounts).filter(|mount| mount.r#type == "bind");
    let binds: Vec<_> =
        mounts.map(|mount| Bind { source: mount.source.clone(), writable: mount.writable }).collect();
    Ok(state.atomically(|| {
        state.free_gpus(&Tenure::of(workload).holder, &gpus)?;
        state.amend_workload(&workload.name, |workload| workload.binds.retain(|bind| binds.contains(bind)))
    })?)
}

/// Lists a workload's containers and settles it, unless a launch was under way at any time meanwhile.
async fn observe(engine: &Engine, workload: &Workload, state: &State) -> Result<Vec<Container>, Failure> {
    let was_quiet = !state.is_launching(workload)?;
    let containers = containers(engine, workload).await?;
    if was_quiet && state.get::<Workload>(&workload.name)?.is_some_and(|now| now.launch == workload.launch) {
        settle(workload, &containers, state)?;
    }
    Ok(containers)
}

/// Frees the GPUs of containers that someone has removed by hand. A runtime that does not answer keeps its own.
pub async fn reconcile(state: &State) -> Result<(), Failure> {
    let mut holders = Vec::new();
    for workload in state.all::<Workload>()? {
        if !state.is_launching(&workload)? && !state.gpus_held_by(&Tenure::of(&workload).holder)?.is_empty() {
            holders.push(workload);
        }
    }
    let ask =
        async |workload: &Workload| observe(&Engine::connect(workload.runtime).await?, workload, state).await;
    join_all(holders.iter().map(|workload| timeout(RECONCILE_DEADLINE, ask(workload)))).await;
    Ok(())
}

/// The workloads that run. One whose runtime does not answer may well be running, so it counts.
pub async fn running(state: &State) -> Result<Vec<String>, Failure> {
    let describe = async |workload: Workload| {
        let list = async { containers(&Engine::connect(workload.runtime).await?, &workload).await };
        match timeout(RECONCILE_DEADLINE, list).await {
            Ok(Ok(containers)) if containers.iter().all(Container::is_down) => None,
            Ok(Ok(_)) => Some(format!("workload {}", workload.name)),
            _ => Some(format!("workload {}, if {} still has it", workload.name, workload.runtime)),
        }
    };
    Ok(join_all(state.all()?.into_iter().map(describe)).await.into_iter().flatten().collect())
}

async fn check_binds(binds: &[Bind], policy: &Policy) -> Result<(), Failure> {
    for Bind { source, .. } in binds {
        binds::Check(Confined::new(source, &policy.data_roots)?).run().await?;
    }
    Ok(())
}

/// Deletes the versions of a project's files that none of these containers has mounted.
fn prune_files(workload: &Workload, containers: &[Container]) -> Result<(), Failure> {
    let mounts = containers.iter().flat_map(|container| &container.mounts);
    files::prune(&workload.name, &mounts.map(|mount| &*mount.source).collect::<Vec<&Path>>())
}

/// With `log_lines`, also that many lines of each container's log.
async fn describe(
    engine: &Engine,
    workload: &Workload,
    containers: &[Container],
    log_lines: Option<u16>,
) -> Result<ProjectStatus, Failure> {
    let mut services = Vec::new();
    for container in containers {
        let image = engine.image(&container.image_id).await?;
        let logs = match log_lines {
            Some(lines) => Some(engine.logs(container, lines, LOG_BYTES / containers.len()).await?),
            None => None,
        };
        let status = ContainerStatus {
            container_id: Some(container.id.clone()),
            state: container.state.status.clone(),
            exit_code: (container.is_down() && container.has_ever_started())
                .then_some(container.state.exit_code),
            health: container.health().map(String::from),
            restart_count: container.restart_count,
            image: Some(container.config.image.clone()),
            image_digest: image.and_then(|image| image.digest(&container.config.image).map(String::from)),
            gpus: container.labels().gpus(),
            ports: container.published_ports(),
            logs,
        };
        services.push(ServiceStatus { service: service_of(container, workload).into(), container: status });
    }
    services.extend(missing(workload, containers).map(|service| ServiceStatus {
        service: service.into(),
        container: ContainerStatus { state: "missing".into(), ..ContainerStatus::default() },
    }));
    Ok(ProjectStatus { name: workload.name.clone(), runtime: workload.runtime, services })
}

/// The services that have no container.
fn missing<'a>(workload: &'a Workload, containers: &[Container]) -> impl Iterator<Item = &'a str> {
    let is_missing =
        |service: &&str| containers.iter().all(|container| service_of(container, workload) != *service);
    workload.services.iter().map(String::as_str).filter(is_missing)
}
