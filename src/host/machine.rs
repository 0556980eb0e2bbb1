//! What the machine is.

use nix::sys::statvfs::statvfs;
use serde::{Deserialize, Serialize};
use sysinfo::{CpuRefreshKind, MemoryRefreshKind, Networks, RefreshKind, System};

use super::isolated::Job;
use super::mounts::{self, Mount};
use crate::catalog::node::{Cpus, Disk, Machine, Memory, Nic, OperatingSystem};
use crate::protocol::{Because, Failure};

pub fn boot_id() -> Result<String, Failure> {
    Ok(std::fs::read_to_string("/proc/sys/kernel/random/boot_id").cannot("read the boot id")?.trim().into())
}

pub fn uptime_seconds() -> Result<u64, Failure> {
    let since_boot = nix::time::ClockId::CLOCK_BOOTTIME.now().cannot("read the uptime")?;
    Ok(since_boot.tv_sec().unsigned_abs())
}

pub fn hostname() -> Result<String, Failure> {
    Ok(nix::unistd::gethostname().cannot("read the host name")?.to_string_lossy().into_owned())
}

pub fn operating_system() -> OperatingSystem {
    OperatingSystem {
        id: System::distribution_id(),
        version: System::os_version().ok(),
        kernel: System::kernel_version().ok(),
        architecture: System::cpu_arch(),
    }
}

#[derive(Serialize, Deserialize)]
pub struct Describe;

impl Job for Describe {
    const NAME: &str = "describe-machine";
    type Output = Machine;

    fn action(&self) -> String {
        "describe the machine".into()
    }

    fn perform(self) -> Result<Machine, Failure> {
        let wanted = RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing());
        let system = System::new_with_specifics(wanted.with_memory(MemoryRefreshKind::nothing().with_ram()))
            .cannot(self.action())?;
        Ok(Machine {
            hostname: hostname()?,
            os: operating_system(),
            cpus: Cpus {
                model: system.cpus().first().map(|cpu| cpu.brand().to_owned()),
                cores: System::physical_core_count().ok(),
                threads: system.cpus().len(),
            },
            memory: Memory { total_bytes: system.total_memory(), available_bytes: system.available_memory() },
            disks: disks()?,
            nics: nics()?,
        })
    }
}

fn disks() -> Result<Vec<Disk>, Failure> {
    let in_memory_or_a_container =
        |mount: &Mount| ["tmpfs", "ramfs", "overlay"].contains(&&*mount.file_system);
    let mut disks: Vec<Disk> = Vec::new();
    for mount in mounts::Table::read()?.0 {
        let wanted =
            mount.is_local() && (!in_memory_or_a_container(&mount) || mount.point.parent().is_none());
        if wanted
            && disks.iter().all(|disk| disk.device != mount.source)
            && let Ok(usage) = statvfs(&mount.point)
        {
            disks.push(Disk {
                device: mount.source,
                mount_point: mount.point.to_string_lossy().into_owned(),
                file_system: mount.file_system,
                total_bytes: usage.blocks() * usage.fragment_size(),
                available_bytes: usage.blocks_available() * usage.fragment_size(),
            });
        }
    }
    Ok(disks)
}

fn nics() -> Result<Vec<Nic>, Failure> {
    let networks = Networks::new_with_refreshed_list().cannot("list the network interfaces")?;
    let describe = |(name, nic): (&std::ffi::OsString, &sysinfo::NetworkData)| {
        let mut addresses: Vec<_> = nic.ip_networks().iter().map(ToString::to_string).collect();
        addresses.sort();
        Nic {
            name: name.to_string_lossy().into_owned(),
            mac: nic.mac_address().to_string(),
            mtu: nic.mtu(),
            addresses,
        }
    };
    let mut nics: Vec<_> = networks.iter().map(describe).collect();
    nics.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(nics)
}
