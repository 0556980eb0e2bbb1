//! What is waiting to go up the link. It is emptied with each link, since the journal has all that matters.

use std::cell::RefCell;
use std::collections::VecDeque;

use tokio::sync::Notify;

use super::link::{Uplink, up};
use crate::protocol::wire::agent_message::Body;
use crate::protocol::wire::{GpuReport, Progress, Signed};
use crate::state::State;

/// Past this, progress is dropped: a slow link must not slow a task or fill the memory.
const PROGRESS_BACKLOG: usize = 2048;
/// Only a controller that delivers without reading gets this far. What is dropped goes out on the next link.
const BACKLOG: usize = 50_000;

pub enum Item {
    /// The journaled result of this task, read when its turn comes.
    ResultOf(String),
    /// A refusal that is in no journal.
    Refusal(Signed),
    Event(Signed),
    Gpus(GpuReport),
    Credit(u32),
    Progress(Progress),
}

#[derive(Default)]
pub struct Outbox {
    link: RefCell<Option<(Uplink, VecDeque<Item>)>>,
    filled: Notify,
    replaced: Notify,
}

impl Outbox {
    pub fn attach(&self, uplink: Option<Uplink>) {
        self.link.replace(uplink.map(|uplink| (uplink, VecDeque::new())));
        self.replaced.notify_waiters();
    }

    pub fn push(&self, item: Item) {
        if let Some((_, queue)) = &mut *self.link.borrow_mut()
            && queue.len() < if matches!(item, Item::Progress(_)) { PROGRESS_BACKLOG } else { BACKLOG }
        {
            queue.push_back(item);
            self.filled.notify_one();
        }
    }

    pub async fn send_forever(&self, state: &State) {
        loop {
            let next = self
                .link
                .borrow_mut()
                .as_mut()
                .and_then(|(uplink, queue)| Some((uplink.clone(), queue.pop_front()?)));
            let Some((uplink, item)) = next else {
                self.filled.notified().await;
                continue;
            };
            let body = match item {
                Item::Refusal(result) => Body::Result(result),
                Item::Event(event) => Body::Event(event),
                Item::Gpus(report) => Body::Gpus(report),
                Item::Credit(credit) => Body::Credit(credit),
                Item::Progress(progress) => Body::Progress(progress),
                Item::ResultOf(task_id) => match state.journal_entry(&task_id).map(|entry| entry?.result) {
                    Ok(Some(result)) => Body::Result(result),
                    Ok(None) => continue,
                    Err(error) => {
                        tracing::error!(
                            task_id,
                            "cannot read the result: {}",
                            crate::base::text::with_causes(&error)
                        );
                        continue;
                    }
                },
            };
            // A dead link may never take another message, and must not hold up the next one.
            tokio::select! {
                _ = uplink.send(up(body)) => {}
                () = self.replaced.notified() => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::sync::mpsc;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_link_that_stopped_taking_messages_does_not_hold_up_the_next() {
        let (outbox, state) = (Outbox::default(), State::in_memory());
        let ((dead, _never_read), (fresh, mut sent)) = (mpsc::channel(1), mpsc::channel(1));
        let reconnect = async {
            outbox.attach(Some(dead));
            (0..3).for_each(|_| outbox.push(Item::Credit(1)));
            tokio::time::sleep(Duration::from_secs(45)).await;
            outbox.attach(Some(fresh));
            outbox.push(Item::Credit(32));
            tokio::time::timeout(Duration::from_secs(45), sent.recv()).await
        };
        tokio::select! {
            first = reconnect => assert_eq!(first, Ok(Some(up(Body::Credit(32))))),
            () = outbox.send_forever(&state) => unreachable!(),
        }
    }
}
