//! From what an operator asked for to one signed task for each node.

use std::collections::HashMap;
use std::time::Duration;

use prost::Message;
use serde_json::Value;
use uuid::Uuid;

use super::{Client, Error, Outcome, Pins, Report, Result, Submitted, retrying};
use crate::base::text;
use crate::base::time::{Micros, whole_seconds};
use crate::catalog::params::document;
use crate::catalog::{Entry, Traits};
use crate::protocol::names::Labels;
use crate::protocol::sealing::{self, Binding};
use crate::protocol::wire::{
    ListNodesRequest, ListTasksRequest, Node, NodeIdentity, Signed, SubmitTasksRequest, Task, TaskRecord,
};
use crate::protocol::{Code, PublicKey, SigningKey, limits};

/// Well under gRPC's 4 MiB for a message.
const BATCH_BYTES: usize = 2 << 20;

pub enum Targets {
    Named(Vec<String>),
    /// Every node with all of these labels.
    Selected(Labels),
}

/// A task that has been checked, and is not yet for any node.
pub struct Order {
    pub entry: Entry,
    pub traits: Traits,
    params: Value,
    pub dry_run: bool,
    pub timeout: Option<Duration>,
    pub valid_for: Option<Duration>,
    pub correlation_id: String,
    /// Each node's task id derives from this, so that a repeat finds the tasks that exist.
    pub id: Option<Uuid>,
}

impl Order {
    pub fn new(entry: Entry, params: Value) -> Result<Self> {
        limits::check_params(&params.to_string())?;
        let (params, traits) = entry.check(params)?;
        Ok(Self {
            entry,
            traits,
            params,
            dry_run: false,
            timeout: None,
            valid_for: None,
            correlation_id: String::new(),
            id: None,
        })
    }

    fn task_id(&self, node: &Node) -> String {
        self.id.map_or_else(Uuid::now_v7, |id| Uuid::new_v5(&id, node.node_id.as_bytes())).to_string()
    }

    pub fn sign(&self, node: &Node, signer: &SigningKey) -> Result<Signed> {
        let identity: NodeIdentity = node.identity.clone().unwrap_or_default().peek()?;
        let binding =
            Binding { node_id: &node.node_id, signer: signer.public_key(), task_type: self.entry.task_type };
        let mut params = self.params.clone();
        let seal = |secret: &str| {
            sealing::seal(&identity.sealing_public_key, &binding, secret).map_err(|error| error.to_string())
        };
        self.entry.shape().seal(&mut params, &seal)?;
        let now = Micros::now();
        let task = Task {
            task_id: self.task_id(node),
            node_id: node.node_id.clone(),
            node_name: node.name.clone(),
            task_type: self.entry.task_type.into(),
            params_json: params.to_string(),
            issued_at_us: now.0,
            expires_at_us: (now + self.valid_for.unwrap_or(self.traits.effect.default_validity())).0,
            timeout_seconds: self.timeout.map_or(0, whole_seconds),
            dry_run: self.dry_run,
            correlation_id: self.correlation_id.clone(),
        };
        limits::check_task(&task)?;
        Ok(signer.sign(&task))
    }

    /// Secrets cannot be compared, since only the node can read the first ones.
    fn is_repeat_of(&self, earlier: &Signed, node: &Node) -> bool {
        let (shape, Ok((task, _))) = (self.entry.shape(), earlier.open::<Task>()) else { return false };
        (task.task_id, &task.node_id, &task.node_name) == (self.task_id(node), &node.node_id, &node.name)
            && (task.task_type.as_str(), task.dry_run) == (self.entry.task_type, self.dry_run)
            && document::from_json(&task.params_json)
                .is_ok_and(|params| shape.redacted(params) == shape.redacted(self.params.clone()))
    }
}

/// The identity key of a node whose record holds together.
fn identity_of(node: &Node) -> Option<PublicKey> {
    let (identity, key) = node.identity.as_ref()?.open::<NodeIdentity>().ok()?;
    let plain = crate::protocol::names::node_name(&node.name).is_ok_and(|name| name == node.name);
    (plain && identity.node_name == node.name && key.node_id() == node.node_id).then_some(key)
}

impl Client {
    /// A name that no node has is an error. A selector passes over revoked nodes.
    pub async fn resolve(&self, targets: Targets) -> Result<Vec<Node>> {
        let names = match targets {
            Targets::Named(names) => names,
            Targets::Selected(selector) => {
                let mut nodes = self.nodes(ListNodesRequest { selector, ..Default::default() }).await?;
                nodes.retain(|node| !node.revoked);
                return if nodes.is_empty() {
                    Err(Error::Usage("no node matches".into()))
                } else {
                    Ok(nodes)
                };
            }
        };
        let mut nodes = self.nodes(ListNodesRequest { names: names.clone(), ..Default::default() }).await?;
        nodes.retain(|node| names.contains(&node.name));
        if let Some(missing) = names.iter().find(|name| nodes.iter().all(|node| node.name != **name)) {
            let all = self.nodes(ListNodesRequest::default()).await?;
            let nearest = text::suggestion(missing, all.iter().map(|node| node.name.as_str()));
            return Err(Error::Usage(format!("there is no node named {missing}{nearest}")));
        }
        Ok(nodes)
    }

