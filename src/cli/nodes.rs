//! `gpuaas nodes`.

use serde::Serialize;

use super::output::{self, Row, details};
use super::params;
use super::session::Session;
use crate::base::time::Micros;
use crate::client::{Pins, Result, Targets};
use crate::protocol::PublicKey;
use crate::protocol::names::{self, Labels};
use crate::protocol::wire::{LabelNodeRequest, ListNodesRequest, Node, RevokeNodeRequest};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the nodes
    List {
        /// Only those that have all of these labels
        #[arg(short = 'l', long, value_name = "K=V")]
        selector: Vec<String>,
    },
    /// Show one node
    Show(Name),
    /// Set a node's labels with KEY=VALUE, and remove them with KEY-
    Label {
        #[command(flatten)]
        node: Name,
        #[arg(required = true, value_name = "KEY=VALUE|KEY-")]
        changes: Vec<String>,
    },
    /// Bar a node's identity for good, and end its link
    Revoke(Name),
    /// Revoke a node, free its name, and end its unanswered tasks
    Remove(Name),
    /// Drop your pin of a node's identity, as after it was re-imaged
    Forget(Name),
}

#[derive(clap::Args)]
pub struct Name {
    #[arg(value_parser = names::node_name)]
    name: String,
}

#[derive(Serialize)]
struct Listed {
    name: String,
    node_id: String,
    online: bool,
    revoked: bool,
    /// When `online` last changed.
    since: Option<Micros>,
    labels: Labels,
    agent_version: String,
    identity: Option<PublicKey>,
    /// Whether your pin matches. Null with no pin.
    pin_matches: Option<bool>,
    enrolled_at: Micros,
    task_types: Vec<String>,
}

impl Listed {
    fn of(node: Node, pins: &Pins) -> Self {
        let identity = node.identity.and_then(|signed| PublicKey::from_bytes(&signed.public_key));
        Self {
            pin_matches: pins.get(&node.name).map(|pinned| Some(pinned) == identity),
            name: node.name,
            node_id: node.node_id,
            online: node.online,
            revoked: node.revoked,
            since: Micros::if_set(node.since_us),
            labels: node.labels,
            agent_version: node.agent_version,
            identity,
            enrolled_at: Micros(node.enrolled_at_us),
            task_types: node.task_types,
        }
    }

    fn state(&self) -> &'static str {
        match (self.revoked, self.online) {
            (true, _) => "revoked",
            (false, true) => "online",
            (false, false) => "offline",
        }
    }

    fn render(&self) -> String {
        let pin = match self.pin_matches {
            Some(true) => "pinned",
            Some(false) => "NOT the one that you pinned",
            None => "not pinned yet",
        };
        details([
            ("Node", format!("{} ({})", self.name, self.node_id)),
            (
                "State",
                self.since.map_or(self.state().into(), |since| format!("{} since {since}", self.state())),
            ),
            (
                "Identity",
                format!("{}, {pin}", self.identity.map(|key| key.fingerprint()).unwrap_or_default()),
            ),
            ("Labels", output::labels(&self.labels)),
            ("Agent", self.agent_version.clone()),
            ("Enrolled", self.enrolled_at.to_string()),
        ])
    }
}

impl Row for Listed {
    const HEADER: &[&str] = &["NAME", "STATE", "SINCE", "AGENT", "LABELS"];

    fn cells(&self) -> Vec<String> {
        vec![
            self.name.clone(),
            self.state().into(),
            output::time(self.since),
            self.agent_version.clone(),
            output::labels(&self.labels),
        ]
    }
}

pub async fn run(command: Command, session: &Session) -> Result<()> {
    let mut pins = Pins::load(&session.profile()?.known_nodes)?;
    let revoke = async |name: String, remove| {
        let client = session.connect().await?;
        session.confirm(&format!("Bar {name} from the fleet for good?"))?;
        client.call(async |api| api.revoke_node(RevokeNodeRequest { name, remove }).await).await
    };
    let nodes = match command {
        Command::List { selector } => {
            let request = ListNodesRequest { selector: params::labels(&selector)?, ..Default::default() };
            let nodes = session.connect().await?.nodes(request).await?;
            session.output.list(&nodes.into_iter().map(|node| Listed::of(node, &pins)).collect::<Vec<_>>());
            return Ok(());
        }
        Command::Show(Name { name }) => session.connect().await?.resolve(Targets::Named(vec![name])).await?,
        Command::Label { node: Name { name }, changes } => {
            let (remove, set): (Vec<_>, Vec<_>) =
                changes.into_iter().partition(|word| word.ends_with('-') && !word.contains('='));
            let remove =
                remove.iter().filter_map(|word| word.trim().strip_suffix('-')).map(String::from).collect();
            let request = LabelNodeRequest { name, set: params::labels(&set)?, remove };
            vec![session.connect().await?.call(async |api| api.label_node(request).await).await?]
        }
        Command::Revoke(Name { name }) => vec![revoke(name, false).await?],
        Command::Remove(Name { name }) => {
            let node = revoke(name, true).await?;
            if pins.get(&node.name).is_some() {
                pins.forget(&node.name)?;
            }
            vec![node]
        }
        Command::Forget(Name { name }) => {
            let had_pin = pins.get(&name).is_some();
            pins.forget(&name)?;
            eprintln!(
                "{name} {}. The next `run` pins the identity that it has then.",
                if had_pin { "is forgotten" } else { "had no pin" }
            );
            return Ok(());
        }
    };
    nodes
        .into_iter()
        .map(|node| Listed::of(node, &pins))
        .for_each(|node| session.output.one(&node, || node.render()));
    Ok(())
}
