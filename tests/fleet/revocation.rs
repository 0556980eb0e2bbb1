//! `allocation.revoke_user`.

use crate::support::*;

fn ana() -> Value {
    json!({ "username_on_node": "ana" })
}

#[test]
#[ignore = "needs root"]
fn revoking_leaves_nothing_for_the_next_holder_of_the_uid() {
    let site = Site::start();
    let (host, pristine) = (site.host(), site.host().snapshot());
    site.change(PROVISION, with(user("ana", 20001), json!({ "supplemental_gids": [30001] })));
    host.write(
        "/mnt/mess",
        "mkdir /tmp/hers; touch /tmp/hers/a /var/tmp/b /dev/shm/c; chmod 0 /tmp/hers
         ln -s /etc /home/ana/link; ln -s /etc /tmp/link
         mkdir -p /home/ana/$(printf 'deep/%.0s' $(seq 1500))
         echo '* * * * * true' | crontab -
         trap '' TERM; setsid sleep 600 &",
    );
    host.sh("runuser -u ana -- sh -e /mnt/mess; rm /mnt/mess; touch /tmp/roots; pgrep -u 20001");
    host.sh("install -D /dev/null /var/lib/systemd/linger/ana");

    let report = site.change(REVOKE, ana());
    let facts = json!({
        "revoked": true, "idempotent": false, "reason": "allocation_released",
        "user_existed_before": true, "user_absent_after": true,
        "home_existed_before": true, "home_absent_after": true,
    });
    assert_has(&report["output"], facts);
    assert_eq!(report["changes"][0], "lock the account ana", "access closes first");
    assert!(!host.succeeds("getent passwd ana") && !host.succeeds("pgrep -u 20001"));
    assert_eq!(host.sh("find / /dev -xdev -uid 20001"), "");
    assert_eq!(host.snapshot(), pristine);
    assert!(host.has("/tmp/roots") && !host.has("/var/lib/systemd/linger/ana"));
    site.change(PROVISION, user("bo", 20001));
}

#[test]
#[ignore = "needs root"]
fn revoking_no_one_is_a_success() {
    let facts = json!({ "revoked": true, "idempotent": true, "user_existed_before": false });
    assert_has(
        &Site::start().run(REVOKE, ana()),
        json!({ "status": "success", "changed": false, "output": facts }),
    );
}

#[test]
#[ignore = "needs root"]
fn a_kept_home_loses_our_keys_and_holds_its_uid() {
    let site = Site::with_ana();
    site.host().sh("runuser -u ana -- touch /home/ana/thesis");
    let keep = with(ana(), json!({ "keep_home": true }));

    let report = site.change(REVOKE, keep.clone());
    assert_has(&report["output"], json!({ "user_absent_after": true, "home_absent_after": false }));
    assert_eq!(site.host().read("/home/ana/.ssh/authorized_keys"), "");
    site.refuses(PROVISION, user("bo", 20001), "conflict");
    // Under another uid, this may be another Ana.
    site.refuses(PROVISION, user("ana", 20002), "conflict");

    site.change(PROVISION, user("ana", 20001));
    assert_eq!(site.host().sh("stat -c %U:%G /home/ana/thesis"), "ana:ana");
    site.change(REVOKE, keep);
    site.change(REVOKE, ana());
    assert!(!site.host().has("/home/ana"));
}

