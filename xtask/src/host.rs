//! What xtask needs of the machine that it runs on.

use std::os::unix::fs::MetadataExt;
use std::process::Command;
use std::{env, fs};

use anyhow::{Result, ensure};

use crate::process::Checked;

/// The Debian packages that build, check and boot ours.
const TOOLS: [&str; 9] = [
    "binutils",
    "debian-archive-keyring",
    "dpkg-dev",
    "gcc",
    "iproute2",
    "libc6-dev",
    "lintian",
    "mmdebstrap",
    "systemd-container",
];

pub fn is_root() -> bool {
    fs::metadata("/proc/self").is_ok_and(|process| process.uid() == 0)
}

pub fn is_ci() -> bool {
    env::var_os("CI").is_some_and(|value| value == "true")
}

/// Installs the tools that are missing. With none missing, it does not touch apt.
pub fn install_tools() -> Result<()> {
    let known = Command::new("dpkg-query").args(["-W", "-f=${Package} ${db:Status-Status}\n"]).read()?;
    let installed: Vec<_> = known.lines().filter_map(|line| line.strip_suffix(" installed")).collect();
    let missing: Vec<_> = TOOLS.into_iter().filter(|tool| !installed.contains(tool)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    ensure!(is_root(), "as root, install these first: {}", missing.join(" "));
    apt_get().arg("update").run()?;
    apt_get().args(["install", "--yes", "--no-install-recommends"]).args(missing).run()
}

fn apt_get() -> Command {
    let mut command = Command::new("apt-get");
    command.args(["--quiet", "--option=DPkg::Lock::Timeout=300"]).env("DEBIAN_FRONTEND", "noninteractive");
    command
}
