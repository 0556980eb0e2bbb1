//! One machine of a lab: a systemd-nspawn container on an overlay of the image.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::cgroup::Cgroup;
use super::network::{Slot, Switch, hosts_file};
use crate::process::Checked;

const SCRIPTS: [(&str, &str); 2] =
    [("power.sh", include_str!("scripts/power.sh")), ("boot.sh", include_str!("scripts/boot.sh"))];

pub struct Machine {
    pub slot: Slot,
    pub folder: PathBuf,
    pub cgroup: Cgroup,
}

impl Machine {
    /// Makes the machine's folder, with what sets it apart from the image.
    pub fn create(&self) -> Result<()> {
        fs::create_dir(&self.folder)?;
        // A machine stays on its image, even if the recipe changes while it exists.
        symlink(super::image()?, self.folder.join("image"))?;
        for (name, script) in SCRIPTS {
            fs::write(self.folder.join(name), script)?;
        }

        let machine_id = fs::read_to_string("/proc/sys/kernel/random/uuid")?.replace('-', "");
        let hostname = format!("{}\n", self.slot);
        let (upper, etc) = (self.folder.join("upper"), self.folder.join("upper/etc"));
        let folders = [upper, etc.clone(), etc.join("containers"), etc.join("default")];
        for folder in folders {
            fs::create_dir(&folder)?;
            // These become the machine's own, whatever our umask is.
            fs::set_permissions(folder, Permissions::from_mode(0o755))?;
        }
        let identity = [("machine-id", machine_id), ("hostname", hostname), ("hosts", hosts_file())];
        for (name, text) in identity.into_iter().chain(super::oci::client_settings()) {
            fs::write(etc.join(name), text)?;
            fs::set_permissions(etc.join(name), Permissions::from_mode(0o644))?;
        }
        Ok(())
    }

    pub fn power_on(&self, switch: &Switch) -> Result<()> {
        ensure!(!self.is_on(), "{} is already running", self.slot);
        let log = File::create(self.log())?;
        (self.cgroup.child("power").launcher()?)
            .args(["sh", "./power.sh"])
            .current_dir(&self.folder)
            .env("NAME", self.slot.to_string())
            .env("IMAGE", fs::read_link(self.folder.join("image"))?)
            .env("CGROUP", self.cgroup.path())
            .env("CGROUP_ROOT", Cgroup::root()?.path())
            .env("SWITCH_PID", switch.pid.to_string())
            .env("PLUG", self.slot.plug())
            .env("JACK", self.slot.jack())
            .env("MAC", self.slot.mac())
            .env("ADDRESS", format!("{}/24", self.slot.address()))
            .stdout(log.try_clone()?)
            .stderr(log)
            .run()
    }

    /// True also while it boots, and between two boots.
    pub fn is_on(&self) -> bool {
        self.cgroup.is_populated()
    }

    /// What the scripts and systemd-nspawn wrote.
    pub fn log(&self) -> PathBuf {
        self.folder.join("power.log")
    }
}
