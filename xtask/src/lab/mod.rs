//! Real Debian hosts on one machine, each with systemd and sshd. See `docs/lab.md`.

mod cgroup;
mod fleet;
mod gpus;
mod image;
mod leftovers;
mod machine;
mod network;
mod oci;
mod registry;
mod wait;

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;

use anyhow::{Context, Result, ensure};

use self::cgroup::Cgroup;
pub use self::gpus::{STAND_INS, StandIn};
pub use self::image::image;
pub use self::leftovers::leftovers;
use self::machine::Machine;
use self::network::{Slot, Switch};
pub use self::oci::{OPEN_REGISTRY, PRIVATE_REGISTRY, REGISTRY_PASSWORD, REGISTRY_USER};
use self::registry::Claim;
pub use self::registry::{down, sweep};
pub use self::wait::wait_for;
use crate::process::Checked;

/// The machine that runs the controller, the CLI and a web server.
pub const HUB: &str = "hub";

/// A lab name for a test, which the same test in another process does not share.
pub fn unique_name(purpose: &str) -> String {
    format!("{purpose}-{}", std::process::id())
}

/// The machines `hub`, `node1`, `node2`… on a network of their own.
///
/// Dropping a lab that this value started removes it, unless it was [kept](Lab::keep).
pub struct Lab {
    name: String,
    folder: PathBuf,
    cgroup: Cgroup,
    claim: Option<Claim>,
}

impl Lab {
    /// Boots a hub and `nodes` nodes, with nothing of the product on them.
    pub fn bare(name: &str, nodes: usize) -> Result<Self> {
        let most = Slot::all().count() - 1;
        ensure!(nodes <= most, "a lab has room for {most} nodes");
        let mut lab = Self::named(name)?;
        lab.claim = Some(Claim::new(name)?);
        fs::write(lab.folder.join("enter.sh"), include_str!("scripts/enter.sh"))?;
        Switch::start(&lab.cgroup)?;
        let machines = (0..=nodes).map(|_| lab.add_machine()).collect::<Result<Vec<_>>>()?;
        machines.iter().try_for_each(|machine| lab.wait_booted(machine))?;
        Ok(lab)
    }

    /// A handle on a lab that is up. Dropping it leaves the lab alone.
    pub fn open(name: &str) -> Result<Self> {
        let lab = Self::named(name)?;
        let exists = lab.folder.try_exists().context("the lab needs root")?;
        ensure!(exists, "the lab `{name}` is not up; `cargo xtask lab up` starts it");
        Ok(lab)
    }

    fn named(name: &str) -> Result<Self> {
        let folder = registry::folder(name)?;
        Ok(Self { name: name.to_owned(), folder, cgroup: Cgroup::of_lab(name)?, claim: None })
    }

