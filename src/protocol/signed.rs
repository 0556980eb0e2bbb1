//! Signing and checking messages.

use prost::Message;
use prost::encoding::{DecodeContext, decode_key, skip_field};
use sha2::{Digest as _, Sha256};

use super::wire::{self, Signed};
use super::{Code, Failure, PublicKey, SigningKey, fail};

pub type Digest = [u8; 32];

pub fn sha256(bytes: &[u8]) -> Digest {
    Sha256::digest(bytes).into()
}

/// A message that travels signed. Its name is signed with it, so one kind cannot pass for another.
pub trait Signable: Message + Default {
    const NAME: &str;
}

macro_rules! signable {
    ($($message:ident),+) => {
        $(impl Signable for wire::$message {
            const NAME: &str = concat!("gpuaas.v1.", stringify!($message));
        })+
    };
}
signable!(Task, Cancel, TaskResult, NodeIdentity, NodeEvent, CertificateRequest);

fn signed_bytes<M: Signable>(payload: &[u8]) -> Vec<u8> {
    [M::NAME.as_bytes(), &[0], payload].concat()
}

impl SigningKey {
    pub fn sign<M: Signable>(&self, message: &M) -> Signed {
        self.sign_payload::<M>(message.encode_to_vec())
    }

    pub fn sign_payload<M: Signable>(&self, payload: Vec<u8>) -> Signed {
        let signature = self.sign_bytes(&signed_bytes::<M>(&payload));
        Signed { payload, public_key: self.public_key().as_bytes().to_vec(), signature }
    }
}

impl Signed {
    /// Checks the signature. Whether the signer is to be believed is the caller's question.
    pub fn open<M: Signable>(&self) -> Result<(M, PublicKey), Failure> {
        let signer = PublicKey::from_bytes(&self.public_key)
            .filter(|signer| signer.has_signed(&signed_bytes::<M>(&self.payload), &self.signature))
            .ok_or_else(|| Code::BadSignature.with("the signature does not match the payload"))?;
        Ok((self.peek()?, signer))
    }

    /// Decodes with no check, for routing and for what was checked before it was stored.
    pub fn peek<M: Signable>(&self) -> Result<M, Failure> {
        M::decode(&self.payload[..])
            .map_err(|error| Code::InvalidTask.with(format!("the payload is not a {}: {error}", M::NAME)))
    }

    pub fn digest(&self) -> Digest {
        sha256(&self.payload)
    }

    /// Decoding drops unknown fields, and one of them might be a condition that the signer relies on.
    pub fn refuse_unknown_task_fields(&self) -> Result<(), Failure> {
        const LAST_FIELD: u32 = 10;
        let mut rest = &self.payload[..];
        while !rest.is_empty() {
            let field = decode_key(&mut rest).and_then(|(number, wire_type)| {
                skip_field(wire_type, number, &mut rest, DecodeContext::default()).map(|()| number)
            });
            match field {
                Ok(..=LAST_FIELD) => {}
                Ok(number) => {
                    fail!(InvalidTask, "the task has field {number}, which this agent does not know")
                }
                Err(error) => fail!(InvalidTask, "the payload is malformed: {error}"),
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flip_of_any_bit_is_noticed() {
        let task = wire::Task { task_type: "node.inventory".into(), ..Default::default() };
        let signed = SigningKey::from_seed(&[1; 32]).sign(&task);
        assert_eq!(signed.open::<wire::Task>().unwrap().0, task);

        let parts: [fn(&mut Signed) -> &mut Vec<u8>; 3] =
            [|s| &mut s.payload, |s| &mut s.public_key, |s| &mut s.signature];
        for part in parts {
            for bit in 0..part(&mut signed.clone()).len() * 8 {
                let mut altered = signed.clone();
                part(&mut altered)[bit / 8] ^= 1 << (bit % 8);
                assert_eq!(altered.open::<wire::Task>().unwrap_err().code, Code::BadSignature);
            }
        }
    }

    #[test]
    fn one_kind_cannot_pass_for_another() {
        let signed = SigningKey::from_seed(&[1; 32]).sign(&wire::Cancel::default());
        assert_eq!(signed.open::<wire::Task>().unwrap_err().code, Code::BadSignature);
    }
}
