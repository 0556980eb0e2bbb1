//! Containers and Compose projects. Both are workloads, and share one set of names on a node.

mod launch;
mod values;

use std::fmt;
use std::marker::PhantomData;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::launch::*;
pub use self::values::*;
use super::{Effect, Precedence, Resource, Task};

fn resource(name: &WorkloadName) -> Resource {
    Resource::one("workload", name)
}

fn existence(name: &WorkloadName) -> String {
    format!("workload {name}")
}

/// Apart from [`existence`], so that a later restart does not supersede a removal.
fn run_state(name: &WorkloadName) -> String {
    format!("whether workload {name} runs")
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Container,
    Project,
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Container => "container",
            Self::Project => "Compose project",
        })
    }
}

/// What sets the `oci_` tasks apart from their `compose_` twins.
pub trait Family: JsonSchema + 'static {
    const KIND: Kind;
    const CONTROL: &str;
    const REMOVE: &str;
    type Status: From<ProjectStatus> + Serialize + JsonSchema;
}

#[derive(JsonSchema)]
pub enum Oci {}

impl Family for Oci {
    const KIND: Kind = Kind::Container;
    const CONTROL: &str = "workload.oci_control";
    const REMOVE: &str = "workload.oci_remove";
    type Status = OciStatus;
}

#[derive(JsonSchema)]
pub enum Compose {}

impl Family for Compose {
    const KIND: Kind = Kind::Project;
    const CONTROL: &str = "workload.compose_control";
    const REMOVE: &str = "workload.compose_remove";
    type Status = ProjectStatus;
}

/// Starts, stops or restarts a workload, or reads its state or logs.
///
/// A stopped workload keeps its GPUs, and stays stopped after a reboot.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, bound = "")]
pub struct Control<F: Family> {
    /// The name that it was launched with.
    pub name: WorkloadName,
    /// What to do.
    pub action: Action,
    /// For `logs`: how many of each container's last lines.
    #[serde(default = "a_few_screens")]
    pub tail: u16,
    /// For `stop` and `restart`: how long a container gets before it is killed. Default: its own, usually 10.
    pub timeout_seconds: Option<u16>,
    #[serde(skip)]
    family: PhantomData<F>,
}

fn a_few_screens() -> u16 {
    200
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Start,
    Stop,
    Restart,
    Status,
    Logs,
}

impl<F: Family> Task for Control<F> {
    const TYPE: &str = F::CONTROL;
    const TIMEOUT: Duration = Duration::from_secs(900);
    type Output = F::Status;

    fn effect(&self) -> Effect {
        match self.action {
            Action::Start | Action::Restart => Effect::AddsWork,
            Action::Stop => Effect::RemovesAccess,
            Action::Status | Action::Logs => Effect::Reads,
        }
    }

    /// Reading waits for nothing, so the logs of a launch that is slow to get ready can be read meanwhile.
    fn resources(&self) -> Vec<Resource> {
        if self.effect() == Effect::Reads { Vec::new() } else { vec![resource(&self.name)] }
    }

    fn precedence(&self) -> Precedence {
        match self.effect() {
            Effect::Reads => Precedence::default(),
            _ => Precedence::of(run_state(&self.name)).yielding_to([existence(&self.name)]),
        }
    }
}

/// Stops and removes a workload, and frees its GPUs once it is gone. One that is absent is a success.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, bound = "")]
pub struct Remove<F: Family> {
    /// The name that it was launched with.
    pub name: WorkloadName,
    /// Also delete its volumes, even those that an earlier removal kept. Folders of the host are never deleted.
    #[serde(default)]
    pub remove_volumes: bool,
    #[serde(skip)]
    family: PhantomData<F>,
}

#[derive(Serialize, JsonSchema)]
pub struct Removed {
    pub name: WorkloadName,
    /// The runtime was asked again, and has no container of this workload.
    pub verified: bool,
    /// The services whose containers were removed. A lone container goes by its name.
    pub services: Vec<String>,
    /// UUIDs.
    pub freed_gpus: Vec<String>,
    /// A launch of the same name by the same owner gets these back.
    pub kept_volumes: Vec<String>,
}

impl<F: Family> Task for Remove<F> {
    const TYPE: &str = F::REMOVE;
    const TIMEOUT: Duration = Duration::from_secs(900);
    type Output = Removed;

