//! What the agent writes on the things that it makes, so that the runtime can tell it what is true.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::protocol::{Because, Failure};

pub const WORKLOAD: &str = "gpuaas.workload";
/// A hash of all that was asked for. It covers secrets, so it is kept only here, where they already are.
const SPEC: &str = "gpuaas.spec";
const GPUS: &str = "gpuaas.gpus";
/// Where in the environment the secrets lie, each as `NAME:start:end`.
const SECRETS: &str = "gpuaas.secrets";
pub const PROJECT: &str = "com.docker.compose.project";
const SERVICE: &str = "com.docker.compose.service";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Labels(BTreeMap<String, String>);

impl Labels {
    pub fn of_workload(name: &str) -> Self {
        let mut labels = Self::default();
        labels.set_workload(name);
        labels
    }

    fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(String::as_str)
    }

    fn list(&self, key: &str) -> impl Iterator<Item = &str> {
        self.get(key).unwrap_or_default().split_terminator(',')
    }

    pub fn workload(&self) -> Option<&str> {
        self.get(WORKLOAD)
    }

    pub fn set_workload(&mut self, name: &str) {
        self.0.insert(WORKLOAD.into(), name.into());
    }

    pub fn service(&self) -> Option<&str> {
        self.get(SERVICE)
    }

    pub fn spec(&self) -> Option<&str> {
        self.get(SPEC)
    }

    pub fn set_spec(&mut self, fingerprint: String) {
        self.0.insert(SPEC.into(), fingerprint);
    }

    /// UUIDs.
    pub fn gpus(&self) -> Vec<String> {
        self.list(GPUS).map(String::from).collect()
    }

    pub fn set_gpus(&mut self, uuids: &[String]) {
        self.0.insert(GPUS.into(), uuids.join(","));
    }

    /// Lets a later task mask the secrets, although the agent keeps no copy of them.
    pub fn locate_secrets<'a>(&mut self, env: impl Iterator<Item = (&'a str, &'a str)>, secrets: &[&str]) {
        let mut places = Vec::new();
        for (name, value) in env {
            for (start, secret) in secrets.iter().filter_map(|secret| Some((value.find(secret)?, secret))) {
                places.push(format!("{name}:{start}:{}", start + secret.len()));
            }
        }
        self.0.insert(SECRETS.into(), places.join(","));
    }

    /// `env` is the container's, as `NAME=value`.
    pub fn secrets<'a>(&self, env: &'a [String]) -> Vec<&'a str> {
        let look_up = |place: &str| {
            let [end, start, name] = place.rsplitn(3, ':').collect::<Vec<_>>()[..] else { return None };
            let value = env.iter().find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='))?;
            value.get(start.parse().ok()?..end.parse().ok()?)
        };
        self.list(SECRETS).filter_map(look_up).collect()
    }
}

pub fn fingerprint(asked_for: &impl Serialize) -> Result<String, Failure> {
    Ok(hex::encode(Sha256::digest(serde_json::to_vec(asked_for).cannot("encode a workload")?)))
}

/// Blanks each secret, and each long line of one, since a tail or a message may hold only part of a key.
pub fn mask(text: &str, secrets: &[&str]) -> String {
    let lines = secrets.iter().flat_map(|secret| secret.lines()).filter(|line| line.len() >= 8);
    let mut parts: Vec<_> =
        secrets.iter().copied().chain(lines).filter(|part| !part.trim().is_empty()).collect();
    parts.sort_by_key(|part| std::cmp::Reverse(part.len()));
    parts.into_iter().fold(text.into(), |text, part| text.replace(part, "(secret)"))
}
