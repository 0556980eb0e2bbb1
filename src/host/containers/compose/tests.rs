use serde_json::{Value, from_value, json};

use super::*;
use crate::catalog::gpu::Gpus;
use crate::catalog::tests::parse;

#[test]
fn whatever_reaches_outside_a_container_is_found() {
    let privileges = |project: Value| from_value::<Project>(project).unwrap().reach().privileges;
    for (key, harmless, privileged) in [
        ("network_mode", json!("service:db"), json!("host")),
        ("ipc", json!("shareable"), json!("container:other")),
        ("pid", json!("service:db"), json!("host")),
        ("security_opt", json!(["no-new-privileges:true"]), json!(["apparmor=unconfined"])),
        ("volumes_from", json!(["db"]), json!(["container:other"])),
        ("devices", json!(["nvidia.com/gpu=0"]), json!([{"source": "/dev/sda", "target": "/dev/sda"}])),
        ("logging", json!({"driver": "local"}), json!({"driver": "syslog"})),
        ("volumes", json!([{"type": "tmpfs"}]), json!([{"type": "bind", "bind": {"propagation": "shared"}}])),
    ] {
        assert_eq!(privileges(json!({"services": {"a": {key: harmless}}})), [""; 0]);
        assert_eq!(privileges(json!({"services": {"a": {key: privileged}}})), [format!("services.a.{key}")]);
    }
    for key in ["privileged", "cap_add", "runtime", "userns_mode", "use_api_socket", "from_a_later_release"] {
        assert_eq!(privileges(json!({"services": {"a": {key: true}}})), [format!("services.a.{key}")]);
    }
    let shared = json!({
        "networks": {"default": {"ipam": {}}, "lan": {"driver": "macvlan"}, "theirs": {"external": true}},
        "volumes": {"data": {"driver": "local"}, "root": {"driver_opts": {"o": "bind", "device": "/"}}},
    });
    assert_eq!(
        privileges(shared),
        ["networks.lan.driver", "networks.theirs.external", "volumes.root.driver_opts"]
    );
}

#[test]
fn compose_may_read_only_the_tasks_own_files() {
    let verdict = |compose: &str| {
        let task = parse(json!({"name": "app", "compose": compose, "files": {"a.env": ""}})).unwrap();
        policy::check_references(&task).err().map(|failure| failure.code)
    };
    for (compose, expected) in [
        ("services: {a: {env_file: [./a.env, {path: .env}], extends: b}, b: {extends: {service: c}}}", None),
        (include_str!("../../../../examples/jupyter/compose.yaml"), None),
        ("services: {a: {env_file: /etc/hostname}}", Some(Code::Policy)),
        ("services: {a: {label_file: [a.env, '${FILE}']}}", Some(Code::Policy)),
        ("x-a: &a {env_file: [{path: ../b.env}]}\nservices: {a: {<<: *a}}", Some(Code::Policy)),
        ("services: {a: {extends: {file: b.yaml, service: b}}}", Some(Code::Policy)),
        ("include: [b.yaml]", Some(Code::Policy)),
        ("services: {}\n---\ninclude: [b.yaml]", Some(Code::InvalidParams)),
    ] {
        assert_eq!(verdict(compose), expected, "{compose}");
    }
}

#[test]
fn every_usual_request_for_gpus_is_taken_out() {
    let reserve = |request: Value| json!({"deploy": {"resources": {"reservations": {"devices": [request]}}}});
    for (service, meant) in [
        (reserve(json!({"driver": "nvidia", "count": 2, "capabilities": ["gpu"]})), "2"),
        (reserve(json!({"capabilities": ["gpu"]})), "all"),
        (reserve(json!({"driver": "nvidia", "device_ids": ["0", "3"]})), "0,3"),
        (reserve(json!({"driver": "cdi", "device_ids": ["nvidia.com/gpu=all"]})), "all"),
        (json!({"gpus": [{"count": -1}]}), "all"),
        (json!({"devices": ["nvidia.com/gpu=1", {"source": "nvidia.com/gpu=2"}]}), "1,2"),
        (json!({}), "0"),
    ] {
        let mut service: Service = from_value(service).unwrap();
        assert_eq!(service.take_gpu_requests(), meant.parse::<Gpus>());
        let left = serde_json::to_string(&service).unwrap();
        assert!(!left.contains("gpu") && !left.contains("nvidia"), "{left}");
    }
}
