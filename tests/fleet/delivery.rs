//! The controller's queue and event feed.

use crate::support::wire::Task;
use crate::support::*;

#[test]
fn a_task_that_is_never_sent_expires_or_is_cancelled() {
    let fleet = Fleet::start();
    let _node = fleet.offline_node("gpu1");
    let expiring = fleet.run(HEARTBEAT, json!({}), "--node gpu1 --valid-for 1s");
    let unwanted = fleet.run(HEARTBEAT, json!({}), "--node gpu1");
    fleet.ok(&format!("tasks cancel {}", text(&unwanted["task_id"])));

    assert_has(&fleet.result_of(&expiring), json!({ "status": "rejected", "error": "expired" }));
    assert_has(&fleet.result_of(&unwanted), json!({ "status": "rejected", "error": "cancelled" }));
    fleet.json(&format!("tasks cancel {}", text(&expiring["task_id"]))).exits(1);
}

#[test]
fn an_id_is_stored_once() {
    let (fleet, key) = (Fleet::start(), Key::named("backend"));
    let first = task(&fleet.offline_node("gpu1").status(), HEARTBEAT, &json!({}));
    let second = Task { dry_run: true, ..first.clone() };
    let errors = Backend::admin(&fleet).submit(&[key.sign(&first), key.sign(&first), key.sign(&second)]);
    assert_eq!(errors.unwrap(), ["", "", "conflict"]);
    assert_has(&fleet.one("tasks list"), json!({ "dry_run": false }));
}

#[test]
fn a_repeat_with_an_id_attaches_to_the_tasks_that_exist() {
    let fleet = Fleet::start();
    let _nodes = ["gpu1", "gpu2"].map(|name| fleet.online_node(name));
    let id = uuid::Uuid::new_v4();
    let first = fleet.one(&format!("run node.inventory --node gpu1 --id {id}"));
    let both = fleet.ok(&format!("run node.inventory --all --id {id}"));
    assert_eq!((column(&both, "node"), &both[0]), (vec!["gpu1", "gpu2"], &first));

    fleet.json(&format!("run {HEARTBEAT} --all --id {id}")).complains(2, "another task");
    assert_eq!(fleet.ok("tasks list").len(), 2);
}

#[test]
fn a_backlog_larger_than_the_agents_credit_drains() {
    let (fleet, key) = (Fleet::start(), Key::named("backend"));
    let mut node =
        Node::bare("gpu1").enrolled(&with(fleet.token(""), json!({ "task_signing_pubkeys": key.line() })));
    let status = node.status();
    let tasks: Vec<_> = (0..100).map(|_| key.sign(&task(&status, HEARTBEAT, &json!({})))).collect();
    Backend::admin(&fleet).submit(&tasks).unwrap();
    node.start("");
    wait_until("all have ended", || fleet.ok("tasks list --unfinished --limit 1").is_empty());
    assert_eq!(column(&fleet.ok("tasks list --limit 0"), "status"), ["success"; 100]);
    assert_eq!(fleet.ok("events").iter().filter(|event| event["kind"] == "task_finished").count(), 100);
}

#[test]
fn the_feed_resumes_from_any_cursor() {
    let fleet = Fleet::start();
    let mut node = fleet.online_node("gpu1");
    let report = fleet.one("run node.heartbeat_check --node gpu1");
    fleet.take_offline(&mut node);
    fleet.ok("nodes remove gpu1");

    let events = fleet.ok("events");
    let kinds = ["node_enrolled", "node_online", "task_finished", "node_offline", "node_removed"];
    assert_eq!(column(&events, "kind"), kinds);
    assert_has(&events[2]["task"], json!({ "task_id": report["task_id"], "output": report["output"] }));
    for (index, cursor) in column(&events, "cursor").iter().enumerate() {
        assert_eq!(fleet.ok(&format!("events --after {cursor}")), events[index + 1..]);
    }
    Fleet::start().json(&format!("events --after {}", text(&events[0]["cursor"]))).complains(2, "no cursor");
}

#[test]
fn following_the_feed_misses_nothing_across_a_restart() {
    let mut fleet = Fleet::start();
    let follower = Daemon::start(&mut fleet.cli("events --follow"));
    for name in ["gpu1", "gpu2"] {
        fleet.offline_node(name);
        wait_until("the enrollment is printed", || follower.stdout().contains(name));
        fleet.kill_controller();
        fleet.start_controller();
    }
    assert_eq!(follower.stdout(), fleet.cli("events").finish().stdout);
}

#[test]
fn commands_that_race_with_one_id_all_get_the_one_result() {
    let fleet = Fleet::start();
    let _node = fleet.online_node("gpu1");
    // Pinning takes a lock on the config's folder, so holding it lines the commands up.
    let starting_gate = std::fs::File::open(fleet.path(".")).unwrap();
    starting_gate.lock().unwrap();
    let words = format!("run {HEARTBEAT} --all -o json --id {}", uuid::Uuid::new_v4());
    let commands = [(); 6].map(|()| Daemon::start(&mut fleet.cli(&words)));
    fleet.ok("nodes list");
    starting_gate.unlock().unwrap();
    assert_eq!(
        commands.map(|command| command.wait().exits(0).row()).to_vec(),
        vec![fleet.one("tasks list"); 6]
    );
}
