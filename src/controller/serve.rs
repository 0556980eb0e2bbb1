//! `serve`: the controller as a service.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use sd_notify::NotifyState;
use tonic::transport::Server;

use super::store::Store;
use super::{Location, listener};
use crate::base::text::with_causes;
use crate::base::time::parse_duration;
use crate::base::{file, process};
use crate::protocol::certificate::Authority;
use crate::protocol::wire::agent_server::AgentServer;
use crate::protocol::wire::enrollment_server::EnrollmentServer;
use crate::protocol::wire::operator_server::OperatorServer;
use crate::protocol::{limits, wire};

const ENROLLMENT_BYTES: usize = 16 << 10;
const EXPIRY_SWEEP: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    location: Location,
    /// The address and port to listen on [default: port 7443 of every address]
    #[arg(long, env = "GPUAAS_LISTEN")]
    listen: Option<SocketAddr>,
    /// How often each side of a link speaks, at most 15s. Three intervals of silence end the link
    #[arg(long, env = "GPUAAS_HEARTBEAT", default_value = "15s", value_parser = parse_duration)]
    heartbeat: Duration,
    /// How long a node's certificate lasts. Nodes renew at half of this
    #[arg(long, env = "GPUAAS_NODE_CERTIFICATE_LIFETIME", default_value = "7d", value_parser = parse_duration)]
    node_certificate_lifetime: Duration,
    /// error, warn, info or debug
    #[arg(long, env = "GPUAAS_LOG_LEVEL", default_value = "info")]
    log_level: tracing::Level,
}

/// What the three gRPC services share.
#[derive(Clone)]
pub struct Controller {
    pub store: Store,
    pub authority: Arc<Authority>,
    pub heartbeat: Duration,
    pub node_certificate_lifetime: Duration,
}

pub async fn run(options: Options, version: &str) -> anyhow::Result<()> {
    process::start_logging(options.log_level);
    let stop = process::stop_signal()?;
    let Options { location, heartbeat, node_certificate_lifetime, .. } = options;
    ensure!(
        (limits::HEARTBEAT_MIN..=limits::HEARTBEAT_MAX).contains(&heartbeat),
        "--heartbeat must be between 100ms and 15s"
    );
    let (folder, database) = (location.data_dir.display(), location.database());
    let exists = database.try_exists().with_context(|| format!("cannot read {folder}"))?;
    ensure!(exists, "there is no {}; run `gpuaas-controller init` first", database.display());
    let _only_controller = file::try_lock(&location.data_dir.join("controller.lock"))
        .with_context(|| format!("cannot lock {folder}"))?
        .with_context(|| format!("another controller is running on {folder}"))?;

    let store = Store::open_sqlite(&database).await?;
    store.end_all_sessions().await?;
    let fleet = store.fleet().await?;
    let authority = Arc::new(Authority::load(&fleet.authority)?);
    let (address, connections) = listener::listen(options.listen, authority.clone(), fleet.hosts).await?;
    let controller = Controller { store: store.clone(), authority, heartbeat, node_certificate_lifetime };

    let (health, health_service) = tonic_health::server::health_reporter();
    health.set_serving::<OperatorServer<Controller>>().await;
    health.set_serving::<AgentServer<Controller>>().await;
    health.set_serving::<EnrollmentServer<Controller>>().await;
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(wire::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let server = Server::builder()
        .http2_keepalive_interval(Some(Duration::from_secs(60)))
        .add_service(health_service)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?)
        .add_service(EnrollmentServer::new(controller.clone()).max_decoding_message_size(ENROLLMENT_BYTES))
        .add_service(
            AgentServer::new(controller.clone()).max_decoding_message_size(limits::RESULT_BYTES + 4096),
        )
        .add_service(OperatorServer::new(controller))
        .serve_with_incoming(connections);

    tracing::info!(version, %address, "listening");
    process::notify(NotifyState::Ready);
    // Nothing needs draining: all that was answered is stored, and both ends resend the rest.
    tokio::select! {
        ended = server => ended?,
        () = expire_forever(&store) => {}
        () = stop => tracing::info!("stopped"),
    }
    Ok(())
}

async fn expire_forever(store: &Store) {
    loop {
        if let Err(error) = store.expire_unsent().await {
            tracing::error!("cannot expire tasks: {}", with_causes(&error));
        }
        tokio::time::sleep(EXPIRY_SWEEP).await;
    }
}
