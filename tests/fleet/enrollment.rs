//! Joining a fleet, leaving it, and being replaced.

use std::path::Path;

use crate::support::*;

#[test]
fn the_printed_line_enrolls_a_node() {
    let (fleet, mut node) = (Fleet::start(), Node::bare("gpu1"));
    assert_has(&node.command("status --json").finish().exits(1).row(), json!({ "enrolled": false }));
    node.start("");
    let line = fleet.cli("tokens create --label rack=a").finish().exits(0).stdout;
    let mut shell = program("sh");
    shell.args(["-c", &format!("{}/{line}", Path::new(AGENT).parent().unwrap().display())]);
    shell.env("GPUAAS_STATE_DIR", node.state_file("")).env("GPUAAS_NODE_NAME", "gpu1").finish().exits(0);

    wait_until("the agent is connected", || node.command("status").finish().code == Some(0));
    let shown = json!({ "online": true, "labels": { "rack": "a" }, "node_id": node.status()["node_id"] });
    assert_has(&fleet.one("nodes show gpu1"), shown);
}

#[test]
fn a_first_start_with_settings_enrolls_once_the_controller_is_up() {
    let (mut fleet, node) = (Fleet::start(), Node::bare("gpu1"));
    let token = fleet.token("");
    fleet.kill_controller();
    let agent = Daemon::start(&mut node.invited("run", &token));
    agent.wait_for_log("cannot enroll yet");
    fleet.start_controller();
    wait_until("the node is online", || fleet.ok("nodes list").iter().any(|node| node["online"] == true));
}

#[test]
fn a_token_that_is_no_good_is_refused() {
    let fleet = Fleet::start();
    let (expired, spent, revoked) = (fleet.token("--ttl 1s"), fleet.token("--uses 2"), fleet.token(""));
    for name in ["gpu1", "gpu2"] {
        Node::bare(name).enrolled(&spent);
    }
    fleet.ok(&format!("tokens revoke {}", text(&revoked["token_id"])));
    wait_until("no token is left", || fleet.ok("tokens list").is_empty());

    let (good, other) = (fleet.token(""), "f".repeat(64));
    for (name, token, complaint) in [
        ("gpu3", spent, "spent"),
        ("gpu3", revoked, "revoked"),
        ("gpu3", expired, "expired"),
        ("gpu3", with(good.clone(), json!({ "token": other })), "not known"),
        ("gpu3", with(good.clone(), json!({ "ca_sha256": other })), "fingerprint"),
        ("gpu3", fleet.token("--replace gpu1"), "for replacing gpu1"),
        ("gpu1", good.clone(), "--replace gpu1"),
    ] {
        Node::bare(name).enroll(&token).complains(1, complaint);
    }
    assert_eq!(column(&fleet.ok("nodes list"), "name"), ["gpu1", "gpu2"]);
    // None of the refusals has spent it.
    Node::bare("gpu3").enrolled(&good);
}

#[test]
fn a_retry_after_a_lost_reply_gets_the_same_identity() {
    let fleet = Fleet::start();
    let token = fleet.token("");
    let node = Node::bare("gpu1").enrolled(&token);
    std::fs::remove_file(node.state_file("enrollment.json")).unwrap();
    assert_eq!(node.enrolled(&token).status()["node_id"], fleet.one("nodes list")["node_id"]);
}

#[test]
fn a_replaced_node_keeps_its_labels_and_needs_a_new_pin() {
    let fleet = Fleet::start();
    fleet.offline_node("gpu1");
    fleet.ok("nodes label gpu1 rack=a");
    let queued = fleet.run(HEARTBEAT, json!({}), "--node gpu1");

    let mut node = Node::bare("gpu1").enrolled(&fleet.token("--replace gpu1"));
    fleet.bring_online(&mut node);
    assert_has(&fleet.result_of(&queued), json!({ "status": "rejected", "error": "node_removed" }));
    assert_has(&fleet.one("nodes show gpu1"), json!({ "labels": { "rack": "a" }, "pin_matches": false }));
    assert_has(&fleet.run(HEARTBEAT, json!({}), "--node gpu1"), json!({ "error": "identity_changed" }));
    assert_eq!(fleet.ok("tasks list").len(), 1, "nothing is signed for a stranger");

    fleet.ok("nodes forget gpu1");
    assert_has(
        &fleet.run(HEARTBEAT, json!({}), "--node gpu1"),
        json!({ "status": "success", "pinned": true }),
    );
}

#[test]
fn a_result_from_another_identity_than_the_pinned_one_is_not_believed() {
    let fleet = Fleet::start();
    let _node = fleet.online_node("gpu1");
    let task = fleet.one("run node.heartbeat_check --node gpu1");
    fleet.write("known_nodes", format!("gpu1 {}\n", Key::named("the real host").line()));
    let shown = fleet.json(&format!("tasks show {}", text(&task["task_id"]))).exits(1).row();
    assert_has(&shown, json!({ "status": "unverified", "error": "bad_result", "output": null }));
}

#[test]
fn revoking_a_node_ends_its_link_for_good() {
    let fleet = Fleet::start();
    let mut node = fleet.online_node("gpu1");
    fleet.ok("nodes revoke gpu1");
    node.agent().wait_for_log("this node was revoked");
    assert_has(&fleet.run(HEARTBEAT, json!({}), "--node gpu1"), json!({ "error": "node_removed" }));

    node.kill();
    node.start("");
    node.agent().wait_for_log("this node was revoked");
    assert_has(&fleet.one("nodes show gpu1"), json!({ "online": false, "revoked": true }));
    node.kill();

    let token = fleet.token("");
    node.invited("enroll --new-identity", &token).finish().complains(1, "in use");
    fleet.ok("nodes remove gpu1");
    node.invited("enroll --new-identity", &token).finish().exits(0);
    fleet.bring_online(&mut node);
    fleet.ok("run node.heartbeat_check --node gpu1");
}
