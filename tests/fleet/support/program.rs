//! Starting programs so that none outlives its test.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU8, Ordering};

use super::{Value, assert_says, wait_until};

pub const CLI: &str = env!("CARGO_BIN_EXE_gpuaas");
pub const AGENT: &str = env!("CARGO_BIN_EXE_gpuaas-node-agent");
pub const CONTROLLER: &str = env!("CARGO_BIN_EXE_gpuaas-controller");

/// A command that sees none of this machine's settings, has no terminal, and dies with the calling thread.
pub fn program(path: &str) -> Command {
    let mut command = Command::new("setsid");
    command.args(["setpriv", "--pdeathsig", "KILL", path]).stdin(Stdio::null());
    command.env_clear().env("PATH", "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin");
    command.env("GPUAAS_SETTINGS_FILE", "/dev/null");
    command
}

/// A loopback address that no one else has, so that a restarted server always gets its port back.
pub fn own_address() -> SocketAddr {
    static NEXT: AtomicU8 = AtomicU8::new(1);
    let [.., high, low] = std::process::id().to_be_bytes();
    ([127, NEXT.fetch_add(1, Ordering::Relaxed), high, low], 17443).into()
}

#[derive(Debug)]
pub struct Ended {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

pub trait Finish {
    fn finish(&mut self) -> Ended;
}

impl Finish for Command {
    fn finish(&mut self) -> Ended {
        Daemon::start(self).wait()
    }
}

impl Ended {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "\n{}\n{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn complains(self, code: i32, complaint: &str) {
        assert_says(&self.exits(code).stderr, complaint);
    }

    pub fn rows(&self) -> Vec<Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).expect(line)).collect()
    }

    #[track_caller]
    pub fn row(&self) -> Value {
        let [row] = self.rows().try_into().unwrap_or_else(|_| panic!("wanted one object from {self:#?}"));
        row
    }
}

/// A running program. Dropping it sends SIGKILL, and shows its log if the test is failing.
pub struct Daemon {
    child: Child,
    logs: tempfile::TempDir,
}

impl Daemon {
    pub fn start(command: &mut Command) -> Self {
        let logs = tempfile::tempdir().unwrap();
        let log = |name| File::create(logs.path().join(name)).unwrap();
        Self { child: command.stdout(log("stdout")).stderr(log("stderr")).spawn().unwrap(), logs }
    }

    pub fn stdout(&self) -> String {
        read(&self.log("stdout"))
    }

    pub fn stderr(&self) -> String {
        read(&self.log("stderr"))
    }

    fn log(&self, name: &str) -> PathBuf {
        self.logs.path().join(name)
    }

    #[track_caller]
    pub fn wait_for_log(&self, part: &str) {
        wait_until(&format!("the log says {part:?}"), || self.stderr().contains(part));
    }

    pub fn wait(mut self) -> Ended {
        wait_until("the program ends", || self.child.try_wait().unwrap().is_some());
        Ended { code: self.child.wait().unwrap().code(), stdout: self.stdout(), stderr: self.stderr() }
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            let log = self.stderr();
            eprintln!(
                "--- process {}\n{}",
                self.child.id(),
                &log[log.floor_char_boundary(log.len().saturating_sub(3000))..]
            );
        }
    }
}

fn read(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap()).into()
}
