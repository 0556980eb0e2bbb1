//! A project as `compose config` resolves it, and the agent's changes to it.
//!
//! Every `$` in its text is doubled, ready to be read by Compose again.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::gpus::{Deploy, Device, DeviceRequest};
use super::{files, secrets};
use crate::catalog::workloads::{ComposeLaunch, Image, Pull, VISIBLE_DEVICES, variables};
use crate::host::containers::Asset;
use crate::host::containers::cdi::Attachment;
use crate::host::containers::labels::{Labels, fingerprint};
use crate::host::containers::spec::{GPU_SHM_BYTES, LOG_DRIVER, LOG_OPTIONS, NO_DEVICES};
use crate::protocol::{Code, Failure, fail};

/// The keys that the agent only passes on, or judges by their names.
pub(super) type Rest = BTreeMap<String, serde_json::Value>;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Project {
    pub services: BTreeMap<String, Service>,
    pub(super) networks: BTreeMap<String, Shared>,
    pub(super) volumes: BTreeMap<String, Shared>,
    pub(super) secrets: BTreeMap<String, Document>,
    pub(super) configs: BTreeMap<String, Document>,
    /// What `up` needs in its own environment.
    #[serde(skip)]
    pub(super) process_env: BTreeMap<String, String>,
    #[serde(skip)]
    pub warnings: Vec<String>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Service {
    pub(super) image: String,
    #[serde(skip_serializing)]
    profiles: Vec<String>,
    /// The agent pulls, and never builds.
    #[serde(skip_serializing)]
    pull_policy: String,
    #[serde(skip_serializing)]
    build: Option<serde::de::IgnoredAny>,
    depends_on: BTreeMap<String, Dependency>,
    #[serde(skip_serializing_if = "Option::is_none")]
    command: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    entrypoint: Option<Vec<String>>,
    pub(super) environment: BTreeMap<String, Option<String>>,
    pub labels: Labels,
    #[serde(skip_serializing_if = "Option::is_none")]
    restart: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    scale: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) logging: Option<Logging>,
    pub(super) volumes: Vec<Mount>,
    pub(super) deploy: Deploy,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) devices: Vec<Device>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) gpus: Vec<DeviceRequest>,
    #[serde(flatten)]
    pub(super) rest: Rest,
}

#[derive(Serialize, Deserialize)]
struct Dependency {
    #[serde(default = "required_by_default", skip_serializing)]
    required: bool,
    #[serde(flatten)]
    rest: Rest,
}

