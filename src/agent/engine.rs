//! The agent's main loop: takes what the link brings, and starts what may run.

use std::collections::{HashMap, HashSet, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::admission::Prepared;
use super::execution::{self, JOURNAL_RETRY, Shared};
use super::link::Event;
use super::outbox::Item;
use super::scheduler::Scheduler;
use super::status::LinkLog;
use crate::base::text::{clip, with_causes};
use crate::base::time::Micros;
use crate::catalog::Effect;
use crate::protocol::wire::progress::Kind;
use crate::protocol::wire::{Cancel, Delivery, Progress, Signed, Task};
use crate::protocol::{Code, Digest, Failure, limits};
use crate::state;

/// Deliveries that may be on their way or waiting to be journaled.
const CREDIT: usize = 32;
/// A stop waits no longer than this, even for a task that cannot write its result.
const STOP_LIMIT: Duration = Duration::from_secs(10);

/// An accepted task that has no result yet.
struct Live {
    digest: Digest,
    task_type: String,
    cancel: CancellationToken,
    span: tracing::Span,
}

pub struct Engine {
    shared: Rc<Shared>,
    link_log: LinkLog,
    inbox: VecDeque<Delivery>,
    live: HashMap<String, Live>,
    /// While one of these is live, who is trusted is about to change, so the inbox waits.
    changing_trust: HashSet<String>,
    scheduler: Scheduler,
    runs: JoinSet<String>,
}

impl Engine {
    /// Picks up the tasks that the last agent left unfinished.
    pub fn resume(shared: Rc<Shared>, link_log: LinkLog) -> Result<Self, state::Error> {
        let (inbox, live, changing_trust, scheduler, runs) = Default::default();
        let mut engine =
            Self { shared: shared.clone(), link_log, inbox, live, changing_trust, scheduler, runs };
        for task_id in shared.node.state.unfinished_ids()? {
            let signed = shared.node.state.unfinished(&task_id)?.task;
            let prepared = shared.gate.recall(&signed).and_then(|task| shared.gate.prepare(&task));
            engine.enlist(
                Task { task_id, ..signed.peek().unwrap_or_default() },
                signed.digest(),
                prepared.ok(),
            );
        }
        Ok(engine)
    }

    pub async fn run(mut self, mut events: mpsc::Receiver<Event>, stop: impl Future<Output = ()>) {
        let mut stop = std::pin::pin!(stop);
        loop {
            let journal_is_failing = self.admit_waiting().inspect_err(log_fault).is_err();
            self.start_what_may_run();
            tokio::select! {
                Some(event) = events.recv() => self.on(event).unwrap_or_else(|error| log_fault(&error)),
                Some(ended) = self.runs.join_next() => self.retire(ended),
                () = sleep(JOURNAL_RETRY), if journal_is_failing => {}
                () = &mut stop => break,
            }
        }
        self.shared.stopping.cancel();
        let _ = timeout(STOP_LIMIT, self.runs.join_all()).await;
    }

    fn on(&mut self, event: Event) -> Result<(), state::Error> {
        let shared = self.shared.clone();
        let Shared { node, outbox, .. } = &*shared;
        match event {
            Event::Connected(uplink) => {
                node.connected.set(true);
                self.link_log.record(Ok(()));
                self.inbox.clear();
                outbox.attach(Some(uplink));
                outbox.push(Item::Credit(CREDIT as u32));
                node.state.unacknowledged_ids()?.into_iter().for_each(|id| outbox.push(Item::ResultOf(id)));
                node.state
                    .unacknowledged_events()?
                    .into_iter()
                    .for_each(|event| outbox.push(Item::Event(event)));
                shared.reported_gpus.take();
                shared.report_gpus();
            }
            Event::Disconnected(cause) => {
                node.connected.set(false);
                self.link_log.record(Err(cause));
                outbox.attach(None);
            }
            Event::Delivered(delivery) if self.live.contains_key(&delivery.task_id) => {
                self.consider(&delivery)?
            }
            Event::Delivered(delivery) if self.inbox.len() < CREDIT => self.inbox.push_back(delivery),
            Event::Delivered(_) => tracing::warn!("dropped a task that the controller had no credit for"),
            Event::Cancelled(cancel) => self.cancel(&cancel)?,
            Event::ReportStored(event_id) => node.state.forget_event(&event_id)?,
            Event::Acknowledged(task_id) => {
                node.state.acknowledge(&task_id)?;
                node.acknowledged.notify_one();
            }
        }
        Ok(())
    }

    /// A delivery that the journal cannot take stays first in line.
    fn admit_waiting(&mut self) -> Result<(), state::Error> {
        while self.changing_trust.is_empty()
            && let Some(delivery) = self.inbox.pop_front()
        {
            self.consider(&delivery).inspect_err(|_| self.inbox.push_front(delivery.clone()))?;
        }
        Ok(())
    }

    fn consider(&mut self, Delivery { task_id, task, cancel }: &Delivery) -> Result<(), state::Error> {
        let (task_id, signed) = (&clip(task_id, 64), &task.clone().unwrap_or_default());
        let _span = tracing::info_span!("task", id = task_id).entered();
        let answer = match self.shared.node.state.journal_entry(task_id)? {
            None => self.admit(task_id, signed)?,
            Some(known) if known.digest == signed.digest() => {
                known.result.map(|_| Item::ResultOf(task_id.clone()))
            }
            Some(_) => Some(self.refusal(task_id, signed, Code::Conflict.with("another task has this id"))),
        };
        cancel.iter().try_for_each(|cancel| self.cancel(cancel))?;
        answer.into_iter().chain([Item::Credit(1)]).for_each(|item| self.shared.outbox.push(item));
        Ok(())
    }

    /// Journals a new task. Returns its result if it has one already, which is a refusal.
    fn admit(&mut self, task_id: &str, signed: &Signed) -> Result<Option<Item>, state::Error> {
        let shared = self.shared.clone();
        let (state, gate) = (&shared.node.state, &shared.gate);
        let keyring = state.keyring()?;
        let authentic = match gate.authenticate(task_id, signed, &keyring) {
            Ok(authentic) => authentic,
            Err(failure) => return Ok(Some(self.refusal(task_id, signed, failure))),
        };
        let verdict = match self.live.len() {
            ..limits::UNFINISHED_TASKS => {
                gate.admit(&authentic, &keyring, Micros::now(), state.newest_forgotten_expiry()?)
            }
            unfinished => Err(Code::Busy.with(format!("the node already has {unfinished} unfinished tasks"))),
        };
        match verdict {
            Ok(prepared) => {
                state.accept(&authentic.task, signed)?;
                self.enlist(authentic.task, signed.digest(), Some(prepared));
                Ok(None)
            }
            Err(failure) => {
                state.refuse(&authentic.task, signed, &gate.rejection(task_id, signed.digest(), failure))?;
                Ok(Some(Item::ResultOf(task_id.into())))
            }
        }
    }

    fn refusal(&self, task_id: &str, signed: &Signed, failure: Failure) -> Item {
        Item::Refusal(self.shared.gate.rejection(task_id, signed.digest(), failure))
    }

    /// A task that can no longer be prepared, as after a rollback, is enlisted too. Its run reports why.
    fn enlist(&mut self, task: Task, digest: Digest, prepared: Option<Prepared>) {
        let Task { task_id, task_type, correlation_id, .. } = task;
        let correlation_id = Some(correlation_id).filter(|id| !id.is_empty());
        let span =
            tracing::info_span!(parent: None, "task", id = task_id, r#type = task_type, correlation_id);
        let (resources, urgent) = match &prepared {
            Some(Prepared { work, changes_trust, .. }) => {
                (work.resources(), *changes_trust || work.effect() == Effect::RemovesAccess)
            }
            None => (Vec::new(), false),
        };
        if prepared.is_some_and(|prepared| prepared.changes_trust) {
            self.changing_trust.insert(task_id.clone());
        }
        self.scheduler.add(task_id.clone(), resources, urgent);
        self.live.insert(task_id, Live { digest, task_type, cancel: CancellationToken::new(), span });
    }

    fn cancel(&mut self, signed: &Signed) -> Result<(), state::Error> {
        let target = signed.peek::<Cancel>().unwrap_or_default().task_sha256;
        if let Some((task_id, live)) = self.live.iter().find(|(_, live)| target == live.digest) {
            match self.shared.gate.may_cancel(
                signed,
                &live.digest,
                &live.task_type,
                &self.shared.node.state.keyring()?,
            ) {
                Ok(()) => {
                    live.cancel.cancel();
                    self.scheduler.release(task_id);
                }
                Err(failure) => {
                    tracing::warn!(parent: &live.span, "refused a cancel: {failure}");
                    let text = format!("the node refused a cancel: {failure}");
                    self.shared.outbox.push(Item::Progress(Progress {
                        task_id: task_id.clone(),
                        kind: Kind::Output.into(),
                        text,
                    }));
                }
            }
        } else if let Some(waiting) =
            self.inbox.iter_mut().find(|it| it.task.as_ref().is_some_and(|task| target == task.digest()))
        {
            waiting.cancel = Some(signed.clone());
        }
        Ok(())
    }

    fn start_what_may_run(&mut self) {
        for task_id in self.scheduler.start() {
            let Some(Live { cancel, span, .. }) = self.live.get(&task_id) else { continue };
            let (shared, cancel) = (self.shared.clone(), cancel.clone());
            let run = async move {
                execution::execute(shared, &task_id, cancel).await;
                task_id
            };
            self.runs.spawn_local(run.instrument(span.clone()));
        }
    }

    fn retire(&mut self, ended: Result<String, tokio::task::JoinError>) {
        // A handler's panic is a crash like any other: the journal counts it and systemd restarts us.
        let task_id = ended.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()));
        self.scheduler.remove(&task_id);
        self.live.remove(&task_id);
        self.changing_trust.remove(&task_id);
    }
}

fn log_fault(error: &state::Error) {
    tracing::error!("{}", with_causes(error));
}
