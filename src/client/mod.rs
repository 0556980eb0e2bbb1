//! The operator's side: connect, pin, seal, sign, submit and follow.

mod follow;
mod order;
mod pins;
mod report;
pub mod signer;

use std::path::{Path, PathBuf};
use std::time::Duration;

use futures_util::TryStreamExt;
use tokio::time::{Instant, sleep, timeout};
use tonic::transport::Channel;
use tonic::{Response, Status};

pub use self::follow::{Submitted, Update};
pub use self::order::{Order, Targets};
pub use self::pins::Pins;
pub use self::report::{Outcome, Report};
use crate::base::{file, text};
use crate::protocol::dial::{self, Address};
use crate::protocol::profile::Profile;
use crate::protocol::wire::operator_client::OperatorClient;
use crate::protocol::wire::{ListNodesRequest, ListTasksRequest, Node, TaskRecord};
use crate::protocol::{Digest, Failure, certificate};

const CALL_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a controller that goes away in mid-command is waited for.
const OUTAGE_PATIENCE: Duration = Duration::from_secs(60);
const RETRY_PAUSE: Duration = Duration::from_millis(250);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The caller's mistake, found before anything was sent.
    #[error("{0}")]
    Usage(String),
    #[error("{0}")]
    Unreachable(String),
    #[error("{0}")]
    Refused(String),
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        Self::Usage(failure.message)
    }
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        use tonic::Code::{InvalidArgument, NotFound, OutOfRange};
        match status.code() {
            _ if dial::is_transport_fault(&status) => {
                Self::Unreachable(format!("lost the controller: {}", dial::describe(&status)))
            }
            InvalidArgument | NotFound | OutOfRange => Self::Usage(status.message().into()),
            _ => Self::Refused(status.message().into()),
        }
    }
}

/// A config file's content, with its paths made whole.
pub fn load_profile(path: &Path) -> Result<Profile> {
    let unreadable =
        |cause: &dyn std::fmt::Display| Error::Usage(format!("cannot read {}: {cause}", path.display()));
    let Some(content) = file::if_exists(text::read_file(path)).map_err(|error| unreadable(&error))? else {
        return Err(unreadable(
            &"there is no such file; `gpuaas-controller init` writes one, and GPUAAS_CONFIG names another",
        ));
    };
    // Only the message and the line, since toml's own rendering would quote the private key.
    let mut profile: Profile = toml::from_str(&content).map_err(|error| {
        let line = content[..error.span().map_or(0, |span| span.start)].matches('\n').count() + 1;
        unreadable(&format!("line {line}: {}", error.message()))
    })?;
    for relative in [&mut profile.signing_key, &mut profile.known_nodes] {
        *relative = match relative.strip_prefix("~") {
            Ok(in_home) => std::env::home_dir().unwrap_or_default().join(in_home),
            Err(_) => file::folder_of(path).join(&relative),
        };
    }
    Ok(profile)
}

pub struct Client {
    api: OperatorClient<Channel>,
    pub controller: Address,
    pub ca_sha256: Digest,
    known_nodes: PathBuf,
}

impl Client {
    pub async fn connect(profile: Profile) -> Result<Self> {
        let damaged =
            |error: certificate::Error| Error::Usage(format!("in the config, {}", text::with_causes(&error)));
        let ca_sha256 = certificate::fingerprint(&profile.ca_certificate).map_err(damaged)?;
        let channel = match dial::dial(&profile.controller, ca_sha256, Some(&profile.credential())).await {
            Ok(channel) => channel,
            Err(dial::Error::Credential(error)) => return Err(damaged(error)),
            Err(error @ dial::Error::Unreachable(..)) => return Err(Error::Unreachable(error.to_string())),
        };
        Ok(Self {
            api: OperatorClient::new(channel),
            controller: profile.controller,
            ca_sha256,
            known_nodes: profile.known_nodes,
        })
    }

    /// Makes one call, with a limit on the wait.
    pub async fn call<T>(
        &self,
        call: impl AsyncFnOnce(&mut OperatorClient<Channel>) -> Result<Response<T>, Status>,
    ) -> Result<T> {
        match timeout(CALL_TIMEOUT, call(&mut self.api.clone())).await {
            Ok(reply) => Ok(reply?.into_inner()),
            Err(_) => {
                Err(Error::Unreachable(format!("the controller at {} did not answer", self.controller)))
            }
        }
    }

    pub fn pins(&self) -> Result<Pins> {
        Pins::load(&self.known_nodes)
    }

    pub async fn nodes(&self, request: ListNodesRequest) -> Result<Vec<Node>> {
        collect(self.call(async |api| api.list_nodes(request).await).await?).await
    }

    pub async fn tasks(&self, request: ListTasksRequest) -> Result<Vec<TaskRecord>> {
        collect(self.call(async |api| api.list_tasks(request).await).await?).await
    }
}

/// The next item of a stream. Long streams have heartbeats, so silence means that the controller is gone.
async fn next<T>(stream: &mut tonic::Streaming<T>) -> Result<Option<T>> {
    let silent = |_| Error::Unreachable("the controller fell silent".into());
    Ok(timeout(CALL_TIMEOUT, stream.try_next()).await.map_err(silent)??)
}

async fn collect<T>(mut stream: tonic::Streaming<T>) -> Result<Vec<T>> {
    let mut items = Vec::new();
    while let Some(item) = next(&mut stream).await? {
        items.push(item);
    }
    Ok(items)
}

/// Rides out a controller's restart, for a call that is safe to repeat.
async fn retrying<T>(mut attempt: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    loop {
        match attempt().await {
            Err(Error::Unreachable(_)) if start.elapsed() < OUTAGE_PATIENCE => sleep(RETRY_PAUSE).await,
            outcome => return outcome,
        }
    }
}
