//! Every process of a lab is in the lab's cgroup, which is how all of them are found and ended.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::wait_for;

/// A version 2 cgroup, which may not exist yet.
pub struct Cgroup(PathBuf);

impl Cgroup {
    /// The top of the hierarchy, on a unified or a hybrid host.
    pub fn root() -> Result<Self> {
        ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"]
            .into_iter()
            .find(|path| Path::new(path).join("cgroup.controllers").exists())
            .map(|path| Self(path.into()))
            .context("the lab needs cgroup v2, at /sys/fs/cgroup or /sys/fs/cgroup/unified")
    }

    pub fn of_lab(name: &str) -> Result<Self> {
        Ok(Self::root()?.child(&format!("gpuaas-lab-{name}")))
    }

    pub fn child(&self, name: &str) -> Self {
        Self(self.0.join(name))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn is_populated(&self) -> bool {
        fs::read_to_string(self.0.join("cgroup.events")).is_ok_and(|events| events.contains("populated 1"))
    }

    pub fn first_process(&self) -> Result<u32> {
        let members = fs::read_to_string(self.0.join("cgroup.procs"))?;
        Ok(members.lines().next().with_context(|| format!("{} is empty", self.0.display()))?.parse()?)
    }

    /// Creates the cgroup, and a command which starts its arguments there and returns at once.
    ///
    /// What it starts is in a session of its own, and has neither our environment nor our standard streams.
    pub fn launcher(&self) -> Result<Command> {
        fs::create_dir_all(&self.0).with_context(|| format!("cannot create {}", self.0.display()))?;
        let mut command = Command::new("sh");
        command
            .args(["-c", r#"echo $$ > "$0/cgroup.procs" && exec setsid --fork "$@""#])
            .arg(&self.0)
            .env_clear()
            .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin")
            .current_dir("/")
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        Ok(command)
    }

    /// Kills every process in and below the cgroup, and removes it.
    pub fn destroy(&self) -> Result<()> {
        wait_for(&format!("the end of {}", self.0.display()), || {
            if self.0.exists() {
                fs::write(self.0.join("cgroup.kill"), "1")?;
                ensure!(!self.is_populated(), "some of its processes are still alive");
                remove_tree(&self.0)?;
            }
            Ok(())
        })
    }
}

/// A cgroup's files cannot be unlinked; they go with its folder.
fn remove_tree(folder: &Path) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            remove_tree(&entry.path())?;
        }
    }
    fs::remove_dir(folder)
}
