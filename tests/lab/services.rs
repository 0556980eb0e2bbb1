//! Environment files and services under the real systemd.

use serde_json::{Value, json};

use crate::support::{Fleet, Report};

const INSTALL: &str = "runtime.install_service_unit";
const WRITE_ENV: &str = "runtime.write_env_file";

fn control(fleet: &Fleet, name: &str, action: &str) -> Report {
    fleet.run("node1", "runtime.service_control", json!({"name": name, "action": action}))
}

/// A process's `cmdline` or `environ`.
fn strings(fleet: &Fleet, pid: &Value, file: &str) -> Vec<String> {
    fleet.sh("node1", &format!("cat /proc/{pid}/{file}")).split_terminator('\0').map(String::from).collect()
}

fn reloads(fleet: &Fleet) -> String {
    fleet.sh("node1", "journalctl --sync; journalctl _PID=1 --grep 'Reloading finished' --quiet | wc -l")
}

#[test]
#[ignore = "needs root"]
fn values_arrive_exactly_and_only_a_change_disturbs_a_service() {
    let fleet = Fleet::up("services", 1);
    let secret = "s3cr3t \"$HOME\" \\n é";
    let env = json!({"MODE": "fast", "EMPTY": "", "ODD": " a\\\n'b'\r\n`id` #c\t%h\\", "PORT": 8000});
    let file = json!({"name": "app", "env": env, "secret_env": {"TOKEN": secret}, "owner": "nobody"});
    fleet.run("node1", WRITE_ENV, file.clone()).succeeded();
    fleet.run("node1", WRITE_ENV, file).succeeded().unchanged();
    assert_eq!(fleet.sh("node1", "stat -c '%a %U' /etc/gpuaas/env/app.env"), "600 nobody");

    fleet.sh("node1", "mkdir '/srv/50% a'; ln -s /usr/bin/python3 '/srv/50% a/$py'");
    let command = [
        "/srv/50% a/$py",
        "-c",
        "import time\ntime.sleep(9999)",
        "50%h",
        "$HOME",
        "${MODE}",
        "a b",
        ";",
        "",
        "\\\"'é",
    ];
    let mut unit = json!({
        "name": "app", "user": "nobody", "command": command, "env_files": "app", "description": "100%i",
        "working_directory": "/srv/50% a", "requires_mounts": "/srv/50% a",
    });
    let planned = fleet.run_with("node1", INSTALL, unit.clone(), &["--dry-run"]).succeeded();
    assert!(!fleet.holds("node1", "systemctl cat gpuaas-svc-app"));
    let installed = fleet.run("node1", INSTALL, unit.clone()).succeeded();
    assert_eq!(installed.changes, planned.changes);

    let pid = &installed.output["main_pid"];
    assert_eq!(strings(&fleet, pid, "cmdline"), command);
    let environment = strings(&fleet, pid, "environ");
    for variable in [
        "MODE=fast",
        "EMPTY=",
        "PORT=8000",
        &format!("ODD={}", env["ODD"].as_str().unwrap()),
        &format!("TOKEN={secret}"),
    ] {
        assert!(environment.iter().any(|found| found == variable), "{variable:?} is not in {environment:?}");
    }
    assert_eq!(fleet.sh("node1", &format!("readlink /proc/{pid}/cwd")), "/srv/50% a");
    assert_eq!(fleet.sh("node1", "systemctl show --value -p Description gpuaas-svc-app"), "100%i");
    for (machine, places) in [("hub", "/var/lib/gpuaas"), ("node1", "/var/lib/gpuaas /etc/systemd")] {
        assert!(
            !fleet.holds(machine, &format!("grep -rq s3cr3t {places} || journalctl --all | grep -q s3cr3t")),
            "{machine}"
        );
    }

    let as_root = json!({"name": "other", "user": "root", "command": "true", "env_files": "app"});
    fleet.run("node1", INSTALL, as_root).ended_as("conflict", "nobody would own");
    fleet
        .run("node1", WRITE_ENV, json!({"name": "app", "owner": "daemon"}))
        .ended_as("conflict", "reads as nobody");

    let before = reloads(&fleet);
    assert_eq!(fleet.run("node1", INSTALL, unit.clone()).succeeded().unchanged().output["main_pid"], *pid);
    assert_eq!(reloads(&fleet), before);
    unit["command"] = json!(["sleep", "9999"]);
    let replaced = fleet.run("node1", INSTALL, unit).succeeded();
    assert_eq!(strings(&fleet, &replaced.output["main_pid"], "cmdline"), ["sleep", "9999"]);
    assert_ne!(reloads(&fleet), before);

    for (action, state, enabled) in
        [("stop", "inactive", true), ("start", "active", true), ("disable", "active", false)]
    {
        assert!(control(&fleet, "app", action).succeeded().changed);
        let status = control(&fleet, "app", action).succeeded().unchanged().output;
        assert_eq!((&status["active_state"], &status["enabled"]), (&json!(state), &json!(enabled)));
        assert_eq!(fleet.sh("node1", "systemctl is-active gpuaas-svc-app || true"), state);
    }
    let running = control(&fleet, "app", "status").succeeded().output["main_pid"].clone();
    assert_ne!(control(&fleet, "app", "restart").succeeded().output["main_pid"], running);

    let absent = json!({"name": "app", "desired_state": "absent"});
    fleet.run("node1", WRITE_ENV, absent.clone()).ended_as("conflict", "the service app reads");
    for task_type in [INSTALL, WRITE_ENV] {
        assert!(fleet.run("node1", task_type, absent.clone()).succeeded().changed);
        fleet.run("node1", task_type, absent.clone()).succeeded().unchanged();
    }
    assert_eq!(
        fleet.sh("node1", "find /etc -name 'gpuaas-svc-*' -o -name app.env; pgrep -u nobody || true"),
        ""
    );
}

