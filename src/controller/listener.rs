//! Accepting TLS connections.

use std::convert::Infallible;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;
use std::{fmt, io};

use anyhow::Context;
use futures_util::Stream;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::{Semaphore, mpsc};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::server::{ClientHello, ResolvesServerCert, WebPkiClientVerifier};
use tokio_rustls::rustls::sign::CertifiedKey;
use tokio_rustls::rustls::{self, RootCertStore, ServerConfig};
use tokio_rustls::server::TlsStream;
use tokio_stream::wrappers::ReceiverStream;

use crate::base::time::Micros;
use crate::protocol::certificate::{self, Authority, Validity};
use crate::protocol::dial::DEFAULT_PORT;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const HANDSHAKES: usize = 1024;
const SERVER_LIFETIME: Duration = Duration::from_secs(30 * 86_400);

pub async fn listen(
    address: Option<SocketAddr>,
    authority: Arc<Authority>,
    hosts: Vec<String>,
) -> anyhow::Result<(SocketAddr, impl Stream<Item = Result<TlsStream<TcpStream>, Infallible>>)> {
    let listener = match address {
        Some(address) => bind(address).with_context(|| format!("cannot listen on {address}"))?,
        None => bind((Ipv6Addr::UNSPECIFIED, DEFAULT_PORT).into())
            .or_else(|_| bind((Ipv4Addr::UNSPECIFIED, DEFAULT_PORT).into()))
            .with_context(|| format!("cannot listen on port {DEFAULT_PORT}"))?,
    };
    let (address, acceptor) =
        (listener.local_addr()?, TlsAcceptor::from(Arc::new(tls_config(authority, hosts)?)));
    let (ready, connections) = mpsc::channel(HANDSHAKES);
    tokio::spawn(async move {
        let handshakes = Arc::new(Semaphore::new(HANDSHAKES));
        while let Ok(turn) = handshakes.clone().acquire_owned().await {
            let (socket, peer) = match listener.accept().await {
                Ok(accepted) => accepted,
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    sleep(Duration::from_millis(100)).await;
                    continue;
                }
            };
            let _ = socket.set_nodelay(true);
            let (handshake, ready) = (acceptor.accept(socket), ready.clone());
            tokio::spawn(async move {
                match timeout(HANDSHAKE_TIMEOUT, handshake).await.map_err(io::Error::from).flatten() {
                    Ok(connection) => drop(ready.send(Ok(connection)).await),
                    Err(error) => tracing::debug!(%peer, "no TLS: {error}"),
                }
                drop(turn);
            });
        }
    });
    Ok((address, ReceiverStream::new(connections)))
}

fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv6() { TcpSocket::new_v6() } else { TcpSocket::new_v4() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(4096)
}

/// A client certificate is optional here, because enrollment has none. Each call checks for its own.
fn tls_config(authority: Arc<Authority>, hosts: Vec<String>) -> anyhow::Result<ServerConfig> {
    let mut roots = RootCertStore::empty();
    roots.add(certificate::parse(&authority.certificate)?)?;
    let clients = WebPkiClientVerifier::builder_with_provider(roots.into(), certificate::crypto());
    let current = Mutex::new(Arc::new(authority.issue_server(&hosts, SERVER_LIFETIME)?));
    let mut config = ServerConfig::builder_with_provider(certificate::crypto())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_client_cert_verifier(clients.allow_unauthenticated().build()?)
        .with_cert_resolver(Arc::new(OwnCertificate { authority, hosts, current }));
    config.alpn_protocols = vec![b"h2".to_vec()];
    // A resumed session would skip the check of the client's certificate.
    config.send_tls13_tickets = 0;
    Ok(config)
}

/// The controller's certificate, which lives only in memory and is made anew at half life.
struct OwnCertificate {
    authority: Arc<Authority>,
    hosts: Vec<String>,
    current: Mutex<Arc<CertifiedKey>>,
}

impl ResolvesServerCert for OwnCertificate {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let mut current = self.current.lock().unwrap_or_else(PoisonError::into_inner);
        let validity = Validity::of(current.cert.first()?).ok()?;
        if !(validity.issued..validity.at(0.5)).contains(&Micros::now()) {
            *current = Arc::new(self.authority.issue_server(&self.hosts, SERVER_LIFETIME).ok()?);
        }
        Some(current.clone())
    }
}

impl fmt::Debug for OwnCertificate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("OwnCertificate")
    }
}
