//! An agent and its state folder.

use std::path::PathBuf;
use std::process::Command;

use jiff::Timestamp;

use super::program::Ended;
use super::{AGENT, Daemon, Finish, Sandbox, Value, program, text, wait_until};

pub struct Node {
    pub name: String,
    agent: Option<Daemon>,
    place: Place,
}

enum Place {
    Bare(tempfile::TempDir),
    Sandboxed(Sandbox),
}

impl Node {
    /// Runs on this machine itself, so it must be sent nothing that changes a host.
    pub fn bare(name: &str) -> Self {
        Self { name: name.into(), agent: None, place: Place::Bare(tempfile::tempdir().unwrap()) }
    }

    pub fn sandboxed(name: &str) -> Self {
        Self { name: name.into(), agent: None, place: Place::Sandboxed(Sandbox::new()) }
    }

    pub fn sandbox(&self) -> &Sandbox {
        let Place::Sandboxed(sandbox) = &self.place else { panic!("{} has no sandbox", self.name) };
        sandbox
    }

    pub fn state_file(&self, name: &str) -> PathBuf {
        match &self.place {
            Place::Bare(folder) => folder.path().join(name),
            Place::Sandboxed(sandbox) => sandbox.path("/var/lib/gpuaas/node-agent").join(name),
        }
    }

    pub fn command(&self, words: &str) -> Command {
        let mut command = match &self.place {
            Place::Bare(_) => program(AGENT),
            Place::Sandboxed(sandbox) => sandbox.command("gpuaas-node-agent"),
        };
        if let Place::Bare(folder) = &self.place {
            command.env("GPUAAS_STATE_DIR", folder.path());
        }
        command.args(words.split_whitespace());
        command
    }

    /// A command with the settings from `gpuaas tokens create -o json` in its environment.
    pub fn invited(&self, words: &str, token: &Value) -> Command {
        let mut command = self.command(words);
        command.env("GPUAAS_NODE_NAME", &self.name).envs([
            ("GPUAAS_CONTROLLER", text(&token["controller"])),
            ("GPUAAS_CA_SHA256", text(&token["ca_sha256"])),
            ("GPUAAS_ENROLLMENT_TOKEN", text(&token["token"])),
            ("GPUAAS_TASK_SIGNING_PUBKEYS", text(&token["task_signing_pubkeys"])),
        ]);
        command
    }

    pub fn enroll(&self, token: &Value) -> Ended {
        self.invited("enroll", token).finish()
    }

    #[track_caller]
    pub fn enrolled(self, token: &Value) -> Self {
        self.enroll(token).exits(0);
        self
    }

    pub fn start(&mut self, flags: &str) {
        self.agent = Some(Daemon::start(&mut self.command(&format!("run {flags}"))));
    }

    pub fn agent(&self) -> &Daemon {
        self.agent.as_ref().expect("the agent is running")
    }

    /// Sends SIGKILL, and returns once the agent is gone.
    pub fn kill(&mut self) {
        let agent = self.agent.take().expect("the agent is running");
        if let Place::Sandboxed(sandbox) = &self.place {
            // Our own child is nsenter, which ends when the agent does.
            sandbox.sh("kill -KILL $(pgrep --full --exact --oldest 'gpuaas-node-agent run.*')");
            agent.wait();
        }
    }

    /// Its TLS certificate and key, as stored.
    pub fn credential(&self) -> Value {
        let stored = std::fs::read(self.state_file("enrollment.json")).unwrap();
        serde_json::from_slice::<Value>(&stored).unwrap()["credential"].take()
    }

    pub fn certificate_expiry(&self) -> Timestamp {
        text(&self.status()["certificate_expires_at"]).parse().unwrap()
    }

    pub fn wait_for_certificate_to_expire(&self) {
        let expiry = self.certificate_expiry().as_second();
        wait_until("the certificate has expired", || Timestamp::now().as_second() > expiry);
    }

    pub fn status(&self) -> Value {
        self.command("status --json").finish().row()
    }
}
