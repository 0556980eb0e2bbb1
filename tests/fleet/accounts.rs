//! `allocation.provision_user`, confirmed by the host's own tools.

use crate::support::*;

const KEYS: &str = "/home/ana/.ssh/authorized_keys";

#[test]
#[ignore = "needs root"]
fn a_provisioned_user_is_a_real_account() {
    let site = Site::start();
    let keys = [Key::named("laptop").line(), Key::named("desktop").line()];
    let params = with(user("ana", 20001), json!({ "ssh_public_keys": keys, "supplemental_gids": [30001] }));
    let report = site.change(PROVISION, params);

    let output = json!({ "applied": true, "verified": true, "username": "ana", "uid": 20001, "gid": 20001, "ssh_key_count": 2 });
    assert_has(&report, json!({ "node": "gpu1", "pinned": true, "warnings": [], "output": output }));
    site.assert_keys(KEYS, &["laptop", "desktop"]);
    for (probe, finding) in [
        ("getent passwd ana", "ana:x:20001:20001::/home/ana:/bin/bash"),
        ("getent group 20001 30001", "ana:x:20001:\ngpuaas-sup-30001:x:30001:ana"),
        ("cd /home/ana; stat -c '%U %a' . .ssh .ssh/authorized_keys", "ana 700\nana 700\nana 600"),
        ("stat -c %U /home/ana/.bashrc", "ana"),
        ("visudo -c | grep ana", "/etc/sudoers.d/80-gpuaas-allocation-ana: parsed OK"),
        ("runuser -u ana -- sudo -n id -u", "0"),
    ] {
        assert_eq!(site.host().sh(probe), finding, "{probe}");
    }
}

#[test]
#[ignore = "needs root"]
fn a_rerun_converges() {
    let (site, mut params) = (Site::with_ana(), user("ana", 20001));
    site.host().sh("runuser -u ana -- touch /home/ana/notes /tmp/scratch");
    let owners = "stat -c %u:%g /home/ana /home/ana/notes /home/ana/.ssh/authorized_keys /tmp/scratch | uniq";
    for (change, probe, finding) in [
        (json!({ "uid": 20002 }), owners, "20002:20001"),
        (json!({ "gid": 20003 }), owners, "20002:20003"),
        (json!({ "supplemental_gids": [30001, 30002] }), "id -G ana", "20003 30001 30002"),
        (
            json!({ "supplemental_gids": [30002] }),
            "getent group | grep -E ':[23]000.:'",
            "ana:x:20003:\ngpuaas-sup-30002:x:30002:ana",
        ),
        (json!({ "sudo": false }), "runuser -u ana -- sudo -n id -u || echo refused", "refused"),
        (json!({ "sudo": true }), "runuser -u ana -- sudo -n id -u", "0"),
        (
            json!({ "ssh_public_keys": [Key::named("new").line()] }),
            "cut -d' ' -f3 /home/ana/.ssh/authorized_keys",
            "new",
        ),
    ] {
        params = with(params, change);
        site.change(PROVISION, params.clone());
        assert_eq!(site.host().sh(probe), finding, "{params}");
    }
    assert_eq!(site.host().sh("getent passwd ana"), "ana:x:20002:20003::/home/ana:/bin/bash");
}

#[test]
#[ignore = "needs root"]
fn a_rerun_repairs_what_was_damaged_by_hand() {
    let site = Site::with_ana();
    let sound = site.host().snapshot();
    for damage in [
        "usermod --expiredate 1 ana",
        "usermod --append --groups adm ana",
        "chmod 644 /etc/sudoers.d/80-gpuaas-allocation-ana",
        "rm /home/ana/.ssh/authorized_keys",
        "chmod 666 /home/ana/.ssh/authorized_keys",
        "userdel ana",
    ] {
        site.host().sh(damage);
        assert_has(&site.run(PROVISION, user("ana", 20001)), json!({ "status": "success", "changed": true }));
        assert_eq!(site.host().snapshot(), sound, "{damage}");
    }
}

#[test]
#[ignore = "needs root"]
fn a_dry_run_lists_the_changes_and_makes_none() {
    let site = Site::start();
    let key = Key::named("second").line();
    for (task_type, params) in [
        (PROVISION, user("ana", 20001)),
        (INSTALL_KEYS, json!({ "username_on_node": "ana", "ssh_public_keys": [key] })),
        ("node.revoke_key", json!({ "public_key": key })),
        (REVOKE, json!({ "username_on_node": "ana" })),
    ] {
        let before = (site.host().snapshot(), site.node.status()["holdings"].clone());
        let rehearsal = site.fleet.run(task_type, params.clone(), "--node gpu1 --dry-run");
        assert_has(
            &rehearsal,
            json!({ "status": "success", "dry_run": true, "changed": false, "output": null }),
        );
        assert_eq!((site.host().snapshot(), site.node.status()["holdings"].clone()), before);
        assert_has(&site.run(task_type, params), json!({ "changed": true, "changes": rehearsal["changes"] }));
    }
}

