//! A lab's network: one switch, in a namespace with no way out.
//!
//! ```text
//! eth0 ── plug-N ─[ jack-N ]─ cable-N ── port-N ─[ switch ]
//! ```
//!
//! A machine gets a new `eth0` and plug at each boot. Its jack (a bridge) and its cable stay,
//! so that a cut link is still cut after a reboot.

use std::fmt::{self, Display};
use std::fs;
use std::net::Ipv4Addr;
use std::process::Command;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};

use super::cgroup::Cgroup;
use super::wait_for;
use crate::process::Checked;

/// A machine's place on the switch, which fixes its name and addresses. The hub has the first.
#[derive(Clone, Copy, PartialEq)]
pub struct Slot(u8);

impl Slot {
    pub const HUB: Self = Self(0);

    pub fn all() -> impl Iterator<Item = Self> {
        (0..100).map(Self)
    }

    pub fn address(self) -> Ipv4Addr {
        Ipv4Addr::new(10, 77, 0, 100 + self.0)
    }

    /// The same at every boot, so that its neighbours' ARP caches stay true.
    pub fn mac(self) -> String {
        format!("02:77:00:00:00:{:02x}", self.0)
    }

    pub fn plug(self) -> String {
        format!("plug-{self}")
    }

    pub fn jack(self) -> String {
        format!("jack-{self}")
    }
}

impl Display for Slot {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self::HUB => write!(f, "hub"),
            Self(number) => write!(f, "node{number}"),
        }
    }
}

impl FromStr for Slot {
    type Err = anyhow::Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::all()
            .find(|slot| slot.to_string() == name)
            .with_context(|| format!("`{name}` is not a machine's name: use hub, node1, node2…"))
    }
}

/// Names every slot, so that a machine added later is already known to the others.
pub fn hosts_file() -> String {
    let machines: String = Slot::all().map(|slot| format!("{} {slot}\n", slot.address())).collect();
    format!("127.0.0.1 localhost\n::1 localhost\n{machines}")
}

/// The switch's namespace has no name and no mount: it lasts as long as the one process in it.
pub struct Switch {
    pub pid: u32,
}

impl Switch {
    pub fn start(lab: &Cgroup) -> Result<()> {
        lab.child("switch").launcher()?.args(["unshare", "--net", "sleep", "infinity"]).run()?;
        wait_for("the lab's switch", || Self::of(lab))?.ip("link add switch up type bridge")
    }

    pub fn of(lab: &Cgroup) -> Result<Self> {
        let pid = lab.child("switch").first_process().context("the lab's switch is not running")?;
        let [its, ours] = [&pid.to_string(), "self"].map(|pid| fs::read_link(format!("/proc/{pid}/ns/net")));
        ensure!(its? != ours?, "the lab's switch has no network namespace yet");
        Ok(Self { pid })
    }

    pub fn wire(&self, slot: Slot) -> Result<()> {
        let jack = slot.jack();
        self.ip(&format!("link add {jack} up type bridge"))?;
        self.ip(&format!("link add cable-{slot} up master {jack} type veth peer name port-{slot}"))?;
        self.heal(slot)
    }

    /// Loses the machine's packets, with no sign on either side.
    pub fn cut(&self, slot: Slot) -> Result<()> {
        self.ip(&format!("link set port-{slot} nomaster"))
    }

    pub fn heal(&self, slot: Slot) -> Result<()> {
        self.ip(&format!("link set port-{slot} master switch up"))
    }

    /// Silences the machine until its next boot.
    pub fn unplug(&self, slot: Slot) -> Result<()> {
        self.ip(&format!("link set {} nomaster", slot.plug()))
    }

    fn ip(&self, line: &str) -> Result<()> {
        let pid = self.pid.to_string();
        Command::new("nsenter").args(["--target", &pid, "--net", "ip"]).args(line.split(' ')).read().map(drop)
    }
}
