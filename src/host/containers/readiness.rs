//! Asking a container whether it is ready.

use std::net::SocketAddr;
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::time::timeout;

use super::Container;
use super::api::local_client;
use crate::base::text::with_causes;
use crate::catalog::workloads::Readiness;

const ATTEMPT: Duration = Duration::from_secs(5);

/// Goes to the container's own address: on a published port, Docker's proxy accepts even when nothing listens.
pub async fn probe(container: &Container, readiness: &Readiness) -> Result<(), String> {
    let address = SocketAddr::new(container.address().ok_or("it has no address")?, readiness.port.get());
    let ask = async {
        let Some(path) = &readiness.path else {
            return TcpStream::connect(address)
                .await
                .map(drop)
                .map_err(|error| format!("{address}: {error}"));
        };
        let url = format!("http://{address}{path}");
        let response = async { local_client().build()?.get(url).send().await };
        match response
            .await
            .map_err(|error| format!("{address}: {}", with_causes(&error.without_url())))?
            .status()
        {
            status if status.is_success() || status.is_redirection() => Ok(()),
            status => Err(format!("it answers HTTP {status}")),
        }
    };
    timeout(ATTEMPT, ask).await.unwrap_or_else(|_| Err(format!("{address} does not answer")))
}
