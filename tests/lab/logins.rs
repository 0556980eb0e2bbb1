//! A tenant's way in, by real ssh, and how it is closed.

use std::process::Stdio;

use serde_json::json;

use crate::support::Fleet;

fn ssh(key: &str) -> String {
    format!(
        "ssh -i /root/{key} -o IdentitiesOnly=yes -o BatchMode=yes -o StrictHostKeyChecking=accept-new ana@node1"
    )
}

#[test]
#[ignore = "needs root"]
fn a_user_logs_in_until_she_is_revoked_and_then_nothing_of_hers_runs() {
    let fleet = Fleet::up("logins", 1);
    let keys = [("one", "ed25519"), ("two", "ecdsa")].map(|(name, kind)| {
        fleet.sh("hub", &format!("ssh-keygen -q -t {kind} -N '' -f /root/{name}; cat /root/{name}.pub"))
    });
    let ana = json!({"username_on_node": "ana", "uid": 20001, "gid": 20001, "ssh_public_keys": keys});
    assert_eq!(fleet.run("node1", "allocation.provision_user", ana).succeeded().warnings, [""; 0]);

    for key in ["one", "two"] {
        assert_eq!(fleet.sh("hub", &format!("{} 'id -un; sudo -n id -un'", ssh(key))), "ana\nroot");
    }
    let agent = fleet.sh("node1", "systemctl show --value -p MainPID gpuaas-node-agent");
    assert!(
        fleet.sh("node1", "ss -Hatup").contains(&format!("pid={agent},")),
        "ss must be able to see its sockets"
    );
    assert!(!fleet.sh("node1", "ss -Hlp").contains(&format!("pid={agent},")), "the agent listens");
    let namespaces =
        fleet.sh("node1", &format!("readlink /proc/1/ns/mnt /proc/{agent}/ns/mnt | uniq | wc -l"));
    assert_eq!(namespaces, "1", "the agent's mounts would be hidden from the host");

    // Everything that she can leave running: a login, a lingering service, a cron job, a daemon, and one as root.
    let plant = "sudo loginctl enable-linger ana; systemd-run --user -p Restart=always sleep 7001; \
                 echo \"* * * * * sleep 7002\" | crontab; (trap \"\" TERM HUP; setsid sleep 7003 &) >/dev/null 2>&1; \
                 sudo setsid -f sleep 7004 >/dev/null 2>&1; exec sleep 7005";
    let mut login = fleet.lab.exec("hub", ["sh", "-c", &format!("{} '{plant}'", ssh("one"))]);
    let mut login = login.stdin(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    fleet.wait_until("node1", "test $(pgrep -cfx '(/usr/bin/)?sleep 700[1345]') = 4");
    let service = json!({"name": "hers", "user": "ana", "command": ["sleep", "7006"], "restart": "always"});
    fleet.run("node1", "runtime.install_service_unit", service).succeeded();
    fleet.run("node1", "runtime.write_env_file", json!({"name": "hers", "owner": "ana"})).succeeded();

    let revoke =
        || fleet.run("node1", "allocation.revoke_user", json!({"username_on_node": "ana"})).succeeded();
    revoke();

    for leftover in [
        "pgrep -fx '(/usr/bin/)?sleep 700.'",
        "pgrep -u 20001",
        "getent passwd ana",
        "systemctl is-active user@20001.service",
        "ls /var/lib/systemd/linger/ana",
        "ls /var/spool/cron/crontabs/ana",
        "ls /etc/systemd/system/gpuaas-svc-hers.service",
        "ls /etc/gpuaas/env/hers.env",
    ] {
        assert!(!fleet.holds("node1", leftover), "{leftover}");
    }
    assert!(!login.wait().unwrap().success());
    assert!(!fleet.holds("hub", &format!("{} true", ssh("one"))));
    revoke().unchanged();
}

#[test]
#[ignore = "needs root"]
fn keys_work_with_an_sshd_that_has_no_pam_and_its_own_place_for_them() {
    let fleet = Fleet::up("sshd", 1);
    fleet.sh("node1", "printf 'UsePAM no\\nAuthorizedKeysFile /etc/ssh/keys/%%u\\n' > /etc/ssh/sshd_config.d/0.conf; systemctl restart ssh");
    let key = fleet.sh("hub", "ssh-keygen -q -t ed25519 -N '' -f /root/one; cat /root/one.pub");
    let ana =
        json!({"username_on_node": "ana", "uid": 20001, "gid": 20001, "ssh_public_keys": key, "sudo": false});
    fleet.run("node1", "allocation.provision_user", ana).succeeded();

    assert_eq!(fleet.sh("hub", &format!("{} id -un", ssh("one"))), "ana");
    assert!(!fleet.holds("hub", &format!("{} sudo -n true", ssh("one"))));

    fleet.run("node1", "node.revoke_key", json!({"public_key": key})).succeeded();
    assert!(!fleet.holds("hub", &format!("{} true", ssh("one"))));
}
