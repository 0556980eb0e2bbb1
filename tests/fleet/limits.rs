//! Input past a limit is refused at once, by whichever program sees it first.

use crate::support::wire::Task;
use crate::support::*;

const MIB: usize = 1 << 20;
const DAY: i64 = 24 * 60 * MINUTE;

fn nested(levels: usize) -> String {
    format!("{{\"add\":{}{}}}", "[".repeat(levels - 1), "]".repeat(levels - 1))
}

fn padded(bytes: usize) -> String {
    format!("{{{}}}", " ".repeat(bytes - 2))
}

/// Tasks at each limit and just past it, with the error that each must get.
fn boundary_tasks(node: &Value) -> Vec<(Task, &'static str)> {
    let fresh = || task(node, HEARTBEAT, &json!({}));
    let valid_for =
        |micros, issued_at_us| Task { issued_at_us, expires_at_us: issued_at_us + micros, ..fresh() };
    vec![
        (Task { params_json: padded(MIB), ..fresh() }, ""),
        (Task { params_json: padded(MIB + 1), ..fresh() }, "invalid_params"),
        (Task { params_json: nested(33), ..fresh() }, "invalid_params"),
        (Task { params_json: nested(100_000), ..fresh() }, "invalid_params"),
        (valid_for(30 * DAY, now()), ""),
        (valid_for(30 * DAY + 1, now()), "invalid_task"),
        (Task { issued_at_us: i64::MIN, expires_at_us: i64::MAX, ..fresh() }, "invalid_task"),
        (Task { correlation_id: "x".repeat(128), ..fresh() }, ""),
        (Task { correlation_id: "x".repeat(129), ..fresh() }, "invalid_task"),
    ]
}

#[test]
fn the_cli_refuses_before_it_connects() {
    let mut fleet = Fleet::start();
    fleet.kill_controller();
    let keys: Vec<_> = (0..21).map(|n| Key::named(&n.to_string()).line()).collect();
    let laughs = (1..30).map(|n| format!("a{n}: &a{n} [*a{0}, *a{0}, *a{0}]\n", n - 1));
    for (content, complaint) in [
        (padded(MIB + 1), "limit"),
        (nested(33), "32 levels"),
        (nested(100_000), "32 levels"),
        (format!("a0: &a0 x\n{}", laughs.collect::<String>()), "params: "),
        (with(user("ana", 20001), json!({ "ssh_public_keys": keys })).to_string(), "limit of 20"),
    ] {
        fleet.write("params", content);
        fleet.json(&format!("run {PROVISION} --all -f params")).complains(2, complaint);
    }
    for (words, complaint) in [
        ("-f /dev/zero", "limit"),
        ("--valid-for 31d", "30d"),
        (&format!("--correlation-id {}", "x".repeat(129)), "128 bytes"),
    ] {
        fleet.json(&format!("run {HEARTBEAT} --all {words}")).complains(2, complaint);
    }
}

#[test]
fn the_controller_refuses_before_it_stores() {
    let (fleet, key) = (Fleet::start(), Key::named("backend"));
    let (backend, node) = (Backend::admin(&fleet), fleet.offline_node("gpu1").status());
    for (task, error) in boundary_tasks(&node) {
        assert_eq!(backend.submit(&[key.sign(&task)]).unwrap(), [error]);
    }
    let batch = vec![key.sign(&task(&node, HEARTBEAT, &json!({}))); 1001];
    assert_eq!(backend.submit(&batch).unwrap_err().code(), tonic::Code::InvalidArgument);
    assert_eq!(fleet.ok("tasks list").len(), 3);
}

#[test]
fn a_node_has_at_most_ten_thousand_unfinished_tasks() {
    let fleet = Fleet::start();
    let (backend, node) = (Backend::admin(&fleet), fleet.offline_node("gpu1").status());
    // The controller leaves signatures to the node, so one serves for all.
    let template = Key::named("backend").sign(&Task::default());
    let fresh = |_| wire::Signed {
        payload: prost::Message::encode_to_vec(&task(&node, HEARTBEAT, &json!({}))),
        ..template.clone()
    };
    for _ in 0..10 {
        assert_eq!(backend.submit(&(0..1000).map(fresh).collect::<Vec<_>>()).unwrap(), [""; 1000]);
    }
    assert_has(
        &fleet.run(HEARTBEAT, json!({}), "--node gpu1"),
        json!({ "error": "busy", "retryable": true }),
    );
}

#[test]
fn the_agent_refuses_what_a_controller_lets_through() {
    let controller = StandIn::start();
    let mut node = Node::bare("gpu1").enrolled(&controller.token);
    node.start("");
    let link = controller.link();
    for (task, error) in boundary_tasks(&node.status()) {
        let signed = Key::named("operator").sign(&task);
        assert_eq!(verdict(&signed, &link.ask(&signed)).error, error);
    }
}
