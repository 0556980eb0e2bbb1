//! Questions about the node itself.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::gpu::{Gpu, GpuDriver};
use super::trust::KeyringEntry;
use super::{Effect, Task};

/// Checks that the node takes a signed task and answers.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct HeartbeatCheck {}

#[derive(Serialize, JsonSchema)]
pub struct Pulse {
    pub ok: bool,
    pub agent_version: String,
    /// Of the host.
    pub uptime_seconds: u64,
    pub boot_id: String,
}

impl Task for HeartbeatCheck {
    const TYPE: &str = "node.heartbeat_check";
    type Output = Pulse;

    fn effect(&self) -> Effect {
        Effect::Reads
    }
}

/// Describes the host and its GPUs, and lists its keyring.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Inventory {}

#[derive(Serialize, JsonSchema)]
pub struct NodeInventory {
    pub agent_version: String,
    #[serde(flatten)]
    pub machine: Machine,
    pub gpu_driver: GpuDriver,
    /// Every GPU that is there or ever was, by PCI address.
    pub gpus: Vec<Gpu>,
    pub keyring: Vec<KeyringEntry>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Machine {
    pub hostname: String,
    pub os: OperatingSystem,
    pub cpus: Cpus,
    pub memory: Memory,
    /// Local file systems. Network mounts are left out, since a dead server would hang the question.
    pub disks: Vec<Disk>,
    pub nics: Vec<Nic>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct OperatingSystem {
    /// Such as `debian` or `ubuntu`.
    pub id: String,
    pub version: Option<String>,
    pub kernel: Option<String>,
    pub architecture: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Cpus {
    pub model: Option<String>,
    pub cores: Option<usize>,
    pub threads: usize,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Memory {
    pub total_bytes: u64,
    pub available_bytes: u64,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Disk {
    pub device: String,
    pub mount_point: String,
    pub file_system: String,
    pub total_bytes: u64,
    pub available_bytes: u64,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Nic {
    pub name: String,
    pub mac: String,
    pub mtu: u64,
    /// With prefix lengths.
    pub addresses: Vec<String>,
}

impl Task for Inventory {
    const TYPE: &str = "node.inventory";
    type Output = NodeInventory;

    fn effect(&self) -> Effect {
        Effect::Reads
    }
}
