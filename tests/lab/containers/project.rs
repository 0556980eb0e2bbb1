//! A Compose project's life, on each runtime.

use serde_json::{Value, json};

use super::{Node, OPEN_IMAGE, SECRET, login, uuids, with};

const PROJECT: &str = r#"
services:
  migrate:
    image: hub:5000/busybox
    command: sh -c 'echo ran >> /state/runs'
    volumes: ["state:/state"]
  web:
    image: hub:5001/team/server:1
    environment: { TOKEN: "${TOKEN}", NVIDIA_VISIBLE_DEVICES: all }
    env_file: web.env
    ports: ["8081:80"]
    volumes: ["state:/state", "./conf:/conf"]
    restart: always
    depends_on: { migrate: { condition: service_completed_successfully } }
    healthcheck: { test: [CMD, test, -f, /tmp/token], interval: 1s, retries: 60 }
    deploy: { resources: { reservations: { devices: [{ driver: nvidia, count: 2, capabilities: [gpu] }] } } }
  sidecar:
    image: hub:5000/server:1
    ports: ["8082:80"]
    secrets: [token]
    restart: unless-stopped
  debug:
    image: hub:5000/busybox
    profiles: [debug]
volumes: { state: }
secrets: { token: { environment: TOKEN } }
"#;

#[test]
#[ignore = "needs root"]
fn on_docker() {
    let node = Node::up("project", "docker");
    a_projects_life(&node);
    policy_covers_every_profile(&node);
    the_jupyter_example_runs(&node);
}

#[test]
#[ignore = "needs root"]
fn on_podman() {
    a_projects_life(&Node::up("project", "podman"));
}

/// One field of each service.
fn each(status: &Value, field: &str) -> Value {
    let services = status["services"].as_array().unwrap().iter();
    services.map(|service| (service["service"].as_str().unwrap(), service[field].clone())).collect()
}

fn a_projects_life(node: &Node) {
    node.record_arguments();
    let launch = json!({
        "name": "app", "runtime": node.runtime, "compose": PROJECT, "secret_env": {"TOKEN": SECRET},
        "files": {"web.env": "MODE=fast", "conf/a.txt": "one"}, "gpus": {"sidecar": [4]},
        "registry_auth": with(&login(), json!({"registry": "hub:5001"})),
    });
    let relaunch = |changes| node.run("compose_launch", with(&launch, changes));
    let control = |action: &str| {
        node.run("compose_control", json!({"name": "app", "action": action})).succeeded().output
    };
    let migrations = || node.engine("exec app-web-1 cat /state/runs");

    relaunch(json!({"registry_auth": login()})).ended_as("invalid_params", "name one of hub:5000, hub:5001");
    let task_id = ["--id", "00000000-0000-4000-8000-0000000000aa"];
    let deliver =
        || node.fleet.run_with("node1", "workload.compose_launch", launch.clone(), &task_id).succeeded();
    let first = deliver().output;
    assert_eq!(each(&first, "state"), json!({"migrate": "exited", "sidecar": "running", "web": "running"}));
    assert_eq!(each(&first, "gpus"), json!({"migrate": [], "sidecar": uuids(&[4]), "web": uuids(&[5, 6])}));
    assert_eq!(each(&first, "health")["web"], "healthy");
    assert_eq!(
        ["gpus", "visible", "token"].map(|file| node.fetch(8081, file)),
        ["nvidia5\nnvidia7", "void", SECRET]
    );
    assert_eq!(node.engine("exec app-web-1 wget -qO- http://sidecar/gpus"), "nvidia4");
    assert_eq!(
        node.engine("exec app-web-1 sh -c '! touch /conf/b && echo $MODE $(cat /conf/a.txt)'"),
        "fast one"
    );
    assert_eq!(node.engine("exec app-sidecar-1 cat /run/secrets/token"), SECRET);
    assert_eq!(each(&control("logs"), "logs")["web"], "serving with (secret).\n");

    // Nothing runs the migration again: not a redelivery, a second launch, a restart or a reboot.
    assert_eq!(deliver().output, first);
    node.sh("systemctl restart gpuaas-node-agent");
    relaunch(json!({})).succeeded().unchanged();
    assert_eq!(control("restart")["services"][2]["health"], "healthy");
    assert!(node.sh("cat /var/log/arguments").contains(" up "));
    node.assert_secrets_are_nowhere();
    node.reboot();
    assert_eq!(
        (node.fetch(8081, "gpus"), node.fetch(8082, "gpus")),
        ("nvidia5\nnvidia7".into(), "nvidia4".into())
    );
    assert_eq!(
        (each(&control("status"), "container_id"), migrations()),
        (each(&first, "container_id"), "ran".into())
    );

    // A service that fails is taken away again, and the others are left as they were.
    let broken =
        "services:\n  extra: { image: hub:5000/busybox, command: [sh, -c, 'echo no such model; exit 2'] }";
    relaunch(json!({"compose": PROJECT.replace("services:", broken), "gpus": {"sidecar": [4], "extra": 1}}))
        .ended_as("command_failed", "no such model (container app-extra-1 exited with 2)");
    assert_eq!(node.container_names(), "app-migrate-1 app-sidecar-1 app-web-1");
    assert_eq!(node.holders(), json!({"app": [4, 5, 6]}));

    assert_eq!(each(&control("status"), "state"), each(&first, "state"));

    node.engine("kill app-sidecar-1");
    node.engine("rm --force app-sidecar-1");
    assert_eq!(each(&control("status"), "state")["sidecar"], "missing");
    assert_eq!(node.holders(), json!({"app": [5, 6]}));

    node.engine("create --name app-debug-1 --label com.docker.compose.project=app hub:5000/busybox");
    let removed =
        node.run("compose_remove", json!({"name": "app", "remove_volumes": true})).succeeded().output;
    assert_eq!((&removed["freed_gpus"], &removed["kept_volumes"]), (&uuids(&[5, 6]), &json!([])));
    assert_eq!((node.holders(), node.container_names()), (json!({}), String::new()));
    assert_eq!(node.engine("volume ls --quiet") + &node.sh("ls /var/lib/gpuaas/workloads"), "");
    assert!(!node.engine("network ls").contains("app_"));
}

