//! A task's way from submitted to finished.

use std::collections::hash_map::{Entry, HashMap};

use prost::Message;
use sqlx::Row;

use super::events::Kind;
use super::{Error, PAGE, Result, Session, Store, Topic, Tx, message, tasks};
use crate::base::time::Micros;
use crate::protocol::wire::task_record::State;
use crate::protocol::wire::{Cancel, Delivery, Signed, Task, TaskRecord, TaskResult};
use crate::protocol::{Code, Failure, limits};

pub struct Submission {
    pub task: Task,
    pub signed: Signed,
}

impl Store {
    /// One verdict for each, in order. What was refused before it got here stays refused.
    pub async fn submit(
        &self,
        submissions: Vec<Result<Submission, Failure>>,
        actor: &str,
    ) -> Result<Vec<Result<(), Failure>>> {
        let mut tx = self.begin().await?;
        let (mut verdicts, mut backlogs) = (Vec::new(), HashMap::new());
        for submission in submissions {
            verdicts.push(match submission {
                Ok(submission) => tx.enqueue(submission, actor, &mut backlogs).await?,
                Err(failure) => Err(failure),
            });
        }
        tx.commit().await?;
        Ok(verdicts)
    }

    /// The node's next unfinished tasks, with their positions. They count as sent before they leave,
    /// so "never sent" is always true when the controller says it.
    pub async fn take_deliveries(
        &self,
        node_id: &str,
        after: i64,
        most: u32,
    ) -> Result<Vec<(i64, Delivery)>> {
        let (mut tx, now) = (self.begin().await?, Micros::now().0);
        let rows = sqlx::query(
            "UPDATE tasks SET sent_at = coalesce(sent_at, $1) WHERE finished_at IS NULL AND seq IN (
                 SELECT seq FROM tasks
                 WHERE node_id = $2 AND finished_at IS NULL AND seq > $3 AND (sent_at IS NOT NULL OR expires_at > $1)
                 ORDER BY seq LIMIT $4)
             RETURNING seq, task_id, task, cancel",
        );
        let rows = rows.bind(now).bind(node_id).bind(after).bind(i64::from(most)).fetch_all(tx.db()).await?;
        tx.commit().await?;
        let delivery = |row| {
            let delivery = Delivery {
                task: message(row, "task")?,
                cancel: message(row, "cancel")?,
                task_id: row.try_get("task_id")?,
            };
            Ok((row.try_get("seq")?, delivery))
        };
        let mut deliveries = rows.iter().map(delivery).collect::<Result<Vec<_>>>()?;
        deliveries.sort_by_key(|(position, _)| *position);
        Ok(deliveries)
    }

    pub async fn pending_cancels(&self, node_id: &str, up_to: i64) -> Result<Vec<Signed>> {
        let sql = "SELECT cancel FROM tasks WHERE node_id = $1 AND finished_at IS NULL AND seq <= $2 AND cancel IS NOT NULL";
        let rows = sqlx::query(sql).bind(node_id).bind(up_to).fetch_all(&self.readers).await?;
        rows.iter().filter_map(|row| message(row, "cancel").transpose()).collect()
    }

    /// Stores a result if it is the first for a task that this node was given. Returns whether it was.
    pub async fn finish_task(&self, session: &Session, result: &TaskResult, signed: &Signed) -> Result<bool> {
        let mut tx = self.begin().await?;
        let finish = sqlx::query(
            "UPDATE tasks SET finished_at = $1, result = $2 WHERE task_id = $3 AND node_id = $4 AND finished_at IS NULL RETURNING task",
        );
        let finish = finish
            .bind(Micros::now().0)
            .bind(signed.encode_to_vec())
            .bind(&result.task_id)
            .bind(&session.node_id);
        let task =
            finish.fetch_optional(tx.db()).await?.map(|row| message::<Signed>(&row, "task")).transpose()?;
        if task.flatten().is_none_or(|task| result.task_sha256 != task.digest()) {
            return Ok(false);
        }
        tx.announce_finished(&result.task_id, &session.node_id, "").await?;
        tx.commit().await.map(|()| true)
    }

    pub async fn cancel_task(&self, task_id: &str, cancel: &Signed, actor: &str) -> Result<TaskRecord> {
        let mut tx = self.begin().await?;
        let record = tasks::require(tx.db(), task_id).await?;
        let signed = record.task.clone().unwrap_or_default();
        if cancel.payload.len() > 1024
            || !cancel.open::<Cancel>().is_ok_and(|(cancel, _)| cancel.task_sha256 == signed.digest())
        {
            return Err(Error::Invalid("this is not a signed cancel of that task".into()));
        }
        let node_id = signed.peek::<Task>().unwrap_or_default().node_id;
        match record.state() {
            State::Queued => {
                tx.close(
                    task_id,
                    &node_id,
                    Code::Cancelled.with("the task was cancelled before it was sent"),
                    actor,
                )
                .await?
            }
            State::Sent => {
                let update = sqlx::query("UPDATE tasks SET cancel = $1 WHERE task_id = $2");
                update.bind(cancel.encode_to_vec()).bind(task_id).execute(tx.db()).await?;
                tx.wake(Topic::Cancels(node_id));
            }
            State::Finished | State::Unspecified => {}
        }
        let record = tasks::require(tx.db(), task_id).await?;
        tx.commit().await.map(|()| record)
    }

    pub async fn expire_unsent(&self) -> Result<()> {
        let overdue = || {
            let sql = "SELECT task_id, node_id, expires_at FROM tasks
                       WHERE finished_at IS NULL AND sent_at IS NULL AND expires_at <= $1 LIMIT $2";
            sqlx::query_as::<_, (String, String, i64)>(sql).bind(Micros::now().0).bind(PAGE)
        };
        while !overdue().fetch_all(&self.readers).await?.is_empty() {
            let mut tx = self.begin().await?;
            for (task_id, node_id, expiry) in overdue().fetch_all(tx.db()).await? {
                let ending =
                    Code::Expired.with(format!("the task expired at {} and was never sent", Micros(expiry)));
                tx.close(&task_id, &node_id, ending, "").await?;
            }
            tx.commit().await?;
        }
        Ok(())
    }
}

