//! What is waiting to go up the link. It is emptied with each link, since the journal has all that matters.

use std::cell::RefCell;
use std::collections::VecDeque;

use tokio::sync::Notify;

use super::link::{Uplink, up};
use crate::protocol::wire::agent_message::Body;
use crate::protocol::wire::{GpuReport, Progress, Signed};
use crate::state::State;

/// Past this, progress is dropped: a slow link must not slow a task or fill the memory.
const BACKLOG: usize = 2048;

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
}

impl Outbox {
    pub fn attach(&self, uplink: Option<Uplink>) {
        self.link.replace(uplink.map(|uplink| (uplink, VecDeque::new())));
    }

    pub fn push(&self, item: Item) {
        if let Some((_, queue)) = &mut *self.link.borrow_mut()
            && (queue.len() < BACKLOG || !matches!(item, Item::Progress(_)))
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
            let _ = uplink.send(up(body)).await;
        }
    }
}
