//! Bringing workloads back after a reboot.
//!
//! The engines cannot be left to it: Podman has no daemon to do it, and Docker tries once, perhaps before
//! the driver, the CDI spec or a mount is there.

use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;

use super::control::expect_gpus_held;
use super::{check_binds, containers, observe, watch};
use crate::handlers::Node;
use crate::host::containers::{Container, Engine};
use crate::host::machine;
use crate::protocol::{Code, Failure};
use crate::state::workloads::Workload;

const FIRST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// Call it when the agent starts. It ends once every workload is back, or has been stopped or removed.
pub async fn restore(node: Rc<Node>) {
    let persist = async |Workload { name, .. }| {
        let mut pause = FIRST_PAUSE;
        while let Err(failure) = bring_back(&name, &node).await {
            tracing::warn!(workload = %name, "cannot bring it back after the reboot yet: {failure}");
            tokio::time::sleep(pause).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    };
    match node.state.all() {
        Ok(workloads) => drop(join_all(workloads.into_iter().map(persist)).await),
        Err(error) => tracing::error!("cannot bring workloads back: {}", Failure::from(error)),
    }
}

async fn bring_back(name: &str, node: &Node) -> Result<(), Failure> {
    let (state, boot_id) = (&node.state, machine::boot_id()?);
    // Any task that starts or stops the workload takes over from here.
    let due =
        || Ok::<_, Failure>(state.get::<Workload>(name)?.filter(|it| it.boot_id != boot_id && !it.stopped));
    let Some(workload) = due()? else { return Ok(()) };
    if state.is_launching(&workload)? {
        return Err(Code::Busy.with("its launch has not ended"));
    }
    let engine = Engine::connect(workload.runtime).await?;
    for container in observe(&engine, &workload, state).await?.iter().filter(|it| wants_restart(it)) {
        check_binds(&workload.binds, &node.policy).await?;
        expect_gpus_held(&workload, container, state)?;
        if due()?.is_none() {
            return Ok(());
        }
        tracing::info!(container = container.name(), "starting it again after the reboot");
        watch::start(&engine, &workload, container).await?;
    }
    // Device numbers may have changed with the boot.
    let confirmed = watch::confirm_gpus(&engine, &containers(&engine, &workload).await?).await;
    if let Err(failure) = confirmed {
        tracing::error!(workload = name, "{failure}");
    }
    Ok(state.amend_workload(name, |workload| workload.boot_id = boot_id)?)
}

fn wants_restart(container: &Container) -> bool {
    // Podman shows one that lost its power as `created`, with no exit code.
    let ended_well = container.state.status == "exited" && container.state.exit_code == 0;
    container.is_down()
        && match &*container.host_config.restart_policy.name {
            "always" | "unless-stopped" => true,
            "on-failure" => !ended_well,
            _ => false,
        }
}
