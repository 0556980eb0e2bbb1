//! The nodes, and which of them are online.

use prost::Message;
use sqlx::any::AnyRow;
use sqlx::{Any, Executor, Row};

use super::events::Kind;
use super::{Error, PAGE, Result, Store, Topic, Tx, from_json, message, to_json};
use crate::base::text::clip;
use crate::base::time::Micros;
use crate::protocol::names;
use crate::protocol::wire::{GpuReport, Hello, LabelNodeRequest, Node};

/// One link of one node. A node's newest session is the only one that counts.
pub struct Session {
    pub node_id: String,
    pub node_name: String,
    id: String,
}

fn node(row: &AnyRow) -> Result<Node> {
    Ok(Node {
        node_id: row.try_get("node_id")?,
        name: row.try_get("name")?,
        identity: message(row, "identity")?,
        labels: from_json(row, "labels")?,
        online: row.try_get::<Option<String>, _>("session_id")?.is_some(),
        revoked: row.try_get::<String, _>("standing")? != "member",
        enrolled_at_us: row.try_get("enrolled_at")?,
        since_us: row.try_get("since")?,
        agent_version: row.try_get("agent_version")?,
        task_types: from_json(row, "task_types")?,
        gpus: message(row, "gpus")?,
    })
}

pub(super) async fn named(db: impl Executor<'_, Database = Any>, name: &str) -> Result<Option<Node>> {
    let query = sqlx::query("SELECT * FROM nodes WHERE name = $1 AND standing <> 'removed'").bind(name);
    query.fetch_optional(db).await?.as_ref().map(node).transpose()
}

pub(super) async fn require_named(db: impl Executor<'_, Database = Any>, name: &str) -> Result<Node> {
    named(db, name)
        .await?
        .ok_or_else(|| Error::NotFound(format!("there is no node named {}", clip(name, 128))))
}

async fn member(db: impl Executor<'_, Database = Any>, node_id: &str) -> Result<AnyRow> {
    match sqlx::query("SELECT * FROM nodes WHERE node_id = $1").bind(node_id).fetch_optional(db).await? {
        Some(row) if row.try_get::<String, _>("standing")? == "member" => Ok(row),
        Some(_) => Err(Error::Refused("this node was revoked".into())),
        None => Err(Error::Refused("this node is not enrolled here".into())),
    }
}

impl Store {
    pub async fn node_named(&self, name: &str) -> Result<Option<Node>> {
        named(&self.readers, name).await
    }

    /// Fails unless the node is enrolled and has not been revoked.
    pub async fn member(&self, node_id: &str) -> Result<Node> {
        node(&member(&self.readers, node_id).await?)
    }

    pub async fn nodes_after(&self, name: &str) -> Result<Vec<Node>> {
        let query = sqlx::query(
            "SELECT * FROM nodes WHERE name > $1 AND standing <> 'removed' ORDER BY name LIMIT $2",
        );
        query.bind(name).bind(PAGE).fetch_all(&self.readers).await?.iter().map(node).collect()
    }

    pub async fn label_node(&self, LabelNodeRequest { name, set, remove }: LabelNodeRequest) -> Result<Node> {
        let mut tx = self.begin().await?;
        let mut node = require_named(tx.db(), &name).await?;
        node.labels.retain(|key, _| !remove.contains(key));
        node.labels.extend(set);
        names::check_labels(&node.labels).map_err(Error::Invalid)?;
        let update = sqlx::query("UPDATE nodes SET labels = $1 WHERE node_id = $2");
        update.bind(to_json(&node.labels)?).bind(&node.node_id).execute(tx.db()).await?;
        tx.commit().await?;
        Ok(node)
    }

    pub async fn revoke_node(&self, name: &str, remove: bool, actor: &str) -> Result<Node> {
        let mut tx = self.begin().await?;
        let node = require_named(tx.db(), name).await?;
        tx.bar_node(&node, remove, actor).await?;
        tx.commit().await?;
        Ok(Node { online: false, revoked: true, ..node })
    }

