//! The sudoers drop-in.

use crate::support::*;

const RULE: &str = "/etc/sudoers.d/80-gpuaas-allocation-ana";

#[test]
#[ignore = "needs root"]
fn a_rule_takes_its_name_only_after_visudo_has_passed_it() {
    let site = Site::with_ana();
    assert_eq!(site.host().sh(&format!("stat -c '%U:%G %a' {RULE}")), "root:root 440");
    assert!(site.host().read(RULE).ends_with("\n\"ana\" ALL=(ALL:ALL) NOPASSWD: ALL\n"));

    site.host().write(RULE, "ana ALL=(ALL) /usr/bin/id\n");
    let before = site.host().snapshot();
    site.host().hold("visudo", "hold; echo 'visudo: syntax error' >&2; exit 1");
    let task = site.detach(PROVISION, user("ana", 20001));
    site.host().wait_for_holds(1);
    assert!(!site.host().sh("sudo -l -U ana").contains("NOPASSWD"), "sudo reads the unchecked file");
    site.host().release();

    let report = site.fleet.result_of(&task);
    assert_has(&report, json!({ "status": "failed", "error": "command_failed", "changed": false }));
    assert_eq!(site.host().snapshot(), before);
}

#[test]
#[ignore = "needs root"]
fn a_rule_that_sudo_never_reads_is_no_success() {
    let site = Site::start();
    site.host().sh("sed -i /includedir/d /etc/sudoers");
    assert_has(
        &site.run(PROVISION, user("ana", 20001)),
        json!({ "status": "failed", "error": "verification_failed" }),
    );
}

#[test]
#[ignore = "needs root"]
fn someone_elses_broken_rule_is_a_warning() {
    let site = Site::start();
    site.host().sh("echo 'not a rule' >/etc/sudoers.d/10-other; chmod 440 /etc/sudoers.d/10-other");
    assert_says(text(&site.change(PROVISION, user("ana", 20001))["warnings"][0]), "10-other");
    assert_eq!(site.host().sh("runuser -u ana -- sudo -n id -u"), "0");
}

#[test]
#[ignore = "needs root"]
fn a_host_without_sudo_says_so() {
    let site = Site::start();
    site.host().sh("rm /usr/sbin/visudo");
    assert_says(&site.refuses(PROVISION, user("ana", 20001), "unsupported"), "visudo");
    site.change(PROVISION, with(user("ana", 20001), json!({ "sudo": false })));
}
