//! Eight stand-ins for GPUs: a library with NVML's ABI, PCI entries in sysfs, device files and a CDI spec.

use std::fs;
use std::process::Command;

use anyhow::Result;
use serde_json::json;

use super::Lab;
use crate::process::Checked;

const NVML_SOURCE: &str = include_str!("../../../tests/stand-ins/nvml.c");

pub struct StandIn {
    pub address: &'static str,
    /// The N of `/dev/nvidiaN`.
    pub minor: u32,
    pub numa_node: u32,
}

/// By NVML's index. As on real hosts, the minors run in another order, and a PCI domain need not be 0.
pub const STAND_INS: [StandIn; 8] = [
    StandIn { address: "0000:1a:00.0", minor: 2, numa_node: 0 },
    StandIn { address: "0000:1b:00.0", minor: 3, numa_node: 0 },
    StandIn { address: "0000:3d:00.0", minor: 0, numa_node: 0 },
    StandIn { address: "0000:3e:00.0", minor: 1, numa_node: 0 },
    StandIn { address: "0000:88:00.0", minor: 4, numa_node: 1 },
    StandIn { address: "0000:89:00.0", minor: 5, numa_node: 1 },
    StandIn { address: "0001:b1:00.0", minor: 7, numa_node: 1 },
    StandIn { address: "0001:b2:00.0", minor: 6, numa_node: 1 },
];

impl StandIn {
    pub fn uuid(&self) -> String {
        format!("GPU-57a4d140-0000-4000-8000-0000{}", self.address.replace([':', '.'], "").split_at(8).0)
    }

    pub fn device(&self) -> String {
        format!("/dev/nvidia{}", self.minor)
    }

    /// Its sysfs entry, which also takes the files that steer what NVML says of it.
    pub fn folder(&self) -> String {
        format!("/var/lib/lab-gpus/pci/{}", self.address)
    }
}

impl Lab {
    /// Gives a node the [`STAND_INS`], which are still there after a reboot.
    pub fn add_gpus(&self, node: &str) -> Result<()> {
        let scratch = tempfile::tempdir()?;
        let [source, library] = ["nvml.c", "nvml.so"].map(|name| scratch.path().join(name));
        fs::write(&source, NVML_SOURCE)?;
        Command::new("cc")
            .args(["-shared", "-fPIC", "-Wall", "-Wextra", "-Wl,-soname,libnvidia-ml.so.1", "-o"])
            .args([&library, &source])
            .read()?;
        // Drivers no longer ship the unversioned name, so neither does this.
        self.copy_in(node, library, "/usr/lib/libnvidia-ml.so.1")?;

        let card = |gpu: &StandIn| format!("{} {} {} {}", gpu.address, gpu.minor, gpu.uuid(), gpu.numa_node);
        let cards = STAND_INS.each_ref().map(card).join("\n");
        let script = include_str!("scripts/gpus.sh");
        self.exec(node, ["sh", "-c", script, "gpus.sh", &cards, &cdi_spec()]).read().map(drop)
    }
}

/// Names each GPU by index and by UUID, as `nvidia-ctk cdi generate` does.
fn cdi_spec() -> String {
    let device = |name: String, gpus: &[StandIn]| {
        let nodes: Vec<_> = gpus.iter().map(|gpu| json!({ "path": gpu.device() })).collect();
        json!({ "name": name, "containerEdits": { "deviceNodes": nodes } })
    };
    let mut devices = vec![device("all".into(), &STAND_INS)];
    for (index, gpu) in STAND_INS.iter().enumerate() {
        devices.extend([index.to_string(), gpu.uuid()].map(|name| device(name, std::slice::from_ref(gpu))));
    }
    let shared = json!({ "deviceNodes": [{ "path": "/dev/nvidiactl" }] });
    let spec = json!({ "cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": devices, "containerEdits": shared });
    format!("{spec:#}")
}
