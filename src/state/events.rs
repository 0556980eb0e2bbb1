//! What the node has reported unasked, until the controller has stored it.

use prost::Message;
use rusqlite::params;

use super::{Error, State};
use crate::protocol::wire::Signed;

impl State {
    pub fn add_event(&self, event_id: &str, event: &Signed) -> Result<(), Error> {
        self.db.execute(
            "INSERT INTO events (event_id, event) VALUES (?, ?)",
            params![event_id, event.encode_to_vec()],
        )?;
        Ok(())
    }

    /// Oldest first.
    pub fn unacknowledged_events(&self) -> Result<Vec<Signed>, Error> {
        let mut query = self.db.prepare("SELECT event FROM events ORDER BY seq")?;
        let rows = query.query_map([], |row| row.get::<_, Vec<u8>>(0))?;
        rows.map(|bytes| Ok(Signed::decode(&*bytes?)?)).collect()
    }

    pub fn count_events(&self) -> Result<u32, Error> {
        Ok(self.db.query_row("SELECT count(*) FROM events", [], |row| row.get(0))?)
    }

    pub fn forget_event(&self, event_id: &str) -> Result<(), Error> {
        self.db.execute("DELETE FROM events WHERE event_id = ?", [event_id])?;
        Ok(())
    }
}
