//! `docs/tasks.md`, written from the types.

use super::catalog::presence;
use crate::base::time::show_duration;
use crate::catalog::Entry;
use crate::catalog::params::Shape;
use crate::protocol::Code;

const PREAMBLE: &str = "\
# Task reference

<!-- Written from the types in src/catalog by `cargo xtask codegen`. -->

A second run with the same parameters changes nothing and says `changed: false`, unless the task is a
restart or a reboot. A dry run lists the changes, makes none, and has no output. The agent changes and
deletes only what its ledger says that it made.

A `string` is trimmed, and `text` is kept byte for byte. A `secret` is text that travels sealed.
[The command line](cli.md#parameters) has the forms that input may take.";

pub fn markdown() -> String {
    let entries = Entry::all();
    let index = entries.iter().map(|entry| {
        let summary = entry.description().lines().next().unwrap_or_default().into();
        vec![format!("[`{}`](#{})", entry.task_type, entry.task_type.replace('.', "")), summary]
    });
    let codes = Code::ALL.iter().map(|code| {
        vec![
            format!("`{}`", code.name()),
            code.meaning().into(),
            if code.retryable() { "yes" } else { "no" }.into(),
        ]
    });
    let mut blocks = vec![PREAMBLE.into(), table(&["Task", "What it does"], index)];
    blocks.extend(entries.iter().flat_map(section));
    blocks.extend(["## Error codes".into(), table(&["`error`", "Meaning", "`retryable`"], codes)]);
    blocks.join("\n\n")
}

fn section(entry: &Entry) -> Vec<String> {
    let (params, output) = (entry.shape(), Shape::of(&(entry.output_schema)()));
    let params = params.fields().into_iter().map(|(path, field)| {
        vec![
            format!("`{path}`"),
            field.shape.to_string(),
            presence(field).unwrap_or_default(),
            field.description.clone(),
        ]
    });
    let output = output.fields().into_iter();
    let output = output
        .map(|(path, field)| vec![format!("`{path}`"), field.shape.to_string(), field.description.clone()]);
    let mut blocks = vec![
        format!("## {}", entry.task_type),
        entry.description(),
        format!("Default timeout: {}.", show_duration(entry.timeout)),
    ];
    blocks.extend((params.len() > 0).then(|| table(&["Parameter", "Type", "", "Meaning"], params)));
    blocks.push(table(&["Output", "Type", "Meaning"], output));
    blocks
}

fn table(header: &[&str], rows: impl Iterator<Item = Vec<String>>) -> String {
    let head = [header.iter().map(ToString::to_string).collect(), vec!["---".into(); header.len()]];
    let line = |cells: Vec<String>| {
        let cells: Vec<_> = cells.iter().map(|cell| cell.replace('|', r"\|").replace("\n\n", " ")).collect();
        format!("| {} |", cells.join(" | "))
    };
    head.into_iter().chain(rows).map(line).collect::<Vec<_>>().join("\n")
}