fn required_by_default() -> bool {
    true
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Logging {
    pub driver: String,
    options: BTreeMap<String, String>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Mount {
    pub r#type: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<PathBuf>,
    pub read_only: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bind: Option<BindOptions>,
    #[serde(flatten)]
    rest: Rest,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct BindOptions {
    /// Always false, whatever the file says.
    #[serde(skip_deserializing)]
    create_host_path: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub propagation: Option<String>,
}

/// A network or a volume.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Shared {
    pub name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    labels: Option<Labels>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub external: bool,
    #[serde(flatten)]
    pub rest: Rest,
}

/// A secret or a config.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Document {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub file: Option<PathBuf>,
    #[serde(skip_serializing_if = "Option::is_none")]
    environment: Option<String>,
    #[serde(flatten)]
    rest: Rest,
}

impl Project {
    /// Points the paths that were resolved against `scratch` at the installed files, and mounts those read-only.
    pub(super) fn use_files(&mut self, task: &ComposeLaunch, scratch: &Path) -> Result<(), Failure> {
        let installed = files::folder(task)?;
        let relocate = |path: &mut PathBuf| {
            let Ok(relative) = path.strip_prefix(scratch) else { return Ok(false) };
            if !task.files.keys().any(|name| Path::new(&**name).starts_with(relative)) {
                fail!(
                    InvalidParams,
                    "compose: ./{} is not in `files`; keep data in a named volume or beneath a data root",
                    relative.display()
                );
            }
            *path = installed.join(relative);
            Ok(true)
        };
        let mounts = self.services.values_mut().flat_map(|service| &mut service.volumes);
        for mount in mounts.filter(|mount| mount.r#type == "bind") {
            mount.read_only |= mount.source.as_mut().map_or(Ok(false), relocate)?;
            mount.bind.get_or_insert_default();
        }
        for (number, document) in self.secrets.values_mut().chain(self.configs.values_mut()).enumerate() {
            document.file.as_mut().map(relocate).transpose()?;
            if let Some(wanted) = &mut document.environment {
                let Some((_, value)) =
                    variables(&task.env, &task.secret_env).find(|(name, _)| name == wanted)
                else {
                    fail!(InvalidParams, "compose: a secret or config needs {wanted} in env or secret_env");
                };
                // Under a name of the tenant's choosing, it could steer Compose or the loader.
                *wanted = format!("GPUAAS_VALUE_{number}");
                self.process_env.insert(wanted.clone(), value.into());
            }
        }
        Ok(())
    }

    /// Drops the services that would not run, and returns the others, each after those that it depends on.
    pub fn keep_active(&mut self, profiles: &[String]) -> Result<Vec<String>, Failure> {
        let is_used =
            |profile: &String| self.services.values().any(|service| service.profiles.contains(profile));
        if let Some(unknown) = profiles.iter().find(|profile| !is_used(profile)) {
            fail!(InvalidParams, "profiles: no service is in the profile {unknown:?}");
        }
        self.services.retain(|_, service| {
            service.replicas() > 0
                && (service.profiles.is_empty() || service.profiles.iter().any(|it| profiles.contains(it)))
        });
        let mut waiting: Vec<_> = self.services.keys().cloned().collect();
        if waiting.is_empty() {
            fail!(InvalidParams, "compose: no service would run");
        }
        for service in self.services.values_mut() {
            service.depends_on.retain(|name, dependency| dependency.required || waiting.contains(name));
        }
        let mut order = Vec::new();
        while let Some(first) = waiting.first() {
            let may_start =
                |name: &String| self.services[name].depends_on.keys().all(|it| order.contains(it));
            let Some(next) = waiting.iter().position(may_start) else {
                fail!(InvalidParams, "compose: service {first} depends on one that would not run");
            };
            order.push(waiting.remove(next));
        }
        Ok(order)
    }

    /// The networks and volumes that Compose will make, or take over if they exist.
    pub fn assets(&self) -> Vec<(Asset, String)> {
        let kinds = [(Asset::Network, &self.networks), (Asset::Volume, &self.volumes)];
        let all = kinds.into_iter().flat_map(|(asset, all)| all.values().map(move |shared| (asset, shared)));
        all.filter(|(_, shared)| !shared.external)
            .map(|(asset, shared)| (asset, shared.name.clone()))
            .collect()
    }

    /// Gives every service its GPUs, a cap on its log, and the agent's labels. `gpus` goes by service name.
    pub fn equip(&mut self, task: &ComposeLaunch, gpus: &[Attachment]) -> Result<(), Failure> {
        for shared in self.networks.values_mut().chain(self.volumes.values_mut()).filter(|it| !it.external) {
            shared.labels.get_or_insert_default().set_workload(&task.name);
        }
        let documents = (&self.secrets, &self.configs, &self.process_env);
        for ((name, service), gpus) in self.services.iter_mut().zip(gpus) {
            service.equip(task, gpus);
            let words = service.command.iter().chain(&service.entrypoint).flatten();
            if words.map(|word| unescape(word)).any(|word| secrets(task).iter().any(|it| word.contains(it))) {
                self.warnings
                    .push(format!("service {name} has a secret in its command, where `ps` shows it"));
            }
            let uses_documents = ["secrets", "configs"].iter().any(|key| service.rest.contains_key(*key));
            service.labels.set_spec(fingerprint(&(&*service, uses_documents.then_some(documents)))?);
        }
        Ok(())
    }
}

impl Service {
    pub fn image(&self, name: &str) -> Result<Image, Failure> {
        let cause = |cause| match self.build {
            Some(_) if self.image.is_empty() => {
                "the agent builds nothing, so push the image and name it".into()
            }
            _ => cause,
        };
        Image::try_from(self.image.clone()).map_err(|error| {
            Code::InvalidParams.with(format!("compose: services.{name}.image: {}", cause(error)))
        })
    }

    pub fn pull(&self) -> Pull {
        match &*self.pull_policy {
            "always" => Pull::Always,
            "never" => Pull::Never,
            _ => Pull::Missing,
        }
    }

    pub fn replicas(&self) -> usize {
        self.scale.or(self.deploy.replicas).unwrap_or(1) as usize
    }

    fn equip(&mut self, task: &ComposeLaunch, gpus: &Attachment) {
        if !gpus.uuids.is_empty() {
            self.deploy.attach(gpus);
            self.rest.entry("shm_size".into()).or_insert(GPU_SHM_BYTES.into());
        }
        self.environment.insert(VISIBLE_DEVICES.into(), Some(NO_DEVICES.into()));
        // As for a lone container: a reboot must not start what a task has stopped.
        if self.restart.as_deref() == Some("always") {
            self.restart = Some("unless-stopped".into());
        }
        let logging = self.logging.get_or_insert_default();
        if ["", LOG_DRIVER, "local"].contains(&&*logging.driver) {
            let options = LOG_OPTIONS.map(|(name, value)| (name.into(), value.into()));
            *logging = Logging { driver: LOG_DRIVER.into(), options: options.into() };
        }
        let env: Vec<_> =
            self.environment.iter().filter_map(|(name, it)| Some((name, unescape(it.as_ref()?)))).collect();
        self.labels
            .locate_secrets(env.iter().map(|(name, value)| (name.as_str(), value.as_str())), &secrets(task));
        self.labels.set_workload(&task.name);
        self.labels.set_gpus(&gpus.uuids);
    }
}

fn unescape(text: &str) -> String {
    text.replace("$$", "$")
}
