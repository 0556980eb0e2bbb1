//! A fleet of one sandboxed node, for the tasks that change a host.

use super::{Fleet, Key, Node, PROVISION, Sandbox, Value, assert_has, json, text};

pub struct Site {
    pub node: Node,
    pub fleet: Fleet,
}

/// Parameters that provision a user with one key.
pub fn user(name: &str, id: u32) -> Value {
    json!({ "username_on_node": name, "uid": id, "gid": id, "ssh_public_keys": [Key::named(name).line()] })
}

impl Site {
    pub fn start() -> Self {
        Self::with_agent_flags("")
    }

    pub fn with_agent_flags(flags: &str) -> Self {
        Self::of(Fleet::start(), flags)
    }

    pub fn of(fleet: Fleet, agent_flags: &str) -> Self {
        let mut node = Node::sandboxed("gpu1").enrolled(&fleet.token(""));
        node.start(agent_flags);
        fleet.wait_for_presence(&node, true);
        Self { node, fleet }
    }

    /// With the account `ana`, whose uid and gid are 20001.
    pub fn with_ana() -> Self {
        let site = Self::start();
        site.change(PROVISION, user("ana", 20001));
        site
    }

    pub fn host(&self) -> &Sandbox {
        self.node.sandbox()
    }

    #[track_caller]
    pub fn run(&self, task_type: &str, params: Value) -> Value {
        self.fleet.run(task_type, params, "--node gpu1")
    }

    #[track_caller]
    pub fn detach(&self, task_type: &str, params: Value) -> Value {
        self.fleet.run(task_type, params, "--node gpu1 --detach")
    }

    /// Runs a task that must change something, then again to see that nothing is left. Gives the first report.
    #[track_caller]
    pub fn change(&self, task_type: &str, params: Value) -> Value {
        let report = self.run(task_type, params.clone());
        assert_has(&report, json!({ "status": "success", "changed": true }));
        let before = self.host().snapshot();
        assert_has(
            &self.run(task_type, params),
            json!({ "status": "success", "changed": false, "changes": [] }),
        );
        assert_eq!(self.host().snapshot(), before);
        report
    }

    /// Runs a task that must be rejected with this code and leave the host as it was. Gives the message.
    #[track_caller]
    pub fn refuses(&self, task_type: &str, params: Value, error: &str) -> String {
        let before = self.host().snapshot();
        let report = self.run(task_type, params);
        assert_has(&report, json!({ "status": "rejected", "error": error, "changed": false }));
        assert_eq!(self.host().snapshot(), before);
        text(&report["message"]).into()
    }

    /// Asserts the keys that ssh-keygen finds in a file, by the names that they were made from.
    #[track_caller]
    pub fn assert_keys(&self, path: &str, names: &[&str]) {
        let listed = self.host().sh(&format!("ssh-keygen -lf {path}"));
        let found: Vec<_> = listed.lines().map(|line| line.split(' ').nth(1).unwrap()).collect();
        let wanted: Vec<_> = names.iter().map(|name| Key::named(name).fingerprint()).collect();
        assert_eq!(found, wanted, "wanted {names:?} in\n{listed}");
    }
}