#[test]
#[ignore = "needs root"]
fn a_failing_service_explains_itself_and_a_cut_install_is_repaired() {
    let fleet = Fleet::up("failing", 1);
    let script = "test \"$READY\" = yes || { echo 'error: READY is not set' >&2; exit 3; }; echo serving; exec sleep 9999";
    let mut unit =
        json!({"name": "app", "user": "root", "command": ["sh", "-c", script], "env_files": ["app"]});
    fleet.run("node1", INSTALL, unit.clone()).ended_as("not_found", "no environment file app");
    fleet.run("node1", WRITE_ENV, json!({"name": "app"})).succeeded();

    let failed =
        fleet.run("node1", INSTALL, unit.clone()).ended_as("command_failed", "error: READY is not set");
    assert!(failed.output["log_tail"].to_string().contains("status=3"), "{failed:?}");
    let missing = json!({"name": "missing", "user": "root", "command": "/no/such/program"});
    fleet.run("node1", INSTALL, missing).ended_as("command_failed", "/no/such/program");

    // A long window, so that the limit is still in force however slow this machine is.
    fleet.sh("node1", "mkdir /run/systemd/system/gpuaas-svc-app.service.d; \
        printf '[Unit]\\nStartLimitIntervalSec=1h\\n' > /run/systemd/system/gpuaas-svc-app.service.d/limit.conf; \
        systemctl daemon-reload; for i in 1 2 3 4 5 6 7; do systemctl restart gpuaas-svc-app || true; done");
    fleet.run("node1", WRITE_ENV, json!({"name": "app", "env": {"READY": "yes"}})).succeeded();
    assert!(!fleet.holds("node1", "systemctl start gpuaas-svc-app"), "the rate limit was not reached");
    control(&fleet, "app", "start").succeeded();
    assert!(control(&fleet, "app", "logs").succeeded().output["logs"].to_string().contains("serving"));

    // A generator runs as systemd reloads, so this kills the agent after it wrote the unit and before it restarts the service.
    fleet.sh("node1", "mkdir -p /run/systemd/system-generators; cd /run/systemd/system-generators; \
        printf '#!/bin/sh\\nrm $0; pkill -KILL -fx \"/usr/bin/gpuaas-node-agent run\"\\n' > crash; chmod +x crash");
    unit["command"] = json!(["sleep", "8888"]);
    let repaired = fleet.run("node1", INSTALL, unit).succeeded();
    assert_eq!(fleet.sh("node1", "systemctl show --value -p NRestarts gpuaas-node-agent"), "1");
    assert_eq!(
        repaired.changes,
        ["write gpuaas-svc-app.service", "reload systemd", "restart gpuaas-svc-app.service"]
    );
    assert_eq!(strings(&fleet, &repaired.output["main_pid"], "cmdline"), ["sleep", "8888"]);

    // A start that waits for the network leaves the unit inactive, and must still be stopped.
    fleet.sh("node1", "systemctl stop gpuaas-svc-app network-online.target; \
        systemd-run --no-block --unit=slow-network -p Type=oneshot -p Before=network-online.target sleep 9999; \
        systemctl start --no-block gpuaas-svc-app; systemctl list-jobs | grep gpuaas-svc-app");
    assert!(control(&fleet, "app", "stop").succeeded().changed);
    assert!(!fleet.holds("node1", "systemctl list-jobs | grep gpuaas-svc-app"));

    fleet.sh("node1", "echo '[Service]' > /etc/systemd/system/gpuaas-svc-theirs.service");
    fleet
        .run("node1", INSTALL, json!({"name": "theirs", "desired_state": "absent"}))
        .ended_as("not_managed", "did not install");
    control(&fleet, "ssh", "stop").ended_as("not_found", "no service ssh");
}
