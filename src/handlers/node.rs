use super::{Context, Query};
use crate::catalog::node::{HeartbeatCheck, Inventory, NodeInventory, Pulse};
use crate::catalog::trust::KeyringEntry;
use crate::host::isolated::Job;
use crate::host::{gpu, machine};
use crate::protocol::Failure;

impl Query for HeartbeatCheck {
    async fn answer(&self, cx: &Context) -> Result<Pulse, Failure> {
        Ok(Pulse {
            ok: true,
            agent_version: cx.node.version.into(),
            uptime_seconds: machine::uptime_seconds()?,
            boot_id: machine::boot_id()?,
        })
    }
}

impl Query for Inventory {
    async fn answer(&self, cx: &Context) -> Result<NodeInventory, Failure> {
        let survey = gpu::survey().await?;
        let pool = cx.state().gpu_pool(&survey)?;
        cx.state().atomically(|| cx.state().remember_gpus(&pool))?;
        Ok(NodeInventory {
            agent_version: cx.node.version.into(),
            machine: machine::Describe.run().await?,
            gpus: pool.gpus().cloned().collect(),
            gpu_driver: pool.driver,
            keyring: KeyringEntry::list(&cx.state().keyring()?),
        })
    }
}
