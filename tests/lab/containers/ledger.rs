//! Who gets a GPU, and that a launch which does not succeed keeps none.

use std::collections::BTreeSet;

use serde_json::json;
use xtask::Checked;
use xtask::lab::STAND_INS;

use super::{Node, OPEN_IMAGE};

const LAUNCH: &str = "workload.oci_launch";

#[test]
#[ignore = "needs root"]
fn a_gpu_has_one_holder_at_most() {
    let node = Node::up("ledger", "docker");
    a_host_that_cannot_attach_gpus_says_why(&node);
    the_runtimes_are_reported(&node);
    a_launch_that_is_cut_short_holds_nothing(&node);
    what_is_not_the_launchs_to_take_is_refused(&node);
    twenty_launches_share_eight_gpus(&node);
    a_used_or_faulty_gpu_is_kept_back(&node);
}

fn the_runtimes_are_reported(node: &Node) {
    // A busy machine may take longer than a probe does to wake an engine.
    let status = xtask::lab::wait_for("both engines to answer", || {
        let status = node.run("oci_runtime_status", json!({})).succeeded().output;
        anyhow::ensure!((0..2).all(|place| status["runtimes"][place]["gpus_usable"] == true), "{status}");
        Ok(status)
    });
    let status = status.unwrap();
    assert_eq!(
        (&status["selected_runtime"], &status["compose_provider"]),
        (&json!("docker"), &json!("docker compose"))
    );
    assert_eq!(
        (&status["runtimes"][2]["name"], &status["runtimes"][2]["installed"]),
        (&json!("nerdctl"), &json!(false))
    );
}

fn a_host_that_cannot_attach_gpus_says_why(node: &Node) {
    node.sh("mv /etc/cdi/nvidia.json /srv");
    let compose = format!("services: {{ web: {{ image: {OPEN_IMAGE}, devices: [nvidia.com/gpu=0] }} }}");
    node.run("compose_launch", json!({"name": "app", "compose": compose}))
        .ended_as("unsupported", "nvidia-ctk cdi generate");
    node.sh("mv /srv/nvidia.json /etc/cdi; systemctl restart docker; touch /var/lib/lab-gpus/mismatch");
    node.launch("w1", json!({"gpus": 1})).ended_as("unsupported", "differ in version");
    node.sh("rm /var/lib/lab-gpus/mismatch");
}

fn a_launch_that_is_cut_short_holds_nothing(node: &Node) {
    let never_ready =
        node.server("slow", json!({"gpus": 2, "readiness": {"port": 81}, "ports": ["8081:81"]}));
    let begin = || {
        let task = node.fleet.start("node1", LAUNCH, never_ready.clone());
        node.fleet.wait_until("node1", "docker exec slow true");
        assert_eq!(node.holders(), json!({"slow": [0, 1]}));
        task
    };
    let assert_nothing_is_left = || {
        assert!(!node.sh("gpuaas-node-agent status || true").contains("slow"));
        assert_eq!((node.holders(), node.container_names()), (json!({}), String::new()));
    };
    let cancel = |task: &str| {
        // It exits as the task did.
        node.fleet.lab.ctl(["tasks", "cancel", task]).read().ok();
        node.fleet.finish(task).ended_as("cancelled", "");
    };

    // Cancelling one that waits its turn must not undo the one that runs.
    let running = begin();
    cancel(&node.fleet.start("node1", LAUNCH, never_ready.clone()));
    assert_eq!(node.container_names(), "slow");
    cancel(&running);
    assert_nothing_is_left();

    node.fleet.run_with("node1", LAUNCH, never_ready.clone(), &["--timeout", "3s"]).ended_as("timeout", "");
    assert_nothing_is_left();
    node.launch(
        "slow",
        json!({"gpus": 1, "readiness": {"port": 80, "path": "/absent", "timeout_seconds": 1}}),
    )
    .ended_as("timeout", "was not ready within 1");
    assert_nothing_is_left();

    let crashing = begin();
    for _ in 0..3 {
        // The task counts its attempt before the agent takes another.
        node.fleet.run("node1", "node.heartbeat_check", json!({})).succeeded();
        node.sh("systemctl kill --signal=KILL gpuaas-node-agent; systemctl restart gpuaas-node-agent");
    }
    node.fleet.finish(&crashing).ended_as("interrupted", "");
    assert_nothing_is_left();

    // A CDI spec that slips in a second GPU is caught from inside the container.
    node.sh("systemctl reset-failed; sed -i.good s/nvidiactl/nvidia7/ /etc/cdi/nvidia.json; systemctl restart docker");
    node.launch("slow", json!({"gpus": [0]}))
        .ended_as("verification_failed", "but had /dev/nvidia2, /dev/nvidia7");
    node.sh("mv /etc/cdi/nvidia.json.good /etc/cdi/nvidia.json; systemctl restart docker");
    assert_nothing_is_left();
}

