//! The wire: generated types, signing, sealing, certificates and limits.

pub mod certificate;
pub mod dial;
mod failure;
mod keyring;
mod keys;
pub mod limits;
pub mod names;
pub mod profile;
pub mod sealing;
mod signed;

pub(crate) use failure::fail;
pub use failure::{Because, Code, Failure};
pub use keyring::{Keyring, TaskPattern, TrustedKey};
pub use keys::{PublicKey, SigningKey, random_bytes};
pub use signed::{Digest, sha256};

/// Generated from `proto/gpuaas/v1`.
#[allow(clippy::all)]
pub mod wire {
    tonic::include_proto!("gpuaas.v1");

    pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("descriptors");
}
