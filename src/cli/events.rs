//! `gpuaas events`.

use serde::Serialize;
use serde_json::Value;

use super::session::Session;
use super::{tasks, watch};
use crate::base::time::Micros;
use crate::client::{Pins, Report, Result};
use crate::protocol::wire::{Event, NodeEvent, Signed};

#[derive(clap::Args)]
pub struct Options {
    /// Start after this event [default: from the oldest]
    #[arg(long, value_name = "CURSOR")]
    after: Option<String>,
    /// Keep printing events as they come
    #[arg(short, long)]
    follow: bool,
}

#[derive(Serialize)]
struct Line {
    cursor: String,
    at: Micros,
    kind: String,
    node: String,
    node_id: String,
    actor: Option<String>,
    task: Option<Report>,
    /// What the node reported.
    details: Option<Value>,
}

pub async fn run(Options { after, follow }: Options, session: &Session) -> Result<()> {
    let client = session.connect().await?;
    let pins = client.pins()?;
    let print = |event: Event| {
        let (kind, details) = match &event.node_event {
            Some(signed) => checked(signed, &event, &pins)
                .map_or(("unverified".into(), None), |(kind, details)| (kind, Some(details))),
            None => (event.kind, None),
        };
        let line = Line {
            details,
            task: event.task.map(|record| tasks::report(&record, &pins)),
            cursor: event.cursor,
            at: Micros(event.at_us),
            kind,
            node: event.node_name,
            node_id: event.node_id,
            actor: Some(event.actor).filter(|actor| !actor.is_empty()),
        };
        session.output.one(&line, || {
            let task = line
                .task
                .iter()
                .map(|task| format!("{}  {}  {}", task.task_type, watch::headline(task), task.task_id));
            let rest: Vec<_> = task
                .chain(
                    line.details.iter().filter_map(|details| details["summary"].as_str().map(String::from)),
                )
                .chain(line.actor.iter().map(|actor| format!("by {actor}")))
                .collect();
            format!("{:<12}  {}  {:<13}  {}  {}", line.cursor, line.at, line.kind, line.node, rest.join("  "))
                .trim_end()
                .into()
        });
    };
    client.events(after.unwrap_or_default().trim().into(), follow, print).await
}

/// The kind and details of a node's own report, if that node signed it.
fn checked(signed: &Signed, event: &Event, pins: &Pins) -> Option<(String, Value)> {
    let (report, signer) = signed.open::<NodeEvent>().ok()?;
    let genuine =
        signer.node_id() == event.node_id && pins.get(&event.node_name).is_none_or(|pinned| pinned == signer);
    Some((report.kind, serde_json::from_str(&report.details_json).ok().filter(|_| genuine)?))
}
