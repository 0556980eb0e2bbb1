//! The event feed. An event is written in the same transaction as the change that it tells of.

use super::{Error, Result, Store, Topic, Tx};
use crate::base::text::clip;
use crate::base::time::Micros;
use crate::protocol::wire::Event;

/// Small, since an event may carry a task and its result.
const EVENT_PAGE: i64 = 16;

pub enum Kind<'a> {
    NodeEnrolled,
    NodeOnline,
    NodeOffline,
    NodeRevoked,
    NodeRemoved,
    TaskFinished { task_id: &'a str },
}

impl Tx {
    pub(super) async fn add_event(&mut self, kind: Kind<'_>, node_id: &str, actor: &str) -> Result<()> {
        let (name, task_id) = match kind {
            Kind::NodeEnrolled => ("node_enrolled", ""),
            Kind::NodeOnline => ("node_online", ""),
            Kind::NodeOffline => ("node_offline", ""),
            Kind::NodeRevoked => ("node_revoked", ""),
            Kind::NodeRemoved => ("node_removed", ""),
            Kind::TaskFinished { task_id } => ("task_finished", task_id),
        };
        let seq = self.next("events").await?;
        let insert = sqlx::query(
            "INSERT INTO events (seq, at, kind, node_id, actor, task_id) VALUES ($1, $2, $3, $4, $5, $6)",
        );
        insert
            .bind(seq)
            .bind(Micros::now().0)
            .bind(name)
            .bind(node_id)
            .bind(actor)
            .bind(task_id)
            .execute(self.db())
            .await?;
        self.wake(Topic::Feed);
        Ok(())
    }
}

impl Store {
    pub async fn events_after(&self, cursor: &str) -> Result<Vec<Event>> {
        let feed = sqlx::query_as("SELECT feed_id, value FROM fleet, counters WHERE name = 'events'");
        let (feed_id, newest): (String, i64) = feed.fetch_one(&self.readers).await?;
        let position = match cursor.split_once('-') {
            _ if cursor.is_empty() => Some(0),
            Some((feed, position)) if feed == feed_id => {
                position.parse().ok().filter(|position| (0..=newest).contains(position))
            }
            _ => None,
        };
        let position: i64 = position
            .ok_or_else(|| Error::BadCursor(format!("this feed has no cursor `{}`", clip(cursor, 64))))?;
        let query = sqlx::query_as(
            "SELECT seq, at, kind, events.node_id, name, actor, task_id
             FROM events JOIN nodes ON nodes.node_id = events.node_id WHERE seq > $1 ORDER BY seq LIMIT $2",
        );
        let rows: Vec<(i64, i64, String, String, String, String, String)> =
            query.bind(position).bind(EVENT_PAGE).fetch_all(&self.readers).await?;
        let mut events = Vec::new();
        for (seq, at_us, kind, node_id, node_name, actor, task_id) in rows {
            let task = if task_id.is_empty() { None } else { Some(self.task(&task_id).await?) };
            events.push(Event {
                cursor: format!("{feed_id}-{seq}"),
                at_us,
                kind,
                node_id,
                node_name,
                actor,
                task,
            });
        }
        Ok(events)
    }
}
