//! The Agent service: one node's link.

use std::collections::HashSet;
use std::convert::Infallible;
use std::sync::atomic::{AtomicU32, Ordering};

use futures_util::StreamExt;
use prost::Message;
use tokio::sync::{Notify, mpsc};
use tokio::time::{sleep, timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use super::access::Caller;
use super::serve::Controller;
use super::store::{Session, Topic};
use crate::base::time::Micros;
use crate::protocol::limits;
use crate::protocol::wire::agent_message::Body as Up;
use crate::protocol::wire::agent_server::Agent;
use crate::protocol::wire::controller_message::Body as Down;
use crate::protocol::wire::{
    AgentMessage, ControllerMessage, Heartbeat, NodeEvent, Signed, TaskResult, Welcome,
};

/// Tasks read from the store at once. Each may take a MiB.
const BATCH: u32 = 8;

type Downlink = mpsc::Sender<Result<ControllerMessage, Status>>;

#[tonic::async_trait]
impl Agent for Controller {
    type LinkStream = ReceiverStream<Result<ControllerMessage, Status>>;

    async fn link(
        &self,
        request: Request<Streaming<AgentMessage>>,
    ) -> Result<Response<Self::LinkStream>, Status> {
        let caller = Caller::of(&request)?;
        let node_id = caller.node_id()?.to_owned();
        let mut incoming = request.into_inner();
        let first = timeout(self.heartbeat * limits::MISSED_HEARTBEATS, incoming.message()).await;
        let Ok(Ok(Some(AgentMessage { body: Some(Up::Hello(hello)) }))) = first else {
            return Err(Status::invalid_argument("a link begins with a hello"));
        };
        let (downlink, outgoing) = mpsc::channel(4);
        let controller = self.clone();
        // In a task of its own, so that a session once begun is always ended, whenever the caller goes.
        tokio::spawn(async move {
            let cause = match controller.store.begin_session(&node_id, &hello).await {
                Ok(session) => {
                    Link::new(controller, session, downlink.clone()).run(incoming, caller.expires).await
                }
                Err(error) => error.into(),
            };
            let _ = timeout(limits::HEARTBEAT_MAX, downlink.send(Err(cause))).await;
        });
        Ok(Response::new(ReceiverStream::new(outgoing)))
    }
}

struct Link {
    controller: Controller,
    session: Session,
    downlink: Downlink,
    credit: AtomicU32,
    credited: Notify,
}

impl Link {
    fn new(controller: Controller, session: Session, downlink: Downlink) -> Self {
        Self { controller, session, downlink, credit: 0.into(), credited: Notify::new() }
    }

    /// Returns why it ended.
    async fn run(self, incoming: Streaming<AgentMessage>, certificate_expires: Micros) -> Status {
        let node = &self.session.node_name;
        tracing::info!(node, "online");
        let converse = async {
            let heartbeat_interval_ms = self.controller.heartbeat.as_millis().try_into().unwrap_or(u32::MAX);
            self.send(Down::Welcome(Welcome { heartbeat_interval_ms })).await?;
            tokio::select! {
                lost = self.listen(incoming) => lost,
                lost = self.dispatch() => lost,
                lost = self.beat(certificate_expires) => lost,
                lost = self.stay_current() => lost,
            }
        };
        let Err(cause) = converse.await;
        tracing::info!(node, "link ended: {}", cause.message());
        if let Err(error) = self.controller.store.end_session(&self.session).await {
            tracing::error!(node, "cannot record it: {}", crate::base::text::with_causes(&error));
        }
        cause
    }

    async fn send(&self, body: Down) -> Result<(), Status> {
        let patience = self.controller.heartbeat * limits::MISSED_HEARTBEATS;
        match timeout(patience, self.downlink.send(Ok(ControllerMessage { body: Some(body) }))).await {
            Ok(Ok(())) => Ok(()),
            Ok(Err(_)) => Err(Status::cancelled("the node closed the link")),
            Err(_) => Err(Status::unavailable("the node stopped reading")),
        }
    }

    async fn listen(&self, incoming: Streaming<AgentMessage>) -> Result<Infallible, Status> {
        // Whatever has arrived is taken together, so that a burst of progress costs one write.
        let mut incoming = incoming.ready_chunks(64);
        loop {
            let heard = timeout(self.controller.heartbeat * limits::MISSED_HEARTBEATS, incoming.next()).await;
            let heard = heard.map_err(|_| Status::unavailable("the node fell silent"))?;
            let (mut progress, mut results) = (Vec::new(), Vec::new());
            let mut lost = heard.is_none();
            for message in heard.into_iter().flatten() {
                match message.map(|message| message.body) {
                    Ok(Some(Up::Credit(more))) => {
                        self.credit.fetch_add(more, Ordering::Relaxed);
                        self.credited.notify_one();
                    }
                    Ok(Some(Up::Progress(line))) => progress.push(line),
                    Ok(Some(Up::Result(result))) => results.push(result),
                    Ok(Some(Up::Event(event))) => self.accept_event(event).await?,
                    Ok(Some(Up::Gpus(report))) if report.encoded_len() <= limits::GPU_REPORT_BYTES => {
                        self.controller.store.set_gpus(&self.session, &report).await?;
                    }
                    Ok(Some(Up::Gpus(_) | Up::Heartbeat(_) | Up::Hello(_)) | None) => {}
                    Err(_) => lost = true,
                }
            }
            self.controller.store.add_progress(&self.session, progress).await?;
            for result in results {
                self.accept(result).await?;
            }
            if lost {
                return Err(Status::cancelled("the node closed the link"));
            }
        }
    }

    async fn accept(&self, signed: Signed) -> Result<(), Status> {
        let result = match signed.open::<TaskResult>() {
            Ok((result, signer)) if signer.node_id() == self.session.node_id => result,
            // Such as one from before the host took a new identity. It is acknowledged, or it would come for ever.
            _ => {
                return self
                    .send(Down::AcknowledgedTaskId(signed.peek::<TaskResult>().unwrap_or_default().task_id))
                    .await;
            }
        };
        if self.controller.store.finish_task(&self.session, &result, &signed).await? {
            let (node, status) = (&self.session.node_name, result.status());
            tracing::info!(node, task_id = result.task_id, ?status, error = result.error, "task finished");
        }
        self.send(Down::AcknowledgedTaskId(result.task_id)).await
    }

    /// The kind is the node's to choose, so that a newer agent needs no newer controller, but not from among ours.
    async fn accept_event(&self, signed: Signed) -> Result<(), Status> {
        let event: NodeEvent = signed.peek().unwrap_or_default();
        let genuine =
            signed.open::<NodeEvent>().is_ok_and(|(_, signer)| signer.node_id() == self.session.node_id);
        let plain =
            |word: &str| (1..=64).contains(&word.len()) && word.bytes().all(|byte| byte.is_ascii_graphic());
        let ours = ["task_", "node_", "heartbeat"].iter().any(|start| event.kind.starts_with(start));
        if genuine
            && plain(&event.event_id)
            && plain(&event.kind)
            && !ours
            && signed.payload.len() <= limits::EVENT_BYTES
        {
            self.controller.store.add_node_event(&self.session, &event, &signed).await?;
        } else {
            tracing::warn!(node = self.session.node_name, "dropped a malformed event");
        }
        self.send(Down::AcknowledgedEventId(event.event_id)).await
    }

    /// One loop sends both tasks and cancels, so that a cancel never overtakes its task.
    async fn dispatch(&self) -> Result<Infallible, Status> {
        let (store, node_id) = (&self.controller.store, &self.session.node_id);
        let (queue, cancels) = (Topic::Queue(node_id.clone()), Topic::Cancels(node_id.clone()));
        let changes = store.subscribe([queue.clone(), cancels.clone()]);
        let (mut delivered_to, mut more_may_wait, mut cancels_sent) = (0, true, HashSet::new());
        loop {
            while more_may_wait && let wanted @ 1.. = self.credit.load(Ordering::Relaxed).min(BATCH) {
                let batch = store.take_deliveries(node_id, delivered_to, wanted).await?;
                more_may_wait = batch.len() == wanted as usize;
                for (position, delivery) in batch {
                    delivered_to = position;
                    self.credit.fetch_sub(1, Ordering::Relaxed);
                    self.send(Down::Delivery(delivery)).await?;
                }
            }
            let changed = tokio::select! {
                changed = changes.next() => changed,
                () = self.credited.notified() => continue,
            };
            more_may_wait |= changed.contains(&queue);
            if changed.contains(&cancels) {
                let pending = store.pending_cancels(node_id, delivered_to).await?;
                for cancel in pending.iter().filter(|cancel| !cancels_sent.contains(&cancel.signature)) {
                    self.send(Down::Cancel(cancel.clone())).await?;
                }
                cancels_sent = pending.into_iter().map(|cancel| cancel.signature).collect();
            }
        }
    }

    async fn beat(&self, certificate_expires: Micros) -> Result<Infallible, Status> {
        while Micros::now() < certificate_expires {
            sleep(self.controller.heartbeat).await;
            self.send(Down::Heartbeat(Heartbeat {})).await?;
        }
        Err(Status::unauthenticated("the node's certificate has expired"))
    }

    async fn stay_current(&self) -> Result<Infallible, Status> {
        let changes = self.controller.store.subscribe([Topic::Standing(self.session.node_id.clone())]);
        loop {
            self.controller.store.check_session(&self.session).await?;
            changes.next().await;
        }
    }
}
