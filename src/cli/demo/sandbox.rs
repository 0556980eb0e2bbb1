//! A throwaway view of this machine, in which the real useradd can run and change nothing.
//!
//! Every write lands in an overlay that lives in memory, and no process outside can be seen or signalled.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Context;
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, unshare};
use nix::sys::wait::{WaitStatus, wait};
use nix::unistd::{chdir, pivot_root};

use super::{AGENT, TIED, part};

pub const OUTER: &str = "gpuaas-demo-sandbox";
pub const INIT: &str = "gpuaas-demo-init";

/// Takes an empty folder to build on, then the agent's arguments.
pub fn outer() -> anyhow::Result<ExitCode> {
    unshare(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWPID | CloneFlags::CLONE_NEWIPC)
        .context("cannot make namespaces")?;
    mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE, None::<&str>)?;
    let status = part(INIT).args(std::env::args_os().skip(1)).env(TIED, "1").status()?;
    Ok(if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Process 1 of the sandbox. When it ends, the kernel ends all that is inside.
pub fn init() -> anyhow::Result<ExitCode> {
    anyhow::ensure!(std::process::id() == 1, "{INIT} is started by the demo");
    let mut arguments = std::env::args_os().skip(1);
    enter(&PathBuf::from(arguments.next().context("no folder was given")?))?;
    let agent = part(AGENT).args(arguments).spawn()?.id();
    loop {
        match wait()? {
            WaitStatus::Exited(pid, 0) if pid.as_raw().cast_unsigned() == agent => {
                return Ok(ExitCode::SUCCESS);
            }
            ended if ended.pid().is_some_and(|pid| pid.as_raw().cast_unsigned() == agent) => {
                return Ok(ExitCode::FAILURE);
            }
            _orphan => {}
        }
    }
}

fn enter(scratch: &Path) -> anyhow::Result<()> {
    attach("tmpfs", scratch, "mode=700")?;
    chdir(scratch)?;
    let root = Path::new("root");
    // An overlay shows one file system, so those that the tools need are laid one by one.
    for (layer, folder) in ["/", "/usr", "/etc", "/var"].into_iter().enumerate() {
        if layer == 0 || fs::metadata(folder)?.dev() != fs::metadata("/")?.dev() {
            [format!("upper{layer}"), format!("work{layer}")].iter().try_for_each(fs::create_dir)?;
            attach(
                "overlay",
                &root.join(&folder[1..]),
                &format!("lowerdir={folder},upperdir=upper{layer},workdir=work{layer}"),
            )?;
        }
    }
    // A fresh /run also hides the machine's systemd.
    for (folder, mode) in
        [("run", 755), ("dev", 755), ("home", 755), ("tmp", 1777), ("var/tmp", 1777), ("var/lib/gpuaas", 700)]
    {
        attach("tmpfs", &root.join(folder), &format!("mode={mode}"))?;
    }
    for device in ["null", "zero", "random", "urandom"] {
        let target = root.join("dev").join(device);
        fs::File::create(&target)?;
        mount(Some(&Path::new("/dev").join(device)), &target, None::<&str>, MsFlags::MS_BIND, None::<&str>)?;
    }
    symlink("/proc/self/fd", root.join("dev/fd"))?;
    fs::create_dir(root.join("run/sshd"))?;
    attach("proc", &root.join("proc"), "")?;
    mount(Some("sysfs"), &root.join("sys"), Some("sysfs"), MsFlags::MS_RDONLY, None::<&str>)
        .context("cannot mount sysfs")?;

    chdir(root)?;
    pivot_root(".", ".").context("cannot change the root")?;
    umount2(".", MntFlags::MNT_DETACH)?;
    Ok(chdir("/")?)
}

fn attach(kind: &str, target: &Path, options: &str) -> anyhow::Result<()> {
    fs::create_dir_all(target)?;
    mount(Some(kind), target, Some(kind), MsFlags::empty(), Some(options))
        .with_context(|| format!("cannot mount {kind}"))
}