    /// Leaves the lab running until someone calls [`down`].
    pub fn keep(mut self) -> Result<()> {
        self.claim.as_ref().map_or(Ok(()), Claim::keep)?;
        self.claim = None;
        Ok(())
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// The name of every machine but the hub, running or not.
    pub fn nodes(&self) -> Vec<String> {
        let names = Slot::all().filter(|slot| *slot != Slot::HUB).map(|slot| slot.to_string());
        names.filter(|name| self.folder.join(name).exists()).collect()
    }

    /// Boots one more node, with nothing of the product on it, and returns its name.
    pub fn add_bare_node(&self) -> Result<String> {
        let node = self.add_machine()?;
        self.wait_booted(&node)?;
        Ok(node)
    }

    /// A command that runs `argv` as root on a machine, in a clean environment.
    ///
    /// Arguments, standard streams and exit status pass through. It exits 125 if the machine is off.
    pub fn exec(&self, machine: &str, argv: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Command {
        let mut command = Command::new("sh");
        command.arg(self.folder.join("enter.sh")).arg(self.cgroup.child(machine).path()).args(argv);
        command
    }

    /// A command that runs the CLI as admin on the hub.
    pub fn ctl(&self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Command {
        let mut command = self.exec(HUB, ["gpuaas"]);
        command.args(args);
        command
    }

    /// Runs a shell script that must succeed, and returns its output less the final newlines.
    pub fn sh(&self, machine: &str, script: &str) -> Result<String> {
        self.exec(machine, ["sh", "-ec", script]).read()
    }

    /// Copies one file from the host with its mode, making the folders above `to`.
    pub fn copy_in(&self, machine: &str, from: impl AsRef<Path>, to: &str) -> Result<()> {
        let from = from.as_ref();
        let file = File::open(from).with_context(|| format!("cannot read {}", from.display()))?;
        let mode = format!("--mode={:o}", file.metadata()?.permissions().mode() & 0o777);
        self.exec(machine, ["install", "-DT", &mode, "/dev/stdin", to]).stdin(file).read().map(drop)
    }

    /// Silently loses every packet to and from a machine, across reboots, until it is healed.
    pub fn cut(&self, machine: &str) -> Result<()> {
        self.switch()?.cut(self.machine(machine)?.slot)
    }

    pub fn heal(&self, machine: &str) -> Result<()> {
        self.switch()?.heal(self.machine(machine)?.slot)
    }

    /// Ends all of a machine's processes at once, as a power loss does. Its peers are told nothing.
    pub fn kill(&self, machine: &str) -> Result<()> {
        let machine = self.machine(machine)?;
        // Or the kernel would close its connections for it. Between two boots there is no plug to pull.
        self.switch()?.unplug(machine.slot).ok();
        machine.cgroup.destroy()
    }

    /// Starts a machine that was killed or has powered off, and waits until it has booted.
    pub fn boot(&self, machine: &str) -> Result<()> {
        self.machine(machine)?.power_on(&self.switch()?)?;
        self.wait_booted(machine)
    }

    /// Waits until a machine's systemd has started everything. Fails at once if the machine is off.
    pub fn wait_booted(&self, name: &str) -> Result<()> {
        let machine = self.machine(name)?;
        let is_on = wait_for(&format!("{name} to boot"), || {
            if !machine.is_on() {
                return Ok(false);
            }
            // "degraded" counts: a failed unit may be what the test is about.
            let state = self.sh(name, "systemctl is-system-running || true")?;
            ensure!(["running", "degraded"].contains(&state.as_str()), "systemd is {state}");
            Ok(true)
        })?;
        ensure!(is_on, "{name} is off\n{}", fs::read_to_string(machine.log())?);
        Ok(())
    }

    pub fn boot_id(&self, machine: &str) -> Result<String> {
        self.sh(machine, "cat /proc/sys/kernel/random/boot_id")
    }

    /// Waits until a machine has finished a boot other than the one with `old_boot_id`.
    pub fn wait_rebooted(&self, machine: &str, old_boot_id: &str) -> Result<()> {
        wait_for(&format!("{machine} to reboot"), || {
            ensure!(self.boot_id(machine)? != old_boot_id, "its boot id is the same");
            Ok(())
        })?;
        self.wait_booted(machine)
    }

    fn add_machine(&self) -> Result<String> {
        let machine = Slot::all()
            .map(|slot| self.machine_in(slot))
            .find(|machine| !machine.folder.exists())
            .context("the lab is full")?;
        let switch = self.switch()?;
        machine.create()?;
        switch.wire(machine.slot)?;
        machine.power_on(&switch)?;
        Ok(machine.slot.to_string())
    }

    fn machine(&self, name: &str) -> Result<Machine> {
        let machine = self.machine_in(name.parse()?);
        ensure!(machine.folder.exists(), "the lab `{}` has no {name}", self.name);
        Ok(machine)
    }

    fn machine_in(&self, slot: Slot) -> Machine {
        let name = slot.to_string();
        Machine { slot, folder: self.folder.join(&name), cgroup: self.cgroup.child(&name) }
    }

    fn switch(&self) -> Result<Switch> {
        Switch::of(&self.cgroup)
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        match self.claim.take().map(Claim::remove) {
            // A second panic would abort, and hide the first.
            Some(Err(error)) if thread::panicking() => eprintln!("cannot remove a lab: {error:#}"),
            Some(Err(error)) => panic!("cannot remove a lab: {error:#}"),
            _ => {}
        }
    }
}
