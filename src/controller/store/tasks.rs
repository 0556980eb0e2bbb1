//! Looking tasks up, and their progress.

use sqlx::{Any, AssertSqlSafe, Executor, Row};

use super::{Error, PAGE, Result, Session, Store, Topic, message};
use crate::base::text::clip;
use crate::protocol::limits::ProgressBudget;
use crate::protocol::wire::task_record::{Closed, Ending, State};
use crate::protocol::wire::{ListTasksRequest, Progress, TaskRecord};

pub(super) async fn require(db: impl Executor<'_, Database = Any>, task_id: &str) -> Result<TaskRecord> {
    let Some(row) =
        sqlx::query("SELECT * FROM tasks WHERE task_id = $1").bind(task_id).fetch_optional(db).await?
    else {
        return Err(Error::NotFound(format!("there is no task {}", clip(task_id, 64))));
    };
    let was_sent = row.try_get::<Option<i64>, _>("sent_at")?.is_some();
    let ending = match (message(&row, "result")?, row.try_get("closed_error")?) {
        (Some(result), _) => Some(Ending::Result(result)),
        (None, Some(error)) => {
            Some(Ending::Closed(Closed { error, message: row.try_get("closed_message")?, was_sent }))
        }
        (None, None) => None,
    };
    let state = match (&ending, was_sent) {
        (Some(_), _) => State::Finished,
        (None, true) => State::Sent,
        (None, false) => State::Queued,
    };
    Ok(TaskRecord {
        task_id: task_id.into(),
        task: message(&row, "task")?,
        state: state.into(),
        submitted_by: row.try_get("submitted_by")?,
        submitted_at_us: row.try_get("submitted_at")?,
        finished_at_us: row.try_get::<Option<i64>, _>("finished_at")?.unwrap_or(0),
        ending,
    })
}

impl Store {
    pub async fn task(&self, task_id: &str) -> Result<TaskRecord> {
        require(&self.readers, task_id).await
    }

    /// Positions and ids of matching tasks before a position, newest first.
    pub async fn find_tasks(&self, filter: &ListTasksRequest, before: i64) -> Result<Vec<(i64, String)>> {
        if filter.task_ids.len() > 10_000 {
            return Err(Error::Invalid("one call takes at most 10000 task ids".into()));
        }
        let mut sql = String::from("SELECT seq, task_id FROM tasks WHERE seq < $1");
        let mut values: Vec<&String> = Vec::new();
        let columns = [
            ("node_name", &filter.node_name),
            ("task_type", &filter.task_type),
            ("correlation_id", &filter.correlation_id),
        ];
        for (column, value) in columns.into_iter().filter(|(_, value)| !value.is_empty()) {
            values.push(value);
            sql += &format!(" AND {column} = ${}", values.len() + 1);
        }
        if !filter.task_ids.is_empty() {
            let places: Vec<_> =
                (values.len() + 2..).take(filter.task_ids.len()).map(|place| format!("${place}")).collect();
            sql += &format!(" AND task_id IN ({})", places.join(", "));
            values.extend(&filter.task_ids);
        }
        if filter.unfinished {
            sql += " AND finished_at IS NULL";
        }
        let query =
            sqlx::query_as(AssertSqlSafe(format!("{sql} ORDER BY seq DESC LIMIT {PAGE}"))).bind(before);
        Ok(values.into_iter().fold(query, |query, value| query.bind(value)).fetch_all(&self.readers).await?)
    }

    /// Keeps the lines that are about this node's own unfinished tasks, as far as each task's allowance goes.
    pub async fn add_progress(&self, session: &Session, lines: Vec<Progress>) -> Result<()> {
        if lines.is_empty() {
            return Ok(());
        }
        let mut tx = self.begin().await?;
        for run in lines.chunk_by(|a, b| a.task_id == b.task_id) {
            let task_id = &run[0].task_id;
            let spent = sqlx::query_scalar(
                "SELECT coalesce((SELECT max(spent) FROM progress WHERE task_id = $1), 0)
                 FROM tasks WHERE task_id = $1 AND node_id = $2 AND finished_at IS NULL",
            );
            let Some::<i64>(spent) =
                spent.bind(task_id).bind(&session.node_id).fetch_optional(tx.db()).await?
            else {
                continue;
            };
            let mut budget = ProgressBudget(spent as usize);
            for line in run {
                let Some(line) = budget.fit(line.clone()) else { break };
                let insert =
                    sqlx::query("INSERT INTO progress (task_id, spent, kind, line) VALUES ($1, $2, $3, $4)");
                let insert = insert
                    .bind(task_id)
                    .bind(budget.0 as i64)
                    .bind(i64::from(line.kind))
                    .bind(line.text.into_bytes());
                insert.execute(tx.db()).await?;
            }
            tx.wake(Topic::Task(task_id.clone()));
        }
        tx.commit().await
    }

    pub async fn progress_after(&self, task_id: &str, position: i64) -> Result<Vec<(i64, Progress)>> {
        let query = sqlx::query_as(
            "SELECT spent, kind, line FROM progress WHERE task_id = $1 AND spent > $2 ORDER BY spent LIMIT $3",
        );
        let rows: Vec<(i64, i64, Vec<u8>)> =
            query.bind(task_id).bind(position).bind(PAGE).fetch_all(&self.readers).await?;
        let line = |kind, text: &[u8]| Progress {
            task_id: task_id.into(),
            kind: kind as i32,
            text: String::from_utf8_lossy(text).into(),
        };
        Ok(rows.into_iter().map(|(position, kind, text)| (position, line(kind, &text))).collect())
    }
}
