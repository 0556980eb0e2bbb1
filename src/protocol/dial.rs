//! Connecting to a controller that is known by its authority's fingerprint.

use std::error::Error as _;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use hyper_util::rt::TokioIo;
use serde::{Deserialize, Serialize};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use tokio_rustls::rustls::client::{
    Resumption, verify_server_cert_signed_by_trust_anchor, verify_server_name,
};
use tokio_rustls::rustls::crypto::{
    WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature,
};
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use tokio_rustls::rustls::server::ParsedCertificate;
use tokio_rustls::rustls::sign::SingleCertAndKey;
use tokio_rustls::rustls::{self, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use tonic::transport::{Channel, Endpoint, Uri};

use super::certificate::{self, CONTROLLER_NAME, Credential};
use super::{Digest, sha256};
use crate::base::text;

pub const DEFAULT_PORT: u16 = 7443;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// `HOST[:PORT]`, with `https://` before it if you like.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Address {
    pub host: String,
    pub port: u16,
}

impl FromStr for Address {
    type Err = String;

    fn from_str(original: &str) -> Result<Self, String> {
        let refusal =
            || format!("{original:?} is not an address such as controller.example.com:{DEFAULT_PORT}");
        let lower = text::trim(original).to_lowercase();
        let bare = lower.trim_start_matches("https://").trim_end_matches('/');
        let (host, port) = match bare.rsplit_once(':') {
            Some((host, port)) if !bare.ends_with(']') => (host, port.parse().map_err(|_| refusal())?),
            _ => (bare, DEFAULT_PORT),
        };
        let unbracketed = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
        if host.contains(':') && unbracketed.is_none() {
            return Err(refusal());
        }
        let host = unbracketed.unwrap_or(host);
        ServerName::try_from(host).map_err(|_| refusal())?;
        Ok(Self { host: host.into(), port })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

impl TryFrom<String> for Address {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Address> for String {
    fn from(address: Address) -> Self {
        address.to_string()
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot reach the controller at {0}: {1}")]
    Unreachable(Address, String),
    #[error(transparent)]
    Credential(#[from] certificate::Error),
}

/// Connects now. A channel keeps the certificate that it was made with, so dial again after a renewal.
pub async fn dial(
    address: &Address,
    authority: Digest,
    credential: Option<&Credential>,
) -> Result<Channel, Error> {
    let connector = TlsConnector::from(Arc::new(tls_config(authority, credential)?));
    let target = address.clone();
    let connect = tower::service_fn(move |_: Uri| {
        let (connector, Address { host, port }) = (connector.clone(), target.clone());
        async move {
            let socket = TcpStream::connect((host.as_str(), port)).await?;
            socket.set_nodelay(true)?;
            let name = ServerName::try_from(host).map_err(io::Error::other)?;
            connector.connect(name, socket).await.map(TokioIo::new)
        }
    });
    let unreachable = |cause: String| Error::Unreachable(address.clone(), cause);
    let origin =
        format!("https://{address}").parse().map_err(|_| unreachable("it is not a valid address".into()))?;
    // The connector does the TLS, so tonic itself is told of none.
    let endpoint = Endpoint::from_static("http://controller").origin(origin).connect_timeout(CONNECT_TIMEOUT);
    let connected = endpoint.connect_with_connector(connect).await;
    connected.map_err(|error| unreachable(text::with_causes(error.source().unwrap_or(&error))))
}

/// Whether a call failed on the way, so that the controller may or may not have acted on it.
pub fn is_transport_fault(status: &tonic::Status) -> bool {
    use tonic::Code::{Cancelled, DeadlineExceeded, Unavailable};
    status.source().is_some() || matches!(status.code(), Unavailable | Cancelled | DeadlineExceeded)
}

pub fn describe(status: &tonic::Status) -> String {
    status.source().map_or_else(|| status.message().to_owned(), text::with_causes)
}

fn tls_config(
    authority: Digest,
    credential: Option<&Credential>,
) -> Result<ClientConfig, certificate::Error> {
    let crypto = certificate::crypto();
    let verifier =
        PinnedAuthority { fingerprint: authority, algorithms: crypto.signature_verification_algorithms };
    let builder = ClientConfig::builder_with_provider(crypto)
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    let mut config = match credential {
        Some(credential) => {
            builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(credential.certified_key()?)))
        }
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = vec![b"h2".to_vec()];
    config.resumption = Resumption::disabled();
    Ok(config)
}

/// Ordinary chain checks, against the one root in the server's chain that has the pinned fingerprint.
#[derive(Debug)]
struct PinnedAuthority {
    fingerprint: Digest,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for PinnedAuthority {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let general = |text: &str| rustls::Error::General(text.into());
        let root = chain.iter().find(|certificate| sha256(certificate) == self.fingerprint);
        let root =
            root.ok_or_else(|| general("its certificate authority does not have the expected fingerprint"))?;
        let mut roots = RootCertStore::empty();
        roots.add(root.clone())?;
        let leaf = ParsedCertificate::try_from(leaf)?;
        verify_server_cert_signed_by_trust_anchor(&leaf, &roots, &[], now, self.algorithms.all)?;
        verify_server_name(
            &leaf,
            &ServerName::try_from(CONTROLLER_NAME).map_err(|_| general(CONTROLLER_NAME))?,
        )?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::certificate::{Authority, Holder, TlsKey};

    #[test]
    fn addresses_are_read_as_typed() {
        for (text, shown) in [
            ("hub", "hub:7443"),
            (" HTTPS://Hub.example:1/ ", "hub.example:1"),
            ("[::1]", "[::1]:7443"),
            ("[::1]:9", "[::1]:9"),
        ] {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), shown);
        }
        for text in ["", "hub:x", "http://hub:1", "hub/path", "::1", "a b"] {
            assert!(text.parse::<Address>().is_err(), "{text}");
        }
    }

    #[test]
    fn only_a_server_certificate_from_the_pinned_authority_is_believed() {
        let authority = || Authority::load(&Authority::generate().unwrap()).unwrap();
        let (ours, theirs, hour) = (authority(), authority(), Duration::from_secs(3600));
        let root = certificate::parse(&ours.certificate).unwrap();
        let algorithms = certificate::crypto().signature_verification_algorithms;
        let verifier = PinnedAuthority { fingerprint: sha256(&root), algorithms };
        let believed = |leaf: &CertificateDer<'_>| {
            let name = ServerName::try_from("anywhere").unwrap();
            verifier
                .verify_server_cert(leaf, std::slice::from_ref(&root), &name, &[], UnixTime::now())
                .is_ok()
        };

        assert!(believed(&ours.issue_server(&[], hour).unwrap().cert[0]));
        assert!(!believed(&theirs.issue_server(&[], hour).unwrap().cert[0]));
        let node = ours.issue_client(
            &Holder::Node { id: "n".into() },
            &TlsKey::generate().unwrap().public_key(),
            hour,
        );
        assert!(!believed(&certificate::parse(&node.unwrap()).unwrap()));
    }
}
