//! The fleet's certificate authority, and who a certificate says its holder is.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyPair, KeyUsagePurpose, PublicKeyData, SubjectPublicKeyInfo,
};
use serde::{Deserialize, Serialize};
use tokio_rustls::rustls::crypto::{CryptoProvider, aws_lc_rs};
use tokio_rustls::rustls::pki_types::pem::{self, PemObject};
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::sign::CertifiedKey;
use x509_parser::parse_x509_certificate;

use super::{Digest, limits, random_bytes, sha256};
use crate::base::time::Micros;

/// In every controller's certificate. Our clients check this name, so any address may lead there.
pub const CONTROLLER_NAME: &str = "gpuaas-controller";
const AUTHORITY_LIFETIME: Duration = Duration::from_secs(30 * 365 * 86_400);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot make a certificate")]
    Make(#[from] rcgen::Error),
    #[error("a certificate or key is not valid PEM")]
    Pem(#[from] pem::Error),
    #[error("a certificate or its key is not usable")]
    Tls(#[from] tokio_rustls::rustls::Error),
    #[error("a certificate is malformed")]
    Malformed,
}

pub fn crypto() -> Arc<CryptoProvider> {
    Arc::new(aws_lc_rs::default_provider())
}

pub fn parse(pem: &str) -> Result<CertificateDer<'static>, Error> {
    Ok(CertificateDer::from_pem_slice(pem.as_bytes())?)
}

pub fn fingerprint(pem: &str) -> Result<Digest, Error> {
    Ok(sha256(&parse(pem)?))
}

/// The holder of a client certificate, from its common name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Holder {
    Node { id: String },
    Operator { name: String },
}

impl Holder {
    pub fn of(certificate: &CertificateDer<'_>) -> Option<Self> {
        let (_, certificate) = parse_x509_certificate(certificate).ok()?;
        match certificate.subject().iter_common_name().next()?.as_str().ok()?.split_once(':')? {
            ("node", id) => Some(Self::Node { id: id.into() }),
            ("operator", name) => Some(Self::Operator { name: name.into() }),
            _ => None,
        }
    }

    fn common_name(&self) -> String {
        match self {
            Self::Node { id } => format!("node:{id}"),
            Self::Operator { name } => format!("operator:{name}"),
        }
    }
}

pub struct Validity {
    pub issued: Micros,
    pub expires: Micros,
}

impl Validity {
    pub fn of(certificate: &CertificateDer<'_>) -> Result<Self, Error> {
        let (_, certificate) = parse_x509_certificate(certificate).map_err(|_| Error::Malformed)?;
        let micros = |time: x509_parser::time::ASN1Time| Micros(time.timestamp().saturating_mul(1_000_000));
        let validity = certificate.validity();
        Ok(Self {
            issued: micros(validity.not_before) + limits::CLOCK_SKEW,
            expires: micros(validity.not_after),
        })
    }

    /// The time at which this share of the lifetime has passed.
    pub fn at(&self, share: f64) -> Micros {
        self.issued + self.expires.since(self.issued).mul_f64(share)
    }
}

/// A certificate and its key, in PEM. They are stored together, so they cannot be caught mismatched.
#[derive(Clone, Serialize, Deserialize)]
pub struct Credential {
    pub certificate: String,
    pub private_key: String,
}

impl Credential {
    pub fn certified_key(&self) -> Result<CertifiedKey, Error> {
        let key = PrivateKeyDer::from_pem_slice(self.private_key.as_bytes())?;
        Ok(CertifiedKey::from_der(vec![parse(&self.certificate)?], key, &crypto())?)
    }

    pub fn validity(&self) -> Result<Validity, Error> {
        Validity::of(&parse(&self.certificate)?)
    }
}

/// A TLS key that is waiting for its certificate. P-256, which every gRPC library can use.
pub struct TlsKey(KeyPair);

impl TlsKey {
    pub fn generate() -> Result<Self, Error> {
        Ok(Self(KeyPair::generate()?))
    }

    pub fn public_key(&self) -> Vec<u8> {
        self.0.subject_public_key_info()
    }

    pub fn with(self, certificate: String) -> Credential {
        Credential { certificate, private_key: self.0.serialize_pem() }
    }
}

pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    pub certificate: String,
}

impl Authority {
    pub fn generate() -> Result<Credential, Error> {
        let key = TlsKey::generate()?;
        let mut params = params("gpuaas fleet authority", AUTHORITY_LIFETIME);
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let certificate = params.self_signed(&key.0)?.pem();
        Ok(key.with(certificate))
    }

    pub fn load(credential: &Credential) -> Result<Self, Error> {
        let key = KeyPair::from_pem(&credential.private_key)?;
        let issuer = Issuer::from_ca_cert_pem(&credential.certificate, key)?;
        Ok(Self { issuer, certificate: credential.certificate.clone() })
    }

    /// Takes a bare public key, so that a request cannot ask for anything else.
    pub fn issue_client(
        &self,
        holder: &Holder,
        public_key: &[u8],
        lifetime: Duration,
    ) -> Result<String, Error> {
        let mut params = params(&holder.common_name(), lifetime);
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        Ok(params.signed_by(&SubjectPublicKeyInfo::from_der(public_key)?, &self.issuer)?.pem())
    }

    /// The chain ends in the authority's own certificate, for clients that know only its fingerprint.
    pub fn issue_server(&self, hosts: &[String], lifetime: Duration) -> Result<CertifiedKey, Error> {
        let key = TlsKey::generate()?;
        let mut params = params(CONTROLLER_NAME, lifetime);
        let names = [&[CONTROLLER_NAME.to_owned()], hosts].concat();
        params.subject_alt_names = CertificateParams::new(names)?.subject_alt_names;
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let certificate = params.signed_by(&key.0, &self.issuer)?.pem();
        let mut certified = key.with(certificate).certified_key()?;
        certified.cert.push(parse(&self.certificate)?);
        Ok(certified)
    }
}

fn params(common_name: &str, lifetime: Duration) -> CertificateParams {
    let now = SystemTime::now();
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    params.serial_number = Some(random_bytes()[..16].to_vec().into());
    params.not_before = (now - limits::CLOCK_SKEW).into();
    params.not_after = (now + lifetime).into();
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    params.use_authority_key_identifier_extension = true;
    params
}
