//! Limits that more than one program enforces.

use std::time::Duration;

use uuid::Uuid;

use super::wire::{Progress, Task, progress};
use super::{Failure, fail};
use crate::base::text::clip;
use crate::base::time::Micros;

pub const PARAMS_BYTES: usize = 1 << 20;
pub const PARAMS_DEPTH: usize = 32;
/// The parameters and room for the other fields.
pub const TASK_BYTES: usize = PARAMS_BYTES + 4096;
pub const RESULT_BYTES: usize = 1 << 20;
pub const MESSAGE_BYTES: usize = 800;
const PROGRESS_BYTES: usize = 4 << 20;
pub const PROGRESS_LINE_BYTES: usize = 4096;
pub const EVENT_BYTES: usize = 16 << 10;
pub const GPU_REPORT_BYTES: usize = 256 << 10;
pub const UNFINISHED_TASKS: usize = 10_000;
pub const SUBMIT_BATCH: usize = 1000;
pub const VALIDITY: Duration = Duration::from_secs(30 * 86_400);
pub const CLOCK_SKEW: Duration = Duration::from_secs(5 * 60);
pub const HEARTBEAT_MIN: Duration = Duration::from_millis(100);
pub const HEARTBEAT_MAX: Duration = Duration::from_secs(15);
/// A peer that is silent for this many heartbeats is gone.
pub const MISSED_HEARTBEATS: u32 = 3;

/// Checks size and nesting without parsing, which the controller never does.
pub fn check_params(json: &str) -> Result<(), Failure> {
    if json.len() > PARAMS_BYTES {
        fail!(InvalidParams, "the parameters take {} bytes, and the limit is 1 MiB", json.len());
    }
    let (mut depth, mut in_string) = (0_usize, false);
    let mut bytes = json.bytes();
    while let Some(byte) = bytes.next() {
        match (byte, in_string) {
            (b'"', _) => in_string = !in_string,
            (b'\\', true) => drop(bytes.next()),
            (b'{' | b'[', false) => depth += 1,
            (b'}' | b']', false) => depth = depth.saturating_sub(1),
            _ => {}
        }
        if depth > PARAMS_DEPTH {
            fail!(InvalidParams, "the parameters nest deeper than the limit of {PARAMS_DEPTH} levels");
        }
    }
    Ok(())
}

/// Checks what can be known of a task without a keyring, a clock or the catalog.
pub fn check_task(task: &Task) -> Result<(), Failure> {
    if !Uuid::try_parse(&task.task_id).is_ok_and(|id| id.to_string() == task.task_id) {
        fail!(InvalidTask, "task_id {:?} is not a UUID in lower case with hyphens", clip(&task.task_id, 64));
    }
    let short = [
        ("node_id", &task.node_id),
        ("node_name", &task.node_name),
        ("task_type", &task.task_type),
        ("correlation_id", &task.correlation_id),
    ];
    for (field, text) in short {
        if text.len() > 128 || text.contains(char::is_control) {
            fail!(InvalidTask, "{field} must be one line of at most 128 bytes");
        }
    }
    let (issued, expires) = (Micros(task.issued_at_us), Micros(task.expires_at_us));
    if expires <= issued || expires.since(issued) > VALIDITY {
        fail!(
            InvalidTask,
            "the task runs from {issued} to {expires}, and must expire within 30 days of its issue"
        );
    }
    check_params(&task.params_json)
}

/// How much of its allowance of progress one task has used.
#[derive(Clone, Copy, Default)]
pub struct ProgressBudget(pub usize);

impl ProgressBudget {
    /// Cuts a line to fit. The first line past the allowance becomes a notice, and the rest are dropped.
    pub fn fit(&mut self, mut line: Progress) -> Option<Progress> {
        const OVERHEAD: usize = 64;
        if self.0 > PROGRESS_BYTES {
            return None;
        }
        line.text = clip(&line.text, PROGRESS_LINE_BYTES);
        self.0 += line.text.len() + OVERHEAD;
        if self.0 > PROGRESS_BYTES {
            line.set_kind(progress::Kind::Truncated);
            line.text = "the rest of this task's progress is dropped, having passed 4 MiB".into();
        }
        Some(line)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn progress_ends_with_one_notice() {
        let mut budget = ProgressBudget::default();
        let line = Progress { text: "x".repeat(10_000), ..Progress::default() };
        let kept: Vec<_> = (0..5000).filter_map(|_| budget.fit(line.clone())).collect();
        assert!(kept.iter().map(|line| line.text.len()).sum::<usize>() <= PROGRESS_BYTES);
        assert_eq!(
            kept.iter().position(|line| line.kind() == progress::Kind::Truncated),
            Some(kept.len() - 1)
        );
    }

    #[test]
    fn nesting_is_counted_outside_strings_only() {
        let nested = |levels| "[".repeat(levels) + &"]".repeat(levels);
        assert!(check_params(&nested(32)).is_ok());
        assert!(check_params(&nested(33)).is_err());
        assert!(check_params(&format!(r#"{{"a":"\"{}"}}"#, nested(99))).is_ok());
        assert!(check_params(&format!(r#"{{"a":"\\","b":{}}}"#, nested(32))).is_err());
    }
}
