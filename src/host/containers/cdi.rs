//! GPUs by the Container Device Interface, the only way that the agent attaches them.
//!
//! With NVIDIA's older hook, a container loses its GPUs whenever systemd reloads.

use std::fs;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::Engine;
use super::api::{Version, or_empty};
use crate::catalog::gpu::Gpu;
use crate::catalog::workloads::Runtime;
use crate::protocol::{Failure, fail};

pub const KIND: &str = "nvidia.com/gpu";
/// The later one wins.
const FOLDERS: [&str; 2] = ["/etc/cdi", "/var/run/cdi"];
const GENERATE: &str = "`nvidia-ctk cdi generate`, from the NVIDIA Container Toolkit";

/// The host's specs for NVIDIA's GPUs, the strongest first.
pub struct Specs(Vec<Spec>);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    #[serde(skip)]
    path: PathBuf,
    cdi_version: String,
    kind: String,
    devices: Vec<Device>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Device {
    name: String,
    container_edits: Edits,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Edits {
    #[serde(default)]
    device_nodes: Vec<Node>,
}

#[derive(Deserialize)]
struct Node {
    path: String,
}

/// The GPUs of one container.
#[derive(Default)]
pub struct Attachment {
    pub uuids: Vec<String>,
    pub cdi_names: Vec<String>,
}

impl Specs {
    pub fn read() -> Self {
        Self::read_from(&FOLDERS.map(Path::new))
    }

    /// Like the engines, passes over a file that is no spec.
    pub(super) fn read_from(folders: &[&Path]) -> Self {
        let read = |path: PathBuf| {
            path.extension().filter(|extension| *extension == "json" || *extension == "yaml")?;
            let spec: Spec = serde_saphyr::from_str(&fs::read_to_string(&path).ok()?).ok()?;
            (spec.kind == KIND).then_some(Spec { path, ..spec })
        };
        let files = folders.iter().rev().flat_map(fs::read_dir).flatten().flatten();
        Self(files.filter_map(|file| read(file.path())).collect())
    }

    pub fn attach(&self, gpus: &[Gpu]) -> Result<Attachment, Failure> {
        Ok(Attachment {
            uuids: gpus.iter().filter_map(|gpu| gpu.uuid.clone()).collect(),
            cdi_names: gpus.iter().map(|gpu| self.name_of(gpu)).collect::<Result<_, _>>()?,
        })
    }

    /// An old spec has no UUIDs, and a stale one is wrong, so a name counts only if it leads to the GPU's own file.
    fn name_of(&self, gpu: &Gpu) -> Result<String, Failure> {
        let devices = || self.0.iter().flat_map(|spec| &spec.devices);
        let is_right = |name: &&str| {
            let minors = devices().find(|device| device.name == **name).map(Device::minors);
            minors.zip(gpu.reading.as_ref()).is_some_and(|(minors, reading)| minors == [reading.minor])
        };
        let indexes = devices().map(|device| &*device.name).filter(|name| name.parse::<u32>().is_ok());
        match gpu.uuid.as_deref().into_iter().chain(indexes).find(is_right) {
            Some(name) => Ok(format!("{KIND}={name}")),
            None => {
                fail!(Unsupported, "the host's CDI spec does not describe {gpu}; renew it with {GENERATE}")
            }
        }
    }
}

impl Device {
    fn minors(&self) -> Vec<u32> {
        let nodes = self.container_edits.device_nodes.iter();
        nodes.filter_map(|node| node.path.strip_prefix("/dev/nvidia")?.parse().ok()).collect()
    }
}

impl Engine {
    /// Why this engine cannot attach GPUs, if it cannot.
    pub async fn gpu_obstacle(&self, specs: &Specs) -> Result<Option<String>, Failure> {
        #[derive(Deserialize)]
        struct Info {
            #[serde(default, rename = "CDISpecDirs", deserialize_with = "or_empty")]
            folders: Vec<String>,
        }
        let (runtime, release) = (self.runtime, Version::of(&self.release));
        // Before 5.4, Podman's API takes the request and starts the container without the devices.
        let (attaches_from, reads_0_7_from) = match runtime {
            Runtime::Docker => (Version(25, 0), Version(26, 1)),
            Runtime::Podman => (Version(5, 4), Version(5, 1)),
        };
        let mut reasons = Vec::new();
        if release < attaches_from {
            reasons.push(format!(
                "{runtime} {} cannot attach GPUs by CDI; install {attaches_from} or later",
                self.release
            ));
        } else if runtime == Runtime::Docker
            && self.api.get("/info", &[]).read::<Info>("describe itself").await?.folders.is_empty()
        {
            reasons.push(
                r#"CDI is off in docker; add {"features":{"cdi":true}} to daemon.json and restart it"#.into(),
            );
        }
        let is_too_new =
            |spec: &&Spec| Version::of(&spec.cdi_version) >= Version(0, 7) && release < reads_0_7_from;
        match specs.0.first() {
            None => reasons.push(format!(
                "{} hold no CDI spec for {KIND}; make one with {GENERATE}",
                FOLDERS.join(" and ")
            )),
            strongest => {
                reasons.extend(strongest.filter(is_too_new).map(|Spec { path, cdi_version, .. }| {
                    format!(
                        "{} has cdiVersion {cdi_version}, which needs {runtime} {reads_0_7_from} or later",
                        path.display()
                    )
                }))
            }
        }
        Ok((!reasons.is_empty()).then(|| reasons.join("; ")))
    }
}
