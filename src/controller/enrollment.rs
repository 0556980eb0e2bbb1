//! The Enrollment service.

use tonic::{Request, Response, Status};

use super::serve::Controller;
use super::store::Applicant;
use crate::protocol::certificate::Holder;
use crate::protocol::wire::enrollment_server::Enrollment;
use crate::protocol::wire::{
    Certificate, CertificateRequest, EnrollRequest, NodeIdentity, RenewRequest, Signed,
};
use crate::protocol::{Failure, PublicKey, names};

fn malformed(failure: Failure) -> Status {
    Status::invalid_argument(failure.message)
}

impl Controller {
    /// A replayed request does no harm: it yields a certificate for a key that only the node holds.
    fn certify(&self, request: Option<Signed>) -> Result<(PublicKey, Certificate), Status> {
        let (request, identity) =
            request.unwrap_or_default().open::<CertificateRequest>().map_err(malformed)?;
        let holder = Holder::Node { id: identity.node_id() };
        let pem =
            self.authority.issue_client(&holder, &request.tls_public_key, self.node_certificate_lifetime);
        Ok((
            identity,
            Certificate {
                pem: pem.map_err(|_| Status::invalid_argument("the TLS public key is not usable"))?,
            },
        ))
    }
}

#[tonic::async_trait]
impl Enrollment for Controller {
    async fn enroll(&self, request: Request<EnrollRequest>) -> Result<Response<Certificate>, Status> {
        let EnrollRequest { token, identity, request } = request.into_inner();
        let token =
            names::hex_256(&token).map_err(|cause| Status::invalid_argument(format!("token: {cause}")))?;
        let identity = identity.unwrap_or_default();
        let (NodeIdentity { node_name: name, .. }, key) = identity.open().map_err(malformed)?;
        if names::node_name(&name).map_err(Status::invalid_argument)? != name {
            return Err(Status::invalid_argument("a node's name is in lower case, with no space around it"));
        }
        let (requester, certificate) = self.certify(request)?;
        if requester != key {
            return Err(Status::invalid_argument(
                "the identity and the request are signed by different keys",
            ));
        }
        self.store.enroll(&token, Applicant { node_id: key.node_id(), name: name.clone(), identity }).await?;
        tracing::info!(node = name, identity = key.fingerprint(), "enrolled");
        Ok(Response::new(certificate))
    }

    async fn renew(&self, request: Request<RenewRequest>) -> Result<Response<Certificate>, Status> {
        let (identity, certificate) = self.certify(request.into_inner().request)?;
        self.store.member(&identity.node_id()).await?;
        Ok(Response::new(certificate))
    }
}
