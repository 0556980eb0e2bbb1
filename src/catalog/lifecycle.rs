//! Draining, rebooting, updating and removing the node's agent.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::trust::KEYRING;
use super::values::{AbsolutePath, Line, Reason, Secret, Sha256, Url, word, yes};
use super::{Effect, Precedence, Resource, Task};
use crate::protocol::{Keyring, TrustedKey};

word!(
    Version,
    "^[0-9][A-Za-z0-9.+~:-]{0,63}$",
    "a Debian version of at most 64 characters, starting with a digit"
);
word!(PackageName, "^[a-z0-9][a-z0-9.+-]{0,126}[a-z0-9]$", "a Debian package's name");

/// Stops the node from taking new tenant work, across restarts, until `node.resume`.
///
/// What runs goes on, and tasks that remove things or change keys are still taken.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Drain {
    /// Your own id for the node, which the output repeats. The signed task alone decides which node is meant.
    pub node_id: Option<Line<128>>,
    /// Shown to whoever is turned away.
    pub reason: Option<Reason>,
    /// Answer only once no tenant work runs. The node stays drained if this times out.
    #[serde(default)]
    pub wait: bool,
}

/// Ends a drain.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Resume {
    /// Your own id for the node, which the output repeats.
    pub node_id: Option<Line<128>>,
    /// For the record.
    pub reason: Option<Reason>,
    /// Taken for symmetry with `node.drain`. There is nothing to wait for.
    #[serde(default, rename = "wait")]
    _wait: bool,
}

#[derive(Serialize, JsonSchema)]
pub struct DrainState {
    pub drained: bool,
    pub node_id: String,
    pub reason: Option<Reason>,
    /// The tenant work that still runs.
    pub running: Vec<String>,
}

/// Neither names a resource, or a drain that waits would hold up its own resume. Both take effect as they start.
impl Task for Drain {
    const TYPE: &str = "node.drain";
    const TIMEOUT: Duration = Duration::from_secs(3600);
    type Output = DrainState;

    fn effect(&self) -> Effect {
        Effect::Changes
    }

    fn precedence(&self) -> Precedence {
        Precedence::of("the drain".into())
    }
}

impl Task for Resume {
    const TYPE: &str = "node.resume";
    type Output = DrainState;

    fn effect(&self) -> Effect {
        Effect::Changes
    }

    fn precedence(&self) -> Precedence {
        Precedence::of("the drain".into())
    }
}

/// Reboots the host once, and answers from the new boot.
///
/// Unfinished tasks go on afterwards. Once the reboot has been asked for, the task cannot be cancelled.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Reboot {
    /// For the record.
    #[serde(default = "node_reboot")]
    pub reason: Reason,
    /// Reboot even while tenant work runs, which is otherwise `busy`.
    #[serde(default)]
    pub force: bool,
}

fn node_reboot() -> Reason {
    Reason::constant("node_reboot")
}

#[derive(Serialize, JsonSchema)]
pub struct Rebooted {
    pub reboot_scheduled: bool,
    pub reason: Reason,
    pub previous_boot_id: String,
    pub boot_id: String,
}

impl Task for Reboot {
    const TYPE: &str = "node.reboot";
    type Output = Rebooted;

    fn effect(&self) -> Effect {
        Effect::Changes
    }

    fn destructive(&self) -> bool {
        true
    }

    fn resources(&self) -> Vec<Resource> {
        vec![Resource::every("agent")]
    }
}

/// Installs another version of the agent, and rolls back unless it reconnects.
///
/// Only an unrestricted key may send this. The result comes from the new agent, or is `rolled_back` from the old
/// one. Until then the node admits no other task. Tenant work is untouched. Once the installation has begun, the
/// task can be neither cancelled nor timed out.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SelfUpdate {
    /// Where the `.deb` is, by http or https. A dry run downloads and checks it too.
    pub package_url: Url,
    /// The `.deb`'s SHA-256, in hex.
    pub package_sha256: Sha256,
    /// The version that the package must have. If it is already running, nothing is installed.
    pub expected_version: Version,
    /// Keys that replace the unrestricted ones, once the update has held.
    #[serde(default)]
    pub task_signing_pubkeys: Vec<Line<8192>>,
    /// Stored in the settings file once the update has held, in case the node must enroll again.
    pub enrollment_token: Option<Secret>,
    /// A PEM file on the node, with more authorities to trust for the download.
    pub ca_bundle_path: Option<AbsolutePath>,
    /// A file on the node that sets `REGISTRY_TOKEN`, or `REGISTRY_USERNAME` and `REGISTRY_PASSWORD`, for the download.
    pub registry_env_file: Option<AbsolutePath>,
    /// First install a container runtime by apt, if the host has none.
    #[serde(default = "yes")]
    pub install_container_runtime: bool,
    /// Which one, or `none`.
    #[serde(default = "docker_io")]
    pub container_runtime_package: PackageName,
    /// Allow an older version than the installed one.
    #[serde(default)]
    pub allow_downgrade: bool,
    /// How long the new agent has to reconnect: 10 to 3600.
    #[serde(default = "two_minutes")]
    pub reconnect_timeout_seconds: u32,
    /// For the record.
    #[serde(default = "node_agent_self_update")]
    pub reason: Reason,
    #[serde(flatten)]
    pub expected: ExpectedPaths,
}

