//! Ed25519 keys: operators' signing keys and nodes' identity keys.

use std::fmt;
use std::str::FromStr;

use base64::prelude::*;
use ed25519_dalek::{Signature, Signer, VerifyingKey};
use serde::{Deserialize, Serialize};
use ssh_key::public::{Ed25519PublicKey, KeyData};
use uuid::Uuid;

use super::sha256;
use crate::base::text;

pub fn random_bytes() -> [u8; 32] {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes).expect("the kernel always has random bytes");
    bytes
}

#[derive(Clone)]
pub struct SigningKey(ed25519_dalek::SigningKey);

impl SigningKey {
    pub fn from_seed(seed: &[u8; 32]) -> Self {
        Self(ed25519_dalek::SigningKey::from_bytes(seed))
    }

    pub fn public_key(&self) -> PublicKey {
        PublicKey(self.0.verifying_key().to_bytes())
    }

    pub(super) fn sign_bytes(&self, message: &[u8]) -> Vec<u8> {
        self.0.sign(message).to_bytes().to_vec()
    }
}

/// Written as OpenSSH writes it. Also read from 64 hex digits or from base64.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct PublicKey([u8; 32]);

impl PublicKey {
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        bytes.try_into().ok().map(Self)
    }

    pub fn as_bytes(&self) -> &[u8; 32] {
        &self.0
    }

    /// As `ssh-keygen -l` prints it.
    pub fn fingerprint(&self) -> String {
        self.openssh().fingerprint(ssh_key::HashAlg::Sha256).to_string()
    }

    /// The id of the node with this identity key. Pinning the key therefore pins the id.
    pub fn node_id(&self) -> String {
        let mut bytes = [0; 16];
        bytes.copy_from_slice(&sha256(&self.0)[..16]);
        Uuid::new_v8(bytes).to_string()
    }

    pub(super) fn has_signed(&self, message: &[u8], signature: &[u8]) -> bool {
        let check =
            || VerifyingKey::from_bytes(&self.0)?.verify_strict(message, &Signature::from_slice(signature)?);
        check().is_ok()
    }

    fn openssh(&self) -> ssh_key::PublicKey {
        KeyData::Ed25519(Ed25519PublicKey(self.0)).into()
    }

    /// Reads a key, and returns the words that follow it.
    pub(super) fn parse_with_comment(line: &str) -> Result<(Self, String), String> {
        if line.contains("PRIVATE KEY") {
            return Err("this is a private key; give the public one, from the .pub file".into());
        }
        let mut words = text::trim(line).split_whitespace();
        let bytes = match words.next().unwrap_or_default() {
            "ssh-ed25519" => {
                (BASE64_STANDARD.decode(words.next().unwrap_or_default()).ok()).and_then(|blob| {
                    Some(ssh_key::PublicKey::from_bytes(&blob).ok()?.key_data().ed25519()?.0.to_vec())
                })
            }
            other if ssh_key::Algorithm::new(other).is_ok() => {
                return Err(format!("a signing key must be Ed25519, and this one is {other}"));
            }
            bare => hex::decode(bare).ok().or_else(|| BASE64_STANDARD.decode(bare).ok()),
        };
        let usable = |key: &Self| VerifyingKey::from_bytes(&key.0).is_ok_and(|key| !key.is_weak());
        let key = bytes.and_then(|bytes| Self::from_bytes(&bytes)).filter(usable);
        let key =
            key.ok_or("expected an Ed25519 public key: `ssh-ed25519 AAAA…`, or 32 bytes in hex or base64")?;
        Ok((key, words.collect::<Vec<_>>().join(" ")))
    }
}

impl FromStr for PublicKey {
    type Err = String;

    fn from_str(line: &str) -> Result<Self, String> {
        Self::parse_with_comment(line).map(|(key, _)| key)
    }
}

impl fmt::Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.openssh().to_openssh().map_err(|_| fmt::Error)?.trim_end())
    }
}

impl TryFrom<String> for PublicKey {
    type Error = String;

    fn try_from(line: String) -> Result<Self, String> {
        line.parse()
    }
}

impl From<PublicKey> for String {
    fn from(key: PublicKey) -> Self {
        key.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_spelling_gives_the_same_key() {
        let key = SigningKey::from_seed(&[7; 32]).public_key();
        for text in [
            format!(" {key} ana@laptop\r\n"),
            hex::encode(key.0),
            hex::encode_upper(key.0),
            BASE64_STANDARD.encode(key.0),
        ] {
            assert_eq!(text.parse(), Ok(key), "{text}");
        }
    }

    #[test]
    fn what_cannot_sign_is_named() {
        let refusal = |text: &str| text.parse::<PublicKey>().unwrap_err();
        assert!(refusal("ssh-rsa AAAA").contains("this one is ssh-rsa"));
        assert!(refusal("-----BEGIN OPENSSH PRIVATE KEY-----").contains("private key"));
        assert!(refusal(&"00".repeat(32)).contains("expected an Ed25519"));
    }
}
