//! The event feed. An event is written in the same transaction as the change that it tells of.

use prost::Message;
use sqlx::Row;

use super::{Error, Result, Session, Store, Topic, Tx, message};
use crate::base::text::clip;
use crate::base::time::Micros;
use crate::protocol::wire::{Event, NodeEvent, Signed};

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
    /// Keeps the first copy only.
    pub async fn add_node_event(&self, session: &Session, event: &NodeEvent, signed: &Signed) -> Result<()> {
        let mut tx = self.begin().await?;
        let insert = sqlx::query(
            "INSERT INTO events (seq, at, kind, node_id, actor, task_id, report_id, report)
             VALUES ($1, $2, $3, $4, '', '', $5, $6) ON CONFLICT DO NOTHING",
        );
        let insert = insert
            .bind(tx.next("events").await?)
            .bind(Micros::now().0)
            .bind(&event.kind)
            .bind(&session.node_id);
        if insert.bind(&event.event_id).bind(signed.encode_to_vec()).execute(tx.db()).await?.rows_affected()
            == 0
        {
            return Ok(());
        }
        tx.wake(Topic::Feed);
        tx.commit().await
    }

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
        let query = sqlx::query(
            "SELECT events.*, name FROM events JOIN nodes ON nodes.node_id = events.node_id
             WHERE seq > $1 ORDER BY seq LIMIT $2",
        );
        let mut events = Vec::new();
        for row in query.bind(position).bind(EVENT_PAGE).fetch_all(&self.readers).await? {
            let task_id: String = row.try_get("task_id")?;
            let task = if task_id.is_empty() { None } else { Some(self.task(&task_id).await?) };
            events.push(Event {
                cursor: format!("{feed_id}-{}", row.try_get::<i64, _>("seq")?),
                at_us: row.try_get("at")?,
                kind: row.try_get("kind")?,
                node_id: row.try_get("node_id")?,
                node_name: row.try_get("name")?,
                actor: row.try_get("actor")?,
                task,
                node_event: message(&row, "report")?,
            });
        }
        Ok(events)
    }
}
