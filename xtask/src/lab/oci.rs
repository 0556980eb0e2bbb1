//! Two image registries on the hub, one open and one with a password.

use anyhow::Result;
use serde_json::{Value, json};

use super::{HUB, Lab, wait_for};
use crate::process::Checked;

pub const OPEN_REGISTRY: &str = "hub:5000";
pub const PRIVATE_REGISTRY: &str = "hub:5001";
pub const REGISTRY_USER: &str = "lab";
pub const REGISTRY_PASSWORD: &str = "lab-registry-password";
/// The registry reads only bcrypt, which no program in the image writes.
const REGISTRY_PASSWORD_HASH: &str = "$2b$04$reTP/8dF160hLxckFscr2OBdmb4v/98H1JLjLvtQTnQv2svaLmSvq";

/// The files under `/etc` that let a machine's engines reach the registries without TLS.
pub(super) fn client_settings() -> [(&'static str, String); 2] {
    let registries = [OPEN_REGISTRY, PRIVATE_REGISTRY];
    let docker = registries.map(|registry| format!("--insecure-registry={registry}")).join(" ");
    let podman =
        registries.map(|registry| format!("[[registry]]\nlocation = \"{registry}\"\ninsecure = true\n"));
    [
        ("default/docker", format!("DOCKER_OPTS=\"{docker}\"\n")),
        ("containers/registries.conf", podman.concat()),
    ]
}

impl Lab {
    /// Starts both registries, with `busybox:latest` in the open one.
    pub fn start_registries(&self) -> Result<()> {
        let htpasswd = format!("{REGISTRY_USER}:{REGISTRY_PASSWORD_HASH}");
        let script = include_str!("scripts/registries.sh");
        self.exec(HUB, ["sh", "-c", script, "registries.sh", &htpasswd]).read()?;
        self.publish(&format!("{OPEN_REGISTRY}/busybox:latest"), json!({ "Cmd": ["sh"] }))
    }

    /// Pushes busybox as `REGISTRY/NAME:TAG`, with an image's `config`: its `Cmd`, `Env` and so on.
    pub fn publish(&self, image: &str, config: Value) -> Result<()> {
        let (script, login) =
            (include_str!("scripts/publish.py"), format!("{REGISTRY_USER}:{REGISTRY_PASSWORD}"));
        // A registry that has just been started is not listening yet.
        wait_for(&format!("the registry to take {image}"), || {
            self.exec(HUB, ["python3", "-c", script, image, &config.to_string(), &login]).read().map(drop)
        })
    }
}
