//! Joining a fleet.

use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};

use super::identity::{Enrollment, Identity, Stored};
use super::service;
use super::settings::{self, Settings};
use crate::base::file;
use crate::host::machine;
use crate::protocol::certificate::TlsKey;
use crate::protocol::wire::enrollment_client::EnrollmentClient;
use crate::protocol::wire::{CertificateRequest, EnrollRequest, NodeIdentity};
use crate::protocol::{Digest, Keyring, dial, names};
use crate::state::State;

pub const CALL_TIMEOUT: Duration = Duration::from_secs(30);

/// The controller gave no verdict, so trying again may help.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct NoAnswer(String);

pub async fn command(settings: &Settings, new_identity: bool) -> anyhow::Result<()> {
    let folder = &settings.state_dir;
    file::create_private_folder(folder).with_context(|| format!("cannot create {}", folder.display()))?;
    let _agent_is_stopped = match Enrollment::load(folder)? {
        Some(_) if new_identity => {
            Invitation::from_settings(settings)?;
            let lock =
                service::lock(folder).await.context("stop the agent before giving it a new identity")?;
            file::remove(&folder.join(Enrollment::FILE))?;
            file::remove(&folder.join(Identity::FILE))?;
            Some(lock)
        }
        Some(Enrollment { node_name, controller, ca_sha256, .. }) => {
            let same = settings.ca_sha256.is_none_or(|asked| asked == ca_sha256)
                && settings.node_name.as_ref().is_none_or(|asked| *asked == node_name);
            ensure!(
                same,
                "this host is {node_name} at {controller}; to join anew, stop the agent and add --new-identity"
            );
            println!(
                "Already enrolled as {node_name}. If that node was removed, stop the agent and add --new-identity."
            );
            return Ok(());
        }
        None => None,
    };
    let Enrollment { node_name, controller, .. } = enroll(settings).await?;
    let identity = Identity::load(folder)?.context("the identity file has gone")?;
    println!(
        "Enrolled as {node_name} at {controller}, with identity {}.",
        identity.signing_key().public_key().fingerprint()
    );
    Ok(())
}

/// The settings that enrolling needs, all present and well formed.
struct Invitation<'a> {
    controller: dial::Address,
    ca_sha256: Digest,
    token: String,
    keyring: &'a Keyring,
    node_name: String,
}

impl<'a> Invitation<'a> {
    fn from_settings(settings: &'a Settings) -> anyhow::Result<Self> {
        let missing = |flag: &str| {
            let variable = format!("GPUAAS_{}", flag.to_uppercase().replace('-', "_"));
            anyhow!("enrolling needs --{flag}, or {variable} in {}", settings::file_path().display())
        };
        let controller = settings.controller.clone().ok_or_else(|| missing("controller"))?;
        let ca_sha256 = settings.ca_sha256.ok_or_else(|| missing("ca-sha256"))?;
        let token = settings.enrollment_token.as_ref().ok_or_else(|| missing("enrollment-token"))?;
        let token = hex::encode(
            names::hex_256(token).map_err(|cause| anyhow!("the enrollment token is wrong: {cause}"))?,
        );
        let keyring =
            settings.task_signing_pubkeys.as_ref().ok_or_else(|| missing("task-signing-pubkeys"))?;
        let node_name = match &settings.node_name {
            Some(name) => name.clone(),
            None => names::node_name(&machine::hostname()?)
                .map_err(|cause| anyhow!("{cause}; pass --node-name"))?,
        };
        Ok(Self { controller, ca_sha256, token, keyring, node_name })
    }
}

/// Safe to repeat: the identity is on disk before the controller hears of it.
pub async fn enroll(settings: &Settings) -> anyhow::Result<Enrollment> {
    let Invitation { controller, ca_sha256, token, keyring, node_name } =
        Invitation::from_settings(settings)?;
    let folder = &settings.state_dir;
    let Some(_only_one_at_a_time) = file::try_lock(&folder.join("enroll.lock"))? else {
        bail!(NoAnswer("another enrollment is under way on this host".into()));
    };
    if let Some(enrollment) = Enrollment::load(folder)? {
        return Ok(enrollment);
    }
    let identity = Identity::load(folder)?.map_or_else(Identity::generate, Ok)?;
    identity.save(folder)?;

    let (signer, tls_key) = (identity.signing_key(), TlsKey::generate()?);
    let description =
        NodeIdentity { node_name: node_name.clone(), sealing_public_key: identity.sealing_public_key };
    let request = EnrollRequest {
        token,
        identity: Some(signer.sign(&description)),
        request: Some(signer.sign(&CertificateRequest { tls_public_key: tls_key.public_key() })),
    };
    let channel =
        dial::dial(&controller, ca_sha256, None).await.map_err(|error| NoAnswer(error.to_string()))?;
    let certificate =
        match tokio::time::timeout(CALL_TIMEOUT, EnrollmentClient::new(channel).enroll(request)).await {
            Ok(Ok(reply)) => reply.into_inner().pem,
            Ok(Err(status)) if dial::is_transport_fault(&status) => bail!(NoAnswer(dial::describe(&status))),
            Ok(Err(status)) => bail!("the controller refused: {}", status.message()),
            Err(_) => bail!(NoAnswer(format!("the controller at {controller} did not answer"))),
        };

    let credential = tls_key.with(certificate);
    credential.certified_key()?;
    State::open(folder)?.put(keyring)?;
    let enrollment = Enrollment { node_name, controller, ca_sha256, credential };
    enrollment.save(folder)?;
    Ok(enrollment)
}
