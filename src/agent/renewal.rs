//! Keeping the node's certificate fresh.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, anyhow};
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};

use super::backoff::Backoff;
use super::enroll::CALL_TIMEOUT;
use super::identity::{Enrollment, Stored};
use crate::base::text::with_causes;
use crate::base::time::Micros;
use crate::protocol::SigningKey;
use crate::protocol::certificate::TlsKey;
use crate::protocol::dial::{self, Address};
use crate::protocol::wire::enrollment_client::EnrollmentClient;
use crate::protocol::wire::{CertificateRequest, RenewRequest};

/// Timers stand still while a machine sleeps, so the wall clock is read at least this often.
const LOOK_EVERY: Duration = Duration::from_secs(60);

pub struct Renewal {
    pub folder: PathBuf,
    pub controller: Address,
    pub identity: SigningKey,
    pub enrollment: watch::Sender<Enrollment>,
    /// The controller called the certificate expired, whatever our own clock says.
    pub refused: Notify,
}

impl Renewal {
    pub async fn run(&self) {
        let mut backoff = Backoff::default();
        loop {
            let validity = self.enrollment.borrow().credential.validity();
            let due = validity.map_or(Micros(0), |validity| validity.at(0.45 + fastrand::f64() / 10.0));
            while let left = due.since(Micros::now())
                && !left.is_zero()
                && timeout(left.min(LOOK_EVERY), self.refused.notified()).await.is_err()
            {
                backoff = Backoff::default();
            }
            match timeout(CALL_TIMEOUT, self.renew()).await.context("the controller did not answer").flatten()
            {
                Ok(()) => tracing::info!("renewed the certificate"),
                Err(error) => tracing::warn!("cannot renew the certificate: {}", with_causes(error.as_ref())),
            }
            // Also after a success, since to a clock that is days ahead every new certificate looks due.
            sleep(backoff.pause()).await;
        }
    }

    async fn renew(&self) -> anyhow::Result<()> {
        let (current, key) = (self.enrollment.borrow().clone(), TlsKey::generate()?);
        let request = Some(self.identity.sign(&CertificateRequest { tls_public_key: key.public_key() }));
        let mut client = EnrollmentClient::new(dial::dial(&self.controller, current.ca_sha256, None).await?);
        let reply = client
            .renew(RenewRequest { request })
            .await
            .map_err(|status| anyhow!(dial::describe(&status)))?;
        let renewed = Enrollment { credential: key.with(reply.into_inner().pem), ..current };
        // A certificate that does not fit its key must not replace the last good pair.
        renewed.credential.certified_key()?;
        self.enrollment.send_replace(renewed.clone());
        renewed.save(&self.folder)
    }
}
