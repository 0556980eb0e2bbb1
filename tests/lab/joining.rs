//! A new host joins from user data.

use serde::Deserialize;
use serde_json::json;
use xtask::Checked;
use xtask::deb::Product;

use crate::support::Fleet;

/// The two cloud-init modules that our user data uses.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct UserData {
    write_files: Vec<File>,
    runcmd: Vec<Vec<String>>,
}

#[derive(Deserialize)]
struct File {
    path: String,
    permissions: String,
    content: String,
}

fn apply(fleet: &Fleet, node: &str, user_data: &str) -> bool {
    let UserData { write_files, runcmd } = serde_saphyr::from_str(user_data).unwrap();
    for File { path, permissions, content } in write_files {
        let write = r#"printf %s "$2" | install -DTm "$1" /dev/stdin "$0""#;
        fleet.lab.exec(node, ["sh", "-c", write, &path, &permissions, &content]).read().unwrap();
    }
    runcmd.iter().all(|argv| fleet.lab.exec(node, argv).read().is_ok())
}

#[test]
#[ignore = "needs root"]
fn user_data_installs_only_the_package_that_it_was_made_for_and_enrolls() {
    let fleet = Fleet::up("joining", 0);
    let node = fleet.lab.add_bare_node().unwrap();
    fleet.sh(&node, "rm -f /etc/apt/sources.list /etc/apt/sources.list.d/*");
    let serve = |package| fleet.lab.copy_in("hub", package, "/srv/www/agent.deb").unwrap();
    serve(Product::Agent.package_in(&fleet.packages.folder).unwrap());
    let user_data = fleet.sh(
        "hub",
        "gpuaas tokens create --cloud-init --package-url 'http://hub:8000/agent.deb?a=1&b' --label rack=7",
    );
    assert!(user_data.starts_with("#cloud-config\n"));

    serve(fleet.packages.newer_agent.clone());
    assert!(!apply(&fleet, &node, &user_data));
    assert!(!fleet.holds(&node, "dpkg --status gpuaas-node-agent"));

    serve(Product::Agent.package_in(&fleet.packages.folder).unwrap());
    assert!(apply(&fleet, &node, &user_data));
    fleet.lab.wait_online(&node).unwrap();
    fleet.run(&node, "node.heartbeat_check", json!({})).succeeded();
    assert!(fleet.sh("hub", "gpuaas nodes list --selector rack=7").starts_with(&node));
}
