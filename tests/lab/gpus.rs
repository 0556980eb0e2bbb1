//! The GPU inventory, on stand-ins.

use serde_json::{Value, json};
use xtask::lab::STAND_INS;

use crate::support::Fleet;

fn inventory(fleet: &Fleet) -> Value {
    fleet.run("node1", "node.inventory", json!({})).succeeded().output
}

fn column(inventory: &Value, field: &str) -> Value {
    inventory["gpus"].as_array().unwrap().iter().map(|gpu| gpu[field].clone()).collect()
}

#[test]
#[ignore = "needs root"]
fn the_inventory_tells_every_state_of_driver_and_gpu_apart() {
    let fleet = Fleet::up("gpu-inventory", 1);
    assert_eq!(inventory(&fleet)["gpu_driver"]["state"], "no_driver");

    fleet.lab.add_gpus("node1").unwrap();
    let uuids = json!(STAND_INS.map(|gpu| gpu.uuid()));
    let well = inventory(&fleet);
    assert_eq!(well["gpu_driver"], json!({"state": "ready", "version": "570.86.15", "problem": null}));
    assert_eq!(column(&well, "uuid"), uuids);
    assert_eq!(
        well["gpus"][6],
        json!({
            "pci_address": "0001:b1:00.0", "uuid": uuids[6], "model": "Stand-in 80GB", "numa_node": 1,
            "driver": "nvidia", "index": 6, "minor": 7, "memory_bytes": 80_u64 << 30,
            "uncorrected_ecc_errors": 0, "row_remap_pending": false, "row_remap_failed": false,
            "health": "healthy", "fault": null, "holder": null, "allocation_id": null, "needs_scrub": false,
        })
    );
    let agent_maps = "/proc/$(systemctl show --value -p MainPID gpuaas-node-agent)/maps";
    assert!(!fleet.sh("node1", &format!("cat {agent_maps}")).contains("libnvidia-ml"));

    for (file, state, health) in [
        ("not-loaded", "no_driver", "unknown"),
        ("mismatch", "version_mismatch", "unknown"),
        ("no-gpus", "no_gpus", "lost"),
    ] {
        fleet.sh("node1", &format!("touch /var/lib/lab-gpus/{file}; systemctl restart gpuaas-node-agent"));
        let unwell = inventory(&fleet);
        assert_eq!(unwell["gpu_driver"]["state"], state);
        assert_eq!(
            (column(&unwell, "health"), column(&unwell, "uuid")),
            (json!(vec![health; 8]), uuids.clone())
        );
        fleet.sh("node1", &format!("rm /var/lib/lab-gpus/{file}"));
    }

    let rows = [
        ("touch lost", "lost"),
        ("rm -r \"$PWD\"", "lost"),
        ("ln -sfn ../../drivers/vfio-pci driver", "assigned"),
        ("echo 2 > ecc-errors", "faulty"),
        ("touch remap-pending", "faulty"),
        ("touch remap-failed", "faulty"),
        ("touch no-ecc", "healthy"),
        ("true", "healthy"),
    ];
    for (gpu, (change, _)) in STAND_INS.iter().zip(rows) {
        fleet.sh("node1", &format!("cd {}; {change}", gpu.folder()));
    }
    let mixed = inventory(&fleet);
    assert_eq!(mixed["gpu_driver"]["state"], "ready");
    assert_eq!((column(&mixed, "health"), column(&mixed, "uuid")), (json!(rows.map(|row| row.1)), uuids));
    assert_eq!(column(&mixed, "uncorrected_ecc_errors"), json!([null, null, null, 2, 0, 0, null, 0]));
    assert_eq!(mixed["gpus"][5]["fault"]["advice"], "replace the GPU");
}
