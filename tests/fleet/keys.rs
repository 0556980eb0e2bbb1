//! What happens to `authorized_keys`.

use crate::support::*;

const KEYS: &str = "/home/ana/.ssh/authorized_keys";

fn install(user: &str, key: &str) -> Value {
    json!({ "username_on_node": user, "ssh_public_keys": [Key::named(key).line()] })
}

fn present(id: &str, key: &str) -> Value {
    with(absent(id), json!({ "desired_state": "present", "public_key": Key::named(key).line() }))
}

fn absent(id: &str) -> Value {
    json!({ "username_on_node": "ana", "managed_key_id": id, "desired_state": "absent" })
}

fn append(site: &Site, text: &str) -> String {
    let content = site.host().read(KEYS) + text;
    site.host().write(KEYS, &content);
    content
}

#[test]
#[ignore = "needs root"]
fn a_comment_lands_verbatim_and_runs_nothing() {
    let site = Site::start();
    let comments = [
        r#"it's "mine""#,
        "$(touch /tmp/ran)",
        "`touch /tmp/ran`",
        "100% %s %n \\n",
        "'; touch /tmp/ran #",
        "é 鍵",
    ];
    let mut lines = comments.map(|comment| Key::named(comment).line());
    lines[0].insert_str(0, r#"restrict,command="echo \"a, b\"" "#);
    site.change(PROVISION, with(user("ana", 20001), json!({ "ssh_public_keys": lines })));
    assert_eq!(site.host().read(KEYS), lines.join("\n") + "\n");
    site.assert_keys(KEYS, &comments);
    assert!(!site.host().has("/tmp/ran"));
}

#[test]
#[ignore = "needs root"]
fn installing_replaces_our_keys_and_only_exclusive_drops_hers() {
    let site = Site::with_ana();
    append(&site, &Key::named("own").line());
    site.change(MANAGE_KEY, present("k1", "managed"));

    site.change(INSTALL_KEYS, with(install("ana", "second"), json!({ "exclusive": false })));
    site.assert_keys(KEYS, &["own", "managed", "second"]);

    // sshd reads this file too, so a key there would outlast an exclusive install.
    site.host().sh("runuser -u ana -- cp /home/ana/.ssh/authorized_keys /home/ana/.ssh/authorized_keys2");
    site.change(INSTALL_KEYS, install("ana", "third"));
    site.assert_keys(KEYS, &["managed", "third"]);
    site.assert_keys("/home/ana/.ssh/authorized_keys2", &["managed"]);

    site.refuses(INSTALL_KEYS, install("nemo", "third"), "not_found");
}

#[test]
#[ignore = "needs root"]
fn a_managed_key_comes_and_goes_without_touching_other_lines() {
    let site = Site::with_ana();
    let hers = append(&site, &format!("# mine\r\n\n  {}  \r\n", Key::named("own").line()));
    let block = |id| {
        let key = Key::named("managed").line();
        format!("{hers}# BEGIN GPUAAS MANAGED SSH KEY: {id}\n{key}\n# END GPUAAS MANAGED SSH KEY: {id}\n")
    };

    site.change(MANAGE_KEY, present("k1", "managed"));
    assert_eq!(site.host().read(KEYS), block("k1"));
    assert_eq!(site.change(MANAGE_KEY, present("k2", "managed"))["output"]["replaced_ids"], json!(["k1"]));
    assert_eq!(site.host().read(KEYS), block("k2"));
    assert_eq!(site.change(MANAGE_KEY, absent("k2"))["output"]["still_authorized"], false);
    assert_eq!(site.host().read(KEYS), hers);

    site.change(MANAGE_KEY, present("k3", "own"));
    assert_eq!(site.change(MANAGE_KEY, absent("k3"))["output"]["still_authorized"], true);

    append(&site, &format!("# BEGIN GPUAAS MANAGED SSH KEY: k4\n{}\n", Key::named("later").line()));
    site.change(MANAGE_KEY, absent("k4"));
    site.assert_keys(KEYS, &["ana", "own", "later"]);
}

#[test]
#[ignore = "needs root"]
fn keys_go_where_sshd_reads_them_but_never_in_a_file_for_everyone() {
    let site = Site::start();
    let configure = |files| {
        site.host().write("/etc/ssh/sshd_config.d/keys.conf", &format!("AuthorizedKeysFile {files}\n"))
    };
    site.host().sh("mkdir -m 751 /etc/ssh/keys");

    configure("/etc/ssh/keys/everyone");
    assert_says(&site.refuses(PROVISION, user("ana", 20001), "unsupported"), "AuthorizedKeysFile");

    configure("/etc/ssh/keys/everyone /etc/ssh/keys/%u");
    site.change(PROVISION, user("ana", 20001));
    site.assert_keys("/etc/ssh/keys/ana", &["ana"]);
    assert_eq!(site.host().sh("stat -c '%U %a' /etc/ssh/keys; ls -A /etc/ssh/keys"), "root 751\nana");
    assert!(!site.host().has(KEYS));

    site.change(REVOKE, json!({ "username_on_node": "ana" }));
    assert!(!site.host().has("/etc/ssh/keys/ana"));
}

#[test]
#[ignore = "needs root"]
fn nothing_that_she_plants_in_her_home_leads_root_astray() {
    let site = Site::with_ana();
    site.host().sh("mkdir /mnt/roots; echo precious >/mnt/roots/authorized_keys");
    for trap in [
        "mkdir .ssh; ln -s /mnt/roots/authorized_keys .ssh/",
        "ln -s /mnt/roots .ssh",
        "mkdir .ssh; mkfifo .ssh/authorized_keys",
    ] {
        site.host().sh(&format!("cd /home/ana; runuser -u ana -- sh -ec 'rm -r .ssh; {trap}'"));
        site.refuses(INSTALL_KEYS, install("ana", "second"), "policy");
    }
    // Root could read this folder, so the refusal shows that the agent acts as her.
    site.host().sh("rm -r /home/ana/.ssh; mkdir -m 700 /home/ana/.ssh");
    assert_says(&site.refuses(INSTALL_KEYS, install("ana", "second"), "host_error"), "Permission denied");
}

#[test]
#[ignore = "needs root"]
fn an_adopted_account_takes_keys_and_nothing_else() {
    let site = Site::with_agent_flags("--adopt-users ubuntu,root");
    let (own, keys) = (Key::named("own").line(), "/home/ubuntu/.ssh/authorized_keys");
    site.host()
        .sh(&format!("useradd -m ubuntu; runuser -u ubuntu -- sh -c 'mkdir ~/.ssh; echo {own} >{keys}'"));

    site.change(INSTALL_KEYS, install("ubuntu", "first"));
    site.change(INSTALL_KEYS, install("ubuntu", "second"));
    site.assert_keys(keys, &["own", "second"]);
    site.refuses(PROVISION, user("ubuntu", 20001), "not_managed");
    site.refuses(REVOKE, json!({ "username_on_node": "ubuntu" }), "not_managed");
    site.refuses(INSTALL_KEYS, install("root", "first"), "not_managed");
}

#[test]
#[ignore = "needs root"]
fn a_revoked_key_leaves_every_account_of_ours() {
    let site = Site::with_agent_flags("--adopt-users ubuntu");
    let (stolen, kept) = (Key::named("stolen"), Key::named("kept").line());
    for name in ["ubuntu", "stranger"] {
        let fill = format!(
            "mkdir ~/.ssh; printf \"%s\\n\" \"no-pty {}\" \"{kept}\" >~/.ssh/authorized_keys",
            stolen.line()
        );
        site.host().sh(&format!("useradd -m {name}; runuser -u {name} -- sh -c '{fill}'"));
    }
    site.change(PROVISION, user("ana", 20001));
    site.change(PROVISION, user("bo", 20002));
    site.change(MANAGE_KEY, present("k1", "stolen"));

    let report = site.change("node.revoke_key", json!({ "fingerprint": stolen.fingerprint() }));
    assert_has(&report["output"], json!({ "verified": true, "accounts": ["ana", "ubuntu"] }));
    site.assert_keys(KEYS, &["ana"]);
    site.assert_keys("/home/ubuntu/.ssh/authorized_keys", &["kept"]);
    site.assert_keys("/home/stranger/.ssh/authorized_keys", &["stolen", "kept"]);
}
