//! Starting, stopping and reading a workload. A project's containers are driven one by one, in order.

use std::fmt;

use super::{check_binds, describe, expect_kind, missing, observe, recorded, refuse_strangers, watch};
use crate::catalog::workloads::{Action, Control, Family};
use crate::handlers::{Context, Handler};
use crate::host::containers::{Container, Engine};
use crate::host::machine;
use crate::protocol::{Failure, fail};
use crate::state::State;
use crate::state::gpus::Tenure;
use crate::state::workloads::Workload;

pub enum Step {
    Stop(Container),
    Start(Container),
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Stop(container) => write!(f, "stop container {}", container.name()),
            Self::Start(container) => write!(f, "start container {}", container.name()),
        }
    }
}

/// A container that a launch left behind half made may name GPUs that have since gone to another.
pub fn expect_gpus_held(workload: &Workload, container: &Container, state: &State) -> Result<(), Failure> {
    let held = state.gpus_held_by(&Tenure::of(workload).holder)?;
    let is_held = |uuid: &String| held.iter().any(|gpu| gpu.uuid.as_ref() == Some(uuid));
    match container.labels().gpus().into_iter().find(|uuid| !is_held(uuid)) {
        Some(uuid) => fail!(Conflict, "{} no longer holds {uuid}; launch it again", workload.name),
        None => Ok(()),
    }
}

impl<F: Family> Control<F> {
    async fn open(&self, cx: &Context) -> Result<(Engine, Workload), Failure> {
        if cx.state().get::<Workload>(&self.name)?.is_none() {
            refuse_strangers(F::KIND, &self.name).await?;
        }
        let workload = recorded(&self.name, cx.state())?;
        expect_kind(&workload, F::KIND)?;
        Ok((Engine::connect(workload.runtime).await?, workload))
    }
}

impl<F: Family> Handler for Control<F> {
    type Step = Step;

    async fn plan(&self, cx: &Context) -> Result<Vec<Step>, Failure> {
        if matches!(self.action, Action::Status | Action::Logs) {
            return Ok(Vec::new());
        }
        let (engine, workload) = self.open(cx).await?;
        let containers = observe(&engine, &workload, cx.state()).await?;
        // A restart that a crash cut short does not stop again what it has already started.
        let runs: Vec<_> = containers.iter().map(|container| container.state.started_at.clone()).collect();
        let first_runs = cx.remember("runs", runs)?;
        let must_stop = |it: &Container| match self.action {
            Action::Stop => !it.is_down(),
            Action::Restart => !it.is_down() && first_runs.contains(&it.state.started_at),
            _ => false,
        };
        let mut steps: Vec<_> =
            containers.iter().rev().filter(|it| must_stop(it)).cloned().map(Step::Stop).collect();
        if self.action == Action::Stop {
            return Ok(steps);
        }

        if let Some(service) = missing(&workload, &containers).next() {
            fail!(NotFound, "the container of {service} is gone; launch {} again", self.name);
        }
        check_binds(&workload.binds, cx.policy()).await?;
        for container in containers {
            if must_stop(&container) || (container.is_down() && !workload.finished.contains(&container.id)) {
                expect_gpus_held(&workload, &container, cx.state())?;
                steps.push(Step::Start(container));
            }
        }
        Ok(steps)
    }

    fn reserve(&self, _: &[Step], cx: &Context) -> Result<(), Failure> {
        if matches!(self.action, Action::Status | Action::Logs) {
            return Ok(());
        }
        let now = (self.action == Action::Stop, machine::boot_id()?);
        Ok(cx.state().amend_workload(&self.name, |workload| (workload.stopped, workload.boot_id) = now)?)
    }

    async fn apply(&self, step: Step, cx: &Context) -> Result<(), Failure> {
        let (engine, workload) = self.open(cx).await?;
        match step {
            Step::Stop(container) => engine.stop(&container, self.timeout_seconds).await,
            Step::Start(container) => {
                cx.state().atomically(|| cx.state().use_gpus(&Tenure::of(&workload)))?;
                watch::start(&engine, &workload, &container).await
            }
        }
    }

    async fn verify(&self, cx: &Context) -> Result<F::Status, Failure> {
        let (engine, workload) = self.open(cx).await?;
        let containers = match self.action {
            Action::Start | Action::Restart => watch::until_ready(&engine, &workload, None, cx).await?,
            _ => observe(&engine, &workload, cx.state()).await?,
        };
        if let Some(container) = containers.iter().find(|it| self.action == Action::Stop && !it.is_down()) {
            fail!(VerificationFailed, "container {} is still {}", container.name(), container.state.status);
        }
        let log_lines = (self.action == Action::Logs).then_some(self.tail);
        describe(&engine, &workload, &containers, log_lines).await.map(Into::into)
    }
}
