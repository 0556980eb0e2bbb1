//! SIGKILL in mid-task still ends in one true result.

use crate::support::*;

const BEFORE_THE_TOOL: &str = "hold; exec $real \"$@\"";
const AFTER_THE_TOOL: &str = "$real \"$@\" && hold";

#[track_caller]
fn assert_provisioned_once(site: &Site, task: &Value, report: &Value) {
    let changes = [
        "create group ana (gid 20001)",
        "create user ana (uid 20001)",
        "create home /home/ana",
        "install 1 key for ana",
        "grant sudo to ana",
    ];
    assert_has(report, json!({ "status": "success", "changed": true, "changes": changes, "warnings": [] }));
    assert_eq!(site.fleet.endings_of(task), 1);
    assert_eq!(site.host().sh("runuser -u ana -- sudo -n id -u"), "0");
    assert_eq!(site.host().sh("ls -A /etc/sudoers.d | grep -v README"), "80-gpuaas-allocation-ana");
    site.assert_keys("/home/ana/.ssh/authorized_keys", &["ana"]);
}

#[test]
#[ignore = "needs root"]
fn a_killed_agent_finishes_provisioning() {
    for (tool, moment) in
        [("useradd", BEFORE_THE_TOOL), ("useradd", AFTER_THE_TOOL), ("visudo", BEFORE_THE_TOOL)]
    {
        let mut site = Site::start();
        site.host().hold(tool, moment);
        let task = site.detach(PROVISION, user("ana", 20001));
        site.host().wait_for_holds(1);
        site.node.kill();
        site.host().release();
        site.node.start("");
        assert_provisioned_once(&site, &task, &site.fleet.result_of(&task));
    }
}

#[test]
#[ignore = "needs root"]
fn a_killed_agent_remembers_what_was_there_before_a_revocation() {
    let mut site = Site::with_ana();
    site.host().hold("userdel", AFTER_THE_TOOL);
    let task = site.detach(REVOKE, json!({ "username_on_node": "ana" }));
    site.host().wait_for_holds(1);
    site.node.kill();
    site.node.start("");

    let report = site.fleet.result_of(&task);
    let facts = json!({ "idempotent": false, "user_existed_before": true, "home_absent_after": true });
    assert_has(&report, json!({ "status": "success", "changed": true, "output": facts }));
    assert_says(&report["changes"].to_string(), "remove user ana");
    assert!(!site.host().has("/home/ana"));
}

#[test]
#[ignore = "needs root"]
fn a_third_crash_ends_the_task() {
    let mut site = Site::start();
    site.host().hold("useradd", BEFORE_THE_TOOL);
    let task = site.detach(PROVISION, user("ana", 20001));
    for crash in 1..=3 {
        site.host().wait_for_holds(crash);
        site.node.kill();
        site.node.start("");
    }
    let done = ["create group ana (gid 20001)"];
    let ending = json!({ "status": "failed", "error": "interrupted", "retryable": true, "changes": done });
    assert_has(&site.fleet.result_of(&task), ending);
    assert_eq!(site.host().holds(), 3);

    site.host().release();
    site.change(PROVISION, user("ana", 20001));
}

#[test]
#[ignore = "needs root"]
fn a_waiting_cli_gets_the_result_across_a_killed_controller() {
    let mut site = Site::start();
    site.host().hold("useradd", BEFORE_THE_TOOL);
    site.fleet.write("ana.json", user("ana", 20001).to_string());
    let cli = Daemon::start(&mut site.fleet.cli(&format!("run {PROVISION} -f ana.json --node gpu1 -o json")));
    site.host().wait_for_holds(1);

    site.fleet.kill_controller();
    site.host().release();
    wait_until("the task ends with no controller", || site.node.status()["undelivered_results"] == 1);
    site.fleet.start_controller();

    let report = cli.wait().exits(0).row();
    assert_provisioned_once(&site, &report, &report);
    assert_eq!(site.host().holds(), 1);
    wait_until("the result is acknowledged", || site.node.status()["undelivered_results"] == 0);
}

#[test]
#[ignore = "needs root"]
fn a_running_task_that_is_delivered_again_runs_once() {
    let mut site = Site::start();
    site.host().hold("useradd", BEFORE_THE_TOOL);
    let task = site.detach(PROVISION, user("ana", 20001));
    site.host().wait_for_holds(1);

    site.fleet.kill_controller();
    site.fleet.start_controller();
    // Deliveries keep their order, so the held task has come again by the time that this one ends.
    site.fleet.result_of(&site.detach(HEARTBEAT, json!({})));
    site.host().release();
    assert_provisioned_once(&site, &task, &site.fleet.result_of(&task));
    assert_eq!(site.host().holds(), 1);
}

#[test]
#[ignore = "needs root"]
fn tasks_for_an_offline_node_outlast_the_controller_and_keep_their_order() {
    let mut site = Site::start();
    site.fleet.take_offline(&mut site.node);
    let grant = site.run(PROVISION, user("ana", 20001));
    assert_eq!(grant["status"], "queued");
    let rotation = json!({ "username_on_node": "ana", "ssh_public_keys": [Key::named("new").line()] });
    let rotation = site.run(INSTALL_KEYS, rotation);

    site.fleet.kill_controller();
    site.fleet.start_controller();
    site.node.start("");
    for task in [grant, rotation] {
        assert_has(&site.fleet.result_of(&task), json!({ "status": "success", "changed": true }));
        assert_eq!(site.fleet.endings_of(&task), 1);
    }
    site.assert_keys("/home/ana/.ssh/authorized_keys", &["new"]);
}

#[test]
fn a_state_folder_has_one_agent_and_a_database_one_controller() {
    let fleet = Fleet::start();
    let node = fleet.online_node("gpu1");
    node.command("run").finish().complains(1, "another agent is running");
    let second = format!("serve --listen {}", own_address());
    fleet.controller(&second).finish().complains(1, "another controller is running");
    fleet.ok("run node.heartbeat_check --node gpu1");
}
