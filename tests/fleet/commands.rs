//! Choosing nodes, listing tasks, and exit codes.

use crate::support::*;

#[test]
fn selectors_pick_nodes_by_their_labels() {
    let fleet = Fleet::start();
    for (name, labels) in
        [("a1", "rack=a,gpu=h100"), ("a2", "rack=a,gpu=a100"), ("b1", "rack=b,gpu=h100"), ("gone", "rack=a")]
    {
        Node::bare(name).enrolled(&fleet.token(&format!("--label {labels}")));
    }
    fleet.ok("nodes revoke gone");
    let picks = |targets: &str, names: &[&str]| {
        assert_eq!(
            column(&fleet.ok(&format!("run {HEARTBEAT} --detach {targets}")), "node"),
            names,
            "{targets}"
        );
    };
    picks("--all", &["a1", "a2", "b1"]);
    picks("--selector rack=a", &["a1", "a2"]);
    picks("--selector rack=a --selector gpu=h100", &["a1"]);
    picks("--node b1 A1,b1", &["a1", "b1"]);

    assert_eq!(fleet.one("nodes label a1 rack=b gpu-")["labels"], json!({ "rack": "b" }));
    picks("--selector rack=b", &["a1", "b1"]);
    assert_eq!(column(&fleet.ok("nodes list --selector gpu=h100"), "name"), ["b1"]);
}

#[test]
fn tasks_are_listed_newest_first_and_filtered() {
    let fleet = Fleet::start();
    let _nodes = (fleet.online_node("gpu1"), fleet.offline_node("gpu2"));
    fleet.ok("run node.inventory --node gpu1 --correlation-id first");
    fleet.ok("run node.heartbeat_check --node gpu1 --correlation-id second");
    fleet.ok("run node.heartbeat_check --node gpu2 --correlation-id third --detach");
    for (filter, listed) in [
        ("", &["third", "second", "first"][..]),
        ("--limit 2", &["third", "second"]),
        ("--node gpu1", &["second", "first"]),
        ("--type node.inventory", &["first"]),
        ("--correlation-id second", &["second"]),
        ("--unfinished", &["third"]),
    ] {
        assert_eq!(column(&fleet.ok(&format!("tasks list {filter}")), "correlation_id"), listed, "{filter}");
    }
}

#[test]
fn exit_codes_tell_the_outcomes_apart() {
    let mut fleet = Fleet::start();
    let _nodes = (fleet.online_node("gpu1"), fleet.offline_node("gpu2"));
    fleet.ok("keygen --signing-key stranger");
    for (words, code, says) in [
        ("run node.heartbeat_check --node gpu1", 0, "gpu1: success"),
        ("run node.heartbeat_check --node gpu2 --detach", 0, "gpu2: queued"),
        ("run node.heartbeat_check --all", 1, "2 tasks: 1 success, 1 queued"),
        ("run node.heartbeat_check --node gpu1 --signing-key stranger", 1, "rejected (unknown_key)"),
        ("run node.heartbeat_check", 2, "--node"),
        ("run node.heartbeat --all", 2, "did you mean `node.heartbeat_check`?"),
        ("run node.heartbeat_check --node gpu1 gpu22", 2, "did you mean `gpu2`?"),
        ("run node.heartbeat_check --selector rack=z", 2, "no node matches"),
        ("run node.heartbeat_check --all --signing-key missing", 2, "gpuaas keygen"),
        ("nodes list --config missing", 2, "no such file"),
    ] {
        let ended = fleet.cli(words).finish().exits(code);
        assert_says(&(ended.stdout + &ended.stderr), says);
    }
    assert_eq!(fleet.ok("tasks list").len(), 5, "bad usage sends nothing");

    fleet.kill_controller();
    for words in ["run node.heartbeat_check --all", "nodes list", "tasks list", "events", "tokens create"] {
        fleet.json(words).complains(3, "cannot reach the controller");
    }
}

#[test]
fn the_catalog_and_completions_need_no_config() {
    for (words, says) in [
        ("catalog", PROVISION),
        ("catalog allocation.provision_user", "ssh_public_keys"),
        ("catalog allocation.provision_user --schema", "\"required\""),
        ("completions bash", "--dry-run"),
    ] {
        let mut command = program(CLI);
        assert_says(
            &command.args(words.split(' ')).env("GPUAAS_CONFIG", "/nonexistent").finish().exits(0).stdout,
            says,
        );
    }
}
