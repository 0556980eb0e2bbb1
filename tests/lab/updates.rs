//! The agent replaces itself, and comes back when that goes wrong.

use std::path::Path;

use serde_json::{Value, json};
use xtask::deb::{Package, Product, TestPackages, VERSION};

use crate::support::{Fleet, Report, with};

const UPDATE: &str = "node.self_update";
const NEWER: &str = TestPackages::NEWER_VERSION;
const SETTINGS: &str = "/etc/gpuaas/node-agent.env";

/// Serves a package from the hub, and gives the parameters that install it.
fn offer(fleet: &Fleet, deb: &Path, version: &str) -> Value {
    fleet.lab.copy_in("hub", deb, "/srv/www/agent.deb").unwrap();
    let sha256 = fleet.sh("hub", "sha256sum < /srv/www/agent.deb");
    json!({"package_url": "http://hub:8000/agent.deb", "package_sha256": sha256, "expected_version": version})
}

fn offer_variant(fleet: &Fleet, package: Package) -> Value {
    let folder = tempfile::tempdir().unwrap();
    offer(fleet, &package.version(NEWER).build(folder.path()).unwrap(), NEWER)
}

fn newer(fleet: &Fleet) -> Package {
    Package::new(Product::Agent, &fleet.packages.newer_agent_binary)
}

/// A package whose agent is a script, which also makes it quick to pack.
fn scripted(folder: &Path, script: &str) -> Package {
    let path = folder.join(uuid::Uuid::new_v4().to_string());
    std::fs::write(&path, format!("#!/bin/sh\n{script}\n")).unwrap();
    Package::new(Product::Agent, path)
}

/// The version runs, answers and is cleanly installed, and the updater has gone.
#[track_caller]
fn expect_version(fleet: &Fleet, version: &str) {
    assert_eq!(
        fleet.run("node1", "node.heartbeat_check", json!({})).succeeded().output["agent_version"],
        version
    );
    let state = "dpkg-query -W -f '${db:Status-Status} ${Version} ' gpuaas-node-agent; systemctl is-enabled gpuaas-node-agent";
    assert_eq!(fleet.sh("node1", state), format!("installed {version} enabled"));
    fleet.wait_until(
        "node1",
        "! systemctl cat gpuaas-node-agent-updater && ! test -e /usr/lib/gpuaas-node-agent-updater",
    );
}

fn agent_pid(fleet: &Fleet) -> String {
    fleet.sh("node1", "systemctl show --value -p MainPID gpuaas-node-agent")
}

fn hold_dpkg_lock(fleet: &Fleet) {
    let hold = "import fcntl, time; f = open('/var/lib/dpkg/lock-frontend', 'w'); fcntl.lockf(f, fcntl.LOCK_EX); \
                open('/run/locked', 'w'); time.sleep(9999)";
    fleet.sh("node1", &format!("systemd-run --unit=first-boot python3 -c \"{hold}\""));
    fleet.wait_until("node1", "test -e /run/locked");
}

#[test]
#[ignore = "needs root"]
fn an_update_is_reported_by_the_new_version_and_disturbs_nothing() {
    let fleet = Fleet::up("update", 1);
    let service = json!({"name": "tenant", "user": "nobody", "command": ["sleep", "9999"]});
    let tenant_pid =
        fleet.run("node1", "runtime.install_service_unit", service).succeeded().output["main_pid"].clone();
    fleet.sh("node1", &format!("echo GPUAAS_DATA_ROOTS=/pool >> {SETTINGS}"));
    let keys = fleet.sh("hub", "gpuaas keygen; gpuaas keygen --signing-key /root/second");
    let gate = "touch /run/unpacking; until test -e /run/go; do sleep 0.1; done";
    let package = newer(&fleet).file(SETTINGS, "# a new default\n").prelude("preinst", gate);
    let token = "AB".repeat(32);
    let params = with(
        &offer_variant(&fleet, package),
        json!({"task_signing_pubkeys": keys.replace('\n', ","), "enrollment_token": token}),
    );

    hold_dpkg_lock(&fleet);
    let busy =
        fleet.run_with("node1", UPDATE, params.clone(), &["--timeout", "40s"]).ended_as("busy", "python3");
    assert!(busy.retryable && busy.status == "rejected");
    let update = fleet.start("node1", UPDATE, params.clone());
    let queued = fleet.start("node1", "node.heartbeat_check", json!({}));
    fleet.wait_until(
        "hub",
        &format!("timeout 2 gpuaas tasks watch {update} 2>&1 | grep 'waiting for the dpkg lock'"),
    );
    fleet.sh("node1", "systemctl is-active first-boot && systemctl stop first-boot");

    // Neither stopping the agent nor a cancel interrupts dpkg.
    fleet.wait_until("node1", "test -e /run/unpacking");
    fleet.sh("hub", &format!("gpuaas tasks cancel {update}"));
    fleet.sh("node1", "systemctl stop gpuaas-node-agent; touch /run/go");

    let Report { output, .. } = fleet.finish(&update).succeeded();
    assert_eq!((&output["agent_version"], &output["previous_version"]), (&json!(NEWER), &json!(VERSION)));
    assert_eq!(
        (&output["task_signing_verifier_count"], &output["enrollment_token_refreshed"]),
        (&json!(2), &json!(true))
    );
    assert_eq!(fleet.finish(&queued).succeeded().output["agent_version"], NEWER);
    expect_version(&fleet, NEWER);
    assert_eq!(
        fleet.sh("node1", "systemctl show --value -p MainPID gpuaas-svc-tenant"),
        tenant_pid.to_string()
    );
    assert_eq!(
        fleet.sh("node1", &format!("tail -2 {SETTINGS}")),
        format!("GPUAAS_DATA_ROOTS=/pool\nGPUAAS_ENROLLMENT_TOKEN={}", token.to_lowercase())
    );
    fleet.run("node1", UPDATE, params).succeeded().unchanged();

    let older = offer(&fleet, &Product::Agent.package_in(&fleet.packages.folder).unwrap(), VERSION);
    fleet.run("node1", UPDATE, older.clone()).ended_as("policy", "allow_downgrade").unchanged();
    fleet.run("node1", UPDATE, with(&older, json!({"allow_downgrade": true}))).succeeded();
    expect_version(&fleet, VERSION);
}