    fn effect(&self) -> Effect {
        Effect::RemovesAccess
    }

    fn destructive(&self) -> bool {
        true
    }

    fn resources(&self) -> Vec<Resource> {
        vec![resource(&self.name)]
    }

    fn precedence(&self) -> Precedence {
        Precedence::of(existence(&self.name))
    }
}

#[derive(Serialize, JsonSchema)]
pub struct OciStatus {
    pub name: WorkloadName,
    pub runtime: Runtime,
    #[serde(flatten)]
    pub container: ContainerStatus,
}

#[derive(Serialize, JsonSchema)]
pub struct ProjectStatus {
    pub name: WorkloadName,
    pub runtime: Runtime,
    /// One for each container, in the order in which they start.
    pub services: Vec<ServiceStatus>,
}

#[derive(Serialize, JsonSchema)]
pub struct ServiceStatus {
    pub service: String,
    #[serde(flatten)]
    pub container: ContainerStatus,
}

#[derive(Default, Serialize, JsonSchema)]
pub struct ContainerStatus {
    pub container_id: Option<String>,
    /// The runtime's word, such as `running` or `exited`, or `missing` when it has no such container.
    pub state: String,
    pub exit_code: Option<i64>,
    /// From the container's own health check, if it has one.
    pub health: Option<String>,
    pub restart_count: u32,
    pub image: Option<String>,
    pub image_digest: Option<String>,
    /// UUIDs.
    pub gpus: Vec<String>,
    /// As `ip:host:container/protocol`.
    pub ports: Vec<String>,
    /// Only for the action `logs`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub logs: Option<String>,
}

/// A lone container is a project of one service.
impl From<ProjectStatus> for OciStatus {
    fn from(ProjectStatus { name, runtime, mut services }: ProjectStatus) -> Self {
        Self { name, runtime, container: services.pop().map(|only| only.container).unwrap_or_default() }
    }
}

/// Probes docker, podman and nerdctl, for 5 seconds each, and says whether each can attach GPUs.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct OciRuntimeStatus {}

#[derive(Serialize, JsonSchema)]
pub struct Runtimes {
    /// Whether a launch has a runtime to use.
    pub available: bool,
    /// The first that answers. nerdctl is reported, and never selected.
    pub selected_runtime: Option<Runtime>,
    /// The runtimes that are probed.
    pub approved_runtime_names: Vec<String>,
    pub runtimes: Vec<RuntimeProbe>,
    /// The command that runs Compose, for both runtimes.
    pub compose_provider: Option<String>,
    pub compose_version: Option<String>,
    pub compose_error: Option<String>,
}

#[derive(Default, Serialize, JsonSchema)]
pub struct RuntimeProbe {
    pub name: String,
    pub binary: String,
    pub installed: bool,
    pub reachable: bool,
    pub path: Option<String>,
    pub version_output: Option<String>,
    pub probe_error: Option<String>,
    pub gpus_usable: bool,
    pub gpus_unusable_reason: Option<String>,
}

impl Task for OciRuntimeStatus {
    const TYPE: &str = "workload.oci_runtime_status";
    type Output = Runtimes;

    fn effect(&self) -> Effect {
        Effect::Reads
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::catalog::tests::parse;

    #[test]
    fn a_delayed_task_undoes_no_later_removal_or_stop() {
        let launch = parse::<OciLaunch>(json!({"name": "w1", "image": "a"})).unwrap().precedence();
        let remove = parse::<Remove<Oci>>(json!({"name": "w1"})).unwrap().precedence();
        let [start, stop, logs] = ["start", "stop", "logs"].map(|action| {
            parse::<Control<Oci>>(json!({"name": "w1", "action": action})).unwrap().precedence()
        });
        let supersedes = |later: &Precedence, earlier: &Precedence| {
            earlier.yields_to.iter().any(|object| later.marks.contains(object))
        };
        assert!(supersedes(&remove, &launch) && supersedes(&launch, &remove));
        assert!(supersedes(&stop, &launch) && supersedes(&stop, &start));
        assert!(!supersedes(&start, &remove) && !supersedes(&logs, &launch) && !supersedes(&remove, &logs));
    }
}
