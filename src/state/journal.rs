//! Every task that the node has accepted, and its one result.

use std::collections::BTreeMap;

use prost::Message;
use rusqlite::{OptionalExtension, params};
use serde::{Deserialize, Serialize};

use super::{Error, State};
use crate::base::time::Micros;
use crate::protocol::Digest;
use crate::protocol::wire::{Signed, Task};

pub struct JournalEntry {
    pub digest: Digest,
    pub result: Option<Signed>,
}

pub struct Unfinished {
    pub task: Signed,
    /// Runs that started and were cut by a crash.
    pub attempts: u32,
    pub notes: Notes,
}

/// What a task must remember across a crash for its result to be true.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Notes {
    /// Steps that completed.
    pub done: Vec<String>,
    /// The step that had begun when these notes were written.
    pub begun: Option<String>,
    /// Whether any step has ever begun.
    pub touched: bool,
    /// The task has set something going that outlives the agent, and must be seen through.
    pub handed_over: bool,
    /// Observations from before the change, each as JSON.
    pub facts: BTreeMap<String, String>,
}

impl State {
    pub fn journal_entry(&self, task_id: &str) -> Result<Option<JournalEntry>, Error> {
        let sql = "SELECT digest, result FROM tasks WHERE task_id = ?";
        let row: Option<(Digest, Option<Vec<u8>>)> =
            self.db.query_row(sql, [task_id], |row| row.try_into()).optional()?;
        let Some((digest, result)) = row else { return Ok(None) };
        Ok(Some(JournalEntry { digest, result: result.map(|bytes| Signed::decode(&*bytes)).transpose()? }))
    }

    /// Also forgets the tasks that had expired by the time this one was issued. That rests on a signer's
    /// clock and not on ours, and [`Self::newest_forgotten_expiry`] keeps them from coming back.
    pub fn accept(&self, task: &Task, signed: &Signed) -> Result<(), Error> {
        self.atomically(|| {
            self.db.execute(
                "INSERT INTO tasks (task_id, digest, expires_at, task) VALUES (?, ?, ?, ?)",
                params![task.task_id, signed.digest(), task.expires_at_us, signed.encode_to_vec()],
            )?;
            self.db.execute(
                "UPDATE forgotten SET newest_expiry = max(newest_expiry, coalesce(
                    (SELECT max(expires_at) FROM tasks WHERE acknowledged = 1 AND expires_at < ?), 0))",
                [task.issued_at_us],
            )?;
            self.db.execute(
                "DELETE FROM tasks WHERE acknowledged = 1 AND expires_at < ?",
                [task.issued_at_us],
            )?;
            Ok(())
        })
    }

    /// Records a task that never runs, so that it cannot be offered again at a better moment.
    pub fn refuse(&self, task: &Task, signed: &Signed, result: &Signed) -> Result<(), Error> {
        self.db.execute(
            "INSERT INTO tasks (task_id, digest, expires_at, result) VALUES (?, ?, ?, ?)",
            params![task.task_id, signed.digest(), task.expires_at_us, result.encode_to_vec()],
        )?;
        Ok(())
    }

    pub fn newest_forgotten_expiry(&self) -> Result<Micros, Error> {
        Ok(Micros(self.db.query_row("SELECT newest_expiry FROM forgotten", [], |row| row.get(0))?))
    }

    /// In the order accepted.
    pub fn unfinished_ids(&self) -> Result<Vec<String>, Error> {
        self.ids("SELECT task_id FROM tasks WHERE acknowledged = 0 AND result IS NULL ORDER BY seq")
    }

    pub fn unacknowledged_ids(&self) -> Result<Vec<String>, Error> {
        self.ids("SELECT task_id FROM tasks WHERE acknowledged = 0 AND result IS NOT NULL ORDER BY seq")
    }

    fn ids(&self, sql: &str) -> Result<Vec<String>, Error> {
        Ok(self.db.prepare(sql)?.query_map([], |row| row.get(0))?.collect::<Result<_, _>>()?)
    }

    pub fn unfinished(&self, task_id: &str) -> Result<Unfinished, Error> {
        let sql = "SELECT task, attempts, coalesce(notes, '{}') FROM tasks WHERE task_id = ?";
        let (task, attempts, notes): (Vec<u8>, u32, String) =
            self.db.query_row(sql, [task_id], |row| row.try_into())?;
        Ok(Unfinished { task: Signed::decode(&*task)?, attempts, notes: serde_json::from_str(&notes)? })
    }

    /// Adds one when a run starts, and takes it back when the agent stops in good order.
    pub fn count_attempt(&self, task_id: &str, change: i32) -> Result<(), Error> {
        let sql = "UPDATE tasks SET attempts = max(0, attempts + ?) WHERE task_id = ?";
        self.db.execute(sql, params![change, task_id])?;
        Ok(())
    }

    pub fn save_notes(&self, task_id: &str, notes: &Notes) -> Result<(), Error> {
        let sql = "UPDATE tasks SET notes = ? WHERE task_id = ?";
        self.db.execute(sql, params![serde_json::to_string(notes)?, task_id])?;
        Ok(())
    }

    pub fn finish(&self, task_id: &str, result: &Signed) -> Result<(), Error> {
        let sql =
            "UPDATE tasks SET result = ?, task = NULL, notes = NULL WHERE task_id = ? AND result IS NULL";
        self.db.execute(sql, params![result.encode_to_vec(), task_id])?;
        Ok(())
    }

    /// Whether every task has finished, and the controller has stored every result.
    pub fn is_all_reported(&self) -> Result<bool, Error> {
        let sql = "SELECT NOT EXISTS (SELECT 1 FROM tasks WHERE acknowledged = 0)";
        Ok(self.db.query_row(sql, [], |row| row.get(0))?)
    }

    pub fn acknowledge(&self, task_id: &str) -> Result<(), Error> {
        let sql =
            "UPDATE tasks SET acknowledged = 1 WHERE task_id = ? AND result IS NOT NULL AND acknowledged = 0";
        self.db.execute(sql, [task_id])?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn accept(state: &State, id: &str, issued_at_us: i64, expires_at_us: i64) {
        let task = Task { task_id: id.into(), issued_at_us, expires_at_us, ..Task::default() };
        state.accept(&task, &Signed::default()).unwrap();
    }

    #[test]
    fn only_a_delivered_task_that_expired_before_a_later_issue_is_forgotten() {
        let state = State::in_memory();
        for (id, expiry) in [("old", 100), ("fresh", 300), ("undelivered", 100), ("unfinished", 100)] {
            accept(&state, id, 1, expiry);
        }
        ["old", "fresh", "undelivered"].iter().for_each(|id| state.finish(id, &Signed::default()).unwrap());
        ["old", "fresh", "unfinished"].iter().for_each(|id| state.acknowledge(id).unwrap());

        accept(&state, "later", 200, 900);

        let known = |id| state.journal_entry(id).unwrap().is_some();
        assert_eq!(["old", "fresh", "undelivered", "unfinished"].map(known), [false, true, true, true]);
        assert_eq!(state.newest_forgotten_expiry().unwrap(), Micros(100));
    }

    #[test]
    fn the_first_result_stands() {
        let state = State::in_memory();
        accept(&state, "a", 1, 2);
        let result = |byte| Signed { payload: vec![byte], ..Signed::default() };
        state.finish("a", &result(1)).unwrap();
        state.finish("a", &result(2)).unwrap();
        assert_eq!(state.journal_entry("a").unwrap().unwrap().result, Some(result(1)));
    }
}
