//! Printing.

use std::io::{self, IsTerminal, Write};

use serde::Serialize;

use crate::base::text::printable;
use crate::base::time::Micros;
use crate::protocol::names::Labels;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    #[value(alias = "table")]
    Text,
    Json,
}

/// Something that is listed.
pub trait Row: Serialize {
    const HEADER: &[&str];

    fn cells(&self) -> Vec<String>;
}

impl Format {
    pub fn one(self, item: &impl Serialize, text: impl FnOnce() -> String) {
        match self {
            Self::Text => say(&printable(&text())),
            Self::Json => say(&serde_json::to_string(item).expect("our own types have string keys")),
        }
    }

    pub fn list<R: Row>(self, rows: &[R]) {
        if self == Self::Text && io::stdout().is_terminal() {
            say(&printable(&table(R::HEADER, rows.iter().map(R::cells))));
        } else {
            rows.iter().for_each(|row| self.one(row, || row.cells().join("\t")));
        }
    }
}

/// Ends quietly when the reader has gone, as after `| head`.
pub fn say(text: &str) {
    if let Err(error) = writeln!(io::stdout(), "{text}") {
        if error.kind() != io::ErrorKind::BrokenPipe {
            eprintln!("error: cannot write the output: {error}");
        }
        std::process::exit(1);
    }
}

pub fn table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = comfy_table::Table::new();
    table.load_style(comfy_table::presets::NOTHING).set_header(header).add_rows(rows);
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}

/// Labelled lines. Those with no value are left out.
pub fn details(rows: impl IntoIterator<Item = (&'static str, String)>) -> String {
    let lines = rows
        .into_iter()
        .filter(|(_, value)| !value.is_empty())
        .map(|(label, value)| format!("{label:<12} {value}"));
    lines.collect::<Vec<_>>().join("\n")
}

pub fn yaml(value: &impl Serialize) -> String {
    let options = serde_saphyr::ser_options! { folded_wrap_chars: usize::MAX, compact_list_indent: false };
    serde_saphyr::to_string_with_options(value, options).unwrap_or_default().trim_end().into()
}

pub fn indent(text: &str) -> String {
    text.lines().map(|line| format!("  {line}")).collect::<Vec<_>>().join("\n")
}

pub fn labels(labels: &Labels) -> String {
    labels.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(",")
}

pub fn time(time: Option<Micros>) -> String {
    time.map_or_else(|| "-".into(), |time| time.to_string())
}
