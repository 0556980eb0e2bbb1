//! Showing tasks as they run and end.

use std::collections::BTreeMap;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use serde_json::Value;

use super::Verdict;
use super::output::{self, Format, indent};
use crate::base::text::{count, printable};
use crate::client::{Client, Outcome, Pins, Report, Submitted, Update};
use crate::protocol::wire::progress::Kind;

#[derive(Clone, Copy, PartialEq)]
pub enum Wait {
    ForNone,
    ForOnlineNodes,
}

/// Results go to standard output, and progress to standard error.
pub async fn watch(
    client: &Client,
    tasks: Vec<Submitted>,
    pins: &Pins,
    wait: Wait,
    format: Format,
) -> Verdict {
    let total = tasks.len();
    let awaited = |task: &Submitted| wait != Wait::ForNone && task.online && !task.report.status.is_final();
    let (followed, settled): (Vec<_>, Vec<_>) = tasks.into_iter().partition(awaited);
    let bar = progress_bar(followed.len(), format);
    let mut tally = BTreeMap::<Outcome, usize>::new();
    let mut show = |report: &Report| {
        *tally.entry(report.status).or_default() += 1;
        bar.suspend(|| format.one(report, || render(report)));
    };
    settled.iter().for_each(|task| show(&task.report));

    let tell = |text: String| {
        if format == Format::Text {
            bar.suspend(|| eprintln!("{}", printable(&text)));
        }
    };
    let follow = client.follow(followed, pins, |update| match update {
        // The result lists the steps again, so a terminal shows only the latest.
        Update::Progress { node, line } if line.kind() == Kind::Step && !bar.is_hidden() => {
            bar.set_message(printable(&format!("{node}: {}", line.text)));
        }
        Update::Progress { node, line } => tell(format!("{node}: {}", line.text)),
        Update::Offline { node } => tell(format!("{node} is offline; waiting for it")),
        Update::Ended(report) => {
            bar.inc(1);
            show(report);
        }
    });
    let finished = tokio::select! {
        followed = follow => followed.map(|()| true),
        _ = tokio::signal::ctrl_c() => Ok(false),
    };
    bar.finish_and_clear();
    if !matches!(finished, Ok(true)) {
        eprintln!(
            "Unfinished tasks go on. `gpuaas tasks list --unfinished` shows them, and `tasks cancel` stops one."
        );
    }
    if total > 1 {
        let counts: Vec<_> = tally.iter().map(|(status, n)| format!("{n} {}", status.name())).collect();
        tell(format!("{}: {}", count(total, "task"), counts.join(", ")));
    }
    Ok(finished?
        && tally
            .keys()
            .all(|status| *status == Outcome::Success || (wait == Wait::ForNone && !status.is_final())))
}

fn progress_bar(tasks: usize, format: Format) -> ProgressBar {
    if tasks == 0 || format == Format::Json {
        return ProgressBar::hidden();
    }
    let template =
        if tasks == 1 { "{spinner} {wide_msg}" } else { "{spinner} [{bar:24}] {pos}/{len} {wide_msg}" };
    let style =
        ProgressStyle::with_template(template).expect("the template is a constant").progress_chars("=> ");
    let bar = ProgressBar::new(tasks as u64).with_style(style);
    if !bar.is_hidden() {
        bar.enable_steady_tick(Duration::from_millis(100));
    }
    bar
}

pub fn headline(report: &Report) -> String {
    let detail = match (report.status, &report.error) {
        (_, Some(error)) => format!(" ({error})"),
        (Outcome::Success, _) if report.dry_run => {
            format!(", dry run with {}", count(report.changes.len(), "change"))
        }
        (Outcome::Success, _) if report.changed => ", changed".into(),
        _ => String::new(),
    };
    format!("{}{detail}", report.status.name())
}

pub fn render(report: &Report) -> String {
    let mut lines = vec![report.message.clone()];
    lines.extend(
        report
            .changes
            .iter()
            .map(|change| format!("{} {change}", if report.dry_run { "would" } else { "+" })),
    );
    lines.extend(report.warnings.iter().map(|warning| format!("warning: {warning}")));
    lines.extend(report.truncated.then(|| "warning: the result was cut to fit 1 MiB".into()));
    lines.extend((!report.output.is_null()).then(|| output::yaml(&with_plain_logs(report.output.clone()))));
    lines.retain(|line| !line.is_empty());
    let task = if report.task_id.is_empty() { String::new() } else { format!("  [task {}]", report.task_id) };
    format!("{}: {}{task}\n{}", report.node, headline(report), indent(&lines.join("\n"))).trim_end().into()
}

/// Makes each log one text, which YAML prints as it is and not as a list of quoted lines.
fn with_plain_logs(output: Value) -> Value {
    let member = |(name, value): (String, Value)| match (name.as_str(), value.as_array()) {
        ("lines" | "logs" | "log_tail", Some(lines)) if lines.iter().all(Value::is_string) => {
            let log: String =
                lines.iter().filter_map(Value::as_str).map(|line| printable(line) + "\n").collect();
            (name, log.into())
        }
        _ => (name, with_plain_logs(value)),
    };
    match output {
        Value::Object(members) => members.into_iter().map(member).collect(),
        Value::Array(items) => items.into_iter().map(with_plain_logs).collect(),
        scalar => scalar,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn logs_are_shown_as_they_were_written() {
        let (long, quoted) = ("word ".repeat(60) + "end", "a: \"b\" \u{1b}[0m");
        let output = serde_json::json!({"services": [{"logs": [quoted, long]}], "reason": long});
        let shown = render(&Report { output, ..Report::default() });
        assert!(shown.contains(" a: \"b\" \u{fffd}[0m\n") && shown.matches(&long).count() == 2, "{shown}");
    }
}
