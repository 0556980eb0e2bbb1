//! Containers and Compose projects, on real engines and stand-in GPUs.

mod ledger;
mod project;
mod single;

use std::collections::BTreeMap;

use serde_json::{Value, json};
use xtask::Checked;
use xtask::lab::{REGISTRY_PASSWORD, REGISTRY_USER, STAND_INS};

use crate::support::{Fleet, Report, with};

const OPEN_IMAGE: &str = "hub:5000/server:1";
const PRIVATE_IMAGE: &str = "hub:5001/team/server:1";
/// With everything that an encoder could get wrong, around a part that is easy to search for.
const SECRET: &str = "a\"b'c $HOME ${x} #d \\n\n=tell-nobody-0451= é\\";
/// Serves what it sees, and prints its secret, as careless programs do.
const SERVER: &str = r#"trap 'exit 0' TERM; cd /tmp
    ls /dev | grep 'nvidia[0-9]' > gpus; printf %s "$NVIDIA_VISIBLE_DEVICES" > visible; printf %s "$TOKEN" > token
    httpd -p 80; printf 'serving with %s.\n' "$TOKEN"; sleep 3600 & wait"#;

/// One node with eight GPUs, and a server's image in both registries.
struct Node {
    fleet: Fleet,
    runtime: &'static str,
}

impl Node {
    fn up(purpose: &str, runtime: &'static str) -> Self {
        let fleet = Fleet::up(&format!("{purpose}-{runtime}"), 1);
        fleet.lab.start_registries().unwrap();
        fleet.lab.add_gpus("node1").unwrap();
        let config = json!({"Cmd": ["sh", "-c", SERVER], "Env": ["PATH=/bin", "NVIDIA_VISIBLE_DEVICES=all"]});
        for image in [OPEN_IMAGE, PRIVATE_IMAGE] {
            fleet.lab.publish(image, config.clone()).unwrap();
        }
        Self { fleet, runtime }
    }

    #[track_caller]
    fn run(&self, task: &str, params: Value) -> Report {
        self.fleet.run("node1", &format!("workload.{task}"), params)
    }

    /// The parameters of a launch of the open image, with `changes` over them.
    fn server(&self, name: &str, changes: Value) -> Value {
        with(&json!({"name": name, "image": OPEN_IMAGE, "runtime": self.runtime}), changes)
    }

    #[track_caller]
    fn launch(&self, name: &str, changes: Value) -> Report {
        self.run("oci_launch", self.server(name, changes))
    }

    #[track_caller]
    fn sh(&self, script: &str) -> String {
        self.fleet.sh("node1", script)
    }

    /// Runs the engine's own CLI.
    #[track_caller]
    fn engine(&self, arguments: &str) -> String {
        self.sh(&format!("{} {arguments}", self.runtime))
    }

    fn container_names(&self) -> String {
        self.engine("ps --all --format '{{.Names}}' | sort | xargs")
    }

    #[track_caller]
    fn fetch(&self, port: u16, file: &str) -> String {
        self.fleet
            .wait_until("hub", &format!("curl --silent --fail --max-time 10 http://node1:{port}/{file}"))
    }

    /// The indexes of the GPUs that the inventory shows as held, by their holders' names.
    fn holders(&self) -> Value {
        let inventory = self.fleet.run("node1", "node.inventory", json!({})).succeeded().output;
        let mut holders = BTreeMap::<_, Vec<_>>::new();
        for (index, gpu) in inventory["gpus"].as_array().unwrap().iter().enumerate() {
            gpu["holder"]["name"]
                .as_str()
                .into_iter()
                .for_each(|name| holders.entry(name).or_default().push(index));
        }
        json!(holders)
    }

    fn reboot(&self) {
        let boot_id = self.fleet.lab.boot_id("node1").unwrap();
        self.sh("systemd-run --quiet --no-block systemctl reboot");
        self.fleet.lab.wait_rebooted("node1", &boot_id).unwrap();
    }

    /// Keeps the arguments of every engine command that the agent runs, however briefly it lives.
    fn record_arguments(&self) {
        self.sh(r#"touch /var/log/arguments
            for program in docker podman; do
                printf '#!/bin/sh\necho "$*" >> /var/log/arguments\nexec /usr/bin/%s "$@"\n' $program > /usr/local/bin/$program
                chmod +x /usr/local/bin/$program
            done"#);
    }

    /// The search runs out here, so that it puts the secrets in no argv itself.
    fn assert_secrets_are_nowhere(&self) {
        let everything = "journalctl --all --output=export; cat /proc/[0-9]*/cmdline /var/log/arguments
            find /var/lib/gpuaas /run/gpuaas /etc/gpuaas /root -type f -exec cat {} +; true";
        for (machine, landmark) in [("hub", "workload."), ("node1", "CREATE TABLE tasks")] {
            let dump = self.fleet.lab.exec(machine, ["sh", "-c", everything]).read().unwrap();
            assert!(dump.contains(landmark) && dump.contains("MESSAGE="), "nothing was read on {machine}");
            for secret in ["tell-nobody", REGISTRY_PASSWORD] {
                assert!(!dump.contains(secret), "{machine} has {secret}");
            }
        }
    }
}

fn login() -> Value {
    json!({"username": REGISTRY_USER, "password": REGISTRY_PASSWORD})
}

fn uuids(indexes: &[usize]) -> Value {
    indexes.iter().map(|index| STAND_INS[*index].uuid()).collect()
}