fn docker_io() -> PackageName {
    PackageName("docker.io".into())
}

fn two_minutes() -> u32 {
    120
}

fn node_agent_self_update() -> Reason {
    Reason::constant("node_agent_self_update")
}

/// The package owns its paths, so these steer nothing.
#[derive(Deserialize, JsonSchema)]
pub struct ExpectedPaths {
    /// Only compared with the real one, for a warning.
    pub install_root: Option<AbsolutePath>,
    /// Only compared with the real one, for a warning.
    pub env_file_path: Option<AbsolutePath>,
    /// Only compared with the real one, for a warning.
    pub systemd_unit_name: Option<Line<255>>,
}

#[derive(Serialize, JsonSchema)]
pub struct RealPaths {
    pub install_root: String,
    pub env_file_path: String,
    pub systemd_unit_name: String,
}

#[derive(Serialize, JsonSchema)]
pub struct Updated {
    /// A package was installed. False if the version was running already.
    pub update_scheduled: bool,
    pub expected_version: Version,
    pub previous_version: String,
    /// What the agent that wrote this result says of itself.
    pub agent_version: String,
    pub enrollment_token_refreshed: bool,
    /// The number of keys on the keyring.
    pub task_signing_verifier_count: usize,
    pub log_path: String,
    pub reason: Reason,
    #[serde(flatten)]
    pub paths: RealPaths,
}

impl SelfUpdate {
    pub fn new_keys(&self) -> Result<Vec<TrustedKey>, String> {
        let lines: Vec<&str> = self.task_signing_pubkeys.iter().map(|line| &**line).collect();
        if lines.is_empty() {
            return Ok(Vec::new());
        }
        let keyring: Keyring =
            lines.join("\n").parse().map_err(|cause| format!("task_signing_pubkeys: {cause}"))?;
        match keyring.keys().iter().all(TrustedKey::is_unrestricted) {
            true => Ok(keyring.keys().to_vec()),
            false => {
                Err("task_signing_pubkeys: these keys are unrestricted; add others with node.trust_update"
                    .into())
            }
        }
    }
}

impl Task for SelfUpdate {
    const TYPE: &str = "node.self_update";
    const TIMEOUT: Duration = Duration::from_secs(1200);
    const CHANGES_TRUST: bool = true;
    type Output = Updated;

    fn validate(&self) -> Result<(), String> {
        if !(10..=3600).contains(&self.reconnect_timeout_seconds) {
            return Err("reconnect_timeout_seconds: it is outside 10 to 3600".into());
        }
        self.new_keys().map(drop)
    }

    fn effect(&self) -> Effect {
        Effect::Changes
    }

    fn resources(&self) -> Vec<Resource> {
        vec![Resource::every("agent"), Resource::every("keyring")]
    }

    fn precedence(&self) -> Precedence {
        let keyring = (!self.task_signing_pubkeys.is_empty()).then(|| KEYRING.to_owned());
        Precedence::of("the agent's version".into()).yielding_to(keyring.clone()).marking(keyring)
    }
}

/// Delivers its result, then purges the agent's package, identity and state.
///
/// From then on the node takes no change. `gpuaas nodes remove` frees its name.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Uninstall {
    /// For the record.
    #[serde(default = "node_removed")]
    pub reason: Reason,
    /// Go on even if the ledger holds users or workloads, which is otherwise `busy`. They stay on the host, unmanaged.
    #[serde(default)]
    pub force: bool,
    #[serde(flatten)]
    pub expected: ExpectedPaths,
    /// Only compared with the real one, for a warning.
    pub cert_path: Option<AbsolutePath>,
    /// Only compared with the real one, for a warning.
    pub key_path: Option<AbsolutePath>,
    /// Only compared with the real one, for a warning.
    pub ca_bundle_path: Option<AbsolutePath>,
    /// Only compared with the real one, for a warning.
    pub node_cert_ca_bundle_path: Option<AbsolutePath>,
}

fn node_removed() -> Reason {
    Reason::constant("node_removed")
}

#[derive(Serialize, JsonSchema)]
pub struct Uninstalled {
    pub uninstall_scheduled: bool,
    pub reason: Reason,
    #[serde(flatten)]
    pub paths: RealPaths,
    /// One file holds the certificate, its key and the authority's fingerprint, so these four are the same.
    pub cert_path: String,
    pub key_path: String,
    pub ca_bundle_path: String,
    pub node_cert_ca_bundle_path: String,
}

impl Task for Uninstall {
    const TYPE: &str = "node.uninstall";
    type Output = Uninstalled;

    fn effect(&self) -> Effect {
        Effect::Changes
    }

    fn destructive(&self) -> bool {
        true
    }

    fn resources(&self) -> Vec<Resource> {
        vec![Resource::whole_node()]
    }
}