impl Tx {
    /// How many unfinished tasks a node has, if it may be given any.
    async fn backlog_of(&mut self, node_id: &str) -> Result<Result<i64, Failure>> {
        let node = sqlx::query_as(
            "SELECT standing, (SELECT count(*) FROM tasks WHERE node_id = $1 AND finished_at IS NULL) FROM nodes WHERE node_id = $1",
        );
        Ok(match node.bind(node_id).fetch_optional(self.db()).await? {
            None::<(String, i64)> => Err(Code::NotFound.with(format!("there is no node with id {node_id}"))),
            Some((standing, unfinished)) if standing == "member" => Ok(unfinished),
            Some((standing, _)) => Err(Code::NodeRemoved.with(format!("the node was {standing}"))),
        })
    }

    /// `backlogs` lasts for one transaction. Counting anew for each task would take quadratic time.
    async fn enqueue(
        &mut self,
        Submission { task, signed }: Submission,
        actor: &str,
        backlogs: &mut HashMap<String, i64>,
    ) -> Result<Result<(), Failure>> {
        let seq = self.next("tasks").await?;
        let earlier = sqlx::query("SELECT task FROM tasks WHERE task_id = $1").bind(&task.task_id);
        if let Some(row) = earlier.fetch_optional(self.db()).await? {
            let same = message(&row, "task")?.as_ref() == Some(&signed);
            return Ok(if same { Ok(()) } else { Err(Code::Conflict.with("another task has this id")) });
        }
        let unfinished = match backlogs.entry(task.node_id.clone()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unknown) => match self.backlog_of(&task.node_id).await? {
                Ok(unfinished) => unknown.insert(unfinished),
                Err(refusal) => return Ok(Err(refusal)),
            },
        };
        if *unfinished >= limits::UNFINISHED_TASKS as i64 {
            return Ok(Err(Code::Busy.with(format!("the node already has {unfinished} unfinished tasks"))));
        }
        *unfinished += 1;
        sqlx::query(
            "INSERT INTO tasks (seq, task_id, node_id, node_name, task_type, correlation_id, expires_at, submitted_by, submitted_at, task)
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)",
        )
        .bind(seq)
        .bind(&task.task_id)
        .bind(&task.node_id)
        .bind(&task.node_name)
        .bind(&task.task_type)
        .bind(&task.correlation_id)
        .bind(task.expires_at_us)
        .bind(actor)
        .bind(Micros::now().0)
        .bind(signed.encode_to_vec())
        .execute(self.db())
        .await?;
        self.wake(Topic::Queue(task.node_id));
        Ok(Ok(()))
    }

    pub(super) async fn close_tasks_of(&mut self, node_id: &str, sent_too: bool, actor: &str) -> Result<()> {
        let open = sqlx::query_as(
            "SELECT task_id, sent_at FROM tasks WHERE node_id = $1 AND finished_at IS NULL ORDER BY seq",
        );
        let open: Vec<(String, Option<i64>)> = open.bind(node_id).fetch_all(self.db()).await?;
        for (task_id, sent_at) in open {
            let message = match sent_at {
                None => "the node was revoked, removed or replaced before the task was sent",
                Some(_) if sent_too => {
                    "the node was removed or replaced before it answered; the task may have run"
                }
                Some(_) => continue,
            };
            self.close(&task_id, node_id, Code::NodeRemoved.with(message), actor).await?;
        }
        Ok(())
    }

    /// Ends a task on the controller's own word.
    async fn close(&mut self, task_id: &str, node_id: &str, ending: Failure, actor: &str) -> Result<()> {
        sqlx::query(
            "UPDATE tasks SET finished_at = $1, closed_error = $2, closed_message = $3 WHERE task_id = $4",
        )
        .bind(Micros::now().0)
        .bind(ending.code.name())
        .bind(ending.message)
        .bind(task_id)
        .execute(self.db())
        .await?;
        self.announce_finished(task_id, node_id, actor).await
    }

    async fn announce_finished(&mut self, task_id: &str, node_id: &str, actor: &str) -> Result<()> {
        self.wake(Topic::Task(task_id.into()));
        self.add_event(Kind::TaskFinished { task_id }, node_id, actor).await
    }
}
