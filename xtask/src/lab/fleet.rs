//! Puts the product on a lab's machines, by the commands that an operator would type.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::{HUB, Lab, wait_for};
use crate::deb::Product;
use crate::process::Checked;

impl Lab {
    /// Starts a controller on the hub and `nodes` enrolled nodes, and waits until all are online.
    ///
    /// `packages` is a folder with the three packages at the crate's version.
    pub fn up(name: &str, nodes: usize, packages: &Path) -> Result<Self> {
        let lab = Self::bare(name, nodes)?;
        lab.start_controller(packages)?;
        for node in lab.nodes() {
            lab.install(&node, &Product::Agent.package_in(packages)?)?;
            lab.enroll(&node)?;
        }
        lab.nodes().iter().try_for_each(|node| lab.wait_online(node))?;
        Ok(lab)
    }

    /// Installs the controller and the CLI on the hub, and makes root their admin, with a signing key.
    pub fn start_controller(&self, packages: &Path) -> Result<()> {
        self.install(HUB, &Product::Controller.package_in(packages)?)?;
        self.install(HUB, &Product::Cli.package_in(packages)?)?;
        self.exec(HUB, ["gpuaas-controller", "init", "--address", "hub:7443"]).read()?;
        self.exec(HUB, ["systemctl", "start", "gpuaas-controller"]).read()?;
        self.ctl(["keygen"]).read().map(drop)
    }

    /// Installs a package from the host with the machine's dpkg, keeping edited conffiles.
    pub fn install(&self, machine: &str, package: &Path) -> Result<()> {
        const COPY: &str = "/var/tmp/lab-install.deb";
        self.copy_in(machine, package, COPY)?;
        self.exec(machine, ["dpkg", "--force-confdef", "--force-confold", "--install", COPY]).read()?;
        self.exec(machine, ["rm", COPY]).read().map(drop)
    }

    /// Enrolls a node that has the agent installed, with a token of its own.
    pub fn enroll(&self, node: &str) -> Result<()> {
        let token = self.ctl(["tokens", "create", "--uses", "1", "-o", "json"]).read()?;
        let token: Value = serde_json::from_str(&token).context("`tokens create` printed no JSON")?;
        let command = token["command"].as_str().context("`tokens create` printed no `command`")?;
        self.sh(node, command).map(drop)
    }

    /// Waits until the controller lists the node as online. A failure quotes the agent's log.
    pub fn wait_online(&self, node: &str) -> Result<()> {
        wait_for(&format!("{node} to be online"), || {
            let listing = self.ctl(["nodes", "list", "-o", "json"]).read()?;
            let rows = listing.lines().map(serde_json::from_str).collect::<Result<Vec<Value>, _>>()?;
            let is_online = rows.iter().any(|row| row["name"] == node && row["online"] == true);
            ensure!(is_online, "the controller lists:\n{listing}");
            Ok(())
        })
        .with_context(|| {
            let log = self.sh(node, "journalctl --unit=gpuaas-node-agent --lines=20");
            format!("the agent's log on {node}:\n{}", log.unwrap_or_else(|error| error.to_string()))
        })
    }
}