#[test]
#[ignore = "needs root"]
fn a_package_that_does_not_come_up_is_rolled_back() {
    let (fleet, scratch) = (Fleet::up("rollback", 1), tempfile::tempdir().unwrap());
    fleet.sh("node1", &format!("echo GPUAAS_DATA_ROOTS=/pool >> {SETTINGS}"));
    let stranger = fleet.sh("hub", "gpuaas keygen --signing-key /root/stranger");
    let wrong_controller = "[Service]\nEnvironment=GPUAAS_CONTROLLER=127.0.0.1:1\n";
    for (package, patience, cause, in_log) in [
        (
            scripted(scratch.path(), "echo 'error: no good' >&2; exit 1"),
            120,
            "keeps exiting",
            "error: no good",
        ),
        (
            newer(&fleet)
                .file("/usr/lib/systemd/system/gpuaas-node-agent.service.d/x.conf", wrong_controller),
            10,
            "did not reconnect",
            "127.0.0.1:1",
        ),
        (
            scripted(scratch.path(), "exit 1").prelude("postinst", "echo 'error: bad script'; exit 1"),
            120,
            "dpkg exited",
            "bad script",
        ),
    ] {
        let extra = json!({"reconnect_timeout_seconds": patience, "task_signing_pubkeys": stranger});
        let report = fleet
            .run("node1", UPDATE, with(&offer_variant(&fleet, package), extra))
            .ended_as("rolled_back", cause)
            .unchanged();
        assert!(report.output["log_tail"].to_string().contains(in_log), "{report:#?}");
        // This also shows that the keyring is as it was.
        expect_version(&fleet, VERSION);
    }

    // After a rollback, dpkg must still know that the settings were edited.
    fleet
        .run("node1", UPDATE, offer_variant(&fleet, newer(&fleet).file(SETTINGS, "# a new default\n")))
        .succeeded();
    assert_eq!(fleet.sh("node1", &format!("tail -1 {SETTINGS}")), "GPUAAS_DATA_ROOTS=/pool");
}

#[test]
#[ignore = "needs root"]
fn an_update_cut_by_a_power_loss_completes_or_is_rolled_back() {
    let (fleet, scratch) = (Fleet::up("power-loss", 1), tempfile::tempdir().unwrap());
    let hang_once = "test -e /root/hung || { touch /root/hung; sleep 9999; }";
    let cut = |package: Package| {
        let update = fleet.start("node1", UPDATE, offer_variant(&fleet, package));
        fleet.wait_until("node1", "test -e /root/hung");
        fleet.lab.kill("node1").unwrap();
        fleet.lab.boot("node1").unwrap();
        let report = fleet.finish(&update);
        fleet.sh("node1", "rm /root/hung");
        report
    };

    // Here the broken agent is already on disk, so only the updater can bring the node back.
    cut(scripted(scratch.path(), "exit 1").prelude("postinst", hang_once))
        .ended_as("rolled_back", "keeps exiting");
    expect_version(&fleet, VERSION);

    assert_eq!(cut(newer(&fleet).prelude("preinst", hang_once)).succeeded().output["agent_version"], NEWER);
    expect_version(&fleet, NEWER);
}

