//! The controller's database. It is the only state: links and watchers are merely woken to read it.
//!
//! The SQL is what SQLite and PostgreSQL share, run through sqlx's `Any` driver.

mod events;
mod fleet;
mod nodes;
mod queue;
mod tasks;
#[cfg(test)]
mod tests;
mod tokens;
mod wakeups;

use std::path::Path;
use std::sync::Arc;

use prost::Message;
use sqlx::any::{AnyPoolOptions, AnyRow};
use sqlx::{Any, AnyConnection, AnyPool, AssertSqlSafe, Row, Transaction};

pub use self::fleet::{Fleet, Role};
pub use self::nodes::Session;
pub use self::queue::Submission;
pub use self::tokens::Applicant;
pub use self::wakeups::Topic;
use self::wakeups::{Subscription, Wakeups};
use crate::base::text::with_causes;

const MIGRATIONS: &[&str] = &[include_str!("schema_1.sql")];
const PAGE: i64 = 256;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot use the database")]
    Database(#[from] sqlx::Error),
    #[error("the database is from a later release, with schema {0}")]
    TooNew(i64),
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Refused(String),
    #[error("{0}")]
    Taken(String),
    #[error("{0}")]
    BadCursor(String),
}

impl From<Error> for tonic::Status {
    fn from(error: Error) -> Self {
        match error {
            Error::Database(_) | Error::TooNew(_) => {
                tracing::error!("{}", with_causes(&error));
                Self::unavailable(with_causes(&error))
            }
            Error::NotFound(message) => Self::not_found(message),
            Error::Invalid(message) => Self::invalid_argument(message),
            Error::Refused(message) => Self::permission_denied(message),
            Error::Taken(message) => Self::already_exists(message),
            Error::BadCursor(message) => Self::out_of_range(message),
        }
    }
}

type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone)]
pub struct Store {
    readers: AnyPool,
    /// One connection, so that writers queue here and never fail on SQLite's lock.
    writer: AnyPool,
    wakeups: Arc<Wakeups>,
}

impl Store {
    pub async fn open_sqlite(path: &Path) -> Result<Self> {
        sqlx::any::install_default_drivers();
        let path = std::path::absolute(path).map_err(sqlx::Error::from)?;
        let escape = |byte: &u8| if *byte == b'/' { "/".into() } else { format!("%{byte:02X}") };
        let url = format!(
            "sqlite://{}",
            path.as_os_str().as_encoded_bytes().iter().map(escape).collect::<String>()
        );
        let pool = |size| {
            let options = AnyPoolOptions::new().max_connections(size).test_before_acquire(false);
            options.after_connect(|connection, _| {
                let settings = "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL";
                Box::pin(async move { sqlx::Executor::execute(connection, settings).await.map(drop) })
            })
        };
        let writer = pool(1).connect(&url).await?;
        let store = Self { readers: pool(4).connect_lazy(&url)?, writer, wakeups: Arc::default() };
        store.migrate(|sql| sql.replace("BYTEA", "BLOB")).await?;
        Ok(store)
    }

    async fn migrate(&self, dialect: fn(&str) -> String) -> Result<()> {
        let mut tx = self.begin().await?;
        sqlx::query("CREATE TABLE IF NOT EXISTS migrations (version BIGINT PRIMARY KEY)")
            .execute(tx.db())
            .await?;
        let applied: i64 = sqlx::query_scalar("SELECT count(*) FROM migrations").fetch_one(tx.db()).await?;
        if applied > MIGRATIONS.len() as i64 {
            return Err(Error::TooNew(applied));
        }
        for (version, sql) in (1_i64..).zip(MIGRATIONS).filter(|(version, _)| *version > applied) {
            sqlx::raw_sql(AssertSqlSafe(dialect(sql))).execute(tx.db()).await?;
            sqlx::query("INSERT INTO migrations VALUES ($1)").bind(version).execute(tx.db()).await?;
        }
        tx.commit().await
    }

    /// Leaves everything in the one database file.
    pub async fn close(self) -> Result<()> {
        self.readers.close().await;
        sqlx::query("PRAGMA wal_checkpoint(TRUNCATE)").execute(&self.writer).await?;
        self.writer.close().await;
        Ok(())
    }

    /// Subscribe first and read afterwards, and no change is missed.
    pub fn subscribe(&self, topics: impl IntoIterator<Item = Topic>) -> Subscription {
        self.wakeups.subscribe(topics.into_iter().collect())
    }

    async fn begin(&self) -> Result<Tx> {
        Ok(Tx { transaction: self.writer.begin().await?, wakeups: self.wakeups.clone(), topics: Vec::new() })
    }
}

/// A write transaction, and whom to wake once it has committed.
struct Tx {
    transaction: Transaction<'static, Any>,
    wakeups: Arc<Wakeups>,
    topics: Vec<Topic>,
}

impl Tx {
    fn db(&mut self) -> &mut AnyConnection {
        &mut self.transaction
    }

    fn wake(&mut self, topic: Topic) {
        self.topics.push(topic);
    }

    async fn next(&mut self, counter: &str) -> Result<i64> {
        let sql = "UPDATE counters SET value = value + 1 WHERE name = $1 RETURNING value";
        Ok(sqlx::query_scalar(sql).bind(counter).fetch_one(self.db()).await?)
    }

    /// Runs apart from the caller, whose client may hang up between the commit and the wake-up.
    async fn commit(self) -> Result<()> {
        let Self { transaction, wakeups, topics } = self;
        let finish = tokio::spawn(async move { transaction.commit().await.map(|()| wakeups.wake(topics)) });
        Ok(finish.await.map_err(|_| sqlx::Error::WorkerCrashed)??)
    }
}

fn message<M: Message + Default>(row: &AnyRow, column: &str) -> Result<Option<M>> {
    let bytes: Option<Vec<u8>> = row.try_get(column)?;
    Ok(bytes
        .map(|bytes| M::decode(&*bytes))
        .transpose()
        .map_err(|error| sqlx::Error::Decode(error.into()))?)
}

fn from_json<T: serde::de::DeserializeOwned>(row: &AnyRow, column: &str) -> Result<T> {
    Ok(serde_json::from_str(&row.try_get::<String, _>(column)?)
        .map_err(|error| sqlx::Error::Decode(error.into()))?)
}

fn to_json(value: &impl serde::Serialize) -> Result<String> {
    Ok(serde_json::to_string(value).map_err(|error| sqlx::Error::Encode(error.into()))?)
}