fn what_is_not_the_launchs_to_take_is_refused(node: &Node) {
    node.engine(&format!("create --name theirs {OPEN_IMAGE}"));
    node.launch("theirs", json!({})).ended_as("conflict", "that the agent did not make");
    node.run("oci_remove", json!({"name": "theirs"})).ended_as("not_managed", "theirs");
    node.run("oci_control", json!({"name": "theirs", "action": "start"})).ended_as("not_managed", "theirs");
    node.engine("rm theirs");

    node.sh("mkdir -p /data/team/inner; ln -s /srv /data/link");
    let mounts = |sources: &[&str]| json!({"mounts": Vec::from_iter(sources.iter().map(|source| json!({"source": source, "target": source})))});
    for (changes, error, message) in [
        (json!({"privileged": true}), "policy", "GPUAAS_ALLOW_PRIVILEGED"),
        (json!({"cap_add": ["SYS_NICE"], "host_network": true}), "policy", "cap_add, host_network"),
        (mounts(&["/srv"]), "policy", "GPUAAS_DATA_ROOTS"),
        (mounts(&["/data/link"]), "policy", "symlink"),
        (mounts(&["/data/absent"]), "not_found", "does not exist"),
        (mounts(&["/data/team", "/data/team/inner"]), "policy", "beneath /data/team"),
        (json!({"rdma": true}), "unsupported", "/dev/infiniband"),
        (json!({"image": "hub:5000/busybox", "pull": "never"}), "not_found", "may not pull"),
    ] {
        assert_eq!(node.launch("w1", changes).ended_as(error, message).status, "rejected");
    }
    assert!(!node.fleet.holds("node1", "test -e /data/absent"));
}

fn twenty_launches_share_eight_gpus(node: &Node) {
    // They queue while the agent is away, and so arrive together.
    node.sh("systemctl stop gpuaas-node-agent");
    let start =
        |number| node.fleet.start("node1", LAUNCH, node.server(&format!("job{number}"), json!({"gpus": 1})));
    let tasks: Vec<_> = (0..20).map(start).collect();
    node.sh("systemctl start gpuaas-node-agent");
    let (granted, refused): (Vec<_>, Vec<_>) =
        tasks.iter().map(|task| node.fleet.finish(task)).partition(|report| report.status == "success");

    assert_eq!(granted.len(), 8, "{refused:#?}");
    for report in refused {
        let report = report.ended_as("busy", "only 0 of 8 can be had: 0000:1a:00.0 is held by workload job");
        assert!(report.retryable && report.status == "rejected");
    }
    let seen = node.sh(
        "for name in $(docker ps --all --quiet); do docker exec $name ls /dev | grep 'nvidia[0-9]'; done",
    );
    assert_eq!((seen.lines().count(), BTreeSet::from_iter(seen.lines()).len()), (8, 8));
}

fn a_used_or_faulty_gpu_is_kept_back(node: &Node) {
    let holders = node.holders();
    let holder_of = |index| holders.as_object().unwrap().iter().find(|(_, gpus)| gpus[0] == index).unwrap().0;
    node.run("oci_remove", json!({"name": holder_of(0)})).succeeded();
    node.engine(&format!("rm --force {}", holder_of(1)));
    node.sh(&format!("touch {}/remap-pending", STAND_INS[0].folder()));

    let tenant = json!({"gpus": [1], "allocation_id": "00000000-0000-4000-8000-000000000001"});
    node.launch("next", tenant).ended_as("conflict", "not scrubbed since the operator used it");
    node.launch("next", json!({"gpus": [0]})).ended_as("conflict", "reset the GPU");
    assert_eq!(node.launch("next", json!({"gpus": 1})).succeeded().output["gpus"], super::uuids(&[1]));
}
