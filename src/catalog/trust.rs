//! Changing whose tasks a node runs.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::values::{Line, schema};
use super::{Effect, Precedence, Resource, Task};
use crate::protocol::{Keyring, PublicKey, TaskPattern, TrustedKey};

schema!(PublicKey, { "type": "string", "format": "ed25519-public-key" });
schema!(TaskPattern, { "type": "string", "format": "task-pattern" });

pub const KEYRING: &str = "the keyring";

/// Adds keys to the node's keyring and removes keys from it.
///
/// Only an unrestricted key may send this, and the last unrestricted key is never removed. A removed key's
/// tasks that have not started are rejected.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TrustUpdate {
    /// Keys to trust. One that is already there takes the new name and patterns.
    #[serde(default)]
    pub add: Vec<NewKey>,
    /// Keys to stop trusting, each given by its key, fingerprint or name.
    #[serde(default)]
    pub remove: Vec<Line<1024>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewKey {
    /// `ssh-ed25519 AAAA…`, or the 32 bytes in hex or base64.
    pub key: PublicKey,
    /// Whose key it is.
    pub name: Option<Line<128>>,
    /// The task types that it may send, such as `workload.*`. Without this it is unrestricted.
    pub patterns: Option<Vec<TaskPattern>>,
}

#[derive(Serialize, JsonSchema)]
pub struct UpdatedTrust {
    /// The keyring as it is now stored.
    pub keyring: Vec<KeyringEntry>,
}

#[derive(Serialize, JsonSchema)]
pub struct KeyringEntry {
    pub key: PublicKey,
    pub fingerprint: String,
    pub name: String,
    /// Empty for an unrestricted key.
    pub patterns: Vec<TaskPattern>,
}

impl KeyringEntry {
    pub fn list(keyring: &Keyring) -> Vec<Self> {
        let entry =
            |TrustedKey { key, name, patterns }| Self { key, fingerprint: key.fingerprint(), name, patterns };
        keyring.keys().iter().cloned().map(entry).collect()
    }
}

impl Task for TrustUpdate {
    const TYPE: &str = "node.trust_update";
    const CHANGES_TRUST: bool = true;
    type Output = UpdatedTrust;

    fn validate(&self) -> Result<(), String> {
        if self.add.is_empty() && self.remove.is_empty() {
            return Err("add: give this or remove".into());
        }
        match self.add.iter().position(|key| key.patterns.as_ref().is_some_and(Vec::is_empty)) {
            Some(index) => {
                Err(format!("add[{index}].patterns: it is empty; leave it out for an unrestricted key"))
            }
            None => Ok(()),
        }
    }

    fn effect(&self) -> Effect {
        if self.remove.is_empty() { Effect::Changes } else { Effect::RemovesAccess }
    }

    fn destructive(&self) -> bool {
        !self.remove.is_empty()
    }

    fn resources(&self) -> Vec<Resource> {
        vec![Resource::every("keyring")]
    }

    fn precedence(&self) -> Precedence {
        Precedence::of(KEYRING.into())
    }
}
