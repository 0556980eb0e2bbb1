//! `gpuaas demo`, which runs on this machine itself and must leave it as it was.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use nix::sys::signal::{Signal, killpg};
use nix::unistd::{Pid, geteuid};

use crate::support::*;

/// Where one demo keeps its files. Its processes are known by having this in their environment.
struct Stage(tempfile::TempDir);

impl Stage {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::set_permissions(&folder, fs::Permissions::from_mode(0o1777)).unwrap();
        Self(folder)
    }

    fn run(&self, command: &mut Command) -> String {
        let before = accounts_of_this_machine();
        let shown = command.env("TMPDIR", self.0.path()).finish().exits(0).stdout;
        assert_eq!(accounts_of_this_machine(), before);
        shown
    }

    fn processes(&self) -> usize {
        let mark = format!("TMPDIR={}\0", self.0.path().display());
        let environments =
            fs::read_dir("/proc").unwrap().filter_map(|it| fs::read(it.ok()?.path().join("environ")).ok());
        environments.filter(|environment| String::from_utf8_lossy(environment).contains(&mark)).count()
    }

    fn assert_cleared(&self) {
        wait_until("the demo's processes are gone", || self.processes() == 0);
        assert_eq!(self.0.path().read_dir().unwrap().count(), 0);
    }
}

fn accounts_of_this_machine() -> String {
    let script = "cat /etc/passwd /etc/group /etc/sudoers.d/*; ls -A /etc/sudoers.d /home";
    program("sh").args(["-c", script]).finish().stdout
}

/// Stops a kept demo even if the test fails.
struct Group(Pid);

impl Drop for Group {
    fn drop(&mut self) {
        let _ = killpg(self.0, Signal::SIGTERM);
    }
}

#[test]
#[ignore = "needs root"]
fn as_root_it_makes_a_real_user_in_a_sandbox() {
    let stage = Stage::new();
    let shown = stage.run(program(CLI).arg("demo"));
    for part in [
        "+ create user ana",
        ":/bin/bash",
        "@new-laptop",
        "rejected (bad_signature)",
        "/etc/passwd has no ana",
    ] {
        assert_says(&shown, part);
    }
    stage.assert_cleared();
}

#[test]
fn without_root_it_makes_dry_runs_and_says_so() {
    // The build folder may be closed to other users.
    let (stage, copy) = (Stage::new(), Stage::new());
    let cli = format!("{}/gpuaas", copy.0.path().display());
    program("install").args([CLI, &cli]).finish().exits(0);
    let mut command = program("setpriv");
    if geteuid().is_root() {
        command.args(["--reuid=65534", "--regid=65534", "--clear-groups", "--pdeathsig=KILL"]);
    }
    let shown = stage.run(command.args([&cli, "demo"]).current_dir("/"));
    for part in ["DRY RUN", "would create user ana", "rejected (bad_signature)"] {
        assert_says(&shown, part);
    }
    stage.assert_cleared();
}

#[test]
#[ignore = "needs root"]
fn a_kept_demo_can_be_used_and_stopped_as_it_says() {
    let stage = Stage::new();
    let shown = stage.run(program(CLI).args(["demo", "--keep"]));
    let line = |start: &str| shown.lines().find_map(|line| line.trim().strip_prefix(start)).expect(start);
    let (leader, tidy) = line("kill -TERM -").split_once("; ").unwrap();
    let group = Group(Pid::from_raw(leader.parse().unwrap()));

    let run = |words: &[&str]| {
        let mut cli = program(CLI);
        cli.env("GPUAAS_CONFIG", line("export GPUAAS_CONFIG=")).args(["run", "--all", "-o", "json"]);
        cli.args(words).finish().row()
    };
    assert_eq!(run(&["node.inventory"])["status"], "success");
    assert_eq!(run(&[TRUST, &format!("add.key={}", Key::named("wider").line())])["error"], "out_of_scope");
    assert_ne!(stage.processes(), 0);

    drop(group);
    wait_until("the demo's processes are gone", || stage.processes() == 0);
    program("sh").args(["-c", tidy]).finish().exits(0);
    stage.assert_cleared();
}
