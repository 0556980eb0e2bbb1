//! Launching a container, or a Compose project.

use std::collections::BTreeMap;
use std::num::NonZeroU16;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::values::{Capability, Image, Port, ProjectFile, Runtime, Size, UrlPath, WorkloadName};
use super::{OciStatus, ProjectStatus, existence, resource, run_state};
use crate::catalog::gpu::Gpus;
use crate::catalog::values::{AbsolutePath, AllocationId, Line, Secret, Text, VariableName};
use crate::catalog::{Effect, Precedence, Resource, Task};

/// Under NVIDIA's own runtime this variable attaches GPUs, and CUDA images set it to `all`.
pub const VISIBLE_DEVICES: &str = "NVIDIA_VISIBLE_DEVICES";
/// Images and model weights run to tens of gigabytes.
const LAUNCH_TIMEOUT: Duration = Duration::from_secs(3600);

/// Pulls an image, starts a container with exactly the GPUs asked for, and waits until it is ready.
///
/// The same parameters keep the running container. Others replace it, once the pull has succeeded. A launch
/// that fails, times out or is cancelled removes the container that it made, and frees its GPUs.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct OciLaunch {
    /// The container's name.
    pub name: WorkloadName,
    /// With no tag or digest, `latest`.
    pub image: Image,
    /// The arguments, one to an item. No shell reads them.
    pub command: Option<Vec<Text>>,
    /// Replaces the image's entrypoint.
    pub entrypoint: Option<Vec<Text>>,
    /// Environment variables.
    #[serde(default)]
    pub env: BTreeMap<VariableName, Text>,
    /// Environment variables that travel sealed, and are masked in the logs that tasks return.
    #[serde(default)]
    pub secret_env: BTreeMap<VariableName, Secret>,
    /// A count, `all`, or a list of UUIDs, indexes or PCI addresses. Default none.
    #[serde(default)]
    pub gpus: Gpus,
    /// Each as `[ip:]host:container[/udp]`.
    #[serde(default)]
    pub ports: Vec<Port>,
    /// Folders of the host, and volumes.
    #[serde(default)]
    pub mounts: Vec<Mount>,
    /// `user[:group]`, by name or number.
    pub user: Option<Line<128>>,
    /// The most CPU time that it may use, in cores.
    pub cpus: Option<f64>,
    /// The most memory that it may use, such as `64GiB`.
    pub memory: Option<Size>,
    /// The size of `/dev/shm`. Default 16GiB with GPUs, and the runtime's own without.
    pub shm_size: Option<Size>,
    /// Attaches the host's RDMA verbs devices, and lifts the limit on locked memory.
    #[serde(default)]
    pub rdma: bool,
    /// With any policy but `no`, it also comes back after a reboot, unless a task stopped it.
    #[serde(default)]
    pub restart: Restart,
    /// For a private registry. It is used for this pull, and not stored.
    pub registry_auth: Option<RegistryAuth>,
    /// When to pull the image.
    #[serde(default)]
    pub pull: Pull,
    /// What must answer before the launch succeeds.
    pub readiness: Option<Readiness>,
    /// Default: the first of Docker and Podman that answers and can attach the GPUs.
    pub runtime: Option<Runtime>,
    /// Needs `GPUAAS_ALLOW_PRIVILEGED`. A privileged container can open every GPU of the host.
    #[serde(default)]
    pub privileged: bool,
    /// Capabilities to add. Needs `GPUAAS_ALLOW_PRIVILEGED`.
    #[serde(default)]
    pub cap_add: Vec<Capability>,
    /// Shares the host's network. Needs `GPUAAS_ALLOW_PRIVILEGED`.
    #[serde(default)]
    pub host_network: bool,
    /// The allocation that the container belongs to.
    pub allocation_id: Option<AllocationId>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Mount {
    /// An existing folder or file beneath a data root, or the name of a volume of this workload's own.
    #[schemars(with = "String")]
    pub source: Source,
    /// Where it appears in the container.
    pub target: AbsolutePath,
    /// Whether the container may only read it.
    #[serde(default)]
    pub read_only: bool,
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
pub enum Source {
    Host(AbsolutePath),
    Volume(WorkloadName),
}

impl TryFrom<String> for Source {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        if text.contains('/') { Ok(Self::Host(text.try_into()?)) } else { text.try_into().map(Self::Volume) }
    }
}