#[test]
#[ignore = "needs root"]
fn a_wrong_package_changes_nothing() {
    let (fleet, scratch) = (Fleet::up("wrong-package", 1), tempfile::tempdir().unwrap());
    let (pid, package) = (agent_pid(&fleet), || scripted(scratch.path(), "exit 1"));
    for (package, changes, error, cause) in [
        (package(), json!({"package_sha256": "0".repeat(64)}), "bad_download", "the SHA-256 of"),
        (package().name("openssh-server"), json!({}), "bad_download", "name is openssh-server"),
        (package().architecture("s390x"), json!({}), "bad_download", "architecture is s390x"),
        (package(), json!({"expected_version": "98.0.0"}), "bad_download", "version is 99.0.0, not 98.0.0"),
        (package(), json!({"expected_version": "0.0.1"}), "policy", "older than the installed"),
        (
            package(),
            json!({"package_url": "http://hub:8000/gone.deb?token=hush"}),
            "download_failed",
            "gone.deb?REDACTED: HTTP status client error (404",
        ),
        (
            package(),
            json!({"enrollment_token": "short"}),
            "invalid_params",
            "enrollment_token: expected 64 hex digits",
        ),
    ] {
        let report = fleet
            .run("node1", UPDATE, with(&offer_variant(&fleet, package), changes))
            .ended_as(error, cause)
            .unchanged();
        assert_eq!(report.status, "rejected");
    }
    let planned =
        fleet.run_with("node1", UPDATE, offer_variant(&fleet, package()), &["--dry-run"]).succeeded();
    assert_eq!(planned.changes, [format!("install gpuaas-node-agent {NEWER} in place of {VERSION}")]);
    assert_eq!(agent_pid(&fleet), pid);
    assert_eq!(fleet.sh("node1", "find /var/lib/gpuaas -name 'update*'"), "");
    expect_version(&fleet, VERSION);
}

#[test]
#[ignore = "needs root"]
fn an_update_from_a_private_server_mends_dpkg_and_installs_a_runtime() {
    let fleet = Fleet::up("private-server", 1);
    let params = offer(&fleet, &fleet.packages.newer_agent, NEWER);
    fleet
        .lab
        .copy_in(
            "hub",
            Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/lab/private_server.sh"),
            "/root/serve",
        )
        .unwrap();
    let authority = fleet.sh("hub", "sh -e /root/serve");
    fleet.sh(
        "node1",
        &format!("echo '{authority}' > /root/ca.pem; echo REGISTRY_TOKEN=hush > /root/registry.env"),
    );
    // A host with no runtime, an apt source that has one, and an agent package that dpkg left half done.
    fleet.sh(
        "node1",
        "rm /usr/bin/docker /usr/sbin/dockerd /usr/bin/podman; rm -f /etc/apt/sources.list.d/*; \
        echo 'deb [trusted=yes] http://hub:8000/apt ./' > /etc/apt/sources.list; \
        sed -i '/^Package: gpuaas-node-agent$/,/^$/s/ok installed/ok half-configured/' /var/lib/dpkg/status",
    );
    let mut params = with(
        &params,
        json!({"package_url": "https://hub:8443/agent.deb", "container_runtime_package": "no-such-runtime"}),
    );

    for (field, value, error, cause) in [
        ("ca_bundle_path", "/root/ca.pem", "download_failed", "certificate"),
        ("registry_env_file", "/root/registry.env", "download_failed", "401"),
        (
            "container_runtime_package",
            "tiny-runtime",
            "command_failed",
            "Unable to locate package no-such-runtime",
        ),
    ] {
        fleet.run("node1", UPDATE, params.clone()).ended_as(error, cause);
        params[field] = value.into();
    }
    assert_eq!(fleet.run("node1", UPDATE, params).succeeded().changes[0], "install tiny-runtime");
    assert!(fleet.holds("node1", "test -e /usr/bin/nerdctl"));
    expect_version(&fleet, NEWER);
}

#[test]
#[ignore = "needs root"]
fn containers_keep_their_ids_and_gpus_through_an_update() {
    let fleet = Fleet::up("update-containers", 1);
    fleet.lab.start_registries().unwrap();
    fleet.lab.add_gpus("node1").unwrap();
    let runtimes = ["docker", "podman"];
    let launch = |runtime: &str| {
        let params = json!({"name": runtime, "runtime": runtime, "image": "hub:5000/busybox", "command": ["sleep", "9999"], "gpus": 2});
        fleet.run("node1", "workload.oci_launch", params).succeeded()
    };
    let running = || {
        runtimes.map(|it| {
            fleet.sh("node1", &format!("{it} inspect --format '{{{{.Id}}}} {{{{.State.Pid}}}}' {it}"))
        })
    };
    let held = || fleet.sh("hub", "gpuaas gpus | cut -f 6 | grep workload | xargs");
    for runtime in runtimes {
        launch(runtime);
    }
    let before = (running(), held());
    assert_eq!(before.1, "workload docker workload docker workload podman workload podman");

    fleet.run("node1", UPDATE, offer(&fleet, &fleet.packages.newer_agent, NEWER)).succeeded();

    for runtime in runtimes {
        launch(runtime).unchanged();
    }
    assert_eq!((running(), held()), before);
    fleet.run("node1", "node.reboot", json!({})).ended_as("busy", "workload docker, workload podman");
}
