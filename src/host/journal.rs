//! Reading the system's journal.

use super::exec::Command;
use super::transcript::Transcript;
use crate::base::text::clip;
use crate::base::time::Micros;
use crate::catalog::diagnosis::LogLines;
use crate::protocol::{Code, Failure, limits};

#[derive(Default)]
pub struct Query<'a> {
    pub unit: Option<&'a str>,
    /// For a service of ours, the uid that it runs as.
    pub uid: Option<u32>,
    pub kernel: bool,
    pub since: Option<Micros>,
    pub tail: u16,
}

impl Query<'_> {
    /// Keeps the newest lines that fit in a result.
    pub async fn read(&self) -> Result<LogLines, Failure> {
        // What a service printed a moment ago may not have been written yet.
        Command::new("journalctl").arg("--sync").finish().await?;
        let filters = [
            self.kernel.then(|| "--dmesg".into()),
            self.since.map(|since| format!("--since=@{}", since.0.max(0) / 1_000_000)),
        ];
        // Newest first, because with --since some versions count --lines from the oldest.
        let options = ["--no-pager", "--quiet", "--no-hostname", "--utc", "--reverse", "--output=short-iso"];
        let journalctl = Command::new("journalctl").args(options).arg(format!("--lines={}", self.tail));
        Ok(oldest_first(
            &journalctl
                .args(filters.into_iter().flatten())
                .args(self.unit.into_iter().flat_map(|unit| matches(unit, self.uid)))
                .read()
                .await?,
        ))
    }

    /// A failure that carries these lines. It leads with what the unit itself said, since systemd always has the last word.
    pub async fn failure(&self, code: Code, circumstance: &str) -> Failure {
        let lines = self.read().await.map(|log| log.lines).unwrap_or_default();
        let messages = |by_systemd: bool| {
            let entries = lines.iter().filter_map(|line| line.split_once(": "));
            let entries = entries.filter(|(head, _)| head.ends_with(" systemd[1]") == by_systemd);
            Transcript::of(&entries.map(|(_, message)| message).collect::<Vec<_>>().join("\n"))
        };
        let telling = Some(messages(false))
            .filter(|own| own.most_telling().is_some())
            .unwrap_or_else(|| messages(true));
        Failure {
            log_tail: Transcript::of(&lines.join("\n")).lines().map(String::from).collect(),
            ..telling.failure(code, circumstance)
        }
    }
}

/// journald cannot always tell the unit of a process that has already gone, and that is when its words matter most.
/// So our units log under their own names, which count when they come from the unit's own user.
fn matches(unit: &str, uid: Option<u32>) -> Vec<String> {
    let (Some(uid), Some(name)) = (uid, unit.strip_suffix(".service")) else {
        return vec![format!("--unit={unit}")];
    };
    let alternatives =
        format!("_SYSTEMD_UNIT={unit} + UNIT={unit} _PID=1 + SYSLOG_IDENTIFIER={name} _UID={uid}");
    alternatives.split(' ').map(String::from).collect()
}

/// An entry's later lines are indented, and keep their order.
fn oldest_first(newest_first: &str) -> LogLines {
    let all: Vec<_> = newest_first.lines().map(|line| clip(line, limits::PROGRESS_LINE_BYTES)).collect();
    let mut room = limits::RESULT_BYTES - (16 << 10);
    let fits = |entry: &&[String]| {
        let size = serde_json::to_string(entry).map_or(usize::MAX, |json| json.len());
        room.checked_sub(size).map(|left| room = left).is_some()
    };
    let entries: Vec<_> = all.chunk_by(|_, next| next.starts_with(' ')).take_while(fits).collect();
    let lines: Vec<_> = entries.into_iter().rev().flatten().cloned().collect();
    LogLines { truncated: lines.len() < all.len(), lines }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_newest_entries_are_kept_in_order() {
        assert_eq!(oldest_first("c\nb1\n  b2\na\n").lines, ["a", "b1", "  b2", "c"]);
        let flood = oldest_first(&format!("newest\n{}", format!("{}\n", "\"".repeat(4000)).repeat(1000)));
        assert!(flood.truncated && serde_json::to_string(&flood).unwrap().len() < limits::RESULT_BYTES);
        assert_eq!(flood.lines.last().unwrap(), "newest");
    }
}
