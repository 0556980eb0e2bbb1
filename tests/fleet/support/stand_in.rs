//! A controller of the tests' own, to tell an agent what the real one never would.

use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, SystemTime};

use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use prost::Message;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, PublicKeyData};
use sha2::{Digest, Sha256};
use tokio::runtime::Runtime;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Identity, Server, ServerTlsConfig};
use tonic::{Request, Response, Status, Streaming};

use super::wire::agent_message::Body as Up;
use super::wire::agent_server::{Agent, AgentServer};
use super::wire::controller_message::Body as Down;
use super::wire::enrollment_server::{Enrollment, EnrollmentServer};
use super::wire::*;
use super::{Key, PATIENCE, Value, json, own_address};

pub struct StandIn {
    /// Enrolls a node that trusts the key named `operator`.
    pub token: Value,
    pub policy: Arc<Mutex<Policy>>,
    links: mpsc::Receiver<Link>,
    _runtime: Runtime,
}

#[derive(Default)]
pub struct Policy {
    /// Certificates are issued past their half life.
    pub due_for_renewal: bool,
    /// Certificates are issued for some other key than the one asked for.
    pub wrong_key: bool,
}

pub struct Link {
    pub serial: Vec<u8>,
    pub hello: Hello,
    down: UnboundedSender<Down>,
    results: mpsc::Receiver<Signed>,
}

impl StandIn {
    pub fn start() -> Self {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, "stand-in authority");
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let authority = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let key = KeyPair::generate().unwrap();
        let leaf = CertificateParams::new(["gpuaas-controller".into()]).unwrap().signed_by(&key, &authority);
        let tls = ServerTlsConfig::new()
            .identity(Identity::from_pem(leaf.unwrap().pem() + &authority.pem(), key.serialize_pem()))
            .client_ca_root(tonic::transport::Certificate::from_pem(authority.pem()))
            .client_auth_optional(true);

        let (address, runtime) = (own_address(), Runtime::new().unwrap());
        let token = json!({
            "controller": address.to_string(),
            "ca_sha256": hex::encode(Sha256::digest(authority.der())),
            "token": "0".repeat(64),
            "task_signing_pubkeys": Key::named("operator").line(),
        });
        let ((opened, links), policy) = (mpsc::channel(), Arc::<Mutex<Policy>>::default());
        let service = Arc::new(Service { authority, policy: policy.clone(), opened });
        let incoming = runtime.block_on(async { TcpIncoming::bind(address) }).unwrap();
        let server =
            Server::builder().tls_config(tls).unwrap().add_service(AgentServer::from_arc(service.clone()));
        runtime.spawn(server.add_service(EnrollmentServer::from_arc(service)).serve_with_incoming(incoming));
        Self { token, policy, links, _runtime: runtime }
    }

    /// The next link that the agent opens. Dropping it closes it.
    pub fn link(&self) -> Link {
        self.links.recv_timeout(PATIENCE).expect("the agent opens a link")
    }
}

impl Link {
    pub fn send(&self, body: Down) {
        self.down.send(body).unwrap();
    }

    pub fn next_result(&self) -> Signed {
        self.results.recv_timeout(PATIENCE).expect("the agent sends a result")
    }

    /// Delivers a task, and leaves its result unacknowledged.
    pub fn ask(&self, task: &Signed) -> Signed {
        let task_id = Task::decode(&task.payload[..]).unwrap().task_id;
        self.send(Down::Delivery(Delivery { task_id, task: Some(task.clone()), cancel: None }));
        self.next_result()
    }
}

struct Service {
    authority: CertifiedIssuer<'static, KeyPair>,
    policy: Arc<Mutex<Policy>>,
    opened: mpsc::Sender<Link>,
}

impl Service {
    fn certify(&self, request: Option<Signed>) -> Response<Certificate> {
        const DAY: Duration = Duration::from_secs(86_400);
        let policy = self.policy.lock().unwrap();
        let key = match policy.wrong_key {
            true => KeyPair::generate().unwrap().subject_public_key_info(),
            false => CertificateRequest::decode(&request.unwrap().payload[..]).unwrap().tls_public_key,
        };
        let mut params = CertificateParams::default();
        params.serial_number = Some(fastrand::u64(..).into());
        params.not_before = (SystemTime::now() - DAY * if policy.due_for_renewal { 30 } else { 1 }).into();
        params.not_after = (SystemTime::now() + DAY * 7).into();
        let key = rcgen::SubjectPublicKeyInfo::from_der(&key).unwrap();
        Response::new(Certificate { pem: params.signed_by(&key, &self.authority).unwrap().pem() })
    }
}

#[tonic::async_trait]
impl Enrollment for Service {
    async fn enroll(&self, request: Request<EnrollRequest>) -> Result<Response<Certificate>, Status> {
        Ok(self.certify(request.into_inner().request))
    }

    async fn renew(&self, request: Request<RenewRequest>) -> Result<Response<Certificate>, Status> {
        Ok(self.certify(request.into_inner().request))
    }
}

#[tonic::async_trait]
impl Agent for Service {
    type LinkStream = BoxStream<'static, Result<ControllerMessage, Status>>;

    /// Sends not even its headers until it has read the hello.
    async fn link(
        &self,
        request: Request<Streaming<AgentMessage>>,
    ) -> Result<Response<Self::LinkStream>, Status> {
        let chain = request.peer_certs().unwrap();
        let serial = x509_parser::parse_x509_certificate(&chain[0]).unwrap().1.raw_serial().into();
        let mut incoming = request.into_inner();
        let Some(AgentMessage { body: Some(Up::Hello(hello)) }) = incoming.message().await? else {
            return Err(Status::invalid_argument("no hello"));
        };
        let ((down, outgoing), (heard, results)) = (unbounded_channel(), mpsc::channel());
        down.send(Down::Welcome(Welcome { heartbeat_interval_ms: 15_000 })).unwrap();
        let echo = down.downgrade();
        tokio::spawn(async move {
            while let Ok(Some(AgentMessage { body })) = incoming.message().await {
                match body {
                    Some(Up::Result(result)) => drop(heard.send(result)),
                    Some(Up::Heartbeat(beat)) => {
                        echo.upgrade().into_iter().for_each(|down| drop(down.send(Down::Heartbeat(beat))))
                    }
                    _ => {}
                }
            }
        });
        let _ = self.opened.send(Link { serial, hello, down, results });
        let messages =
            UnboundedReceiverStream::new(outgoing).map(|body| Ok(ControllerMessage { body: Some(body) }));
        Ok(Response::new(messages.boxed()))
    }
}
