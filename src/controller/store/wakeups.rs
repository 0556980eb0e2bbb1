//! Tells whoever waits that part of the store has changed. Wake-ups merge, so they can neither pile up nor be lost.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::Notify;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Topic {
    /// A task was queued for this node id.
    Queue(String),
    /// A task that this node id was sent has a cancel.
    Cancels(String),
    /// This node id was revoked, or opened another link.
    Standing(String),
    /// This task id has progress or has finished.
    Task(String),
    Feed,
}

#[derive(Default)]
pub struct Wakeups(Mutex<HashMap<Topic, Vec<Arc<Inbox>>>>);

#[derive(Default)]
struct Inbox {
    changed: Mutex<HashSet<Topic>>,
    bell: Notify,
}

pub struct Subscription {
    wakeups: Arc<Wakeups>,
    topics: HashSet<Topic>,
    inbox: Arc<Inbox>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Wakeups {
    pub fn subscribe(self: &Arc<Self>, topics: HashSet<Topic>) -> Subscription {
        let inbox = Arc::<Inbox>::default();
        let mut subscribers = lock(&self.0);
        topics.iter().for_each(|topic| subscribers.entry(topic.clone()).or_default().push(inbox.clone()));
        Subscription { wakeups: self.clone(), topics, inbox }
    }

    pub fn wake(&self, topics: Vec<Topic>) {
        let subscribers = lock(&self.0);
        for topic in topics {
            for inbox in subscribers.get(&topic).into_iter().flatten() {
                lock(&inbox.changed).insert(topic.clone());
                inbox.bell.notify_one();
            }
        }
    }
}

impl Subscription {
    /// The topics that have changed since the last call. Safe to cancel.
    pub async fn next(&self) -> HashSet<Topic> {
        loop {
            let changed = std::mem::take(&mut *lock(&self.inbox.changed));
            if !changed.is_empty() {
                return changed;
            }
            self.inbox.bell.notified().await;
        }
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let mut subscribers = lock(&self.wakeups.0);
        for topic in &self.topics {
            let Some(inboxes) = subscribers.get_mut(topic) else { continue };
            inboxes.retain(|inbox| !Arc::ptr_eq(inbox, &self.inbox));
            if inboxes.is_empty() {
                subscribers.remove(topic);
            }
        }
    }
}
