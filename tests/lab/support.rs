//! A lab with the product on it, driven through the CLI.

use std::io::{Seek, Write};

use serde::Deserialize;
use serde_json::Value;
use xtask::deb::TestPackages;
use xtask::lab::{Lab, unique_name, wait_for};

pub struct Fleet {
    pub lab: Lab,
    pub packages: TestPackages,
}

/// The parameters, with `changes` over them.
pub fn with(params: &Value, changes: Value) -> Value {
    let mut params = params.clone();
    params.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    params
}

/// What `gpuaas run -o json` prints for one node.
#[derive(Debug, Deserialize)]
pub struct Report {
    pub task_id: String,
    pub status: String,
    pub error: Option<String>,
    pub message: String,
    pub retryable: bool,
    pub changed: bool,
    pub changes: Vec<String>,
    pub warnings: Vec<String>,
    pub output: Value,
}

impl Report {
    #[track_caller]
    pub fn succeeded(self) -> Self {
        assert_eq!(self.status, "success", "{self:#?}");
        self
    }

    #[track_caller]
    pub fn unchanged(self) -> Self {
        assert!(!self.changed && self.changes.is_empty(), "{self:#?}");
        self
    }

    #[track_caller]
    pub fn ended_as(self, error: &str, message_part: &str) -> Self {
        assert!(self.error.as_deref() == Some(error) && self.message.contains(message_part), "{self:#?}");
        self
    }
}

impl Fleet {
    pub fn up(purpose: &str, nodes: usize) -> Self {
        let packages = TestPackages::find().unwrap();
        Self { lab: Lab::up(&unique_name(purpose), nodes, &packages.folder).unwrap(), packages }
    }

    /// Runs a task to its end, however it ends.
    #[track_caller]
    pub fn run(&self, node: &str, task_type: &str, params: Value) -> Report {
        self.finish(&self.start(node, task_type, params))
    }

    /// Submits a task and returns its id.
    #[track_caller]
    pub fn start(&self, node: &str, task_type: &str, params: Value) -> String {
        self.run_with(node, task_type, params, &["--detach"]).task_id
    }

    #[track_caller]
    pub fn finish(&self, task_id: &str) -> Report {
        self.report(&["tasks", "watch", task_id], "")
    }

    /// The parameters go by standard input, so that a secret is in no argv.
    #[track_caller]
    pub fn run_with(&self, node: &str, task_type: &str, params: Value, flags: &[&str]) -> Report {
        self.report(
            &[&["run", task_type, "--file", "-", "--node", node], flags].concat(),
            &params.to_string(),
        )
    }

    #[track_caller]
    fn report(&self, args: &[&str], input: &str) -> Report {
        let mut stdin = tempfile::tempfile().unwrap();
        stdin.write_all(input.as_bytes()).and_then(|()| stdin.rewind()).unwrap();
        let mut command = self.lab.exec("hub", [&["timeout", "400", "gpuaas", "-o", "json"], args].concat());
        let output = command.stdin(stdin).output().unwrap();
        serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("gpuaas {args:?} gave {output:?}"))
    }

    /// Runs a script that must succeed.
    #[track_caller]
    pub fn sh(&self, machine: &str, script: &str) -> String {
        self.lab.sh(machine, script).unwrap()
    }

    pub fn holds(&self, machine: &str, condition: &str) -> bool {
        self.lab.sh(machine, condition).is_ok()
    }

    #[track_caller]
    pub fn wait_until(&self, machine: &str, condition: &str) -> String {
        wait_for(condition, || self.lab.sh(machine, condition)).unwrap()
    }
}
