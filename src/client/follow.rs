//! Following tasks and events, across restarts of the controller.

use std::collections::HashMap;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::{Client, Error, Outcome, Pins, RETRY_PAUSE, Report, Result, next, retrying};
use crate::protocol::wire::task_update::Body;
use crate::protocol::wire::{
    Event, ListEventsRequest, ListNodesRequest, Progress, Signed, WatchTasksRequest,
};

/// A reboot fits within this. A node that is gone for longer is no longer waited for; its task stays open.
const OFFLINE_PATIENCE: Duration = Duration::from_secs(15 * 60);
const LOOK_AT_NODES_EVERY: Duration = Duration::from_secs(5);

pub struct Submitted {
    pub task: Signed,
    pub report: Report,
    /// Whether its node was online then.
    pub online: bool,
}

pub enum Update<'a> {
    Progress {
        node: &'a str,
        line: Progress,
    },
    Offline {
        node: &'a str,
    },
    /// The last that will be heard of a task here. It is not final if its node stayed away.
    Ended(&'a Report),
}

struct Followed {
    submitted: Submitted,
    lines_shown: usize,
    /// On the present stream, which starts again from the first line.
    lines_heard: usize,
    offline_since: Option<Instant>,
}

impl Client {
    pub async fn follow(
        &self,
        tasks: Vec<Submitted>,
        pins: &Pins,
        mut on: impl FnMut(Update<'_>),
    ) -> Result<()> {
        let follow = |submitted: Submitted| {
            (
                submitted.report.task_id.clone(),
                Followed { submitted, lines_shown: 0, lines_heard: 0, offline_since: None },
            )
        };
        let mut open: HashMap<_, _> = tasks.into_iter().map(follow).collect();
        while !open.is_empty() {
            let request = WatchTasksRequest { task_ids: open.keys().cloned().collect() };
            let mut updates =
                retrying(async || self.call(async |api| api.watch_tasks(request.clone()).await).await)
                    .await?;
            open.values_mut().for_each(|followed| followed.lines_heard = 0);
            let mut last_look = Instant::now();
            while !open.is_empty() {
                let update = match next(&mut updates).await {
                    Ok(Some(update)) => update.body,
                    Ok(None) | Err(Error::Unreachable(_)) => {
                        sleep(RETRY_PAUSE).await;
                        break;
                    }
                    Err(error) => return Err(error),
                };
                match update {
                    Some(Body::Progress(line)) => {
                        let Some(followed) = open.get_mut(&line.task_id) else { continue };
                        followed.lines_heard += 1;
                        if followed.lines_heard > followed.lines_shown {
                            followed.lines_shown = followed.lines_heard;
                            on(Update::Progress { node: &followed.submitted.report.node, line });
                        }
                    }
                    Some(Body::Finished(record)) => {
                        let Some(followed) = open.remove(&record.task_id) else { continue };
                        on(Update::Ended(&Report::of_record(&followed.submitted.task, &record, pins)));
                    }
                    None => {}
                }
                if !open.is_empty() && last_look.elapsed() > LOOK_AT_NODES_EVERY {
                    last_look = Instant::now();
                    self.look_at_nodes(&mut open, &mut on).await;
                }
            }
        }
        Ok(())
    }

    async fn look_at_nodes(&self, open: &mut HashMap<String, Followed>, on: &mut impl FnMut(Update<'_>)) {
        let names = open.values().map(|followed| followed.submitted.report.node.clone()).collect();
        let Ok(nodes) = self.nodes(ListNodesRequest { names, ..Default::default() }).await else { return };
        let nodes: HashMap<_, _> = nodes.into_iter().map(|node| (node.name.clone(), node)).collect();
        open.retain(|_, Followed { submitted: Submitted { report, .. }, offline_since, .. }| {
            let (online, revoked) =
                nodes.get(&report.node).map_or((false, false), |it| (it.online, it.revoked));
            match *offline_since {
                _ if online => *offline_since = None,
                None => {
                    *offline_since = Some(Instant::now());
                    on(Update::Offline { node: &report.node });
                }
                // Only at a second look, by when an ending that was on its way has come.
                Some(since) if revoked || since.elapsed() > OFFLINE_PATIENCE => {
                    on(Update::Ended(&Report { status: Outcome::Sent, ..report.clone() }));
                    return false;
                }
                Some(_) => {}
            }
            true
        });
    }

    pub async fn events(&self, mut after: String, follow: bool, mut on: impl FnMut(Event)) -> Result<()> {
        loop {
            let request = ListEventsRequest { after: after.clone(), follow };
            let mut events =
                retrying(async || self.call(async |api| api.list_events(request.clone()).await).await)
                    .await?;
            loop {
                match next(&mut events).await {
                    Ok(Some(event)) if event.kind == "heartbeat" => {}
                    Ok(Some(event)) => {
                        after.clone_from(&event.cursor);
                        on(event);
                    }
                    Ok(None) if !follow => return Ok(()),
                    Ok(None) | Err(Error::Unreachable(_)) if follow => break sleep(RETRY_PAUSE).await,
                    other => return other.map(drop),
                }
            }
        }
    }
}