    pub async fn begin_session(&self, node_id: &str, hello: &Hello) -> Result<Session> {
        let mut tx = self.begin().await?;
        let node = node(&member(tx.db(), node_id).await?)?;
        let session =
            Session { node_id: node.node_id, node_name: node.name, id: uuid::Uuid::new_v4().to_string() };
        let task_types: Vec<_> =
            hello.task_types.iter().take(1024).map(|task_type| clip(task_type, 128)).collect();
        sqlx::query("UPDATE nodes SET session_id = $1, since = $2, agent_version = $3, task_types = $4 WHERE node_id = $5")
            .bind(&session.id)
            .bind(if node.online { node.since_us } else { Micros::now().0 })
            .bind(clip(&hello.agent_version, 64))
            .bind(to_json(&task_types)?)
            .bind(node_id)
            .execute(tx.db())
            .await?;
        if !node.online {
            tx.add_event(Kind::NodeOnline, node_id, "").await?;
        }
        tx.wake(Topic::Standing(node_id.into()));
        tx.commit().await?;
        Ok(session)
    }

    pub async fn set_gpus(&self, session: &Session, report: &GpuReport) -> Result<()> {
        let mut tx = self.begin().await?;
        let update = sqlx::query("UPDATE nodes SET gpus = $1 WHERE node_id = $2 AND session_id = $3");
        update.bind(report.encode_to_vec()).bind(&session.node_id).bind(&session.id).execute(tx.db()).await?;
        tx.commit().await
    }

    pub async fn check_session(&self, session: &Session) -> Result<()> {
        let current: Option<String> = member(&self.readers, &session.node_id).await?.try_get("session_id")?;
        match current.as_ref() == Some(&session.id) {
            true => Ok(()),
            false => Err(Error::Taken("another link has opened with this node's identity".into())),
        }
    }

    pub async fn end_session(&self, session: &Session) -> Result<()> {
        let mut tx = self.begin().await?;
        tx.end_session(&session.node_id, &session.id).await?;
        tx.commit().await
    }

    /// For a controller that is starting: the last one's links ended with it.
    pub async fn end_all_sessions(&self) -> Result<()> {
        let mut tx = self.begin().await?;
        let query = sqlx::query_as("SELECT node_id, session_id FROM nodes WHERE session_id IS NOT NULL");
        let sessions: Vec<(String, String)> = query.fetch_all(tx.db()).await?;
        for (node_id, session_id) in sessions {
            tx.end_session(&node_id, &session_id).await?;
        }
        tx.commit().await
    }
}

impl Tx {
    async fn end_session(&mut self, node_id: &str, session_id: &str) -> Result<()> {
        let update = sqlx::query(
            "UPDATE nodes SET session_id = NULL, since = $1 WHERE node_id = $2 AND session_id = $3",
        );
        if update
            .bind(Micros::now().0)
            .bind(node_id)
            .bind(session_id)
            .execute(self.db())
            .await?
            .rows_affected()
            > 0
        {
            self.add_event(Kind::NodeOffline, node_id, "").await?;
        }
        Ok(())
    }

    pub(super) async fn bar_node(&mut self, node: &Node, remove: bool, actor: &str) -> Result<()> {
        if node.revoked && !remove {
            return Ok(());
        }
        let (standing, kind) =
            if remove { ("removed", Kind::NodeRemoved) } else { ("revoked", Kind::NodeRevoked) };
        sqlx::query("UPDATE nodes SET standing = $1, session_id = NULL, since = $2 WHERE node_id = $3")
            .bind(standing)
            .bind(if node.online { Micros::now().0 } else { node.since_us })
            .bind(&node.node_id)
            .execute(self.db())
            .await?;
        if node.online {
            self.add_event(Kind::NodeOffline, &node.node_id, actor).await?;
        }
        self.add_event(kind, &node.node_id, actor).await?;
        self.wake(Topic::Standing(node.node_id.clone()));
        self.close_tasks_of(&node.node_id, remove, actor).await
    }
}
