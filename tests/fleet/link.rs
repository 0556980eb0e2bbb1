//! The stream between agent and controller, and the certificate that opens it.

use crate::support::*;

#[test]
fn the_agent_speaks_first_and_resends_a_result_until_it_is_acknowledged() {
    let controller = StandIn::start();
    let mut node = Node::bare("gpu1").enrolled(&controller.token);
    node.start("");
    let link = controller.link();
    assert_eq!(link.hello.agent_version, text(&node.status()["agent_version"]));
    assert!(link.hello.task_types.contains(&PROVISION.into()));

    let result = link.ask(&Key::named("operator").sign(&task(&node.status(), HEARTBEAT, &json!({}))));
    drop(link);
    assert_eq!(controller.link().next_result(), result);
}

#[test]
fn both_ends_notice_a_proxy_that_has_gone_silent() {
    let fleet = Fleet::serving("--heartbeat 1s");
    let proxy = Proxy::to(fleet.address);
    let mut node = Node::bare("gpu1").enrolled(&fleet.token(&format!("--controller {}", proxy.address)));
    fleet.bring_online(&mut node);
    node.agent().wait_for_log(" connected");

    proxy.stall();
    let task = fleet.run(HEARTBEAT, json!({}), "--node gpu1 --detach");
    node.agent().wait_for_log("the controller fell silent");
    assert_has(&fleet.result_of(&task), json!({ "status": "success" }));

    // With the agent gone, only the controller's own clock can end this link.
    proxy.stall();
    fleet.take_offline(&mut node);
}

#[test]
fn idle_streams_carry_heartbeats() {
    let fleet = Fleet::serving("--heartbeat 100ms");
    let _node = fleet.offline_node("gpu1");
    let task_ids = vec![text(&fleet.run(HEARTBEAT, json!({}), "--node gpu1")["task_id"]).into()];
    let after = text(&fleet.one("events")["cursor"]).to_owned();
    let backend = Backend::admin(&fleet);
    backend.runtime.block_on(async {
        let updates = backend.operator().watch_tasks(wire::WatchTasksRequest { task_ids }).await;
        assert_eq!(updates.unwrap().into_inner().message().await.unwrap().unwrap().body, None);
        let request = wire::ListEventsRequest { after: after.clone(), follow: true };
        let mut events = backend.operator().list_events(request).await.unwrap().into_inner();
        let event = events.message().await.unwrap().unwrap();
        assert_eq!((&*event.kind, event.cursor), ("heartbeat", after));
    });
}

#[test]
fn a_renewal_presents_a_new_serial_and_a_bad_one_keeps_the_last_good_pair() {
    let controller = StandIn::start();
    controller.policy.lock().unwrap().due_for_renewal = true;
    let mut node = Node::bare("gpu1").enrolled(&controller.token);
    let first_pair = node.credential();

    controller.policy.lock().unwrap().wrong_key = true;
    node.start("");
    node.agent().wait_for_log("cannot renew the certificate");
    let first = controller.link();
    assert_eq!(node.credential(), first_pair);

    *controller.policy.lock().unwrap() = Default::default();
    let second = controller.link();
    assert_ne!(second.serial, first.serial);

    node.agent().wait_for_log("renewed the certificate");
    node.kill();
    node.start("");
    assert_eq!(controller.link().serial, second.serial);
}

#[test]
fn a_node_that_was_off_past_its_certificates_end_comes_back_by_itself() {
    let fleet = Fleet::serving("--node-certificate-lifetime 4s");
    let mut node = fleet.offline_node("gpu1");
    node.wait_for_certificate_to_expire();

    node.start("");
    let task = fleet.run(HEARTBEAT, json!({}), "--node gpu1 --detach");
    assert_has(&fleet.result_of(&task), json!({ "status": "success" }));
    let second = node.certificate_expiry();
    wait_until("it renews again", || node.certificate_expiry() > second);

    fleet.ok("nodes revoke gpu1");
    node.agent().wait_for_log("cannot renew the certificate: this node was revoked");
}
