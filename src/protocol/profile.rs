//! An operator's CLI config: the controller writes it, and the client reads it.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::certificate::Credential;
use super::dial::Address;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Profile {
    pub controller: Address,
    /// Relative paths start from the config's folder.
    #[serde(default = "signing_key")]
    pub signing_key: PathBuf,
    #[serde(default = "known_nodes")]
    pub known_nodes: PathBuf,
    pub ca_certificate: String,
    pub certificate: String,
    pub private_key: String,
}

pub fn signing_key() -> PathBuf {
    "signing_key".into()
}

fn known_nodes() -> PathBuf {
    "known_nodes".into()
}

impl Profile {
    pub fn new(
        controller: Address,
        ca_certificate: String,
        Credential { certificate, private_key }: Credential,
    ) -> Self {
        Self {
            controller,
            signing_key: signing_key(),
            known_nodes: known_nodes(),
            ca_certificate,
            certificate,
            private_key,
        }
    }

    pub fn default_path() -> PathBuf {
        let xdg = std::env::var_os("XDG_CONFIG_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
        xdg.unwrap_or_else(|| std::env::home_dir().unwrap_or_default().join(".config"))
            .join("gpuaas/config.toml")
    }

    pub fn credential(&self) -> Credential {
        Credential { certificate: self.certificate.clone(), private_key: self.private_key.clone() }
    }
}
