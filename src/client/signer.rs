//! The operator's signing key, kept as an OpenSSH private key.

use std::path::Path;

use ssh_key::private::Ed25519Keypair;
use ssh_key::{LineEnding, PrivateKey};

use super::{Error, Result};
use crate::base::{file, text};
use crate::protocol::{PublicKey, SigningKey, TrustedKey, random_bytes};

pub struct KeyFile(PrivateKey);

fn unusable(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::Usage(format!("cannot use the signing key {}: {cause}", path.display()))
}

impl KeyFile {
    pub fn create(path: &Path, name: &str) -> Result<Self> {
        let key = PrivateKey::new(Ed25519Keypair::from_seed(&random_bytes()).into(), name)
            .map_err(|error| unusable(path, error))?;
        let pem = key.to_openssh(LineEnding::LF).map_err(|error| unusable(path, error))?;
        file::create_private_folder(file::folder_of(path))
            .and_then(|()| file::replace(path, pem.as_bytes(), file::PRIVATE))
            .map_err(|error| unusable(path, error))?;
        Ok(Self(key))
    }

    pub fn read(path: &Path) -> Result<Self> {
        let content = file::if_exists(text::read_file(path)).map_err(|error| unusable(path, error))?;
        let content =
            content.ok_or_else(|| unusable(path, "there is no such file; `gpuaas keygen` makes one"))?;
        let pem =
            content.lines().map(text::trim).filter(|line| !line.is_empty()).collect::<Vec<_>>().join("\n");
        if pem.parse::<PublicKey>().is_ok() {
            return Err(unusable(path, "this is a public key, and signing takes the private one"));
        }
        let key = PrivateKey::from_openssh(pem)
            .map_err(|error| unusable(path, format!("it is not an OpenSSH private key ({error})")))?;
        match key.algorithm() {
            ssh_key::Algorithm::Ed25519 => Ok(Self(key)),
            other => Err(unusable(path, format!("it must be Ed25519, and is {other}"))),
        }
    }

    /// As an unrestricted keyring entry. This needs no passphrase.
    pub fn public(&self) -> Result<TrustedKey> {
        let key = self.0.public_key().key_data().ed25519().and_then(|key| PublicKey::from_bytes(&key.0));
        let name = self
            .0
            .comment()
            .as_str_lossy()
            .replace(|c: char| !c.is_alphanumeric() && !"@._-".contains(c), "-");
        Ok(TrustedKey {
            key: key.ok_or_else(|| Error::Usage("the signing key is not Ed25519".into()))?,
            name,
            patterns: Vec::new(),
        })
    }

    pub fn unlock(self, passphrase: impl FnOnce() -> Result<String>) -> Result<SigningKey> {
        let wrong = || Error::Usage("the passphrase does not open the signing key".into());
        let key =
            if self.0.is_encrypted() { self.0.decrypt(passphrase()?).map_err(|_| wrong())? } else { self.0 };
        Ok(SigningKey::from_seed(&key.key_data().ed25519().ok_or_else(wrong)?.private.to_bytes()))
    }
}
