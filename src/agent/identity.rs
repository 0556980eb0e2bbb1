//! The node's keys, and its place in a fleet. Each is one file, replaced whole.

use std::path::Path;

use anyhow::Context;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::base::file;
use crate::protocol::certificate::Credential;
use crate::protocol::dial::Address;
use crate::protocol::{Digest, SigningKey, random_bytes, sealing};

/// A JSON file in the state folder.
pub trait Stored: Serialize + DeserializeOwned {
    const FILE: &str;

    fn load(folder: &Path) -> anyhow::Result<Option<Self>> {
        let path = folder.join(Self::FILE);
        let read = || {
            anyhow::Ok(
                file::if_exists(std::fs::read(&path))?
                    .map(|json| serde_json::from_slice(&json))
                    .transpose()?,
            )
        };
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    fn save(&self, folder: &Path) -> anyhow::Result<()> {
        let path = folder.join(Self::FILE);
        file::replace(&path, serde_json::to_vec_pretty(self)?, file::PRIVATE)
            .with_context(|| format!("cannot write {}", path.display()))
    }
}

/// Made once, before the first attempt to enroll. The private keys never leave the node.
#[derive(Serialize, Deserialize)]
pub struct Identity {
    #[serde(with = "hex")]
    signing_seed: [u8; 32],
    #[serde(with = "hex")]
    pub sealing_public_key: Vec<u8>,
    #[serde(with = "hex")]
    pub sealing_private_key: Vec<u8>,
}

impl Stored for Identity {
    const FILE: &str = "identity.json";
}

impl Identity {
    pub fn generate() -> Result<Self, sealing::Error> {
        let (sealing_public_key, sealing_private_key) = sealing::generate_keys()?;
        Ok(Self { signing_seed: random_bytes(), sealing_public_key, sealing_private_key })
    }

    pub fn signing_key(&self) -> SigningKey {
        SigningKey::from_seed(&self.signing_seed)
    }
}

/// Written last, so a node that has this file has everything.
#[derive(Clone, Serialize, Deserialize)]
pub struct Enrollment {
    pub node_name: String,
    pub controller: Address,
    #[serde(with = "hex")]
    pub ca_sha256: Digest,
    pub credential: Credential,
}

impl Stored for Enrollment {
    const FILE: &str = "enrollment.json";
}
