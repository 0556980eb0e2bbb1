//! NVIDIA's GPUs in sysfs. The kernel has these attributes at hand, so reading them cannot hang on a device.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use crate::base::file::if_exists;
use crate::catalog::gpu::{PciAddress, Sighting};
use crate::protocol::{Because, Failure};

const DEVICES: &str = "/sys/bus/pci/devices";
const NVIDIA: &str = "0x10de";
/// VGA and 3D controllers, which leaves out a card's audio function and NVSwitches.
const GPU_CLASSES: [&str; 2] = ["0x0300", "0x0302"];

pub fn gpus() -> Result<BTreeMap<PciAddress, Sighting>, Failure> {
    let entries = if_exists(fs::read_dir(DEVICES)).cannot(format!("list {DEVICES}"))?;
    Ok(entries.into_iter().flatten().filter_map(|entry| gpu(&entry.ok()?.path())).collect())
}

fn gpu(device: &Path) -> Option<(PciAddress, Sighting)> {
    let read = |attribute: &str| Some(fs::read_to_string(device.join(attribute)).ok()?.trim().to_owned());
    let class = read("class")?;
    if read("vendor")? != NVIDIA || !GPU_CLASSES.iter().any(|gpu| class.starts_with(gpu)) {
        return None;
    }
    let driver = fs::read_link(device.join("driver")).ok();
    let sighting = Sighting {
        // The kernel says -1 on a host with one node.
        numa_node: read("numa_node").and_then(|node| node.parse().ok()),
        kernel_driver: driver.and_then(|link| Some(link.file_name()?.to_str()?.to_owned())),
        answer: None,
    };
    Some((device.file_name()?.to_str()?.parse().ok()?, sighting))
}
