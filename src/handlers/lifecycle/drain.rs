use std::time::Duration;

use crate::catalog::lifecycle::{Drain, DrainState, Resume};
use crate::catalog::values::{Line, Reason};
use crate::handlers::census::tenant_work;
use crate::handlers::{Context, Handler};
use crate::host::progress;
use crate::protocol::{Failure, fail};
use crate::state::records::Drained;

const LOOK_EVERY: Duration = Duration::from_secs(1);

async fn state(
    node_id: Option<&Line<128>>,
    reason: Option<Reason>,
    cx: &Context,
) -> Result<DrainState, Failure> {
    let drain = cx.state().get::<Drained>("")?;
    Ok(DrainState {
        drained: drain.is_some(),
        node_id: node_id.map_or(cx.node.id.clone(), |id| id.to_string()),
        reason: reason.or(drain.and_then(|drain| drain.reason)),
        running: tenant_work(cx).await?,
    })
}

impl Handler for Drain {
    type Step = &'static str;

    async fn plan(&self, cx: &Context) -> Result<Vec<&'static str>, Failure> {
        Ok(match cx.state().get::<Drained>("")? {
            None => vec!["stop taking tenant work"],
            Some(drain) if self.reason.is_some() && self.reason != drain.reason => {
                vec!["change the drain's reason"]
            }
            Some(_) => Vec::new(),
        })
    }

    async fn apply(&self, _: &'static str, cx: &Context) -> Result<(), Failure> {
        Ok(cx.state().put(&Drained { reason: self.reason.clone() })?)
    }

    async fn verify(&self, cx: &Context) -> Result<DrainState, Failure> {
        let mut reported = Vec::new();
        loop {
            let state = state(self.node_id.as_ref(), self.reason.clone(), cx).await?;
            if !state.drained {
                fail!(Superseded, "the node has been resumed meanwhile");
            } else if !self.wait || state.running.is_empty() {
                return Ok(state);
            } else if state.running != reported {
                progress::report(&format!("waiting for {}", state.running.join(", ")));
                reported = state.running;
            }
            tokio::time::sleep(LOOK_EVERY).await;
        }
    }
}

impl Handler for Resume {
    type Step = &'static str;

    async fn plan(&self, cx: &Context) -> Result<Vec<&'static str>, Failure> {
        Ok(cx.state().get::<Drained>("")?.map(|_| "take tenant work again").into_iter().collect())
    }

    async fn apply(&self, _: &'static str, cx: &Context) -> Result<(), Failure> {
        Ok(cx.state().forget::<Drained>("")?)
    }

    async fn verify(&self, cx: &Context) -> Result<DrainState, Failure> {
        state(self.node_id.as_ref(), self.reason.clone(), cx).await
    }
}
