//! A throwaway Debian host: private mount and PID namespaces over an overlay in memory.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use super::program::Ended;
use super::{AGENT, Finish, program, wait_until};

pub struct Sandbox {
    unshare: Child,
    _mount_point: tempfile::TempDir,
}

impl Sandbox {
    pub fn new() -> Self {
        let (mount_point, image) = (tempfile::tempdir().unwrap(), xtask::lab::image().unwrap());
        let mut command = program("unshare");
        command.args([
            "--mount",
            "--pid",
            "--ipc",
            "--kill-child",
            "sh",
            "-c",
            include_str!("sandbox.sh"),
            "init",
        ]);
        command.arg(mount_point.path()).arg(image).arg(AGENT);
        let mut unshare = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut greeting = String::new();
        BufReader::new(unshare.stdout.as_mut().unwrap()).read_line(&mut greeting).unwrap();
        let sandbox = Self { unshare, _mount_point: mount_point };
        assert_eq!(greeting, "ready\n", "the sandbox did not start");
        assert!(
            sandbox.has("/.sandbox") && sandbox.succeeds("test -e /.sandbox"),
            "this leads to the real host"
        );
        sandbox
    }

    pub fn command(&self, name: &str) -> Command {
        let (mut command, namespaces) = (program("nsenter"), format!("/proc/{}/ns", self.unshare.id()));
        let enter = [("mount", "mnt"), ("pid", "pid_for_children"), ("ipc", "ipc")];
        command.args(enter.map(|(flag, file)| format!("--{flag}={namespaces}/{file}"))).arg(name);
        command
    }

    /// Where a path in the sandbox is seen from outside.
    pub fn path(&self, path: &str) -> PathBuf {
        format!("/proc/{}/root{path}", self.unshare.id()).into()
    }

    pub fn try_sh(&self, script: &str) -> Ended {
        self.command("sh").args(["-ec", script]).finish()
    }

    /// Runs a script as root, and returns its output less the final newline.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.try_sh(script).exits(0).stdout.trim_end().into()
    }

    pub fn succeeds(&self, script: &str) -> bool {
        self.try_sh(script).code == Some(0)
    }

    #[track_caller]
    pub fn read(&self, path: &str) -> String {
        fs::read_to_string(self.path(path)).expect(path)
    }

    pub fn write(&self, path: &str, content: &str) {
        fs::write(self.path(path), content).expect(path);
    }

    pub fn has(&self, path: &str) -> bool {
        self.path(path).symlink_metadata().is_ok()
    }

    /// The names, owners, modes and contents of all that a user task could touch.
    pub fn snapshot(&self) -> String {
        self.sh("set -- /etc/passwd /etc/shadow /etc/group /etc/gshadow /etc/sudoers.d /home /root /mnt
                 find \"$@\" -printf '%p %U:%G %m\\n' -type f -exec md5sum {} \\;")
    }

    /// Puts a script ahead of a tool in the agent's PATH. In it, `$real` is the tool itself.
    pub fn wrap(&self, tool: &str, script: &str) {
        let path = format!("/usr/local/sbin/{tool}");
        self.write(&path, &format!("#!/bin/sh\nreal=/usr/sbin/{tool}\n{script}\n"));
        self.sh(&format!("chmod +x {path}"));
    }

    /// Wraps a tool in a script that may call `hold`, which returns only after [`Self::release`].
    pub fn hold(&self, tool: &str, script: &str) {
        self.write("/run/held", "");
        let hold = "hold() { echo >>/run/held; until [ -e /run/released ]; do sleep 0.2; done; }";
        self.wrap(tool, &format!("{hold}\n{script}"));
    }

    /// How many times `hold` has been called.
    pub fn holds(&self) -> usize {
        self.read("/run/held").len()
    }

    #[track_caller]
    pub fn wait_for_holds(&self, count: usize) {
        wait_until(&format!("the tool was held {count} times"), || self.holds() >= count);
    }

    pub fn release(&self) {
        self.write("/run/released", "");
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        let _ = self.unshare.kill();
        let _ = self.unshare.wait();
    }
}
