//! Who is calling, and whether they may.

use tonic::{Request, Status};

use super::serve::Controller;
use super::store::Role;
use crate::base::time::Micros;
use crate::protocol::certificate::{Holder, Validity};

pub struct Caller {
    holder: Holder,
    pub expires: Micros,
}

impl Caller {
    /// Looks at the expiry again, since a connection can outlive the certificate that opened it.
    pub fn of<T>(request: &Request<T>) -> Result<Self, Status> {
        let chain = request.peer_certs().unwrap_or_default();
        let certificate =
            chain.first().ok_or_else(|| Status::unauthenticated("this call needs a client certificate"))?;
        match (Holder::of(certificate), Validity::of(certificate)) {
            (Some(holder), Ok(Validity { expires, .. })) if expires > Micros::now() => {
                Ok(Self { holder, expires })
            }
            _ => Err(Status::unauthenticated("the client certificate has expired or names no one")),
        }
    }

    pub fn node_id(&self) -> Result<&str, Status> {
        match &self.holder {
            Holder::Node { id } => Ok(id),
            Holder::Operator { .. } => Err(Status::permission_denied("this call needs a node's certificate")),
        }
    }
}

impl Controller {
    /// Gives the operator's name and the request, if the caller has at least this role.
    pub async fn authorize<T>(&self, request: Request<T>, least: Role) -> Result<(String, T), Status> {
        let Holder::Operator { name } = Caller::of(&request)?.holder else {
            return Err(Status::permission_denied("a node's certificate opens only that node's link"));
        };
        match self.store.role_of(&name).await? {
            Some(role) if role >= least => Ok((name, request.into_inner())),
            Some(role) => {
                Err(Status::permission_denied(format!("this needs the role {least}, and {name} is a {role}")))
            }
            None => Err(Status::permission_denied(format!("{name} is not an operator of this fleet"))),
        }
    }
}
