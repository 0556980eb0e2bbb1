//! What a handler works with, and the record of what it has done.

use std::cell::{Cell, RefCell};
use std::fmt::Display;
use std::path::PathBuf;
use std::rc::{Rc, Weak};
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::Notify;

use crate::base::time::Micros;
use crate::catalog::values::Username;
use crate::protocol::wire::progress::Kind;
use crate::protocol::wire::{self, Status};
use crate::protocol::{Because, Failure};
use crate::state::{Notes, State};

/// The node's own settings, which no task changes.
#[derive(Clone, Debug, Default)]
pub struct Policy {
    pub adopt_users: Vec<Username>,
    pub data_roots: Vec<PathBuf>,
    pub allow_privileged: bool,
}

pub struct Node {
    pub id: String,
    pub version: &'static str,
    pub state: State,
    pub policy: Policy,
    pub state_folder: PathBuf,
    pub settings_file: PathBuf,
    pub credential_file: PathBuf,
    /// The types of the running tasks that bring tenant work, which the host may not show yet.
    pub arriving: RefCell<Vec<Weak<str>>>,
    /// Whether the link is up.
    pub connected: Cell<bool>,
    /// The controller has stored a result.
    pub acknowledged: Notify,
}

impl Node {
    /// Counts a task as arriving work for as long as the value is kept.
    pub(super) fn expect_work(&self, task_type: &str) -> Rc<str> {
        let (token, mut arriving) = (Rc::from(task_type), self.arriving.borrow_mut());
        arriving.retain(|earlier| earlier.strong_count() > 0);
        arriving.push(Rc::downgrade(&token));
        token
    }
}

/// Streams a line of progress.
pub type Reporter = Rc<dyn Fn(Kind, &str)>;

pub struct Context {
    pub node: Rc<Node>,
    pub task_id: String,
    pub issued: Micros,
    pub dry_run: bool,
    asked_timeout: Option<Duration>,
    report: Reporter,
    notes: RefCell<Notes>,
    warnings: RefCell<Vec<String>>,
    past_planning: Cell<bool>,
}

impl Context {
    pub fn new(node: Rc<Node>, task: &wire::Task, notes: Notes, report: Reporter) -> Self {
        Self {
            node,
            task_id: task.task_id.clone(),
            issued: Micros(task.issued_at_us),
            dry_run: task.dry_run,
            asked_timeout: (task.timeout_seconds > 0)
                .then(|| Duration::from_secs(task.timeout_seconds.into())),
            report,
            notes: notes.into(),
            warnings: RefCell::default(),
            past_planning: false.into(),
        }
    }

    pub fn state(&self) -> &State {
        &self.node.state
    }

    pub fn policy(&self) -> &Policy {
        &self.node.policy
    }

    pub fn warn(&self, warning: impl Into<String>) {
        let (warning, mut warnings) = (warning.into(), self.warnings.borrow_mut());
        if !warnings.contains(&warning) {
            warnings.push(warning);
        }
    }

    /// Keeps the first value given under this name, across crashes, and returns it.
    pub fn remember<T: Serialize + DeserializeOwned>(&self, name: &str, value: T) -> Result<T, Failure> {
        if let Some(first) = self.recall(name)? {
            return Ok(first);
        }
        let json = serde_json::to_string(&value).cannot(format!("note {name}"))?;
        self.notes.borrow_mut().facts.insert(name.into(), json);
        // Until a step begins, a rerun would simply see the same thing again.
        if self.has_begun() {
            self.save()?;
        }
        Ok(value)
    }

    pub fn recall<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, Failure> {
        let notes = self.notes.borrow();
        notes
            .facts
            .get(name)
            .map(|json| serde_json::from_str(json))
            .transpose()
            .cannot(format!("recall {name}"))
    }

    /// Whether this run or an earlier one has begun a step.
    pub fn has_begun(&self) -> bool {
        self.notes.borrow().touched
    }

    /// From here on the task expects the agent to be stopped. No cancel, timeout or count of crashes ends it,
    /// since none of them could stop what it has set going.
    pub fn hand_over(&self) -> Result<(), Failure> {
        self.notes.borrow_mut().handed_over = true;
        self.save()
    }

    pub fn is_handed_over(&self) -> bool {
        self.notes.borrow().handed_over
    }

    /// The signer's limit, or else the task type's.
    pub fn timeout(&self, default: Duration) -> Duration {
        self.asked_timeout.unwrap_or(default)
    }

    pub(super) fn would_do(&self, steps: &[impl Display]) {
        self.notes.borrow_mut().done = steps.iter().map(ToString::to_string).collect();
    }

    /// A step that a crash cut short, and that the new plan no longer needs, did take effect.
    pub(super) fn proceed_with(&self, steps: &[impl Display]) {
        self.past_planning.set(true);
        let begun = self.notes.borrow().begun.clone();
        if begun.is_some_and(|begun| steps.iter().all(|step| step.to_string() != begun)) {
            self.complete();
        }
    }

    pub(super) fn begin(&self, step: &impl Display) -> Result<(), Failure> {
        let step = step.to_string();
        tracing::info!(step);
        (self.report)(Kind::Step, &step);
        self.notes.replace_with(|notes| Notes { begun: Some(step), touched: true, ..std::mem::take(notes) });
        self.save()
    }

    pub(super) fn complete(&self) {
        let mut notes = self.notes.borrow_mut();
        if let Some(step) = notes.begun.take().filter(|step| !notes.done.contains(step)) {
            notes.done.push(step);
        }
    }

    pub(super) fn abandon(&self, failure: &Failure) {
        if let Some(step) = self.notes.borrow_mut().begun.take() {
            self.warn(format!("could not {step}: {failure}"));
        }
    }

    fn save(&self) -> Result<(), Failure> {
        Ok(self.state().save_notes(&self.task_id, &self.notes.borrow())?)
    }

    /// The part of the result that tells what happened on the host.
    pub fn account(&self, succeeded: bool) -> wire::TaskResult {
        let notes = self.notes.borrow();
        let status = match (succeeded, notes.touched || self.past_planning.get()) {
            (true, _) => Status::Success,
            (false, true) => Status::Failed,
            (false, false) => Status::Rejected,
        };
        let unfinished = notes.begun.iter().map(|step| format!("this step did not complete: {step}"));
        wire::TaskResult {
            status: status.into(),
            changed: !self.dry_run && !notes.done.is_empty(),
            changes: notes.done.clone(),
            warnings: self.warnings.borrow().iter().cloned().chain(unfinished).collect(),
            ..Default::default()
        }
    }
}
