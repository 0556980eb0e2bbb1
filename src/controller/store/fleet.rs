//! The certificate authority and the operators.

use std::fmt;

use sqlx::Row;

use super::{Result, Store, from_json, to_json};
use crate::protocol::certificate::Credential;
use crate::protocol::random_bytes;

pub struct Fleet {
    pub authority: Credential,
    /// The names in the controller's certificate.
    pub hosts: Vec<String>,
}

/// Each may do all that the ones before it may.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Role {
    Viewer,
    Operator,
    Admin,
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Viewer => "viewer",
            Self::Operator => "operator",
            Self::Admin => "admin",
        })
    }
}

impl Store {
    pub async fn found_fleet(&self, fleet: &Fleet, first_operator: &str, role: Role) -> Result<()> {
        let mut tx = self.begin().await?;
        sqlx::query(
            "INSERT INTO fleet (ca_certificate, ca_private_key, hosts, feed_id) VALUES ($1, $2, $3, $4)",
        )
        .bind(&fleet.authority.certificate)
        .bind(&fleet.authority.private_key)
        .bind(to_json(&fleet.hosts)?)
        .bind(hex::encode(&random_bytes()[..4]))
        .execute(tx.db())
        .await?;
        let operator = sqlx::query("INSERT INTO operators (name, role) VALUES ($1, $2)");
        operator.bind(first_operator).bind(role.to_string()).execute(tx.db()).await?;
        tx.commit().await
    }

    pub async fn fleet(&self) -> Result<Fleet> {
        let row = sqlx::query("SELECT * FROM fleet").fetch_one(&self.readers).await?;
        let authority = Credential {
            certificate: row.try_get("ca_certificate")?,
            private_key: row.try_get("ca_private_key")?,
        };
        Ok(Fleet { authority, hosts: from_json(&row, "hosts")? })
    }

    pub async fn role_of(&self, operator: &str) -> Result<Option<Role>> {
        let query = sqlx::query_scalar("SELECT role FROM operators WHERE name = $1").bind(operator);
        let stored: Option<String> = query.fetch_optional(&self.readers).await?;
        Ok([Role::Viewer, Role::Operator, Role::Admin]
            .into_iter()
            .find(|role| Some(role.to_string()) == stored))
    }
}