fn policy_covers_every_profile(node: &Node) {
    let launch = |rest: &str| {
        let compose =
            format!("services:\n  web: {{ image: {OPEN_IMAGE} }}\n  other: {{ image: {OPEN_IMAGE}, {rest}");
        node.run("compose_launch", json!({"name": "app", "compose": compose, "env": {"YES": "true"}}))
    };
    node.sh("mkdir -p /data; ln -s /srv /data/link; docker volume create theirs");
    for (rest, error, message) in [
        (
            "profiles: [debug], privileged: '${YES}' }",
            "policy",
            "services.other.privileged only with GPUAAS_ALLOW",
        ),
        ("profiles: [debug], volumes: ['/data/../srv:/x'] }", "policy", "/srv"),
        ("volumes: ['/data/link:/x'] }", "policy", "/data/link is a symlink"),
        ("volumes: ['/data/absent:/x'] }", "not_found", "/data/absent does not exist"),
        ("volumes: ['./data:/x'] }", "invalid_params", "./data is not in `files`"),
        ("env_file: /etc/hostname }", "policy", "not in `files`"),
        ("secrets: [name] }\nsecrets: { name: { file: /etc/hostname } }", "policy", "GPUAAS_DATA_ROOTS"),
        ("volumes: ['data:/x'] }\nvolumes: { data: { name: theirs } }", "conflict", "volume theirs exists"),
        ("prots: ['1:1'] }", "invalid_params", "prots"),
    ] {
        assert_eq!(launch(rest).ended_as(error, message).status, "rejected");
    }
    assert_eq!(node.container_names(), "");

    node.sh("echo GPUAAS_ALLOW_PRIVILEGED=true >> /etc/gpuaas/node-agent.env; systemctl restart gpuaas-node-agent");
    launch("cap_add: [SYS_NICE] }").succeeded();
    launch("volumes: ['/srv:/x'] }").ended_as("policy", "GPUAAS_DATA_ROOTS");
    node.launch("w1", json!({"host_network": true, "readiness": {"port": 80}})).succeeded();
}

/// With busybox in place of both images.
fn the_jupyter_example_runs(node: &Node) {
    let ignores_its_command = json!({"Entrypoint": ["sh", "-c", "sleep 3600"], "Env": ["PATH=/bin"]});
    node.fleet.lab.publish("hub:5000/idle:1", ignores_its_command).unwrap();
    let launch = json!({
        "name": "notebook", "compose": include_str!("../../../examples/jupyter/compose.yaml"),
        "env": {"JUPYTER_IMAGE": OPEN_IMAGE, "TENSORBOARD_IMAGE": "hub:5000/idle:1"},
    });
    node.run("compose_launch", launch.clone()).ended_as("invalid_params", "give secret_env.JUPYTER_TOKEN");
    let status = node.run("compose_launch", with(&launch, json!({"secret_env": {"JUPYTER_TOKEN": SECRET}})));
    assert_eq!(each(&status.succeeded().output, "gpus"), json!({"jupyter": uuids(&[0]), "tensorboard": []}));
}
