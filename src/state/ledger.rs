//! What the agent has made, and how recent the last change to each object was.

use rusqlite::{OptionalExtension, params};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Error, State};
use crate::base::time::Micros;
use crate::catalog::Precedence;
use crate::catalog::values::AllocationId;
use crate::protocol::{Failure, fail};

/// One kind of ledger entry, stored as JSON. A later release may only add fields that have defaults.
pub trait Record: Serialize + DeserializeOwned {
    const KIND: &str;

    /// Empty for a kind of which a node has one.
    fn name(&self) -> String {
        String::new()
    }

    fn allocation(&self) -> Option<AllocationId> {
        None
    }
}

/// A ledger entry of any kind.
#[derive(Debug, Serialize)]
pub struct Holding {
    pub kind: String,
    pub name: String,
    pub allocation_id: Option<String>,
}

impl State {
    pub fn get<R: Record>(&self, name: &str) -> Result<Option<R>, Error> {
        let sql = "SELECT data FROM records WHERE kind = ? AND name = ?";
        let data: Option<String> = self.db.query_row(sql, [R::KIND, name], |row| row.get(0)).optional()?;
        Ok(data.map(|data| serde_json::from_str(&data)).transpose()?)
    }

    pub fn all<R: Record>(&self) -> Result<Vec<R>, Error> {
        let mut query = self.db.prepare("SELECT data FROM records WHERE kind = ? ORDER BY name")?;
        let rows = query.query_map([R::KIND], |row| row.get::<_, String>(0))?;
        rows.map(|data| Ok(serde_json::from_str(&data?)?)).collect()
    }

    pub fn put<R: Record>(&self, record: &R) -> Result<(), Error> {
        let allocation = record.allocation().map(|id| id.to_string());
        self.db.execute(
            "INSERT OR REPLACE INTO records (kind, name, allocation_id, data) VALUES (?, ?, ?, ?)",
            params![R::KIND, record.name(), allocation, serde_json::to_string(record)?],
        )?;
        Ok(())
    }

    pub fn forget<R: Record>(&self, name: &str) -> Result<(), Error> {
        self.db.execute("DELETE FROM records WHERE kind = ? AND name = ?", [R::KIND, name])?;
        Ok(())
    }

    /// The entries of these kinds.
    pub fn holdings(&self, kinds: &[&str]) -> Result<Vec<Holding>, Error> {
        let mut query =
            self.db.prepare("SELECT kind, name, allocation_id FROM records ORDER BY kind, name")?;
        let rows = query.query_map([], |row| {
            Ok(Holding { kind: row.get(0)?, name: row.get(1)?, allocation_id: row.get(2)? })
        })?;
        let mut holdings = rows.collect::<Result<Vec<_>, _>>()?;
        holdings.retain(|holding| kinds.contains(&holding.kind.as_str()));
        Ok(holdings)
    }

    pub fn check_precedence(&self, precedence: &Precedence, issued: Micros) -> Result<(), Failure> {
        for object in &precedence.yields_to {
            let sql = "SELECT issued_at FROM marks WHERE object = ? AND issued_at > ?";
            let newer = self.db.query_row(sql, params![object, issued.0], |row| row.get(0).map(Micros));
            if let Some(newer) = newer.optional().map_err(Error::from)? {
                fail!(
                    Superseded,
                    "this task was issued at {issued}, before the last change to {object}, issued at {newer}"
                );
            }
        }
        Ok(())
    }

    /// Marks outlive their objects, so that an old grant cannot bring back what was removed.
    pub fn mark(&self, precedence: &Precedence, issued: Micros) -> Result<(), Error> {
        for object in &precedence.marks {
            self.db.execute(
                "INSERT INTO marks VALUES (?1, ?2) ON CONFLICT DO UPDATE SET issued_at = max(issued_at, ?2)",
                params![object, issued.0],
            )?;
        }
        Ok(())
    }
}
