//! What a project reaches outside its own containers.
//!
//! Keys are judged by a list of the harmless ones, so whatever a later Compose adds counts as privileged.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::project::{Project, Service, Shared};
use crate::catalog::workloads::ComposeLaunch;
use crate::protocol::{Code, Failure, fail};

const HARMLESS_KEYS: &str = "attach cap_drop configs container_name cpu_count cpu_percent cpu_period cpu_quota \
    cpu_shares cpus cpuset dns dns_opt dns_search domainname env_file expose extra_hosts group_add healthcheck \
    hostname init links mem_limit mem_reservation mem_swappiness memswap_limit networks pids_limit platform ports \
    read_only secrets shm_size stdin_open stop_grace_period stop_signal sysctls tmpfs tty ulimits user working_dir";

#[derive(Debug, Default)]
pub struct Reach {
    /// The settings that need `GPUAAS_ALLOW_PRIVILEGED`, by their paths in the file.
    pub privileges: Vec<String>,
    /// The host's paths that it mounts, and whether it may write to each.
    pub binds: Vec<(PathBuf, bool)>,
}

impl Project {
    pub fn reach(&self) -> Reach {
        let mut reach = Reach::default();
        for (name, service) in &self.services {
            reach
                .privileges
                .extend(service.privileges().into_iter().map(|key| format!("services.{name}.{key}")));
            let binds = service.volumes.iter().filter(|mount| mount.r#type == "bind");
            reach
                .binds
                .extend(binds.map(|mount| (mount.source.clone().unwrap_or_default(), !mount.read_only)));
        }
        for (section, all, driver) in
            [("networks", &self.networks, "bridge"), ("volumes", &self.volumes, "local")]
        {
            for (name, shared) in all {
                reach
                    .privileges
                    .extend(shared.privileges(driver).map(|key| format!("{section}.{name}.{key}")));
            }
        }
        let documents = self.secrets.values().chain(self.configs.values());
        reach.binds.extend(documents.filter_map(|document| Some((document.file.clone()?, false))));
        reach
    }
}

impl Service {
    fn privileges(&self) -> Vec<&str> {
        let is_own = |mode: &str| {
            ["none", "private", "shareable", "bridge"].contains(&mode) || mode.starts_with("service:")
        };
        let is_harmless = |key: &str, value: &Value| match (key, value) {
            ("network_mode" | "ipc" | "pid" | "cgroup", Value::String(mode)) => is_own(mode),
            ("security_opt", Value::Array(options)) => options
                .iter()
                .all(|option| option.as_str().is_some_and(|it| it.starts_with("no-new-privileges"))),
            ("volumes_from", Value::Array(sources)) => {
                sources.iter().all(|source| source.as_str().is_some_and(|it| !it.starts_with("container:")))
            }
            _ => key.starts_with("x-") || HARMLESS_KEYS.split_whitespace().any(|harmless| harmless == key),
        };
        let odd_mount = self.volumes.iter().any(|mount| {
            !["bind", "volume", "tmpfs"].contains(&&*mount.r#type)
                || mount.bind.as_ref().is_some_and(|options| options.propagation.is_some())
        });
        // Other drivers have the daemon connect to wherever the file says.
        let odd_log = self
            .logging
            .as_ref()
            .is_some_and(|it| !["", "json-file", "local", "none"].contains(&&*it.driver));
        let typed = [("devices", self.wants_other_devices()), ("volumes", odd_mount), ("logging", odd_log)];
        let others =
            self.rest.iter().filter(|(key, value)| !is_harmless(key, value)).map(|(key, _)| key.as_str());
        others.chain(typed.into_iter().filter_map(|(key, found)| found.then_some(key))).collect()
    }
}

impl Shared {
    /// A volume's `driver_opts` can bind any path, and a network's `ipam` can take over the host's routes.
    fn privileges(&self, usual_driver: &str) -> impl Iterator<Item = &str> {
        let is_harmless = move |key: &str, value: &Value| match key {
            "driver" => value == usual_driver,
            "internal" | "attachable" => true,
            _ => key.starts_with("x-") || value.as_object().is_some_and(|members| members.is_empty()),
        };
        let others = self.rest.iter().filter(move |(key, value)| !is_harmless(key, value));
        others.map(|(key, _)| key.as_str()).chain(self.external.then_some("external"))
    }
}

/// The keys that make Compose read a file, as root, while it resolves. No trace of them is left afterwards.
#[derive(Deserialize)]
struct References {
    include: Option<IgnoredAny>,
    #[serde(default)]
    services: BTreeMap<String, Option<ServiceReferences>>,
}

#[derive(Deserialize)]
struct ServiceReferences {
    extends: Option<Extends>,
    env_file: Option<Paths>,
    label_file: Option<Paths>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Extends {
    Sibling(#[expect(dead_code, reason = "only its type matters")] String),
    Long { file: Option<IgnoredAny> },
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Paths {
    Short(String),
    Many(Vec<Paths>),
    Long { path: String },
}

impl Paths {
    fn all(&self) -> Vec<&str> {
        match self {
            Self::Short(path) | Self::Long { path } => vec![path],
            Self::Many(paths) => paths.iter().flat_map(Self::all).collect(),
        }
    }
}

/// Refuses a file that would have Compose read anything but the task's own `files`.
pub(super) fn check_references(task: &ComposeLaunch) -> Result<(), Failure> {
    let options = serde_saphyr::options! { with_snippet: false };
    let references: References = serde_saphyr::from_str_with_options(&task.compose.0, options)
        .map_err(|error| Code::InvalidParams.with(format!("compose: this is not a Compose file: {error}")))?;
    if references.include.is_some() {
        fail!(Policy, "compose: `include` would read the host's files; send the project as one file");
    }
    for (name, service) in references.services.iter().filter_map(|(name, it)| Some((name, it.as_ref()?))) {
        if let Some(Extends::Long { file: Some(_) }) = service.extends {
            fail!(
                Policy,
                "compose: services.{name}.extends would read the host's files; send the project as one file"
            );
        }
        for path in service.env_file.iter().chain(&service.label_file).flat_map(Paths::all) {
            let relative = path.strip_prefix("./").unwrap_or(path);
            if relative != ".env" && !task.files.keys().any(|file| **file == *relative) {
                fail!(Policy, "compose: service {name} reads {path:?}, which is not in `files`");
            }
        }
    }
    Ok(())
}
