//! One container's life, on each runtime.

use serde_json::json;

use super::{Node, PRIVATE_IMAGE, SECRET, login, uuids, with};

#[test]
#[ignore = "needs root"]
fn on_docker() {
    a_containers_life(&Node::up("container", "docker"));
}

#[test]
#[ignore = "needs root"]
fn on_podman() {
    a_containers_life(&Node::up("container", "podman"));
}

fn a_containers_life(node: &Node) {
    node.record_arguments();
    node.sh("mkdir -p /data/models; echo weights > /data/models/m");
    let launch = json!({
        "name": "w1", "runtime": node.runtime, "image": PRIVATE_IMAGE, "registry_auth": login(), "gpus": 2,
        "secret_env": {"TOKEN": SECRET}, "ports": ["8080:80"], "restart": "always",
        "mounts": [{"source": "/data/models", "target": "/models", "read_only": true}, {"source": "cache", "target": "/cache"}],
        "readiness": {"port": 80, "path": "/token"},
    });
    let relaunch = |changes| node.run("oci_launch", with(&launch, changes));
    let control = |action: &str| node.run("oci_control", json!({"name": "w1", "action": action}));

    // A pull that fails says what to do, and holds nothing.
    relaunch(json!({"registry_auth": null})).ended_as("command_failed", "hub:5001 wants a login");
    relaunch(json!({"registry_auth": {"username": "lab", "password": "tell-nobody"}}))
        .ended_as("command_failed", "check the username and password");
    assert_eq!(node.holders(), json!({}));
    let rehearsal =
        node.fleet.run_with("node1", "workload.oci_launch", launch.clone(), &["--dry-run"]).succeeded();
    assert_eq!(rehearsal.changes[1], "run container w1, with GPUs 0000:1a:00.0, 0000:1b:00.0");

    let first = relaunch(json!({})).succeeded();
    let id = &first.output["container_id"];
    assert_eq!((&first.output["state"], &first.output["gpus"]), (&json!("running"), &uuids(&[0, 1])));
    assert!(first.output["image_digest"].as_str().unwrap().starts_with("sha256:"));
    assert_eq!(first.output["ports"][0], "0.0.0.0:8080:80/tcp");
    assert_eq!(
        ["gpus", "visible", "token"].map(|file| node.fetch(8080, file)),
        ["nvidia2\nnvidia3", "void", SECRET]
    );
    assert_eq!(
        node.engine("exec w1 sh -c 'cat /models/m; ! touch /models/x && echo kept > /cache/file'"),
        "weights"
    );
    assert_eq!(node.engine("inspect --format '{{.HostConfig.ShmSize}}' w1"), (16_u64 << 30).to_string());
    assert!(
        node.engine("inspect --format '{{json .HostConfig.LogConfig}}' w1").to_lowercase().contains("\"50m")
    );
    assert_eq!(control("logs").succeeded().output["logs"], "serving with (secret).\n");

    // Neither the agent's death nor a reload of systemd touches it.
    let started_at = || node.engine("inspect --format '{{.State.StartedAt}}' w1");
    let first_start = started_at();
    node.sh("systemctl kill --signal=KILL gpuaas-node-agent; systemctl daemon-reload; systemctl restart gpuaas-node-agent");
    assert_eq!(relaunch(json!({})).succeeded().unchanged().output["container_id"], *id);
    assert_eq!(
        node.engine("exec w1 sh -c 'head -c1 /dev/nvidia2 /dev/nvidia3 > /dev/null && echo opens'"),
        "opens"
    );

    // Nor do launches that fail.
    relaunch(json!({"image": "hub:5001/team/server:2"})).ended_as("not_found", "check the name and the tag");
    node.launch("w2", json!({"gpus": 1, "ports": ["8080:80"]})).ended_as("conflict", "a host port is in use");
    let crash = json!({
        "gpus": 1, "secret_env": {"TOKEN": "tell-nobody"}, "command": ["sh", "-c", "echo error: bad token $TOKEN; exit 3"],
    });
    node.launch("w2", crash.clone())
        .ended_as("command_failed", "error: bad token (secret) (container w2 exited with 3)");
    node.launch("w2", with(&crash, json!({"restart": "always"})))
        .ended_as("command_failed", "w2 keeps exiting");
    assert_eq!((started_at(), node.container_names()), (first_start.clone(), "w1".into()));
    assert_eq!(node.holders(), json!({"w1": [0, 1]}));

    assert_eq!(control("restart").succeeded().output["container_id"], *id);
    assert_ne!(started_at(), first_start);
    node.assert_secrets_are_nowhere();

    // After a reboot, only what has a restart policy and was not stopped comes back.
    let others = [("plain", json!({"gpus": [4]})), ("stopped", json!({"restart": "always"}))];
    let tasks = others
        .map(|(name, changes)| node.fleet.start("node1", "workload.oci_launch", node.server(name, changes)));
    tasks.iter().for_each(|task| drop(node.fleet.finish(task).succeeded()));
    node.run("oci_control", json!({"name": "stopped", "action": "stop"})).succeeded();
    node.reboot();
    assert_eq!(node.fetch(8080, "gpus"), "nvidia2\nnvidia3");
    assert_eq!(control("status").succeeded().output["container_id"], *id);
    assert_eq!(node.engine("ps --format '{{.Names}}'"), "w1");
    let plain = |action: &str| node.run("oci_control", json!({"name": "plain", "action": action}));
    assert_eq!(plain("status").succeeded().output["state"], "exited");
    assert_eq!(node.holders(), json!({"w1": [0, 1], "plain": [4]}));

    node.engine("rm plain");
    assert_eq!(node.holders(), json!({"w1": [0, 1]}));
    assert_eq!(plain("status").succeeded().output["state"], "missing");
    plain("start").ended_as("not_found", "launch plain again");

    assert_eq!(relaunch(json!({"pull": "always"})).succeeded().output["container_id"], *id);

    // A change replaces it, and its volume stays.
    let second = relaunch(json!({"gpus": 1})).succeeded();
    assert_ne!(second.output["container_id"], *id);
    assert_eq!(
        (node.fetch(8080, "gpus"), node.engine("exec w1 cat /cache/file")),
        ("nvidia2".into(), "kept".into())
    );

    let removed = node.run("oci_remove", json!({"name": "w1"})).succeeded().output;
    assert_eq!((&removed["freed_gpus"], &removed["kept_volumes"]), (&uuids(&[0]), &json!(["w1_cache"])));
    assert_eq!((node.holders(), node.container_names()), (json!({}), "stopped".into()));
    node.run("oci_remove", json!({"name": "w1"})).succeeded().unchanged();
    relaunch(json!({"allocation_id": "00000000-0000-4000-8000-000000000001"}))
        .ended_as("conflict", "remove its volumes");
    node.run("oci_remove", json!({"name": "w1", "remove_volumes": true})).succeeded();
    assert_eq!(
        (node.engine("volume ls --quiet"), node.sh("cat /data/models/m")),
        (String::new(), "weights".into())
    );
}
