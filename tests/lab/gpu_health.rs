//! Faults become events and take GPUs out of service, on stand-ins.

use serde_json::{Value, json};
use xtask::lab::STAND_INS;

use crate::support::Fleet;

/// Writes records as the driver would. `/dev/kmsg` is an ordinary file on a lab node.
fn log(fleet: &Fleet, gpu: usize, reports: &[&str]) {
    let slot = STAND_INS[gpu].address.trim_end_matches(".0");
    let append = |report| {
        format!("n=$(wc -l < /dev/kmsg); echo \"4,$n,$n,-;NVRM: Xid (PCI:{slot}): {report}\" >> /dev/kmsg")
    };
    fleet.sh("node1", &reports.iter().map(append).collect::<Vec<_>>().join("\n"));
}

fn lines(fleet: &Fleet, command: &str) -> Vec<Value> {
    fleet
        .sh("hub", &format!("gpuaas {command} -o json"))
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

/// Waits for this many events about GPUs, and gives all that there are as kind, GPU, severity and Xid.
fn events(fleet: &Fleet, count: usize) -> Vec<Value> {
    fleet.wait_until("hub", &format!("test $(gpuaas events | grep -c ' gpu_') -ge {count}"));
    let summary = |event: &Value| {
        let gpu = STAND_INS.iter().position(|gpu| event["details"]["gpu"] == gpu.uuid())?;
        Some(json!([event["kind"], gpu, event["details"]["severity"], event["details"]["xid"]]))
    };
    lines(fleet, "events").iter().filter_map(summary).collect()
}

#[test]
#[ignore = "needs root"]
fn each_incident_is_one_event_across_restarts_and_outages() {
    let fleet = Fleet::up("gpu-health", 1);
    fleet.lab.add_gpus("node1").unwrap();
    let restart = "systemctl restart gpuaas-node-agent";
    fleet.sh(
        "node1",
        &format!(
            "touch /dev/kmsg; echo GPUAAS_GPU_CHECK_INTERVAL=500ms >> /etc/gpuaas/node-agent.env; {restart}"
        ),
    );
    fleet.wait_until("hub", "test $(gpuaas gpus | grep -c healthy) = 8");

    log(
        &fleet,
        0,
        &["31, pid=7, name=python, MMU Fault", "31, pid=8, name=python, MMU Fault", "45, Ch 00000001"],
    );
    log(&fleet, 1, &["145, RLW_SRC_TRACK Nonfatal XC0 i0 Link 03"]);
    log(&fleet, 2, &[&["149, NETIR_LINK_EVT Fatal XC0 i0 Link 00"], &["45, Ch 00000002"; 50][..]].concat());
    let mut expected = vec![
        json!(["gpu_xid", 0, "notice", 31]),
        json!(["gpu_xid", 1, "warning", 145]),
        json!(["gpu_fault", 2, "fault", 149]),
    ];
    assert_eq!(events(&fleet, 3), expected);

    // This one happens with the agent down, and is found with the controller down.
    fleet.sh("node1", "systemctl stop gpuaas-node-agent");
    fleet.sh("hub", "systemctl stop gpuaas-controller");
    log(&fleet, 6, &["79, pid='<unknown>', name=<unknown>, GPU has fallen off the bus."]);
    fleet.sh("node1", restart);
    fleet.wait_until("node1", "journalctl -u gpuaas-node-agent | grep 'Xid 79'");
    fleet.sh("node1", &format!("touch {}/lost; {restart}", STAND_INS[6].folder()));
    fleet.sh("hub", "systemctl start gpuaas-controller");
    expected.push(json!(["gpu_fault", 6, "fault", 79]));
    assert_eq!(events(&fleet, 4), expected);

    // These come with no Xid. A GPU that is given to VFIO is no fault.
    fleet.sh("node1", &format!("ln -sfn ../../drivers/vfio-pci {}/driver", STAND_INS[7].folder()));
    for (gpu, change) in [(3, "echo 2 > ecc-errors"), (4, "touch remap-failed"), (5, "rm -r \"$PWD\"")] {
        fleet.sh("node1", &format!("cd {}; {change}", STAND_INS[gpu].folder()));
        expected.push(json!(["gpu_fault", gpu, "fault", null]));
        assert_eq!(events(&fleet, expected.len()), expected);
    }

    let gpus = lines(&fleet, "gpus --node node1");
    let health: Vec<_> = gpus.iter().map(|gpu| gpu["health"].as_str().unwrap()).collect();
    assert_eq!(health, ["healthy", "healthy", "faulty", "faulty", "faulty", "lost", "lost", "assigned"]);
    assert_eq!(
        (&gpus[5]["uuid"], &gpus[6]["advice"]),
        (&json!(STAND_INS[5].uuid()), &json!("restart the host"))
    );
}
