//! Input as people write it. No agent runs where the task could change a host: the stored task is the proof.

use std::fs::File;

use crate::support::*;

fn utf16(text: &str) -> Vec<u8> {
    format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect()
}

/// The ways in which Windows saves a file.
fn savings(text: &str) -> [Vec<u8>; 4] {
    let crlf = text.replace('\n', "\r\n");
    [text.into(), format!("\u{feff}{text}").into(), utf16(&crlf), crlf.into()]
}

#[track_caller]
fn stored_params(fleet: &Fleet, run: &mut std::process::Command) -> Value {
    let report = run.args(["--detach", "-o", "json"]).finish().exits(0).row();
    fleet.one(&format!("tasks show {}", text(&report["task_id"])))["params"].take()
}

#[test]
fn untidy_parameters_give_the_same_task() {
    let (fleet, key) = (Fleet::start(), Key::named("ana").line());
    fleet.offline_node("gpu1");
    let clean = with(user("ana", 20001), json!({ "sudo": false }));
    let run = |words: &str| fleet.cli(&format!("run {PROVISION} --node gpu1 {words}"));

    let loose = json!({
        " username_on_node": " ana ", "uid": "20001", "gid": 20001.0,
        "ssh_public_keys": format!(" {key}\r\n"), "sudo": "False", "home": null,
    });
    let yaml = format!(
        "---\n# Ana\nusername_on_node: ana\nuid: '20001'\ngid: 20001\nssh_public_keys:\n  - {key}\nsudo: no\nhome:\n"
    );
    for content in [format!("{loose:#}"), yaml].iter().flat_map(|text| savings(text)) {
        fleet.write("params", content);
        assert_eq!(stored_params(&fleet, &mut run("-f params")), clean);
    }
    assert_eq!(stored_params(&fleet, run("-f -").stdin(File::open(fleet.path("params")).unwrap())), clean);
    assert_eq!(stored_params(&fleet, &mut run("-f params uid=20002"))["uid"], 20002);

    for content in savings(&format!("# her laptop\n{key}\n")) {
        fleet.write("ana.pub", content);
        let words = "username_on_node=ana uid=20001 gid=20001.0 sudo=FALSE ssh_public_keys=@ana.pub";
        assert_eq!(stored_params(&fleet, &mut run(words)), clean);
    }
}

#[test]
#[ignore = "needs root"]
fn the_agent_takes_untidy_parameters_from_a_backend() {
    let (site, key) = (Site::start(), Key::named("backend"));
    site.change(TRUST, json!({ "add": { "key": key.line() } }));
    let (backend, node, line) = (Backend::admin(&site.fleet), site.node.status(), Key::named("ana").line());
    let keys = [format!("{line}\r\n"), String::new(), line.clone()];
    let account =
        json!({ "username_on_node": "ana ", "uid": "20001", "gid": 20001.0, "sudo": "false", "home": null });
    let managed =
        json!({ "username_on_node": "ana", "managed_key_id": " k1", "public_key": Key::named("k1").line() });
    for (task_type, params) in [
        (PROVISION, with(account, json!({ "ssh_public_keys": keys }))),
        (MANAGE_KEY, with(managed, json!({ "desired_state": "Present" }))),
    ] {
        let task =
            wire::Task { params_json: format!("\u{feff}{params}\r\n"), ..task(&node, task_type, &params) };
        assert_has(&backend.run(&site.fleet, key.sign(&task)), json!({ "status": "success" }));
    }
    site.assert_keys("/home/ana/.ssh/authorized_keys", &["ana", "k1"]);
    assert_has(
        &site.run(PROVISION, with(user("ana", 20001), json!({ "sudo": false }))),
        json!({ "changed": false }),
    );
}

