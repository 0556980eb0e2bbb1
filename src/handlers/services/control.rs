use super::steps::{Action, Step};
use super::{managed, service_uid, status};
use crate::catalog::services::{ServiceAction, ServiceControl, ServiceStatus};
use crate::handlers::{Context, Handler, expect_nothing_left};
use crate::host::journal;
use crate::host::systemd::Systemd;
use crate::protocol::{Failure, fail};
use crate::state::records::service_unit;

impl Handler for ServiceControl {
    type Step = Step;

    async fn plan(&self, cx: &Context) -> Result<Vec<Step>, Failure> {
        let (systemd, unit) = (Systemd::connect().await?, service_unit(&self.name));
        if managed(&self.name, cx)?.is_none() {
            fail!(NotFound, "the agent has installed no service {}, and controls no other", self.name);
        }
        let (state, enabled) = (systemd.state(&unit).await?, systemd.is_enabled(&unit).await?);
        // After a crash, a new run shows that the restart has happened.
        let restarted =
            cx.remember("run", state.invocation.clone())? != state.invocation && state.is_running();
        let actions = match self.action {
            ServiceAction::Start if !state.is_running() => vec![Action::Start],
            ServiceAction::Restart if !restarted => vec![Action::Restart],
            ServiceAction::Stop if state.is_live() => vec![Action::Stop],
            ServiceAction::Enable if !enabled => vec![Action::SetEnabled(true), Action::Reload],
            ServiceAction::Disable if enabled => vec![Action::SetEnabled(false), Action::Reload],
            _ => Vec::new(),
        };
        Ok(actions.into_iter().map(|action| Step(self.name.clone(), action)).collect())
    }

    async fn apply(&self, step: Step, cx: &Context) -> Result<(), Failure> {
        step.take(cx).await
    }

    async fn verify(&self, cx: &Context) -> Result<ServiceStatus, Failure> {
        expect_nothing_left(&self.plan(cx).await?)?;
        let mut status = status(&self.name).await?;
        if self.action == ServiceAction::Logs {
            let query = journal::Query {
                unit: Some(&status.unit),
                uid: service_uid(&self.name, cx).await,
                tail: self.tail,
                ..Default::default()
            };
            status.logs = Some(query.read().await?.lines);
        }
        Ok(status)
    }
}
