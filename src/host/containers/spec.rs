//! The request that creates a container.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::cdi::Attachment;
use super::labels::{self, Labels};
use crate::base::file::if_exists;
use crate::catalog::values::Text;
use crate::catalog::workloads::{OciLaunch, Restart, Source, VISIBLE_DEVICES, variables};
use crate::protocol::{Because, Failure, fail};

/// The engines' 64 MiB crashes data loaders and NCCL. It is a ceiling, and takes no memory until it is used.
pub const GPU_SHM_BYTES: u64 = 16 << 30;
/// By default, a log grows until the disk is full.
pub const LOG_DRIVER: &str = "json-file";
pub const LOG_OPTIONS: [(&str, &str); 2] = [("max-size", "50m"), ("max-file", "3")];
/// Makes NVIDIA's own runtime, where it is the default, attach nothing.
pub const NO_DEVICES: &str = "void";

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct Spec {
    image: String,
    cmd: Option<Vec<Text>>,
    entrypoint: Option<Vec<Text>>,
    env: Vec<String>,
    user: String,
    pub labels: Labels,
    exposed_ports: BTreeMap<String, Empty>,
    host_config: HostConfig,
}

#[derive(Serialize)]
struct Empty {}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct HostConfig {
    port_bindings: BTreeMap<String, Vec<PortBinding>>,
    mounts: Vec<Mount>,
    device_requests: Vec<DeviceRequest>,
    devices: Vec<Device>,
    ulimits: Vec<Ulimit>,
    nano_cpus: u64,
    memory: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    shm_size: Option<u64>,
    restart_policy: RestartPolicy,
    log_config: LogConfig,
    privileged: bool,
    cap_add: Vec<String>,
    network_mode: &'static str,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct PortBinding {
    pub host_ip: String,
    pub host_port: String,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct RestartPolicy {
    pub name: String,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct Mount {
    r#type: &'static str,
    source: PathBuf,
    target: PathBuf,
    read_only: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct DeviceRequest {
    driver: &'static str,
    #[serde(rename = "DeviceIDs")]
    device_ids: Vec<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct Device {
    path_on_host: PathBuf,
    path_in_container: PathBuf,
    cgroup_permissions: &'static str,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct Ulimit {
    name: &'static str,
    soft: i64,
    hard: i64,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct LogConfig {
    r#type: &'static str,
    config: BTreeMap<&'static str, &'static str>,
}

impl Spec {
    pub fn new(task: &OciLaunch, gpus: &Attachment) -> Result<Self, Failure> {
        let env = || variables(&task.env, &task.secret_env).chain([(VISIBLE_DEVICES, NO_DEVICES)]);
        let mut labels = Labels::of_workload(&task.name);
        labels.set_gpus(&gpus.uuids);
        labels.locate_secrets(
            env(),
            &task.secret_env.values().map(|secret| secret.expose()).collect::<Vec<_>>(),
        );
        let host_config = HostConfig::new(task, gpus)?;
        let mut spec = Self {
            image: task.image.to_string(),
            cmd: task.command.clone(),
            entrypoint: task.entrypoint.clone(),
            env: env().map(|(name, value)| format!("{name}={value}")).collect(),
            user: task.user.as_deref().unwrap_or_default().into(),
            labels,
            exposed_ports: host_config.port_bindings.keys().map(|port| (port.clone(), Empty {})).collect(),
            host_config,
        };
        spec.labels.set_spec(labels::fingerprint(&spec)?);
        Ok(spec)
    }
}

impl HostConfig {
    fn new(task: &OciLaunch, gpus: &Attachment) -> Result<Self, Failure> {
        let mut port_bindings = BTreeMap::<_, Vec<_>>::new();
        for port in &task.ports {
            port_bindings.entry(format!("{}/{}", port.container, port.protocol)).or_default().push(
                PortBinding {
                    host_ip: port.ip.map(|ip| ip.to_string()).unwrap_or_default(),
                    host_port: port.host.to_string(),
                },
            );
        }
        let mounts = task.mounts.iter().map(|mount| {
            let (r#type, source) = match &mount.source {
                Source::Host(path) => ("bind", path.to_path_buf()),
                Source::Volume(volume) => ("volume", volume_name(&task.name, volume).into()),
            };
            Mount { r#type, source, target: mount.target.to_path_buf(), read_only: mount.read_only }
        });
        let has_gpus = !gpus.uuids.is_empty();
        let by_cdi = has_gpus.then(|| DeviceRequest { driver: "cdi", device_ids: gpus.cdi_names.clone() });
        let restart = match task.restart {
            Restart::No => "no",
            Restart::OnFailure => "on-failure",
            // Under the engine's own `always`, a reboot would start what a task has stopped.
            Restart::UnlessStopped | Restart::Always => "unless-stopped",
        };
        Ok(Self {
            port_bindings,
            mounts: mounts.collect(),
            device_requests: by_cdi.into_iter().collect(),
            devices: if task.rdma { rdma_devices()? } else { Vec::new() },
            ulimits: task
                .rdma
                .then_some(Ulimit { name: "memlock", soft: -1, hard: -1 })
                .into_iter()
                .collect(),
            nano_cpus: task.cpus.map_or(0, |cpus| (cpus * 1e9) as u64),
            memory: task.memory.map_or(0, |size| size.0),
            shm_size: task.shm_size.map(|size| size.0).or(has_gpus.then_some(GPU_SHM_BYTES)),
            restart_policy: RestartPolicy { name: restart.into() },
            log_config: LogConfig { r#type: LOG_DRIVER, config: LOG_OPTIONS.into() },
            privileged: task.privileged,
            cap_add: task.cap_add.iter().map(|capability| capability.to_uppercase()).collect(),
            network_mode: if task.host_network { "host" } else { "bridge" },
        })
    }
}

/// As Compose names them.
pub fn volume_name(workload: &str, volume: &str) -> String {
    format!("{workload}_{volume}")
}

/// Only the data path: the `umad` and `issm` devices would let a tenant manage the fabric.
fn rdma_devices() -> Result<Vec<Device>, Failure> {
    const FOLDER: &str = "/dev/infiniband";
    let entries = if_exists(std::fs::read_dir(FOLDER)).cannot(format!("list {FOLDER}"))?;
    let is_wanted = |name: &str| name == "rdma_cm" || name.starts_with("uverbs");
    let wanted =
        entries.into_iter().flatten().flatten().filter(|it| it.file_name().to_str().is_some_and(is_wanted));
    let mut paths: Vec<_> = wanted.map(|entry| entry.path()).collect();
    if paths.is_empty() {
        fail!(Unsupported, "rdma: this host has no verbs device in {FOLDER}; is ib_uverbs loaded?");
    }
    paths.sort();
    let device = |path: PathBuf| Device {
        path_on_host: path.clone(),
        path_in_container: path,
        cgroup_permissions: "rw",
    };
    Ok(paths.into_iter().map(device).collect())
}
