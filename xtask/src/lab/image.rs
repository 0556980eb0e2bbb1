//! The Debian root file system that every machine of every lab starts from.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};

use crate::process::Checked;

const CACHE: &str = "/var/cache/gpuaas-lab";
const SUITE: &str = "trixie";
const PACKAGES: &str = "systemd systemd-sysv dbus dbus-user-session udev libpam-systemd \
    sudo openssh-server openssh-client libnss-extrausers cron iproute2 procps ca-certificates \
    curl python3 busybox-static tmux \
    docker.io docker-cli docker-compose docker-registry podman aardvark-dns crun iptables nftables";
const CUSTOMIZE: &str = include_str!("scripts/customize.sh");

/// The host's apt settings that decide whether its mirror can be used.
const INHERITED_APT_OPTIONS: [&str; 4] =
    ["Acquire::Check-Valid-Until", "Acquire::Check-Date", "Acquire::http::Proxy", "Acquire::https::Proxy"];

/// Returns the unpacked image, building it first (as root, in minutes) if its recipe is new.
///
/// Everyone shares the folder: use it as the lower layer of an overlay, and never write to it.
pub fn image() -> Result<PathBuf> {
    let recipe = Sha256::digest([SUITE, PACKAGES, CUSTOMIZE].join("\0"));
    let image = Path::new(CACHE).join(format!("{SUITE}-{}", hex::encode(&recipe[..8])));
    if !image.exists() {
        build_once(&image).with_context(|| format!("cannot build the lab's image in {CACHE}"))?;
    }
    Ok(image)
}

fn build_once(image: &Path) -> Result<()> {
    fs::create_dir_all(CACHE)?;
    let lock = File::create(Path::new(CACHE).join("lock"))?;
    lock.lock()?;
    if image.exists() {
        return Ok(());
    }

    eprintln!("Building the lab's image, which takes a few minutes, once");
    let unfinished = Path::new(CACHE).join("unfinished");
    if unfinished.exists() {
        fs::remove_dir_all(&unfinished)?;
    }
    // As its standard input the build holds the lock too, so one that outlives us is waited for.
    mmdebstrap(&unfinished)?.stdin(lock.try_clone()?).stdout(io::stderr()).run()?;
    Ok(fs::rename(unfinished, image)?)
}

fn mmdebstrap(target: &Path) -> Result<Command> {
    // In namespaces of its own, a killed build leaves no mount or daemon in the unfinished tree.
    let mut command = Command::new("unshare");
    command
        .args(["--mount", "--pid", "--mount-proc", "--kill-child"])
        .args(["mmdebstrap", "--mode=root", "--variant=apt", "--format=directory"])
        .arg("--keyring=/usr/share/keyrings/debian-archive-keyring.gpg")
        .arg(format!("--include={PACKAGES}"))
        .args(apt_options()?.lines().map(|option| format!("--aptopt={option}")))
        .arg(r#"--customize-hook=chroot "$1" sh -c "$CUSTOMIZE""#)
        .env("CUSTOMIZE", CUSTOMIZE)
        .arg(SUITE)
        .arg(target)
        .args(debian_mirror()?);
    Ok(command)
}

fn apt_options() -> Result<String> {
    Command::new("apt-config").args(["dump", "--no-empty"]).args(INHERITED_APT_OPTIONS).read()
}

/// The mirror that the host gets Debian from. Where there is none, mmdebstrap has a default.
fn debian_mirror() -> Result<Option<String>> {
    let mirrors =
        Command::new("apt-get").args(["indextargets", "--format", "$(REPO_URI)", "Label: Debian"]).read()?;
    Ok(mirrors.lines().next().map(str::to_owned))
}
