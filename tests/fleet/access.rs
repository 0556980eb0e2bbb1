//! Who may call what on the controller.

use tonic::Code;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;
use tonic_reflection::pb::v1::ServerReflectionRequest;
use tonic_reflection::pb::v1::server_reflection_client::ServerReflectionClient;
use tonic_reflection::pb::v1::server_reflection_request::MessageRequest;
use tonic_reflection::pb::v1::server_reflection_response::MessageResponse;

use crate::support::wire::agent_client::AgentClient;
use crate::support::*;

/// How each call of the operator API ends, given an empty request.
fn operator_calls(backend: &Backend) -> Vec<Option<Code>> {
    macro_rules! each {
        ($($call:ident),+) => {
            vec![$(backend.runtime.block_on(backend.operator().$call(tonic::Request::new(Default::default())))
                .err()
                .map(|status| status.code())),+]
        };
    }
    each!(
        create_token,
        list_tokens,
        revoke_token,
        list_nodes,
        label_node,
        revoke_node,
        submit_tasks,
        list_tasks,
        watch_tasks,
        cancel_task,
        list_events
    )
}

#[test]
fn the_operator_api_needs_an_operators_certificate() {
    let fleet = Fleet::start();
    let node = fleet.offline_node("gpu1");
    for (credential, code) in
        [(None, Code::Unauthenticated), (Some(&node.credential()), Code::PermissionDenied)]
    {
        assert_eq!(operator_calls(&Backend::connect(&fleet, credential)), [Some(code); 11]);
    }
    assert!(fleet.ok("tokens list").is_empty());
}

#[test]
fn another_fleets_admin_is_no_one_here() {
    let (fleet, other) = (Fleet::start(), Fleet::start());
    let [ours, theirs] = [&fleet, &other].map(|it| toml::from_str::<Value>(&it.read("config.toml")).unwrap());
    let mixed =
        with(ours, json!({ "certificate": theirs["certificate"], "private_key": theirs["private_key"] }));
    fleet.write("mixed.toml", toml::to_string(&mixed).unwrap());
    fleet.json("tokens create --config mixed.toml").exits(3);
    assert!(fleet.ok("tokens list").is_empty());
}

#[test]
fn a_link_needs_a_nodes_certificate() {
    let fleet = Fleet::start();
    for (backend, code) in [
        (Backend::connect(&fleet, None), Code::Unauthenticated),
        (Backend::admin(&fleet), Code::PermissionDenied),
    ] {
        let mut client = AgentClient::new(backend.channel.clone());
        assert_eq!(backend.runtime.block_on(client.link(tokio_stream::empty())).unwrap_err().code(), code);
    }
}

#[test]
fn a_connection_that_outlives_its_certificate_opens_no_link() {
    let fleet = Fleet::serving("--node-certificate-lifetime 15s");
    let node = fleet.offline_node("gpu1");
    let Backend { channel, runtime } = Backend::connect(&fleet, Some(&node.credential()));
    let link =
        || runtime.block_on(AgentClient::new(channel.clone()).link(tokio_stream::empty())).unwrap_err();
    assert_says(link().message(), "begins with a hello");
    node.wait_for_certificate_to_expire();
    assert_eq!(link().code(), Code::Unauthenticated);
}

#[test]
fn health_and_reflection_need_no_certificate() {
    let fleet = Fleet::start();
    let Backend { channel, runtime } = Backend::connect(&fleet, None);
    let message_request = Some(MessageRequest::ListServices(String::new()));
    let request = tokio_stream::once(ServerReflectionRequest { message_request, host: String::new() });
    runtime.block_on(async {
        let replies = ServerReflectionClient::new(channel.clone()).server_reflection_info(request).await;
        let reply = replies.unwrap().into_inner().message().await.unwrap().unwrap().message_response;
        let Some(MessageResponse::ListServicesResponse(listed)) = reply else { panic!("{reply:?}") };
        for service in ["gpuaas.v1.Operator", "gpuaas.v1.Agent", "gpuaas.v1.Enrollment"] {
            assert!(listed.service.iter().any(|it| it.name == service), "{listed:?}");
            let health = HealthClient::new(channel.clone())
                .check(HealthCheckRequest { service: service.into() })
                .await;
            assert_eq!(health.unwrap().into_inner().status(), ServingStatus::Serving);
        }
    });
}
