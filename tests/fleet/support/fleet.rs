//! A controller, and its first admin's CLI.

use std::fs;
use std::net::{SocketAddr, TcpStream};
use std::path::PathBuf;
use std::process::Command;

use super::program::{CONTROLLER, Ended};
use super::{CLI, Daemon, Finish, Node, Value, own_address, program, text, wait_until};

pub struct Fleet {
    controller: Option<Daemon>,
    serve_flags: &'static str,
    pub address: SocketAddr,
    folder: tempfile::TempDir,
}

impl Fleet {
    pub fn start() -> Self {
        Self::serving("")
    }

    pub fn serving(serve_flags: &'static str) -> Self {
        let (address, folder) = (own_address(), tempfile::tempdir().unwrap());
        let mut fleet = Self { controller: None, serve_flags, address, folder };
        fleet.controller(&format!("init --address {address}")).finish().exits(0);
        fleet.ok("keygen --name admin");
        fleet.start_controller();
        fleet
    }

    fn command(&self, path: &str, words: &str) -> Command {
        let mut command = program(path);
        command.args(words.split_whitespace()).current_dir(&self.folder);
        command
            .env("GPUAAS_CONFIG", self.path("config.toml"))
            .env("GPUAAS_DATA_DIR", self.path("controller"));
        command
    }

    pub fn controller(&self, words: &str) -> Command {
        self.command(CONTROLLER, words)
    }

    pub fn start_controller(&mut self) {
        let serve = format!("serve --listen {} {}", self.address, self.serve_flags);
        self.controller = Some(Daemon::start(&mut self.controller(&serve)));
        wait_until("the controller listens", || TcpStream::connect(self.address).is_ok());
    }

    pub fn kill_controller(&mut self) {
        self.controller = None;
    }

    /// In the folder that holds the config, which is also where commands run.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path(name), content).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn cli(&self, words: &str) -> Command {
        self.command(CLI, words)
    }

    pub fn json(&self, words: &str) -> Ended {
        self.cli(&format!("-o json {words}")).finish()
    }

    #[track_caller]
    pub fn ok(&self, words: &str) -> Vec<Value> {
        self.json(words).exits(0).rows()
    }

    #[track_caller]
    pub fn one(&self, words: &str) -> Value {
        self.json(words).exits(0).row()
    }

    /// `gpuaas run` on one node, with the parameters in a file. The exit code must agree with the report.
    #[track_caller]
    pub fn run(&self, task_type: &str, params: Value, flags: &str) -> Value {
        let file = tempfile::NamedTempFile::new_in(&self.folder).unwrap();
        fs::write(&file, params.to_string()).unwrap();
        let ended = self.json(&format!("run {task_type} -f {} {flags}", file.path().display()));
        let report = ended.row();
        ended.exits(i32::from(report["status"] != "success" && !flags.contains("--detach")));
        report
    }

    /// Waits for the end of a task that was reported earlier.
    #[track_caller]
    pub fn result_of(&self, report: &Value) -> Value {
        self.json(&format!("tasks watch {}", text(&report["task_id"]))).row()
    }

    /// How often the event feed says that the task ended.
    pub fn endings_of(&self, report: &Value) -> usize {
        self.ok("events").iter().filter(|event| event["task"]["task_id"] == report["task_id"]).count()
    }

    pub fn token(&self, flags: &str) -> Value {
        self.one(&format!("tokens create {flags}"))
    }

    /// A node with no sandbox that has enrolled, and whose agent is not running.
    pub fn offline_node(&self, name: &str) -> Node {
        Node::bare(name).enrolled(&self.token(""))
    }

    /// A node with no sandbox. Send it nothing that changes a host.
    pub fn online_node(&self, name: &str) -> Node {
        let mut node = self.offline_node(name);
        self.bring_online(&mut node);
        node
    }

    pub fn bring_online(&self, node: &mut Node) {
        node.start("");
        self.wait_for_presence(node, true);
    }

    pub fn take_offline(&self, node: &mut Node) {
        node.kill();
        self.wait_for_presence(node, false);
    }

    pub fn wait_for_presence(&self, node: &Node, online: bool) {
        let show = format!("nodes show {}", node.name);
        wait_until(&format!("{} has online={online}", node.name), || self.one(&show)["online"] == online);
    }
}
