//! Draining, rebooting, diagnosing and uninstalling.

use serde_json::{Value, json};

use crate::support::Fleet;

const INSTALL: &str = "runtime.install_service_unit";

fn service(name: &str) -> Value {
    json!({"name": name, "user": "nobody", "command": ["sleep", "9999"]})
}

#[test]
#[ignore = "needs root"]
fn a_reboot_happens_once_and_a_drain_outlasts_it() {
    let fleet = Fleet::up("reboot", 1);
    fleet.run("node1", INSTALL, service("old")).succeeded();
    let drained = fleet.run("node1", "node.drain", json!({"reason": "new fans"})).succeeded();
    assert_eq!(
        (&drained.output["drained"], &drained.output["running"]),
        (&json!(true), &json!(["service old"]))
    );
    fleet.run("node1", "node.drain", json!({})).succeeded().unchanged();
    let busy = fleet.run("node1", "node.reboot", json!({})).ended_as("busy", "service old");
    assert!(busy.retryable && busy.status == "rejected");

    let first_boot = fleet.lab.boot_id("node1").unwrap();
    fleet.sh(
        "node1",
        "printf '[Unit]\\nDefaultDependencies=no\\nBefore=shutdown.target\\n[Service]\\nType=oneshot\\n\
        ExecStart=sh -c \"echo >> /root/shutdowns\"\\n[Install]\\nWantedBy=shutdown.target\\n' \
        > /etc/systemd/system/count.service; systemctl enable count",
    );
    let rebooted = fleet.run("node1", "node.reboot", json!({"force": true})).succeeded();
    let second_boot = fleet.lab.boot_id("node1").unwrap();
    assert_ne!(first_boot, second_boot);
    assert_eq!(
        (&rebooted.output["previous_boot_id"], &rebooted.output["boot_id"]),
        (&json!(first_boot), &json!(second_boot))
    );
    assert_eq!(rebooted.changes, ["reboot"]);

    fleet.wait_until("node1", "systemctl is-active gpuaas-svc-old");
    assert_eq!(
        fleet.run("node1", INSTALL, service("new")).ended_as("drained", "new fans").status,
        "rejected"
    );
    assert!(!fleet.holds("node1", "systemctl cat gpuaas-svc-new"));
    assert!(fleet.sh("node1", "gpuaas-node-agent status").contains("new fans"));

    let waiting = fleet.start("node1", "node.drain", json!({"wait": true}));
    fleet.run("node1", "node.heartbeat_check", json!({})).succeeded();
    assert!(fleet.sh("hub", "gpuaas tasks list --unfinished").contains(&waiting));
    fleet.run("node1", "runtime.service_control", json!({"name": "old", "action": "stop"})).succeeded();
    assert_eq!(fleet.finish(&waiting).succeeded().output["running"], json!([]));

    // Queued together, each of these sees the one before it.
    fleet.lab.cut("node1").unwrap();
    let queued = [
        ("node.resume", json!({})),
        (INSTALL, service("new")),
        ("node.drain", json!({})),
        (INSTALL, service("late")),
    ];
    let queued = queued.map(|(task_type, params)| fleet.start("node1", task_type, params));
    fleet.lab.heal("node1").unwrap();
    assert_eq!(
        queued.map(|task_id| fleet.finish(&task_id).error),
        [None, None, None, Some("drained".into())]
    );
    assert_eq!(fleet.sh("node1", "wc -l < /root/shutdowns"), "1");
}

#[test]
#[ignore = "needs root"]
fn the_doctor_and_the_logs_tell_what_is_wrong() {
    let fleet = Fleet::up("doctor", 1);
    let problems = || {
        let output = fleet.run("node1", "node.doctor", json!({})).succeeded().output;
        let checks = output["checks"].as_array().unwrap().iter().filter(|check| check["status"] == "problem");
        checks.map(|check| format!("{} {}", check["name"], check["remedy"])).collect::<Vec<_>>()
    };
    assert_eq!(problems(), [""; 0]);
    assert!(fleet.sh("node1", "gpuaas-node-agent doctor").contains("hub:7443 answers"));

    fleet.sh("node1", "rm /usr/sbin/visudo");
    assert!(matches!(&problems()[..], [only] if only.contains("apt-get install sudo")));
    assert!(!fleet.holds("node1", "gpuaas-node-agent doctor"));

    fleet.sh("node1", "systemd-run --unit=chatty --wait sh -c 'seq 5; sleep 1'");
    let logs = |params| {
        fleet.run("node1", "node.logs", params).succeeded().output["lines"].as_array().unwrap().clone()
    };
    let numbers = logs(json!({"unit": "chatty", "since": "1h"}));
    let numbers: Vec<u8> =
        numbers.iter().filter_map(|line| line.as_str()?.rsplit(' ').next()?.parse().ok()).collect();
    assert_eq!(numbers, [1, 2, 3, 4, 5]);
    assert_eq!(
        logs(json!({"unit": "chatty", "tail": 2})),
        logs(json!({"unit": "chatty", "tail": 2, "since": "1h"}))
    );
    assert_eq!(logs(json!({"tail": 3})).len(), 3);
    assert_eq!(logs(json!({"since": "2999-01-01T00:00:00Z"})).len(), 0);
}

#[test]
#[ignore = "needs root"]
fn uninstalling_reports_first_and_leaves_nothing() {
    let fleet = Fleet::up("uninstall", 1);
    fleet.run("node1", "runtime.write_env_file", json!({"name": "app"})).succeeded();
    fleet.run("node1", "node.uninstall", json!({})).ended_as("busy", "environment file app");
    fleet
        .run("node1", "runtime.write_env_file", json!({"name": "app", "desired_state": "absent"}))
        .succeeded();
    fleet.sh("node1", "mkdir /opt/keep /var/lib/gpuaas/workloads; touch /opt/keep/key");

    let removed = fleet
        .run("node1", "node.uninstall", json!({"install_root": "/opt/keep", "key_path": "/opt/keep/key"}))
        .succeeded();

    assert_eq!((&removed.output["uninstall_scheduled"], removed.warnings.len()), (&json!(true), 2));
    fleet.wait_until(
        "node1",
        "left=$(find /etc /usr/bin /usr/lib/systemd /usr/lib/gpuaas* /usr/share/doc /var/lib/gpuaas* /var/lib/systemd /var/lib/dpkg \
         /var/log -iname '*gpuaas*' 2>/dev/null || true; systemctl list-units --all --no-legend '*gpuaas*'; pgrep -a gpuaas || true); \
         echo \"$left\" >&2; test -z \"$left\"",
    );
    assert!(fleet.holds("node1", "test -e /opt/keep/key && ! dpkg --status gpuaas-node-agent"));
}