#[test]
#[ignore = "needs root"]
fn deleting_never_crosses_a_mount() {
    let site = Site::with_ana();
    // A bind mount from the same file system, which a comparison of devices would miss.
    site.host().sh("mkdir /mnt/data /home/ana/data /tmp/data; touch /mnt/data/set; chown -R ana /mnt/data
                    mount --bind /mnt/data /home/ana/data; mount --bind /mnt/data /tmp/data");

    let report = site.run(REVOKE, ana());
    assert_has(&report, json!({ "status": "failed", "error": "busy", "changed": true }));
    assert_says(text(&report["message"]), "/home/ana/data");
    assert!(site.host().has("/mnt/data/set") && !site.host().succeeds("getent passwd ana"));

    site.host().sh("umount /home/ana/data");
    site.change(REVOKE, ana());
    assert!(site.host().has("/mnt/data/set") && !site.host().has("/home/ana"));
}

#[test]
#[ignore = "needs root"]
fn a_change_of_uid_never_crosses_a_mount() {
    let site = Site::with_ana();
    site.host().sh("mkdir /mnt/data /home/ana/data; touch /mnt/data/set; chown -R ana /mnt/data
                    mount --bind /mnt/data /home/ana/data");
    site.change(PROVISION, user("ana", 20002));
    assert_eq!(site.host().sh("stat -c %u /home/ana /mnt/data /mnt/data/set"), "20002\n20001\n20001");
}

#[test]
#[ignore = "needs root"]
fn a_home_that_is_not_ours_to_delete_is_kept_and_reported() {
    let site = Site::start();
    for (name, id, prepare) in [
        ("mounted", 20001, "mkdir /home/mounted; mount -t tmpfs -o uid=20001,mode=700 tmpfs /home/mounted"),
        ("older", 20002, "install -d -o 20002 /home/older"),
    ] {
        site.host().sh(&format!("{prepare}; touch /home/{name}/thesis"));
        site.change(PROVISION, user(name, id));
        let report = site.change(REVOKE, json!({ "username_on_node": name }));
        assert_has(&report["output"], json!({ "user_absent_after": true, "home_absent_after": false }));
        assert_says(text(&report["warnings"][0]), "is kept");
        assert!(site.host().has(&format!("/home/{name}/thesis")));
    }
}

#[test]
#[ignore = "needs root"]
fn a_group_goes_with_its_last_member() {
    let site = Site::with_ana();
    site.change(PROVISION, with(user("bo", 20002), json!({ "gid": 20001 })));
    site.change(REVOKE, ana());
    assert_eq!(site.host().sh("getent group 20001; id -g bo"), "ana:x:20001:\n20001");
    site.change(REVOKE, json!({ "username_on_node": "bo" }));
    assert!(!site.host().succeeds("getent group 20001"));
}

#[test]
#[ignore = "needs root"]
fn awkward_names_and_groups_come_and_go_cleanly() {
    let site = Site::start();
    site.host().sh("groupadd --gid 20001 theirs");
    let pristine = site.host().snapshot();
    for params in [
        // Named like a group that is her own but not ours, like someone else's group, and like a word of sudo's.
        user("theirs", 20001),
        user("staff", 20002),
        user("sha256", 20003),
        user("sudoedit", 20004),
        with(user(&"a".repeat(32), 20005), json!({ "supplemental_gids": [20001, 20005, 20001] })),
    ] {
        let name = text(&params["username_on_node"]);
        site.change(PROVISION, params.clone());
        assert_eq!(site.host().sh(&format!("runuser -u {name} -- sudo -n id -u")), "0");
        site.change(REVOKE, json!({ "username_on_node": name }));
        assert_eq!(site.host().snapshot(), pristine, "{name}");
    }
}

#[test]
#[ignore = "needs root"]
fn a_home_under_a_data_root_comes_and_goes() {
    let site = Site::start();
    site.change(PROVISION, with(user("ana", 20001), json!({ "home": "/data/team a/ana/" })));
    site.assert_keys("'/data/team a/ana/.ssh/authorized_keys'", &["ana"]);
    site.change(REVOKE, ana());
    assert_eq!(site.host().sh("find /data"), "/data\n/data/team a");
}

#[test]
#[ignore = "needs root"]
fn an_account_that_someone_made_anew_under_her_name_is_left_alone() {
    let site = Site::with_ana();
    site.host().sh("userdel ana; useradd --uid 1500 ana");
    site.refuses(REVOKE, ana(), "not_managed");
}

#[test]
#[ignore = "needs root"]
fn a_folder_that_someone_else_put_in_the_homes_place_is_never_taken_or_deleted() {
    let site = Site::with_ana();
    site.host().wrap("useradd", "exit 1");
    assert_has(&site.run(PROVISION, user("bo", 20002)), json!({ "status": "failed" }));
    site.host().sh("rm /usr/local/sbin/useradd; rm -r /home/ana");

    for (name, uid) in [("ana", 20001), ("bo", 20002)] {
        site.host().sh(&format!("mkdir /home/{name}; touch /home/{name}/dataset"));
        site.refuses(PROVISION, user(name, uid), "conflict");
        let report = site.run(REVOKE, json!({ "username_on_node": name }));
        assert_has(&report, json!({ "status": "success", "output": { "home_absent_after": false } }));
        assert!(site.host().has(&format!("/home/{name}/dataset")));
    }
}
