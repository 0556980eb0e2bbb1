//! Secrets that only one node can read: HPKE (RFC 9180) with X25519, HKDF-SHA256 and ChaCha20-Poly1305.

use base64::prelude::*;
use tokio_rustls::rustls::crypto::aws_lc_rs::hpke::DH_KEM_X25519_HKDF_SHA256_CHACHA20_POLY1305 as SUITE;
use tokio_rustls::rustls::crypto::hpke::{EncapsulatedSecret, Hpke, HpkePrivateKey, HpkePublicKey};

use super::PublicKey;

const ENCAPSULATED_BYTES: usize = 32;

/// What a secret is sealed for. Lifted into a task with any other of these, it does not open.
pub struct Binding<'a> {
    pub node_id: &'a str,
    pub signer: PublicKey,
    pub task_type: &'a str,
}

impl Binding<'_> {
    fn info(&self) -> Vec<u8> {
        let parts: [&[u8]; 4] =
            [b"gpuaas.v1.Secret", self.node_id.as_bytes(), self.task_type.as_bytes(), self.signer.as_bytes()];
        parts.join(&0)
    }
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error("the node's sealing key is not usable")]
    BadKey,
    #[error("the secret is damaged, or was sealed for another node, signer or task type")]
    Unreadable,
}

/// A public key and its private key.
pub fn generate_keys() -> Result<(Vec<u8>, Vec<u8>), Error> {
    let (public, private) = SUITE.generate_key_pair().map_err(|_| Error::BadKey)?;
    Ok((public.0, private.secret_bytes().to_vec()))
}

pub fn seal(public_key: &[u8], binding: &Binding, secret: &str) -> Result<String, Error> {
    let key = HpkePublicKey(public_key.to_vec());
    let (encapsulated, ciphertext) =
        SUITE.seal(&binding.info(), &[], secret.as_bytes(), &key).map_err(|_| Error::BadKey)?;
    Ok(BASE64_STANDARD.encode([encapsulated.0, ciphertext].concat()))
}

pub fn open(private_key: &[u8], binding: &Binding, sealed: &str) -> Result<String, Error> {
    let open = || {
        let bytes = BASE64_STANDARD.decode(sealed).ok()?;
        let (encapsulated, ciphertext) = bytes.split_at_checked(ENCAPSULATED_BYTES)?;
        let (encapsulated, key) =
            (EncapsulatedSecret(encapsulated.to_vec()), HpkePrivateKey::from(private_key.to_vec()));
        String::from_utf8(SUITE.open(&encapsulated, &binding.info(), &[], ciphertext, &key).ok()?).ok()
    };
    open().ok_or(Error::Unreadable)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::SigningKey;

    #[test]
    fn a_secret_opens_only_for_its_node_signer_and_task_type() {
        let binding = |node_id, seed, task_type| Binding {
            node_id,
            signer: SigningKey::from_seed(&[seed; 32]).public_key(),
            task_type,
        };
        let (public, private) = generate_keys().unwrap();
        let sealed = seal(&public, &binding("a", 1, "t"), " hunter2\n").unwrap();

        assert_eq!(open(&private, &binding("a", 1, "t"), &sealed).unwrap(), " hunter2\n");
        for other in [binding("b", 1, "t"), binding("a", 2, "t"), binding("a", 1, "u")] {
            assert_eq!(open(&private, &other, &sealed), Err(Error::Unreadable));
        }
        assert_eq!(open(&generate_keys().unwrap().1, &binding("a", 1, "t"), &sealed), Err(Error::Unreadable));
        assert_eq!(open(&private, &binding("a", 1, "t"), "AAAA"), Err(Error::Unreadable));
    }
}
