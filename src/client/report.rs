//! A task's state as far as it can be believed. Every result is checked here before anyone sees it.

use serde::Serialize;
use serde_json::Value;

use super::Pins;
use crate::base::time::Micros;
use crate::protocol::PublicKey;
use crate::protocol::wire::task_record::{Ending, State};
use crate::protocol::wire::{Signed, Status, Task, TaskRecord, TaskResult};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Success,
    Failed,
    Rejected,
    /// A result came that the node did not sign. What happened is not known.
    Unverified,
    #[default]
    Queued,
    Sent,
}

impl Outcome {
    pub fn name(self) -> &'static str {
        match self {
            Self::Success => "success",
            Self::Failed => "failed",
            Self::Rejected => "rejected",
            Self::Unverified => "unverified",
            Self::Queued => "queued",
            Self::Sent => "sent",
        }
    }

    pub fn is_final(self) -> bool {
        !matches!(self, Self::Queued | Self::Sent)
    }
}

/// Also the CLI's JSON for a task.
#[derive(Clone, Default, Serialize)]
pub struct Report {
    pub task_id: String,
    pub node: String,
    pub task_type: String,
    pub status: Outcome,
    pub error: Option<String>,
    pub message: String,
    pub retryable: bool,
    pub changed: bool,
    pub changes: Vec<String>,
    pub warnings: Vec<String>,
    /// Untyped on purpose: the CLI also shows task types that are newer than it is.
    pub output: Value,
    pub truncated: bool,
    pub dry_run: bool,
    /// The result is signed by the identity that is pinned for this node's name.
    pub pinned: bool,
    pub node_id: String,
    pub correlation_id: Option<String>,
    pub signer: Option<String>,
    pub submitted_by: Option<String>,
    pub submitted_at: Option<Micros>,
    pub finished_at: Option<Micros>,
}

impl Report {
    /// A task that has no record yet.
    pub fn of_task(signed: &Signed) -> Self {
        let task: Task = signed.peek().unwrap_or_default();
        Self {
            task_id: task.task_id,
            node: task.node_name,
            task_type: task.task_type,
            dry_run: task.dry_run,
            node_id: task.node_id,
            correlation_id: Some(task.correlation_id).filter(|id| !id.is_empty()),
            signer: PublicKey::from_bytes(&signed.public_key).map(|key| key.fingerprint()),
            ..Self::default()
        }
    }

    /// `task` is the caller's own copy where it has one, so that the controller cannot answer for another.
    pub fn of_record(task: &Signed, record: &TaskRecord, pins: &Pins) -> Self {
        let report = Self {
            submitted_by: Some(record.submitted_by.clone()),
            submitted_at: Micros::if_set(record.submitted_at_us),
            finished_at: Micros::if_set(record.finished_at_us),
            ..Self::of_task(task)
        };
        match &record.ending {
            _ if report.task_id != record.task_id => {
                report.ended(Outcome::Unverified, "bad_result", "the record holds another task")
            }
            None if record.state() == State::Sent => Self { status: Outcome::Sent, ..report },
            None => report,
            Some(Ending::Closed(closed)) => report.ended(
                if closed.was_sent { Outcome::Failed } else { Outcome::Rejected },
                &closed.error,
                &closed.message,
            ),
            Some(Ending::Result(result)) => match report.check(task, result, pins) {
                Ok(result) => report.with(result, pins),
                Err(cause) => report.ended(Outcome::Unverified, "bad_result", &cause),
            },
        }
    }

    pub fn ended(self, status: Outcome, error: &str, message: &str) -> Self {
        let retryable =
            crate::protocol::Code::ALL.iter().any(|code| code.name() == error && code.retryable());
        Self { status, error: Some(error.into()), message: message.into(), retryable, ..self }
    }

    fn check(&self, task: &Signed, signed: &Signed, pins: &Pins) -> Result<TaskResult, String> {
        let (result, signer) =
            signed.open::<TaskResult>().map_err(|failure| format!("in the result, {failure}"))?;
        if signer.node_id() != self.node_id || pins.get(&self.node).is_some_and(|pinned| pinned != signer) {
            return Err(format!(
                "the result is signed by {}, which is not the identity known as {}",
                signer.fingerprint(),
                self.node
            ));
        }
        if result.task_id != self.task_id || result.task_sha256 != task.digest() {
            return Err("the node answered another task than this one, which was altered on the way".into());
        }
        Ok(result)
    }

    fn with(self, result: TaskResult, pins: &Pins) -> Self {
        let status = match result.status() {
            Status::Success => Outcome::Success,
            Status::Rejected => Outcome::Rejected,
            Status::Failed | Status::Unspecified => Outcome::Failed,
        };
        let TaskResult {
            error, message, retryable, changed, changes, warnings, output_json, truncated, ..
        } = result;
        let (error, output) = (
            Some(error).filter(|error| !error.is_empty()),
            serde_json::from_str(&output_json).unwrap_or_default(),
        );
        let pinned = pins.get(&self.node).is_some();
        Self {
            status,
            error,
            message,
            retryable,
            changed,
            changes,
            warnings,
            output,
            truncated,
            pinned,
            ..self
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::SigningKey;

    #[test]
    fn only_the_pinned_nodes_signature_on_this_very_task_is_a_success() {
        let [operator, node, impostor] = [1, 2, 3].map(|seed| SigningKey::from_seed(&[seed; 32]));
        let folder = tempfile::tempdir().unwrap();
        let mut pins = Pins::load(&folder.path().join("known_nodes")).unwrap();
        pins.learn(&[("gpu1", node.public_key())]).unwrap();
        let task_for = |key: &SigningKey| {
            operator.sign(&Task {
                task_id: "t".into(),
                node_name: "gpu1".into(),
                node_id: key.public_key().node_id(),
                ..Task::default()
            })
        };
        let success = |task: &Signed| TaskResult {
            task_id: "t".into(),
            task_sha256: task.digest().into(),
            status: Status::Success.into(),
            ..TaskResult::default()
        };
        let status = |task: &Signed, result: Signed| {
            let record = TaskRecord {
                task_id: "t".into(),
                ending: Some(Ending::Result(result)),
                ..TaskRecord::default()
            };
            Report::of_record(task, &record, &pins).status
        };
        let (task, diverted) = (task_for(&node), task_for(&impostor));

        assert_eq!(status(&task, node.sign(&success(&task))), Outcome::Success);
        assert_eq!(status(&task, impostor.sign(&success(&task))), Outcome::Unverified);
        assert_eq!(status(&task, node.sign(&success(&diverted))), Outcome::Unverified);
        assert_eq!(status(&diverted, impostor.sign(&success(&diverted))), Outcome::Unverified);
        assert_eq!(
            status(&task, Signed { signature: vec![0; 64], ..node.sign(&success(&task)) }),
            Outcome::Unverified
        );
    }
}
