use super::{Context, Query, census};
use crate::catalog::node::{HeartbeatCheck, Inventory, NodeInventory, Pulse};
use crate::catalog::trust::KeyringEntry;
use crate::host::isolated::Job;
use crate::host::machine;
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
        let pool = census::gpus(cx).await?;
        Ok(NodeInventory {
            agent_version: cx.node.version.into(),
            machine: machine::Describe.run().await?,
            gpus: pool.gpus().cloned().collect(),
            gpu_driver: pool.driver,
            keyring: KeyringEntry::list(&cx.state().keyring()?),
        })
    }
}
