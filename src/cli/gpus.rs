//! `gpuaas gpus`.

use serde::Serialize;

use super::output::Row;
use super::params;
use super::session::Session;
use crate::catalog::gpu::Holder;
use crate::client::{Result, Targets};
use crate::protocol::names;
use crate::protocol::wire::{ListNodesRequest, Node, gpu_report};

#[derive(clap::Args)]
pub struct Options {
    /// Only these nodes'
    #[arg(short, long, value_name = "NAME", value_parser = names::node_name, num_args = 1.., value_delimiter = ',')]
    node: Vec<String>,
    /// Only those of the nodes that have all of these labels
    #[arg(short = 'l', long, value_name = "K=V")]
    selector: Vec<String>,
}

#[derive(Serialize)]
struct Listed {
    node: String,
    /// If not, the rest is what the node last said.
    online: bool,
    index: Option<u32>,
    uuid: Option<String>,
    pci_address: String,
    model: Option<String>,
    memory_bytes: Option<u64>,
    health: String,
    fault: Option<String>,
    advice: Option<String>,
    holder: Option<Holder>,
    allocation_id: Option<String>,
    needs_scrub: bool,
}

impl Listed {
    fn new(node: &Node, gpu: gpu_report::Gpu) -> Self {
        let given = |text: String| Some(text).filter(|text| !text.is_empty());
        Self {
            node: node.name.clone(),
            online: node.online,
            index: gpu.index,
            uuid: given(gpu.uuid),
            pci_address: gpu.pci_address,
            model: given(gpu.model),
            memory_bytes: gpu.memory_bytes,
            health: gpu.health,
            fault: given(gpu.fault),
            advice: given(gpu.advice),
            holder: given(gpu.holder_kind).map(|kind| Holder { kind, name: gpu.holder_name }),
            allocation_id: given(gpu.allocation_id),
            needs_scrub: gpu.needs_scrub,
        }
    }
}

impl Row for Listed {
    const HEADER: &[&str] = &["NODE", "GPU", "PCI", "MODEL", "HEALTH", "HOLDER", "NOTE"];

    fn cells(&self) -> Vec<String> {
        let or_dash = |text: Option<String>| text.unwrap_or_else(|| "-".into());
        let notes = [
            (!self.online).then(|| "the node is offline".into()),
            self.advice.clone(),
            self.allocation_id.as_ref().map(|id| format!("allocation {id}")),
            (self.needs_scrub && self.holder.is_none()).then(|| "used, and not scrubbed since".into()),
        ];
        vec![
            self.node.clone(),
            or_dash(self.index.map(|index| index.to_string())),
            self.pci_address.clone(),
            or_dash(self.model.clone()),
            self.health.clone(),
            or_dash(self.holder.as_ref().map(ToString::to_string)),
            notes.into_iter().flatten().collect::<Vec<_>>().join("; "),
        ]
    }
}

pub async fn run(Options { node: names, selector }: Options, session: &Session) -> Result<()> {
    let (selector, client) = (params::labels(&selector)?, session.connect().await?);
    if !names.is_empty() {
        // A misspelled name is an error, not a node with no GPUs.
        client.resolve(Targets::Named(names.clone())).await?;
    }
    let nodes = client.nodes(ListNodesRequest { names, selector, with_gpus: true }).await?;
    let of_node = |node: &Node| {
        node.gpus
            .iter()
            .flat_map(|report| &report.gpus)
            .map(|gpu| Listed::new(node, gpu.clone()))
            .collect::<Vec<_>>()
    };
    session.output.list(&nodes.iter().flat_map(of_node).collect::<Vec<_>>());
    Ok(())
}
