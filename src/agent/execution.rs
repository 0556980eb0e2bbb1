//! One run of one task, from the journal to its signed result.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use prost::Message;
use serde::Serialize;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::admission::Gate;
use super::outbox::{Item, Outbox};
use crate::base::text::{clip, with_causes};
use crate::base::time::{Micros, show_duration};
use crate::handlers::{Context, Node, Reporter};
use crate::host::progress;
use crate::protocol::wire::progress::Kind;
use crate::protocol::wire::{GpuReport, Progress, Signed, Status, Task, TaskResult};
use crate::protocol::{Code, Digest, Failure, fail, limits};
use crate::state::{self, Unfinished};

const MOST_CRASHES: u32 = 3;
/// How long a task gets to finish when the agent is told to stop. After that it runs again at the next start.
const STOP_GRACE: Duration = Duration::from_secs(5);
const UNDO_DEADLINE: Duration = Duration::from_secs(120);
pub const JOURNAL_RETRY: Duration = Duration::from_secs(1);

/// What every run shares.
pub struct Shared {
    pub node: Rc<Node>,
    pub gate: Gate,
    pub outbox: Outbox,
    pub stopping: CancellationToken,
    /// What this link has last been told.
    pub reported_gpus: RefCell<Option<GpuReport>>,
}

pub async fn execute(shared: Rc<Shared>, task_id: &str, cancel: CancellationToken) {
    let state = &shared.node.state;
    let Unfinished { task: signed, attempts, notes } = persist(|| state.unfinished(task_id)).await;
    let task: Task = signed.peek().unwrap_or_default();
    let report = reporter(shared.clone(), task_id);
    let cx = Context::new(shared.node.clone(), &task, notes, report.clone());

    let attempt = async {
        if attempts >= MOST_CRASHES && !cx.is_handed_over() {
            fail!(
                Interrupted,
                "the agent stopped {MOST_CRASHES} times while running this task, and gave it up"
            );
        }
        let authentic = shared.gate.recall(&signed)?;
        if !cx.has_begun() {
            // The key may have been removed while the task waited.
            shared.gate.authorize(&authentic.signer, &task.task_type, &state.keyring()?)?;
        }
        let prepared = shared.gate.prepare(&authentic)?;
        persist(|| state.count_attempt(task_id, 1)).await;
        let work =
            progress::capture(Rc::new(move |line| report(Kind::Output, line)), prepared.work.conduct(&cx));
        let timeout = cx.timeout(prepared.timeout);
        let interruption = async {
            let failure = tokio::select! {
                () = cancel.cancelled() => Code::Cancelled.with("the task was cancelled"),
                () = sleep(timeout) => Code::Timeout.with(format!("the task did not finish within {}", show_duration(timeout))),
            };
            if cx.is_handed_over() { std::future::pending().await } else { failure }
        };
        // Dropping the work ends every process that it started.
        tokio::select! {
            biased;
            failure = interruption => Err(failure),
            outcome = work => outcome,
        }
    };
    let agent_stops = async {
        shared.stopping.cancelled().await;
        sleep(if cx.is_handed_over() { Duration::ZERO } else { STOP_GRACE }).await;
    };
    let outcome = tokio::select! {
        biased;
        outcome = attempt => outcome,
        () = agent_stops => return drop(state.count_attempt(task_id, -1)),
    };
    if outcome.is_err() && !cx.dry_run {
        undo(&shared.gate, &signed, &cx).await;
    }
    let result = shared.gate.conclude(task_id, signed.digest(), cx.account(outcome.is_ok()), outcome);
    persist(|| state.finish(task_id, &result)).await;
    // First, so that whoever has the result also sees who holds the GPUs now.
    shared.report_gpus();
    shared.outbox.push(Item::ResultOf(task_id.into()));
}

/// The task's own failure stays its result, so trouble here is a warning.
async fn undo(gate: &Gate, signed: &Signed, cx: &Context) {
    let Ok(prepared) = gate.recall(signed).and_then(|task| gate.prepare(&task)) else { return };
    match tokio::time::timeout(UNDO_DEADLINE, prepared.work.undo(cx)).await {
        Ok(Ok(())) => {}
        Ok(Err(failure)) => cx.warn(format!("could not undo the task: {failure}")),
        Err(_) => cx.warn(format!("could not undo the task within {}", show_duration(UNDO_DEADLINE))),
    }
}

/// A task has no way forward without its journal, so it waits out a full disk.
async fn persist<T>(operation: impl Fn() -> Result<T, state::Error>) -> T {
    loop {
        match operation() {
            Ok(value) => return value,
            Err(error) => tracing::error!("{}; trying again", with_causes(&error)),
        }
        sleep(JOURNAL_RETRY).await;
    }
}

fn reporter(shared: Rc<Shared>, task_id: &str) -> Reporter {
    let (task_id, budget) = (task_id.to_owned(), RefCell::new(limits::ProgressBudget::default()));
    Rc::new(move |kind, text| {
        let line = Progress { task_id: task_id.clone(), kind: kind.into(), text: text.into() };
        budget.borrow_mut().fit(line).into_iter().for_each(|line| shared.outbox.push(Item::Progress(line)));
    })
}

impl Gate {
    pub fn rejection(&self, task_id: &str, digest: Digest, failure: Failure) -> Signed {
        self.conclude(
            task_id,
            digest,
            TaskResult { status: Status::Rejected.into(), ..Default::default() },
            Err(failure),
        )
    }

    fn conclude(
        &self,
        task_id: &str,
        digest: Digest,
        account: TaskResult,
        outcome: Result<String, Failure>,
    ) -> Signed {
        #[derive(Serialize)]
        struct FailureOutput {
            log_tail: Vec<String>,
        }
        let mut result = TaskResult {
            task_id: task_id.into(),
            task_sha256: digest.into(),
            finished_at_us: Micros::now().0,
            ..account
        };
        match outcome {
            Ok(output) => {
                tracing::info!(changed = result.changed, "succeeded");
                result.output_json = output;
            }
            Err(Failure { code, message, log_tail }) => {
                (result.error, result.retryable) = (code.name().into(), code.retryable());
                result.message = clip(&message, limits::MESSAGE_BYTES);
                tracing::warn!(error = result.error, cause = result.message, "did not succeed");
                if !log_tail.is_empty() {
                    result.output_json =
                        serde_json::to_string(&FailureOutput { log_tail }).unwrap_or_default();
                }
            }
        }
        fit(&mut result);
        self.identity.sign(&result)
    }
}

/// A result too large for the link would break it again at every reconnect.
fn fit(result: &mut TaskResult) {
    if result.encoded_len() <= limits::RESULT_BYTES {
        return;
    }
    result.truncated = true;
    for list in [&mut result.changes, &mut result.warnings] {
        *list = list.iter().take(200).map(|line| clip(line, limits::MESSAGE_BYTES)).collect();
    }
    if result.encoded_len() > limits::RESULT_BYTES {
        result.warnings.push(format!("the output took {} bytes and was dropped", result.output_json.len()));
        result.output_json.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_oversized_result_is_cut_and_flagged() {
        let huge = "é".repeat(1 << 20);
        let mut result =
            TaskResult { output_json: huge.clone(), changes: vec![huge; 3], ..Default::default() };
        fit(&mut result);
        assert!(result.truncated && result.encoded_len() <= limits::RESULT_BYTES);
        assert_eq!((result.changes.len(), result.warnings.len()), (3, 1));
    }
}
