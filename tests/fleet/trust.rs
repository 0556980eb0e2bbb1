//! `node.trust_update`.

use crate::support::*;

fn keygen(fleet: &Fleet, name: &str) -> Value {
    json!({ "key": fleet.one(&format!("keygen --signing-key {name}"))["public_key"], "name": name })
}

#[test]
fn a_rotation_queued_for_an_offline_node_takes_effect_in_order() {
    let fleet = Fleet::start();
    let (mut node, successor) = (fleet.offline_node("gpu1"), keygen(&fleet, "successor"));
    let queued = [
        (HEARTBEAT, json!({}), "successor", json!("unknown_key")),
        (TRUST, json!({ "add": [successor] }), "signing_key", Value::Null),
        (TRUST, json!({ "remove": ["admin"] }), "successor", Value::Null),
        (HEARTBEAT, json!({}), "signing_key", json!("unknown_key")),
        (HEARTBEAT, json!({}), "successor", Value::Null),
    ]
    .map(|(task_type, params, key, error)| {
        (fleet.run(task_type, params, &format!("--node gpu1 --signing-key {key}")), error)
    });

    node.start("");
    for (task, error) in queued {
        assert_has(&fleet.result_of(&task), json!({ "error": error }));
    }
    assert_eq!(column(node.status()["keyring"].as_array().unwrap(), "name"), ["successor"]);
}

#[test]
fn the_last_unrestricted_key_stays_and_no_pattern_reaches_the_keyring() {
    let fleet = Fleet::start();
    let node = fleet.online_node("gpu1");
    let (admin, scoped) = (keygen(&fleet, "signing_key"), keygen(&fleet, "scoped"));
    let limited = |key: &Value| json!({ "add": [with(key.clone(), json!({ "patterns": ["*"] }))] });
    assert_eq!(fleet.run(TRUST, limited(&scoped), "--node gpu1")["changed"], true);
    fleet.ok("run node.heartbeat_check --node gpu1 --signing-key scoped");

    let before = node.status()["keyring"].clone();
    for (params, signer, error) in [
        (json!({ "remove": ["admin"] }), "signing_key", "policy"),
        (limited(&admin), "signing_key", "policy"),
        (json!({ "add": [scoped] }), "scoped", "out_of_scope"),
    ] {
        let report = fleet.run(TRUST, params, &format!("--node gpu1 --signing-key {signer}"));
        assert_has(&report, json!({ "status": "rejected", "error": error }));
        assert_eq!(node.status()["keyring"], before);
    }
}