#[test]
fn a_mistake_is_named_and_nothing_is_sent() {
    let (fleet, key) = (Fleet::start(), Key::named("ana").line());
    fleet.offline_node("gpu1");
    fleet.write("ana.json", user("ana", 20001).to_string());
    fleet.write("wrapped.pub", format!("{}\n{}\n", &key[..50], &key[50..]));
    fleet.write("putty.ppk", "PuTTY-User-Key-File-3: ssh-ed25519\nEncryption: none\n");
    fleet.write("rfc.pub", "---- BEGIN SSH2 PUBLIC KEY ----\nAAAA\n---- END SSH2 PUBLIC KEY ----\n");
    for (words, complaint) in [
        ("username_on_node=ana.b", "username_on_node: "),
        ("username=ana", "username: unknown field; did you mean `username_on_node`?"),
        ("uid=20001.5", "uid: expected a whole number"),
        ("uid=65534", "uid: "),
        ("uid=20001 uid=20002", "uid: given twice"),
        ("supplemental_gids=30001 supplemental_gids=27", "supplemental_gids[1]: "),
        ("sudo=maybe", "sudo: expected true or false"),
        ("home=/home/../etc", "home: "),
        ("ssh_public_keys=", "at least one key"),
        ("ssh_public_keys=@missing.pub", "cannot read missing.pub"),
        ("ssh_public_keys=@signing_key", "this is a private key"),
        ("ssh_public_keys=@putty.ppk", "PuTTY"),
        ("ssh_public_keys=@rfc.pub", "RFC 4716"),
        ("ssh_public_keys=@wrapped.pub", "broken over lines"),
    ] {
        fleet.json(&format!("run {PROVISION} -f ana.json {words} --node gpu1")).complains(2, complaint);
    }
    assert!(fleet.ok("tasks list").is_empty());
}

#[test]
fn the_clis_own_files_may_be_saved_on_windows() {
    let fleet = Fleet::start();
    let _node = fleet.online_node("gpu1");
    fleet.ok("run node.heartbeat_check --node gpu1");
    for name in ["config.toml", "signing_key", "known_nodes"] {
        for content in savings(&fleet.read(name)) {
            fleet.write(name, content);
            assert_eq!(fleet.one("run node.heartbeat_check --node gpu1")["pinned"], true);
        }
    }
}

#[test]
fn the_agents_settings_file_may_be_untidy() {
    let (fleet, node) = (Fleet::start(), Node::bare("gpu1"));
    let token = fleet.token("");
    let [controller, authority, secret, keys] =
        ["controller", "ca_sha256", "token", "task_signing_pubkeys"].map(|name| text(&token[name]));
    let settings = format!(
        "# pasted\r\nexport GPUAAS_CONTROLLER=https://{controller}/\r\nGPUAAS_CA_SHA256 = {}\r\n\
         GPUAAS_ENROLLMENT_TOKEN='{}'\r\nGPUAAS_TASK_SIGNING_PUBKEYS=\"{keys}\"\r\nGPUAAS_NODE_NAME= GPU1 \r\n",
        authority.to_uppercase(),
        secret.to_uppercase(),
    );
    fleet.write("agent.env", utf16(&settings));
    node.command("enroll").env("GPUAAS_SETTINGS_FILE", fleet.path("agent.env")).finish().exits(0);
    assert_eq!(fleet.one("nodes list")["name"], "gpu1");
}

#[test]
#[ignore = "needs root"]
fn a_key_from_ssh_keygen_signs_once_its_passphrase_is_given() {
    let (fleet, host) = (Fleet::start(), Sandbox::new());
    host.sh("ssh-keygen -q -t ed25519 -a 1 -N 'open sesame' -C 'ana, at work' -f /root/key");
    fleet.write("signing_key", host.read("/root/key"));
    let _node = fleet.online_node("gpu1");

    let run = || fleet.cli("run node.heartbeat_check --node gpu1 -o json");
    run().finish().complains(2, "set GPUAAS_SIGNING_PASSPHRASE");
    run().env("GPUAAS_SIGNING_PASSPHRASE", "guess").finish().complains(2, "does not open");
    let report = run().env("GPUAAS_SIGNING_PASSPHRASE", "open sesame").finish().exits(0).row();
    assert_says(&host.sh("ssh-keygen -lf /root/key.pub"), text(&report["signer"]));
}