#[derive(Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Restart {
    #[default]
    No,
    OnFailure,
    UnlessStopped,
    Always,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Pull {
    #[default]
    Missing,
    Always,
    Never,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RegistryAuth {
    /// The account at the registry.
    pub username: Line<256>,
    /// Its password or token.
    pub password: Secret,
    /// The only registry that gets them, as images spell it. Needed when the images come from several.
    pub registry: Option<Line<256>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Readiness {
    /// The port inside the container. It need not be published.
    pub port: NonZeroU16,
    /// Ready when an HTTP GET of this gives 200 to 399. With no path, when a TCP connection is accepted.
    pub path: Option<UrlPath>,
    /// How long to keep asking.
    #[serde(default = "ten_minutes")]
    pub timeout_seconds: u32,
}

fn ten_minutes() -> u32 {
    600
}

impl Task for OciLaunch {
    const TYPE: &str = "workload.oci_launch";
    const TIMEOUT: Duration = LAUNCH_TIMEOUT;
    type Output = OciStatus;

    fn validate(&self) -> Result<(), String> {
        check_env(&self.env, &self.secret_env)?;
        let elsewhere = self.registry_auth.as_ref().and_then(|auth| auth.registry.as_deref());
        if elsewhere.is_some_and(|registry| registry != self.image.registry()) {
            return Err(format!("registry_auth.registry: the image is at {}", self.image.registry()));
        }
        if self.cpus.is_some_and(|cpus| !(0.01..=4096.0).contains(&cpus)) {
            return Err("cpus: expected 0.01 to 4096".into());
        }
        if self.host_network && !self.ports.is_empty() {
            return Err(
                "ports: nothing can be published with host_network, where every port is the host's".into()
            );
        }
        Ok(())
    }

    fn effect(&self) -> Effect {
        Effect::AddsWork
    }

    fn resources(&self) -> Vec<Resource> {
        vec![resource(&self.name)]
    }

    fn precedence(&self) -> Precedence {
        Precedence::of(existence(&self.name)).yielding_to([run_state(&self.name)])
    }
}

/// Brings up a Compose project, and waits until every service is healthy or has run to its end.
///
/// The resolved project must pass the node's policy in every profile. Its GPU reservations become grants from
/// the ledger. The same parameters change nothing. A launch that fails removes the containers that it made.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ComposeLaunch {
    /// The project's name.
    pub name: WorkloadName,
    /// The Compose file's text.
    pub compose: Text,
    /// Values for `${NAME}` in the file. They are also the project's `.env`.
    #[serde(default)]
    pub env: BTreeMap<VariableName, Text>,
    /// The same, but they travel sealed, and are masked in the logs that tasks return.
    #[serde(default)]
    pub secret_env: BTreeMap<VariableName, Secret>,
    /// Files beside the Compose file, by relative path. Services mount them read-only.
    #[serde(default)]
    pub files: BTreeMap<ProjectFile, Text>,
    /// GPUs by service, in place of what the file reserves for it.
    #[serde(default)]
    pub gpus: BTreeMap<String, Gpus>,
    /// The profiles whose services run too.
    #[serde(default)]
    pub profiles: Vec<String>,
    /// For a private registry. It is used for these pulls, and not stored.
    pub registry_auth: Option<RegistryAuth>,
    /// Default: the first of Docker and Podman that answers and can attach the GPUs.
    pub runtime: Option<Runtime>,
    /// The allocation that the project belongs to.
    pub allocation_id: Option<AllocationId>,
}

impl Task for ComposeLaunch {
    const TYPE: &str = "workload.compose_launch";
    const TIMEOUT: Duration = LAUNCH_TIMEOUT;
    type Output = ProjectStatus;

    fn validate(&self) -> Result<(), String> {
        check_env(&self.env, &self.secret_env)?;
        let is_folder =
            |name: &&ProjectFile| self.files.keys().any(|other| other.starts_with(&format!("{name}/")));
        self.files
            .keys()
            .find(is_folder)
            .map_or(Ok(()), |name| Err(format!("files.{name}: it is also a folder")))
    }

    fn effect(&self) -> Effect {
        Effect::AddsWork
    }

    fn resources(&self) -> Vec<Resource> {
        vec![resource(&self.name)]
    }

    fn precedence(&self) -> Precedence {
        Precedence::of(existence(&self.name)).yielding_to([run_state(&self.name)])
    }
}

/// Plain and secret variables together.
pub fn variables<'a>(
    env: &'a BTreeMap<VariableName, Text>,
    secret_env: &'a BTreeMap<VariableName, Secret>,
) -> impl Iterator<Item = (&'a str, &'a str)> {
    let plain = env.iter().map(|(name, value)| (&**name, &*value.0));
    plain.chain(secret_env.iter().map(|(name, value)| (&**name, value.expose())))
}

fn check_env(
    env: &BTreeMap<VariableName, Text>,
    secret_env: &BTreeMap<VariableName, Secret>,
) -> Result<(), String> {
    if let Some(name) = secret_env.keys().find(|name| env.contains_key(name)) {
        return Err(format!("secret_env.{name}: it is in env too"));
    }
    for (name, value) in variables(env, secret_env) {
        let field = if env.keys().any(|plain| **plain == *name) { "env" } else { "secret_env" };
        if name == VISIBLE_DEVICES {
            return Err(format!("{field}.{name}: the agent sets this; ask for GPUs with `gpus`"));
        }
        if value.contains('\0') {
            return Err(format!("{field}.{name}: a variable cannot hold a NUL"));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::catalog::params::document::from_json_or_yaml;
    use crate::catalog::tests::{parse, refused};

    #[test]
    fn a_mistake_is_refused_by_its_field() {
        for (field, value, expected) in [
            ("env", json!({"NVIDIA_VISIBLE_DEVICES": "all"}), "env.NVIDIA_VISIBLE_DEVICES: the agent sets"),
            ("secret_env", json!({"NVIDIA_VISIBLE_DEVICES": "0"}), "secret_env.NVIDIA_VISIBLE_DEVICES"),
            ("env", json!({"A=B": "c"}), "is not allowed"),
            ("name", json!("../w"), "name: "),
            ("gpus", json!("two"), "gpus: "),
            ("ports", json!(["80"]), "ports[0]: "),
            ("mounts", json!([{"source": "/data/../etc", "target": "/x"}]), "mounts[0].source: "),
            ("cpus", json!(0), "cpus: "),
        ] {
            let mut params = json!({"name": "w1", "image": "busybox"});
            params[field] = value;
            refused::<OciLaunch>(params, expected);
        }
        for name in ["../x", "/x", "a/../x", "./x"] {
            refused::<ComposeLaunch>(
                json!({"name": "w1", "compose": "", "files": {name: ""}}),
                "relative path",
            );
        }
    }

    #[test]
    fn the_vllm_example_is_a_launch() {
        let example = from_json_or_yaml(include_str!("../../../examples/vllm/launch.yaml")).unwrap();
        assert_eq!(parse::<OciLaunch>(example).unwrap().gpus, Gpus::Count(2));
    }
}
