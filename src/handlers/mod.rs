//! What each task changes on the host: observe, plan, apply, verify.

mod census;
mod context;
pub mod diagnosis;
mod lifecycle;
mod node;
mod services;
mod trust;
mod users;
pub mod workloads;

use std::convert::Infallible;
use std::fmt::Display;

pub use context::{Context, Node, Policy, Reporter};
pub use lifecycle::uninstall_once_reported;

use crate::catalog::values::AllocationId;
use crate::catalog::{Effect, Task};
use crate::protocol::{Code, Failure, fail};
use crate::state::Record;
use crate::state::records::{Drained, Uninstalling};

/// A handler converges from any half-done state, because after a crash it runs again from the top.
pub trait Handler: Task {
    /// Such as "create user ana": streamed as progress, and listed in `changes`.
    type Step: Display;
    /// Whether the steps after a failed one still run. The task fails all the same.
    const PERSEVERES: bool = false;

    /// Only reads.
    async fn plan(&self, cx: &Context) -> Result<Vec<Self::Step>, Failure>;

    /// Writes in the ledger what the steps will make. It runs in one transaction, straight after the last
    /// `await` of the plan, so it is the place to refuse what another task may have claimed meanwhile.
    fn reserve(&self, _steps: &[Self::Step], _cx: &Context) -> Result<(), Failure> {
        Ok(())
    }

    async fn apply(&self, step: Self::Step, cx: &Context) -> Result<(), Failure>;

    /// Reads the host back, and settles the ledger.
    async fn verify(&self, cx: &Context) -> Result<Self::Output, Failure>;

    /// Runs after a failure, timeout, cancel or third crash, even one that came before `reserve`.
    async fn undo(&self, _cx: &Context) -> Result<(), Failure> {
        Ok(())
    }
}

/// A task that changes nothing.
trait Query: Task {
    async fn answer(&self, cx: &Context) -> Result<Self::Output, Failure>;
}

impl<Q: Query> Handler for Q {
    type Step = Infallible;

    async fn plan(&self, _: &Context) -> Result<Vec<Infallible>, Failure> {
        Ok(Vec::new())
    }

    async fn apply(&self, step: Infallible, _: &Context) -> Result<(), Failure> {
        match step {}
    }

    async fn verify(&self, cx: &Context) -> Result<Self::Output, Failure> {
        self.answer(cx).await
    }
}

/// Takes a task through its phases. A dry run stops after the plan, with no output.
pub async fn conduct<T: Handler>(task: &T, cx: &Context) -> Result<Option<T::Output>, Failure> {
    let precedence = task.precedence();
    cx.state().check_precedence(&precedence, cx.issued)?;
    // Read before the plan, so that a drain counts for the tasks that start after it.
    let closed = closed_to(task.effect(), cx)?;
    let _arriving =
        (task.effect() == Effect::AddsWork && closed.is_none()).then(|| cx.node.expect_work(T::TYPE));
    let steps = task.plan(cx).await?;
    if let Some(refusal) = closed.filter(|_| !steps.is_empty() && !cx.has_begun()) {
        return Err(refusal);
    }
    let reserve = || task.reserve(&steps, cx).and_then(|()| Ok(cx.state().mark(&precedence, cx.issued)?));
    if cx.dry_run {
        cx.state().rehearse(reserve)?;
        cx.would_do(&steps);
        return Ok(None);
    }
    cx.state().atomically(reserve)?;
    cx.proceed_with(&steps);

    let mut first_failure = None;
    for step in steps {
        cx.begin(&step)?;
        match task.apply(step, cx).await {
            Ok(()) => cx.complete(),
            Err(failure) if T::PERSEVERES => {
                cx.abandon(&failure);
                first_failure.get_or_insert(failure);
            }
            Err(failure) => return Err(failure),
        }
    }
    match first_failure {
        Some(failure) => Err(failure),
        None => task.verify(cx).await.map(Some),
    }
}

/// Why the node would refuse to start such a change, if it would.
fn closed_to(effect: Effect, cx: &Context) -> Result<Option<Failure>, Failure> {
    if effect != Effect::RemovesAccess && cx.state().get::<Uninstalling>("")?.is_some() {
        return Ok(Some(Code::Policy.with("the agent is about to be uninstalled")));
    }
    Ok(cx.state().get::<Drained>("")?.filter(|_| effect == Effect::AddsWork).map(|drain| {
        let reason = drain.reason.map(|reason| format!(" ({})", &*reason)).unwrap_or_default();
        Code::Drained.with(format!("the node is drained{reason}; node.resume ends that"))
    }))
}

/// The allocation that a thing belongs to from now on. Naming none keeps the one it has, and it never moves to another.
fn allocation_of<R: Record>(
    name: &str,
    asked: Option<AllocationId>,
    cx: &Context,
) -> Result<Option<AllocationId>, Failure> {
    match (cx.state().get::<R>(name)?.and_then(|record| record.allocation()), asked) {
        (Some(theirs), Some(mine)) if theirs != mine => {
            fail!(Conflict, "{} {name} belongs to allocation {theirs}, not {mine}", R::KIND)
        }
        (held, asked) => Ok(held.or(asked)),
    }
}

/// The usual verification: a fresh plan has nothing left in it.
fn expect_nothing_left(steps: &[impl Display]) -> Result<(), Failure> {
    if steps.is_empty() {
        return Ok(());
    }
    let left: Vec<_> = steps.iter().map(ToString::to_string).collect();
    fail!(VerificationFailed, "the steps ran, but the host still needs this: {}", left.join("; "))
}
