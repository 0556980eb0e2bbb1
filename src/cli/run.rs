//! `gpuaas run`.

use std::path::PathBuf;
use std::time::Duration;

use uuid::Uuid;

use super::session::Session;
use super::{Verdict, params, watch};
use crate::base::text::count;
use crate::base::time::parse_duration;
use crate::catalog::{Effect, Entry};
use crate::client::{Error, Order, Targets};
use crate::protocol::{limits, names};

/// A change to more nodes than this asks first.
const A_FEW: usize = 5;

const EXAMPLE: &str = "Example:
  gpuaas run allocation.provision_user --node gpu1 \\
      username_on_node=ana uid=20001 gid=20001 ssh_public_keys=@ana.pub";

#[derive(clap::Args)]
#[command(after_help = EXAMPLE, group = clap::ArgGroup::new("targets").required(true))]
pub struct Options {
    /// A type from `gpuaas catalog`
    #[arg(value_name = "TYPE")]
    task_type: String,
    /// Parameters. `a.b=1` nests, a repeated key makes a list, `KEY=@FILE` reads a file and `@@` is a plain `@`
    #[arg(value_name = "KEY=VALUE")]
    words: Vec<String>,
    /// Parameters in JSON or YAML, or `-` for standard input. KEY=VALUE overrides them
    #[arg(short, long)]
    file: Option<PathBuf>,
    /// The nodes to run on
    #[arg(short, long, value_name = "NAME", group = "targets", num_args = 1..)]
    node: Vec<String>,
    /// Run on the nodes that have all of these labels
    #[arg(short = 'l', long, value_name = "K=V", group = "targets")]
    selector: Vec<String>,
    /// Run on every node
    #[arg(long, group = "targets")]
    all: bool,
    /// List the changes and make none
    #[arg(long)]
    dry_run: bool,
    /// Return once the tasks are stored
    #[arg(long)]
    detach: bool,
    /// Makes the command safe to repeat: with the same id, it attaches to the tasks that exist
    #[arg(long, value_name = "UUID")]
    id: Option<Uuid>,
    /// How long the task may run [default: the task type's own]
    #[arg(long, value_parser = parse_duration, value_name = "DURATION")]
    timeout: Option<Duration>,
    /// How long a node may still accept it, at most 30d [default: 1h, or 30d for what removes access]
    #[arg(long, value_parser = parse_duration, value_name = "DURATION")]
    valid_for: Option<Duration>,
    /// Your own reference, for logs and listings
    #[arg(long, value_parser = correlation_id, value_name = "TEXT")]
    correlation_id: Option<String>,
}

fn correlation_id(text: &str) -> Result<String, &'static str> {
    let fits = text.len() <= 128 && !text.contains(char::is_control);
    fits.then(|| text.into()).ok_or("it must be one line of at most 128 bytes")
}

pub async fn run(options: Options, session: &Session) -> Verdict {
    // `--node` takes several values, and so takes the parameters that follow it. No name has a `=`.
    let (more_words, node_words): (Vec<_>, Vec<_>) =
        options.node.into_iter().partition(|word| word.contains('='));
    let names = node_words.iter().flat_map(|word| word.split(',')).map(names::node_name);
    let names: Vec<_> = names.collect::<Result<_, _>>().map_err(Error::Usage)?;
    let targets = match (options.all || !options.selector.is_empty(), names.is_empty()) {
        (true, _) => Targets::Selected(params::labels(&options.selector)?),
        (false, false) => Targets::Named(names),
        (false, true) => return Err(Error::Usage("--node needs a node's name".into())),
    };
    if options.valid_for.is_some_and(|validity| validity > limits::VALIDITY) {
        return Err(Error::Usage("--valid-for is at most 30d".into()));
    }
    let entry = Entry::find(&options.task_type)?;
    let mut order = Order::new(
        entry,
        params::gather(&entry.shape(), options.file.as_deref(), &[options.words, more_words].concat())?,
    )?;
    (order.dry_run, order.id) = (options.dry_run, options.id);
    (order.timeout, order.valid_for) = (options.timeout, options.valid_for);
    order.correlation_id = options.correlation_id.unwrap_or_default();

    let profile = session.profile()?;
    let signer = session.signer()?;
    let client = crate::client::Client::connect(profile).await?;
    let nodes = client.resolve(targets).await?;
    let wide = nodes.len() > A_FEW && order.traits.effect != Effect::Reads;
    if !order.dry_run && (wide || order.traits.destructive) {
        let whom = if let [node] = &nodes[..] { node.name.clone() } else { count(nodes.len(), "node") };
        session.confirm(&format!("Run {} on {whom}?", entry.task_type))?;
    }
    let mut pins = client.pins()?;
    let placed = client.place(&order, &nodes, &signer, &mut pins).await?;
    let patience = if options.detach { watch::Wait::ForNone } else { watch::Wait::ForOnlineNodes };
    watch::watch(&client, placed, &pins, patience, session.output).await
}
