//! `gpuaas events`.

use serde::Serialize;

use super::session::Session;
use super::{tasks, watch};
use crate::base::time::Micros;
use crate::client::{Report, Result};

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
}

pub async fn run(Options { after, follow }: Options, session: &Session) -> Result<()> {
    let client = session.connect().await?;
    let pins = client.pins()?;
    let print = |event: crate::protocol::wire::Event| {
        let line = Line {
            task: event.task.map(|record| tasks::report(&record, &pins)),
            cursor: event.cursor,
            at: Micros(event.at_us),
            kind: event.kind,
            node: event.node_name,
            node_id: event.node_id,
            actor: Some(event.actor).filter(|actor| !actor.is_empty()),
        };
        session.output.one(&line, || {
            let task = line
                .task
                .iter()
                .map(|task| format!("{}  {}  {}", task.task_type, watch::headline(task), task.task_id));
            let rest: Vec<_> = task.chain(line.actor.iter().map(|actor| format!("by {actor}"))).collect();
            format!("{:<12}  {}  {:<13}  {}  {}", line.cursor, line.at, line.kind, line.node, rest.join("  "))
                .trim_end()
                .into()
        });
    };
    client.events(after.unwrap_or_default().trim().into(), follow, print).await
}