#[test]
#[ignore = "needs root"]
fn accounts_that_the_agent_did_not_make_are_refused() {
    let site = Site::start();
    site.host().sh("useradd --create-home ubuntu; sed -i 's/^passwd:.*/& extrausers/' /etc/nsswitch.conf");
    site.host().write("/var/lib/extrausers/passwd", "remote:x:25000:25000::/home/remote:/bin/sh\n");
    site.host().sh("getent passwd remote");
    for name in ["root", "ubuntu", "remote"] {
        let (account, key) = (json!({ "username_on_node": name }), Key::named("intruder").line());
        let managed = json!({ "managed_key_id": "k1", "desired_state": "present", "public_key": key });
        site.refuses(PROVISION, user(name, 20001), "not_managed");
        site.refuses(INSTALL_KEYS, with(account.clone(), json!({ "ssh_public_keys": [key] })), "not_managed");
        site.refuses(MANAGE_KEY, with(account.clone(), managed), "not_managed");
        site.refuses(REVOKE, account, "not_managed");
    }
    assert_says(&site.refuses(PROVISION, user("ana", 25000), "conflict"), "remote");
}

#[test]
#[ignore = "needs root"]
fn what_is_someone_elses_is_not_taken() {
    let site = Site::start();
    let allocation =
        |digit: &str| json!({ "allocation_id": format!("{}-0000-4000-8000-000000000000", digit.repeat(8)) });
    site.change(PROVISION, with(user("ana", 20001), allocation("1")));
    site.host().sh("mkdir /home/old; chown 1234 /home/old; ln -s /etc /mnt/link");
    for (change, error) in [
        (json!({ "uid": 20001 }), "conflict"),
        (json!({ "home": "/home/ana" }), "conflict"),
        (json!({ "home": "/home/old" }), "conflict"),
        (with(allocation("2"), json!({ "sudo": false })), "conflict"),
        (json!({ "home": "/etc/bo" }), "policy"),
        (json!({ "home": "/mnt" }), "policy"),
        (json!({ "home": "/home/ana/bo" }), "policy"),
        (json!({ "home": "/mnt/link/bo" }), "policy"),
    ] {
        site.refuses(PROVISION, with(user("bo", 20002), change), error);
    }
}

#[test]
#[ignore = "needs root"]
fn twenty_users_at_once_take_turns_at_the_account_files() {
    let site = Site::start();
    site.host().hold("sshd", "hold; exec $real \"$@\"");
    let alone = "mkdir /run/editing || exit 99; $real \"$@\"; status=$?; rmdir /run/editing; exit $status";
    ["groupadd", "useradd"].iter().for_each(|tool| site.host().wrap(tool, alone));
    let tasks: Vec<_> =
        (20001..=20020).map(|id| site.detach(PROVISION, user(&format!("u{id}"), id))).collect();
    site.host().wait_for_holds(16);
    site.host().release();
    for (id, task) in (20001..).zip(&tasks) {
        assert_has(&site.fleet.result_of(task), json!({ "status": "success" }));
        assert_eq!(site.host().sh(&format!("stat -c %u /home/u{id}")), id.to_string());
    }
    site.host().sh("grpck --read-only; visudo -c");
}

#[test]
#[ignore = "needs root"]
fn someone_elses_lock_on_passwd_is_waited_for_and_left_alone() {
    let site = Site::start();
    // The shadow tools honour a lock file that names a live process.
    site.host().write("/etc/passwd.lock", "1\0");
    site.host().wrap("useradd", "$real \"$@\" || { touch /run/turned-away; exit 1; }");
    let task = site.detach(PROVISION, user("ana", 20001));
    wait_until("useradd gives up once", || site.host().has("/run/turned-away"));
    site.host().sh("rm /etc/passwd.lock");
    assert_has(&site.fleet.result_of(&task), json!({ "status": "success" }));
}

#[test]
#[ignore = "needs root"]
fn a_tenant_gets_no_subordinate_ids_with_which_to_become_another() {
    let site = Site::with_ana();
    site.host().sh("useradd control; grep ^control: /etc/subuid");
    assert!(!site.host().succeeds("grep ^ana: /etc/subuid /etc/subgid"));
}

#[test]
#[ignore = "needs root"]
fn her_environment_file_follows_her_uid() {
    let site = Site::with_ana();
    site.change("runtime.write_env_file", json!({ "name": "app", "owner": "ana" }));
    site.change(PROVISION, user("ana", 20002));
    assert_eq!(site.host().sh("stat -c %u:%g /etc/gpuaas/env/app.env"), "20002:20002");
}
