//! The connection to the controller. It has a thread of its own, so that a slow disk delays no heartbeat.

use std::convert::Infallible;
use std::time::Duration;

use futures_util::{Stream, StreamExt};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout};
use tokio_stream::wrappers::ReceiverStream;

use super::backoff::Backoff;
use super::identity::Enrollment;
use super::renewal::Renewal;
use crate::base::text::with_causes;
use crate::protocol::wire::agent_client::AgentClient;
use crate::protocol::wire::agent_message::Body as Up;
use crate::protocol::wire::controller_message::Body as Down;
use crate::protocol::wire::{AgentMessage, ControllerMessage, Delivery, Heartbeat, Hello, Signed};
use crate::protocol::{dial, limits};

const WELCOME_TIMEOUT: Duration = Duration::from_secs(20);
/// A link that lasted this long was a good one, and the next attempt comes promptly.
const STEADY: Duration = Duration::from_secs(5);
const QUEUE: usize = 16;

pub enum Event {
    Connected(Uplink),
    Delivered(Delivery),
    Cancelled(Signed),
    Acknowledged(String),
    /// The controller has the node event with this id.
    ReportStored(String),
    Disconnected(String),
}

pub type Uplink = mpsc::Sender<AgentMessage>;

pub fn up(body: Up) -> AgentMessage {
    AgentMessage { body: Some(body) }
}

pub fn start(renewal: Renewal, hello: Hello) -> std::io::Result<mpsc::Receiver<Event>> {
    let (events, receiver) = mpsc::channel(QUEUE);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    std::thread::Builder::new().name("link".into()).spawn(move || {
        runtime.block_on(async { tokio::join!(renewal.run(), stay_connected(&renewal, hello, events)) })
    })?;
    Ok(receiver)
}

async fn stay_connected(renewal: &Renewal, hello: Hello, events: mpsc::Sender<Event>) {
    let (mut backoff, mut enrollment) = (Backoff::default(), renewal.enrollment.subscribe());
    loop {
        let (current, start) = (enrollment.borrow_and_update().clone(), Instant::now());
        let attempt = async {
            let Err(cause) = connect(&renewal.controller, &current, hello.clone(), &events).await;
            if cause.contains("CertificateExpired") {
                renewal.refused.notify_one();
            }
            let _ = events.send(Event::Disconnected(cause)).await;
            if start.elapsed() > STEADY {
                backoff = Backoff::default();
            }
            sleep(backoff.pause()).await;
        };
        // A new certificate is put to use at once.
        tokio::select! {
            () = attempt => {}
            _ = enrollment.changed() => {}
        }
    }
}

/// Ends only with the reason why the link was lost.
async fn connect(
    controller: &dial::Address,
    enrollment: &Enrollment,
    hello: Hello,
    events: &mpsc::Sender<Event>,
) -> Result<Infallible, String> {
    let channel = dial::dial(controller, enrollment.ca_sha256, Some(&enrollment.credential)).await;
    let mut client = AgentClient::new(channel.map_err(|error| with_causes(&error))?);
    let (uplink, outgoing) = mpsc::channel(QUEUE);
    // Queued first, because a server need not answer with headers until it has read a message.
    let _ = uplink.try_send(up(Up::Hello(hello)));
    let reply = timeout(WELCOME_TIMEOUT, client.link(ReceiverStream::new(outgoing))).await;
    let incoming =
        reply.map_err(|_| "the controller did not answer")?.map_err(|status| dial::describe(&status))?;
    converse(incoming.into_inner(), uplink, events).await
}

async fn converse(
    mut incoming: impl Stream<Item = Result<ControllerMessage, tonic::Status>> + Unpin,
    uplink: Uplink,
    events: &mpsc::Sender<Event>,
) -> Result<Infallible, String> {
    let mut hear = async |patience| match timeout(patience, incoming.next()).await {
        Ok(Some(Ok(message))) => Ok(message.body),
        Ok(Some(Err(status))) => Err(dial::describe(&status)),
        Ok(None) => Err("the controller closed the link".to_owned()),
        Err(_) => Err("the controller fell silent".to_owned()),
    };
    let Some(Down::Welcome(welcome)) = hear(WELCOME_TIMEOUT).await? else {
        return Err("the controller did not begin with a welcome".into());
    };
    let interval = Duration::from_millis(welcome.heartbeat_interval_ms.into())
        .clamp(limits::HEARTBEAT_MIN, limits::HEARTBEAT_MAX);

    let listen = async {
        let mut event = Some(Event::Connected(uplink.clone()));
        loop {
            if let Some(event) = event {
                events.send(event).await.map_err(|_| "the agent is stopping")?;
            }
            event = match hear(interval * limits::MISSED_HEARTBEATS).await? {
                Some(Down::Delivery(delivery)) => Some(Event::Delivered(delivery)),
                Some(Down::Cancel(cancel)) => Some(Event::Cancelled(cancel)),
                Some(Down::AcknowledgedTaskId(id)) => Some(Event::Acknowledged(id)),
                Some(Down::AcknowledgedEventId(id)) => Some(Event::ReportStored(id)),
                Some(Down::Heartbeat(_) | Down::Welcome(_)) | None => None,
            };
        }
    };
    let beat = async {
        loop {
            sleep(interval).await;
            let _ = uplink.send(up(Up::Heartbeat(Heartbeat {}))).await;
        }
    };
    tokio::select! {
        lost = listen => lost,
        never = beat => never,
    }
}

#[cfg(test)]
mod tests {
    use futures_util::stream;

    use super::*;
    use crate::protocol::wire::Welcome;

    #[tokio::test(start_paused = true)]
    async fn a_silent_controller_is_left_within_45_seconds_whatever_it_asked_for() {
        let welcome =
            ControllerMessage { body: Some(Down::Welcome(Welcome { heartbeat_interval_ms: u32::MAX })) };
        let incoming =
            stream::iter([Ok(welcome), Ok(ControllerMessage { body: None })]).chain(stream::pending());
        let ((uplink, mut sent), (events, _received)) = (mpsc::channel(QUEUE), mpsc::channel(QUEUE));
        let start = Instant::now();

        let Err(cause) = converse(incoming, uplink, &events).await;

        assert_eq!((cause.as_str(), start.elapsed().as_secs()), ("the controller fell silent", 45));
        assert_eq!([sent.try_recv(), sent.try_recv()], [0; 2].map(|_| Ok(up(Up::Heartbeat(Heartbeat {})))));
    }
}