    /// Pins the nodes that are new, then signs and stores a task for each whose identity is the pinned one.
    pub async fn place(
        &self,
        order: &Order,
        nodes: &[Node],
        signer: &SigningKey,
        pins: &mut Pins,
    ) -> Result<Vec<Submitted>> {
        let placed = self.try_to_place(order, nodes, signer, pins).await?;
        // A command with the same id may have stored its tasks since we looked. A second look finds them.
        let lost_a_race = |Submitted { report, .. }: &Submitted| {
            report.submitted_at.is_none() && report.error.as_deref() == Some(Code::Conflict.name())
        };
        if order.id.is_some() && placed.iter().any(lost_a_race) {
            return self.try_to_place(order, nodes, signer, pins).await;
        }
        Ok(placed)
    }

    async fn try_to_place(
        &self,
        order: &Order,
        nodes: &[Node],
        signer: &SigningKey,
        pins: &mut Pins,
    ) -> Result<Vec<Submitted>> {
        let identities: Vec<_> = nodes.iter().map(identity_of).collect();
        let sound: Vec<_> = nodes
            .iter()
            .zip(&identities)
            .filter_map(|(node, key)| Some((node.name.as_str(), (*key)?)))
            .collect();
        pins.learn(&sound)?;
        let earlier = self.earlier_tasks(order, nodes).await?;

        let (mut placed, mut unsent) = (Vec::new(), Vec::new());
        for (node, identity) in nodes.iter().zip(identities) {
            let (name, online) = (&node.name, node.online);
            if identity.is_none() || identity != pins.get(name) {
                let report = Report {
                    node: name.clone(),
                    task_type: order.entry.task_type.into(),
                    ..Report::default()
                };
                let message = format!(
                    "{name} is not the host that you pinned; if it was re-imaged, run `gpuaas nodes forget {name}`"
                );
                let report = report.ended(Outcome::Rejected, "identity_changed", &message);
                placed.push(Submitted { task: Signed::default(), report, online });
            } else if let Some(record) = earlier.get(&order.task_id(node)) {
                let task = record.task.clone().unwrap_or_default();
                if !order.is_repeat_of(&task, node) {
                    return Err(Error::Usage(format!(
                        "that --id was used on {name} for another task, {}",
                        record.task_id
                    )));
                }
                placed.push(Submitted { report: Report::of_record(&task, record, pins), task, online });
            } else {
                let task = order.sign(node, signer)?;
                unsent.push(placed.len());
                placed.push(Submitted { report: Report::of_task(&task), task, online });
            }
        }
        self.submit(&mut placed, &unsent).await?;
        Ok(placed)
    }

    async fn earlier_tasks(&self, order: &Order, nodes: &[Node]) -> Result<HashMap<String, TaskRecord>> {
        let mut found = HashMap::new();
        for batch in nodes.chunks(limits::SUBMIT_BATCH).filter(|_| order.id.is_some()) {
            let task_ids = batch.iter().map(|node| order.task_id(node)).collect();
            let records = self.tasks(ListTasksRequest { task_ids, ..Default::default() }).await?;
            found.extend(records.into_iter().map(|record| (record.task_id.clone(), record)));
        }
        Ok(found)
    }

    /// Stores the tasks at these positions, and notes those that the controller refuses.
    pub async fn submit(&self, placed: &mut [Submitted], positions: &[usize]) -> Result<()> {
        let largest = positions.iter().map(|&at| placed[at].task.encoded_len()).max().unwrap_or(1);
        for batch in positions.chunks((BATCH_BYTES / largest).clamp(1, limits::SUBMIT_BATCH)) {
            let request =
                SubmitTasksRequest { tasks: batch.iter().map(|&at| placed[at].task.clone()).collect() };
            let reply =
                retrying(async || self.call(async |api| api.submit_tasks(request.clone()).await).await).await;
            let reply = reply.map_err(|error| match error {
                Error::Unreachable(cause) => Error::Unreachable(format!(
                    "{cause}; tasks may have been stored, so see `gpuaas tasks list`"
                )),
                other => other,
            })?;
            for (&at, outcome) in
                batch.iter().zip(reply.outcomes).filter(|(_, outcome)| !outcome.error.is_empty())
            {
                placed[at].report =
                    placed[at].report.clone().ended(Outcome::Rejected, &outcome.error, &outcome.message);
            }
        }
        Ok(())
    }
}
