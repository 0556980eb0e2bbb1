//! `gpuaas catalog`.

use schemars::Schema;
use serde::Serialize;

use super::output::{self, Format, Row, indent};
use super::reference;
use crate::base::time::show_duration;
use crate::catalog::Entry;
use crate::catalog::params::{Field, Shape};
use crate::client::Result;

#[derive(clap::Args)]
pub struct Options {
    /// The task type to describe
    #[arg(value_name = "TYPE")]
    task_type: Option<String>,
    /// Print the JSON Schema of its parameters
    #[arg(long)]
    schema: bool,
    /// Print the whole task reference
    #[arg(long, conflicts_with_all = ["task_type", "schema"])]
    markdown: bool,
}

#[derive(Serialize)]
struct Described {
    task_type: &'static str,
    description: String,
    timeout_seconds: u64,
    params_schema: Schema,
    output_schema: Schema,
}

impl From<Entry> for Described {
    fn from(entry: Entry) -> Self {
        Self {
            task_type: entry.task_type,
            description: entry.description(),
            timeout_seconds: entry.timeout.as_secs(),
            params_schema: (entry.params_schema)(),
            output_schema: (entry.output_schema)(),
        }
    }
}

impl Row for Described {
    const HEADER: &[&str] = &["TYPE", "WHAT IT DOES"];

    fn cells(&self) -> Vec<String> {
        vec![self.task_type.into(), self.description.lines().next().unwrap_or_default().into()]
    }
}

pub fn run(options: &Options, format: Format) -> Result<()> {
    match options.task_type.as_deref().map(Entry::find).transpose()? {
        _ if options.markdown => output::say(&reference::markdown()),
        Some(entry) if options.schema => {
            let schema = (entry.params_schema)();
            format.one(&schema, || format!("{:#}", schema.as_value()));
        }
        Some(entry) => format.one(&Described::from(entry), || describe(&entry)),
        None => {
            let format = if options.schema { Format::Json } else { format };
            format.list(&Entry::all().into_iter().map(Described::from).collect::<Vec<_>>());
        }
    }
    Ok(())
}

/// "required", a default, or nothing.
pub fn presence(field: &Field) -> Option<String> {
    let default = field.default.as_ref().map(|default| format!("default {}", default.trim_matches('"')));
    field.required.then(|| "required".into()).or(default)
}

fn describe(entry: &Entry) -> String {
    let list = |shape: &Shape, with_presence: bool| {
        let item = |(path, field): (String, &Field)| {
            let presence = presence(field)
                .filter(|_| with_presence)
                .map(|presence| format!("; {presence}"))
                .unwrap_or_default();
            format!("{path} ({}{presence})\n{}", field.shape, indent(&indent(&field.description)))
                .trim_end()
                .to_owned()
        };
        let items: Vec<_> = shape.fields().into_iter().map(item).collect();
        indent(&if items.is_empty() { "none".into() } else { items.join("\n") })
    };
    format!(
        "{}\n\n{}\n\nParameters\n{}\n\nOutput\n{}\n\nDefault timeout: {}",
        entry.task_type,
        entry.description(),
        list(&entry.shape(), true),
        list(&Shape::of(&(entry.output_schema)()), false),
        show_duration(entry.timeout),
    )
}
