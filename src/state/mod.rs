//! The node's SQLite file: the task journal, and the ledger of what the agent has made.
//!
//! Calls are synchronous and come from one thread, so whatever a task does between two `await`s is atomic.

mod events;
pub mod gpus;
mod journal;
mod ledger;
pub mod records;
pub mod workloads;

use std::path::Path;
use std::time::Duration;

use rusqlite::Connection;

pub use journal::{Notes, Unfinished};
pub use ledger::{Holding, Record};

use crate::base::text::with_causes;
use crate::protocol::{Code, Failure};

/// Each only adds, so that the previous release still reads the file after a rollback.
const MIGRATIONS: &[&str] = &["
    CREATE TABLE tasks (
        seq          INTEGER PRIMARY KEY AUTOINCREMENT,
        task_id      TEXT NOT NULL UNIQUE,
        digest       BLOB NOT NULL,
        expires_at   INTEGER NOT NULL,
        task         BLOB,
        attempts     INTEGER NOT NULL DEFAULT 0,
        notes        TEXT,
        result       BLOB,
        acknowledged INTEGER NOT NULL DEFAULT 0
    );
    CREATE INDEX tasks_open ON tasks (seq) WHERE acknowledged = 0;
    CREATE INDEX tasks_forgettable ON tasks (expires_at) WHERE acknowledged = 1;
    CREATE TABLE forgotten (newest_expiry INTEGER NOT NULL);
    INSERT INTO forgotten VALUES (0);

    CREATE TABLE marks (object TEXT PRIMARY KEY, issued_at INTEGER NOT NULL);
    CREATE TABLE records (
        kind          TEXT NOT NULL,
        name          TEXT NOT NULL,
        allocation_id TEXT,
        data          TEXT NOT NULL,
        PRIMARY KEY (kind, name)
    );

    CREATE TABLE events (seq INTEGER PRIMARY KEY AUTOINCREMENT, event_id TEXT NOT NULL UNIQUE, event BLOB NOT NULL);
"];

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot use the node's state")]
    Database(#[from] rusqlite::Error),
    #[error("a record in the node's state is damaged")]
    Record(#[from] serde_json::Error),
    #[error("a task in the node's journal is damaged")]
    Task(#[from] prost::DecodeError),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Code::HostError.with(with_causes(&error))
    }
}

pub struct State {
    db: Connection,
}

impl State {
    pub fn open(folder: &Path) -> Result<Self, Error> {
        Self::prepare(Connection::open(folder.join("state.db"))?)
    }

    #[cfg(test)]
    pub fn in_memory() -> Self {
        Self::prepare(Connection::open_in_memory().unwrap()).unwrap()
    }

    fn prepare(db: Connection) -> Result<Self, Error> {
        db.busy_timeout(Duration::from_secs(10))?;
        db.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON")?;
        let state = Self { db };
        state.atomically(|| {
            let applied: u32 = state.db.pragma_query_value(None, "user_version", |row| row.get(0))?;
            for (version, migration) in (1..).zip(MIGRATIONS).skip(applied as usize) {
                state.db.execute_batch(migration)?;
                state.db.pragma_update(None, "user_version", version)?;
            }
            Ok::<_, Error>(())
        })?;
        Ok(state)
    }

    /// Keeps all of `work`'s writes or none.
    pub fn atomically<T, E: From<Error>>(&self, work: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
        let transaction = self.begin()?;
        let value = work()?;
        transaction.commit().map_err(Error::from)?;
        Ok(value)
    }

    /// Runs `work` and keeps none of its writes.
    pub fn rehearse<T, E: From<Error>>(&self, work: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
        let _rolled_back = self.begin()?;
        work()
    }

    fn begin(&self) -> Result<rusqlite::Transaction<'_>, Error> {
        Ok(rusqlite::Transaction::new_unchecked(&self.db, rusqlite::TransactionBehavior::Immediate)?)
    }
}
