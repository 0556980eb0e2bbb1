//! Enrollment tokens, and spending one.

use prost::Message;
use sqlx::Row;
use sqlx::any::AnyRow;

use super::events::Kind;
use super::{Error, Result, Store, from_json, nodes, to_json};
use crate::base::time::Micros;
use crate::protocol::sha256;
use crate::protocol::wire::{Signed, Token};

pub struct Applicant {
    pub node_id: String,
    pub name: String,
    pub identity: Signed,
}

fn token(row: &AnyRow) -> Result<Token> {
    Ok(Token {
        token_id: row.try_get("token_id")?,
        uses_left: row.try_get::<i64, _>("uses_left")?.try_into().unwrap_or(0),
        expires_at_us: row.try_get("expires_at")?,
        labels: from_json(row, "labels")?,
        replace: row.try_get("replaces")?,
        created_by: row.try_get("created_by")?,
    })
}

impl Store {
    pub async fn add_token(&self, token: &Token, secret: &[u8; 32]) -> Result<()> {
        let mut tx = self.begin().await?;
        if !token.replace.is_empty() {
            nodes::require_named(tx.db(), &token.replace).await?;
        }
        sqlx::query(
            "INSERT INTO tokens (token_id, hash, uses_left, expires_at, labels, replaces, created_by)
             VALUES ($1, $2, $3, $4, $5, $6, $7)",
        )
        .bind(&token.token_id)
        .bind(sha256(secret).to_vec())
        .bind(i64::from(token.uses_left))
        .bind(token.expires_at_us)
        .bind(to_json(&token.labels)?)
        .bind(&token.replace)
        .bind(&token.created_by)
        .execute(tx.db())
        .await?;
        tx.commit().await
    }

    pub async fn usable_tokens(&self) -> Result<Vec<Token>> {
        let query =
            sqlx::query("SELECT * FROM tokens WHERE uses_left > 0 AND expires_at > $1 ORDER BY expires_at");
        query.bind(Micros::now().0).fetch_all(&self.readers).await?.iter().map(token).collect()
    }

    pub async fn revoke_token(&self, token_id: &str) -> Result<Token> {
        let query =
            sqlx::query("UPDATE tokens SET uses_left = 0 WHERE token_id = $1 RETURNING *").bind(token_id);
        let mut tx = self.begin().await?;
        let row = query.fetch_optional(tx.db()).await?;
        tx.commit().await?;
        token(&row.ok_or_else(|| Error::NotFound("there is no token with that id".into()))?)
    }

    pub async fn enroll(&self, secret: &[u8; 32], applicant: Applicant) -> Result<()> {
        let Applicant { node_id, name, identity } = applicant;
        let refused = |message: &str| Err(Error::Refused(message.into()));
        // A stranger's guess is turned away without troubling the writer.
        let query = sqlx::query("SELECT * FROM tokens WHERE hash = $1").bind(sha256(secret).to_vec());
        let Some(token) = query.fetch_optional(&self.readers).await?.as_ref().map(token).transpose()? else {
            return refused("the token is not known");
        };

        let mut tx = self.begin().await?;
        let known = sqlx::query_as("SELECT standing, name FROM nodes WHERE node_id = $1").bind(&node_id);
        match known.fetch_optional(tx.db()).await? {
            None::<(String, String)> => {}
            Some((standing, _)) if standing != "member" => {
                return refused("this identity was revoked; enroll with --new-identity");
            }
            // The reply to an earlier attempt was lost. The identity key alone could renew, so the token may be spent.
            Some((_, enrolled_as)) if enrolled_as == name => return Ok(()),
            Some((_, enrolled_as)) => {
                return Err(Error::Taken(format!("this host is already enrolled, as {enrolled_as}")));
            }
        }
        if Micros(token.expires_at_us) <= Micros::now() {
            return refused(&format!("the token expired at {}", Micros(token.expires_at_us)));
        }
        let spend =
            sqlx::query("UPDATE tokens SET uses_left = uses_left - 1 WHERE token_id = $1 AND uses_left > 0");
        if spend.bind(&token.token_id).execute(tx.db()).await?.rows_affected() == 0 {
            return refused("the token is spent or revoked");
        }
        if !token.replace.is_empty() && token.replace != name {
            return refused(&format!("the token is for replacing {}, not for {name}", token.replace));
        }
        let mut labels = token.labels;
        match nodes::named(tx.db(), &name).await? {
            None => {}
            Some(former) if token.replace == name => {
                tx.bar_node(&former, true, &token.created_by).await?;
                labels = former.labels.into_iter().chain(labels).collect();
            }
            Some(_) => {
                return Err(Error::Taken(format!(
                    "the name {name} is in use; a re-imaged host needs a token made with --replace {name}"
                )));
            }
        }
        sqlx::query(
            "INSERT INTO nodes (node_id, name, identity, labels, token_id, standing, enrolled_at)
             VALUES ($1, $2, $3, $4, $5, 'member', $6)",
        )
        .bind(&node_id)
        .bind(&name)
        .bind(identity.encode_to_vec())
        .bind(to_json(&labels)?)
        .bind(&token.token_id)
        .bind(Micros::now().0)
        .execute(tx.db())
        .await?;
        tx.add_event(Kind::NodeEnrolled, &node_id, &token.created_by).await?;
        tx.commit().await
    }
}
