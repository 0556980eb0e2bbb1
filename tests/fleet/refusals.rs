//! Tasks that a node must not run. Each has its own code, and changes nothing.

use prost::Message;

use crate::support::wire::{Status, Task};
use crate::support::*;

/// A site that also trusts the key named `backend`, and the one named `monitor` for `node.*` only.
fn site_with_backend() -> (Site, Backend) {
    let site = Site::start();
    let monitor = json!({ "key": Key::named("monitor").line(), "patterns": ["node.*"] });
    site.change(TRUST, json!({ "add": [{ "key": Key::named("backend").line() }, monitor] }));
    let backend = Backend::admin(&site.fleet);
    (site, backend)
}

#[test]
#[ignore = "needs root"]
fn each_refusal_has_its_own_code() {
    let (site, backend) = site_with_backend();
    let (node, key, before) = (site.node.status(), Key::named("backend"), site.host().snapshot());
    let grant = || task(&node, PROVISION, &user("ana", 20001));

    let mut flipped = key.sign(&grant());
    let digit = flipped.payload.windows(7).position(|bytes| bytes == b":20001,").unwrap() + 4;
    flipped.payload[digit] ^= 1;
    let unknown_field = [grant().encode_to_vec(), vec![15 << 3, 1]].concat();

    for (signed, error) in [
        (flipped, "bad_signature"),
        (key.sign_as("Cancel", grant().encode_to_vec()), "bad_signature"),
        (Key::named("stranger").sign(&grant()), "unknown_key"),
        (Key::named("monitor").sign(&grant()), "out_of_scope"),
        (key.sign(&Task { node_name: "gpu2".into(), ..grant() }), "wrong_node"),
        (key.sign(&Task { issued_at_us: now() + 30 * MINUTE, ..grant() }), "clock_skew"),
        (key.sign_as("Task", unknown_field), "invalid_task"),
        (key.sign(&Task { task_type: "allocation.provision_robot".into(), ..grant() }), "unknown_task_type"),
        (key.sign(&task(&node, PROVISION, &user("ana", 0))), "invalid_params"),
        (key.sign(&task(&node, PROVISION, &user("ana.b", 20001))), "invalid_params"),
        (key.sign(&Task { params_json: "{".into(), ..grant() }), "invalid_params"),
    ] {
        let report = backend.run(&site.fleet, signed);
        assert_has(&report, json!({ "status": "rejected", "error": error, "changed": false }));
        assert_eq!(site.host().snapshot(), before, "{error}");
    }
    assert_has(
        &backend.run(&site.fleet, key.sign(&grant())),
        json!({ "status": "success", "changed": true }),
    );
}

#[test]
#[ignore = "needs root"]
fn a_grant_older_than_a_revocation_is_superseded() {
    let (site, backend) = site_with_backend();
    let (node, key) = (site.node.status(), Key::named("backend"));
    let held_back = ["ana", "bo"].map(|name| key.sign(&task(&node, PROVISION, &user(name, 20001))));
    site.run(REVOKE, json!({ "username_on_node": "ana" }));
    site.run("node.revoke_key", json!({ "public_key": Key::named("bo").line() }));

    let before = site.host().snapshot();
    for grant in held_back {
        assert_has(&backend.run(&site.fleet, grant), json!({ "status": "rejected", "error": "superseded" }));
    }
    assert_eq!(site.host().snapshot(), before);
    site.change(PROVISION, user("ana", 20001));
}

#[test]
#[ignore = "needs root"]
fn the_node_does_not_rely_on_the_controller_to_refuse() {
    let controller = StandIn::start();
    let mut node = Node::sandboxed("gpu1").enrolled(&controller.token);
    node.start("");
    let (link, me, before) = (controller.link(), node.status(), node.sandbox().snapshot());
    let grant = || task(&me, PROVISION, &user("ana", 20001));

    for (task, error) in [
        (Task { node_id: uuid::Uuid::new_v4().to_string(), ..grant() }, "wrong_node"),
        (Task { issued_at_us: now() - 2 * MINUTE, expires_at_us: now() - MINUTE, ..grant() }, "expired"),
    ] {
        let signed = Key::named("operator").sign(&task);
        let result = verdict(&signed, &link.ask(&signed));
        assert_eq!((result.status(), &*result.error), (Status::Rejected, error));
        assert_eq!(node.sandbox().snapshot(), before);
    }
}

#[test]
#[ignore = "needs root"]
fn a_replayed_task_returns_its_first_result_and_does_not_run() {
    let (controller, key) = (StandIn::start(), Key::named("operator"));
    let mut node = Node::sandboxed("gpu1").enrolled(&controller.token);
    node.start("");
    let (link, grant) = (controller.link(), task(&node.status(), PROVISION, &user("ana", 20001)));
    let signed = key.sign(&grant);
    let first = link.ask(&signed);
    assert!(verdict(&signed, &first).changed);

    link.send(wire::controller_message::Body::AcknowledgedTaskId(grant.task_id.clone()));
    wait_until("the result is acknowledged", || node.status()["undelivered_results"] == 0);
    node.sandbox().sh("userdel ana");
    assert_eq!(link.ask(&signed), first);
    node.kill();
    node.start("");
    let link = controller.link();
    assert_eq!(link.ask(&signed), first);

    let impostor = key.sign(&Task { correlation_id: "other bytes".into(), ..grant });
    assert_eq!(verdict(&impostor, &link.ask(&impostor)).error, "conflict");
    assert!(!node.sandbox().succeeds("getent passwd ana"));
}
