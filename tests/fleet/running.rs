//! Timeouts, cancels, slots and output of tasks that are under way.

use crate::support::*;

/// Starts a child, and a daemon that has left both the session and its parent.
const LEAVE_CHILDREN: &str = "sleep 601 & (setsid sleep 602 &); hold";

fn children_remain(site: &Site) -> bool {
    site.host().succeeds("pgrep --exact 'sleep|useradd'")
}

#[test]
#[ignore = "needs root"]
fn a_timeout_ends_the_process_tree() {
    let site = Site::start();
    site.host().hold("useradd", LEAVE_CHILDREN);
    // On a busy machine the time may run out before useradd starts.
    wait_until("a timeout strikes in useradd", || {
        let report = site.fleet.run(PROVISION, user("ana", 20001), "--node gpu1 --timeout 3s");
        assert_has(&report, json!({ "error": "timeout", "retryable": true }));
        site.host().holds() > 0
    });
    wait_until("the processes are gone", || !children_remain(&site));
}

#[test]
#[ignore = "needs root"]
fn a_cancel_ends_the_process_tree_or_the_wait_in_line() {
    let site = Site::start();
    site.host().hold("useradd", LEAVE_CHILDREN);
    let [running, waiting] = [(); 2].map(|()| site.detach(PROVISION, user("ana", 20001)));
    site.host().wait_for_holds(1);
    let cancel = |task: &Value, flags: &str| {
        site.fleet.ok(&format!("tasks cancel {} {flags}", text(&task["task_id"])))
    };

    site.fleet.ok("keygen --signing-key stranger");
    cancel(&running, "--signing-key stranger");
    site.node.agent().wait_for_log("refused a cancel");
    cancel(&waiting, "");
    assert_has(&site.fleet.result_of(&waiting), json!({ "status": "rejected", "error": "cancelled" }));
    assert!(children_remain(&site));

    cancel(&running, "");
    let report = site.fleet.result_of(&running);
    assert_has(&report, json!({ "status": "failed", "error": "cancelled", "changed": true }));
    assert_says(text(&report["warnings"][0]), "create user ana");
    wait_until("the processes are gone", || !children_remain(&site));
}

#[test]
#[ignore = "needs root"]
fn a_revocation_does_not_wait_for_a_slot() {
    let site = Site::with_ana();
    site.host().hold("sshd", "case $* in *user=busy*) hold;; esac; exec $real \"$@\"");
    let occupy =
        |id| site.fleet.run(PROVISION, user(&format!("busy{id}"), id), "--node gpu1 --detach --dry-run");
    let tasks: Vec<_> = (30001..=30017).map(occupy).collect();
    site.host().wait_for_holds(16);

    assert_has(&site.run(REVOKE, json!({ "username_on_node": "ana" })), json!({ "status": "success" }));
    assert_eq!((site.host().holds(), site.fleet.ok("tasks list --unfinished").len()), (16, 17));
    site.host().release();
    assert_has(&site.fleet.result_of(&tasks[16]), json!({ "status": "success" }));
}

#[test]
#[ignore = "needs root"]
fn progress_streams_while_the_task_runs() {
    let site = Site::start();
    site.host()
        .hold("useradd", "echo 'asking https://ana:hunter2@directory.invalid/'; hold; exec $real \"$@\"");
    site.fleet.write("ana.json", user("ana", 20001).to_string());
    let cli = Daemon::start(&mut site.fleet.cli(&format!("run {PROVISION} -f ana.json --node gpu1")));
    cli.wait_for_log("gpu1: create user ana (uid 20001)\ngpu1: asking https://REDACTED@directory.invalid/\n");
    site.host().release();
    assert_says(&cli.wait().exits(0).stdout, "gpu1: success, changed");
}

#[test]
#[ignore = "needs root"]
fn ten_mebibytes_of_output_are_cut_and_break_nothing() {
    let site = Site::start();
    let flood = "head -c 10M /dev/zero | tr '\\0' x | fold -w 4000";
    site.host().wrap("useradd", &format!("echo 'useradd: cannot open the file'; {flood}; exit 1"));
    let report = site.run(PROVISION, user("ana", 20001));
    assert_has(&report, json!({ "status": "failed", "error": "command_failed" }));
    assert!(text(&report["message"]).starts_with("useradd: cannot open the file"));
    assert_eq!(report["output"]["log_tail"].as_array().unwrap().len(), 80);

    let progress = site.fleet.cli(&format!("tasks watch {}", text(&report["task_id"]))).finish().stderr;
    assert!(progress.len() < 4 << 20);
    assert_says(progress.lines().last().unwrap(), "passed 4 MiB");
    assert_has(&site.run(HEARTBEAT, json!({})), json!({ "status": "success" }));
    assert!(!column(&site.fleet.ok("events"), "kind").contains(&"node_offline"));
}

#[test]
#[ignore = "needs root"]
fn a_sent_task_stays_open_until_its_revoked_node_is_removed() {
    let site = Site::of(Fleet::serving("--heartbeat 1s"), "");
    site.host().hold("useradd", "hold");
    let task = site.detach(PROVISION, user("ana", 20001));
    site.host().wait_for_holds(1);

    site.fleet.ok("nodes revoke gpu1");
    assert_eq!(site.fleet.result_of(&task)["status"], "sent", "the CLI stops waiting for it");
    site.fleet.ok("nodes remove gpu1");
    assert_has(&site.fleet.result_of(&task), json!({ "status": "failed", "error": "node_removed" }));
}
