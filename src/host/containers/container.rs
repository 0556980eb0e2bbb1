//! A container as its engine describes it, and what can be done to one.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;

use serde::Deserialize;

use super::Engine;
use super::api::{broken, if_found, or_empty};
use super::labels::{self, Labels};
use super::spec::{PortBinding, RestartPolicy, Spec};
use crate::base::file::if_exists;
use crate::protocol::{Because, Code, Failure};

/// States are left as text: Podman has some that Docker's API does not list.
#[derive(Clone, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Container {
    pub id: String,
    name: String,
    #[serde(rename = "Image")]
    pub image_id: String,
    pub state: State,
    #[serde(default)]
    pub restart_count: u32,
    pub config: Config,
    pub host_config: HostConfig,
    #[serde(default, deserialize_with = "or_empty")]
    pub mounts: Vec<MountPoint>,
    network_settings: NetworkSettings,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct State {
    pub status: String,
    pub exit_code: i64,
    #[serde(rename = "OOMKilled")]
    pub out_of_memory: bool,
    pub started_at: String,
    pid: u32,
    health: Option<Health>,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Health {
    status: String,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Config {
    pub image: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub labels: Labels,
    #[serde(default, deserialize_with = "or_empty")]
    env: Vec<String>,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct HostConfig {
    pub privileged: bool,
    pub restart_policy: RestartPolicy,
    network_mode: String,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct MountPoint {
    pub r#type: String,
    #[serde(default)]
    pub source: PathBuf,
    #[serde(rename = "RW")]
    pub writable: bool,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct NetworkSettings {
    #[serde(default, deserialize_with = "or_empty")]
    ports: BTreeMap<String, Option<Vec<PortBinding>>>,
    #[serde(default, deserialize_with = "or_empty")]
    networks: BTreeMap<String, Endpoint>,
}

#[derive(Clone, Deserialize)]
struct Endpoint {
    #[serde(default, rename = "IPAddress")]
    address: String,
}

impl Container {
    pub fn name(&self) -> &str {
        self.name.trim_start_matches('/')
    }

    pub fn labels(&self) -> &Labels {
        &self.config.labels
    }

    pub fn is_running(&self) -> bool {
        self.state.status == "running"
    }

    /// It has no process, and the engine is not about to give it one.
    pub fn is_down(&self) -> bool {
        !["running", "restarting", "paused", "stopping"].contains(&&*self.state.status)
    }

    pub fn has_ever_started(&self) -> bool {
        !self.state.started_at.starts_with("0001-")
    }

    pub fn health(&self) -> Option<&str> {
        self.state
            .health
            .as_ref()
            .map(|health| &*health.status)
            .filter(|it| !it.is_empty() && self.is_running())
    }

    /// Where the host reaches it.
    pub fn address(&self) -> Option<IpAddr> {
        let own = self.network_settings.networks.values().find_map(|endpoint| endpoint.address.parse().ok());
        if self.host_config.network_mode == "host" { Some(Ipv4Addr::LOCALHOST.into()) } else { own }
    }

    pub fn published_ports(&self) -> Vec<String> {
        let mut published = Vec::new();
        for (inner, bindings) in &self.network_settings.ports {
            for PortBinding { host_ip, host_port } in bindings.iter().flatten() {
                published.push(match host_ip.as_str() {
                    "" => format!("0.0.0.0:{host_port}:{inner}"),
                    ip if ip.contains(':') => format!("[{ip}]:{host_port}:{inner}"),
                    ip => format!("{ip}:{host_port}:{inner}"),
                });
            }
        }
        published
    }

    /// The N of each `/dev/nvidiaN` inside it. `None` if its process has ended.
    pub fn gpu_minors(&self) -> Result<Option<BTreeSet<u32>>, Failure> {
        let entries = if_exists(std::fs::read_dir(format!("/proc/{}/root/dev", self.state.pid)));
        let minor =
            |entry: std::fs::DirEntry| entry.file_name().to_str()?.strip_prefix("nvidia")?.parse().ok();
        let entries = entries.cannot(format!("list the devices of container {}", self.name()))?;
        Ok(entries.map(|entries| entries.flatten().filter_map(minor).collect()))
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Listed {
    id: String,
}

impl Engine {
    /// Every container with this label, running or not.
    pub async fn containers(&self, label: &str, value: &str) -> Result<Vec<Container>, Failure> {
        let filters = serde_json::json!({ "label": [format!("{label}={value}")] }).to_string();
        let call = self.api.get("/containers/json", &[("all", "true"), ("filters", &filters)]);
        let mut containers = Vec::new();
        for Listed { id } in call.read::<Vec<_>>("list containers").await? {
            containers.extend(self.inspect(&id).await?);
        }
        Ok(containers)
    }

    pub async fn container_named(&self, name: &str) -> Result<Option<Container>, Failure> {
        // The engine also takes a name for the start of an id.
        Ok(self.inspect(name).await?.filter(|container| container.name() == name))
    }

    pub async fn inspect(&self, id: &str) -> Result<Option<Container>, Failure> {
        if_found(self.api.get(&format!("/containers/{id}/json"), &[]).read("inspect a container").await)
    }

    /// Returns its id.
    pub async fn create(&self, name: &str, spec: &Spec) -> Result<String, Failure> {
        let call = self.api.post("/containers/create", &[("name", name)]).body(spec)?;
        Ok(call.read::<Listed>(&format!("create container {name}")).await?.id)
    }

    pub async fn start(&self, id: &str, name: &str) -> Result<(), Failure> {
        let call = self.api.post(&format!("/containers/{id}/start"), &[]);
        call.send(&format!("start container {name}")).await.map(drop).map_err(explain_taken_port)
    }

    /// Asks it to stop, and kills it after `seconds`, or after its own time.
    pub async fn stop(&self, container: &Container, seconds: Option<u16>) -> Result<(), Failure> {
        let seconds = seconds.map(|seconds| seconds.to_string());
        let query = seconds.as_deref().map(|seconds| ("t", seconds));
        let call = self.api.post(&format!("/containers/{}/stop", container.id), query.as_slice());
        let Err(failure) = call.send(&format!("stop container {}", container.name())).await else {
            return Ok(());
        };
        // Podman also reports trouble in tidying up after a container that did stop.
        if self.inspect(&container.id).await?.is_none_or(|now| now.is_down()) { Ok(()) } else { Err(failure) }
    }

    /// Kills it if it still runs.
    pub async fn remove(&self, container: &Container, anonymous_volumes: bool) -> Result<(), Failure> {
        // Podman's forced removal would wait out the container's stop time. What matters is the removal.
        let _ = self.stop(container, Some(0)).await;
        let query = [("force", "true"), ("v", if anonymous_volumes { "true" } else { "false" })];
        let call = self.api.delete(&format!("/containers/{}", container.id), &query);
        if_found(call.send(&format!("remove container {}", container.name())).await).map(drop)
    }

    /// The last lines of both its streams, within `most_bytes`, with its secrets masked.
    pub async fn logs(
        &self,
        container: &Container,
        lines: u16,
        most_bytes: usize,
    ) -> Result<String, Failure> {
        let action = format!("read the logs of container {}", container.name());
        let query = [("stdout", "true"), ("stderr", "true"), ("tail", &lines.to_string())];
        let mut response =
            self.api.get(&format!("/containers/{}/logs", container.id), &query).send(&action).await?;
        let (mut pending, mut text) = (Vec::new(), Vec::new());
        while let Some(chunk) =
            response.chunk().await.map_err(|error| broken(self.runtime, &action, error))?
        {
            pending.extend(chunk);
            unframe(&mut pending, &mut text);
            // With room to spare, so that the cut through a secret is made only after it is masked.
            text.drain(..text.len().saturating_sub(most_bytes * 4));
        }
        let secrets = container.labels().secrets(&container.config.env);
        let text = labels::mask(&String::from_utf8_lossy(&text), &secrets);
        Ok(text[text.ceil_char_boundary(text.len().saturating_sub(most_bytes))..].into())
    }
}

/// Moves whole frames' content to `text`. The log of a container with a terminal has no frames.
fn unframe(pending: &mut Vec<u8>, text: &mut Vec<u8>) {
    let mut rest = &pending[..];
    loop {
        let (content, after) = match *rest {
            [0..=3, 0, 0, 0, a, b, c, d, ref body @ ..] => {
                let Some(parts) = body.split_at_checked(u32::from_be_bytes([a, b, c, d]) as usize) else {
                    break;
                };
                parts
            }
            [] => break,
            [0..=3, ..] if rest.len() < 8 => break,
            _ => (rest, &[][..]),
        };
        text.extend(content);
        rest = after;
    }
    pending.drain(..pending.len() - rest.len());
}

pub(super) fn explain_taken_port(failure: Failure) -> Failure {
    if !["address already in use", "port is already allocated"]
        .iter()
        .any(|sign| failure.message.contains(sign))
    {
        return failure;
    }
    let message = format!("a host port is in use: publish another, or stop what listens there; {failure}");
    Failure { code: Code::Conflict, message, ..failure }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_are_dropped_wherever_the_chunks_end() {
        for stream in [&b"\x01\0\0\0\0\0\0\x04out\n\x02\0\0\0\0\0\0\x04err\n"[..], b"out\nerr\n"] {
            for size in 1..=stream.len() {
                let (mut pending, mut text) = (Vec::new(), Vec::new());
                for chunk in stream.chunks(size) {
                    pending.extend(chunk);
                    unframe(&mut pending, &mut text);
                }
                assert_eq!(text, b"out\nerr\n", "{size}");
            }
        }
    }
}
