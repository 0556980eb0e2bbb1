//! The Operator service.

use std::time::Duration;

use futures_util::stream::BoxStream;
use tonic::{Request, Response, Status};

use super::serve::Controller;
use super::store::{Role, Submission};
use super::streams;
use crate::base::time::Micros;
use crate::protocol::wire::operator_server::Operator;
use crate::protocol::wire::submit_tasks_response::Outcome;
use crate::protocol::wire::{
    CancelTaskRequest, CreateTokenRequest, CreateTokenResponse, Event, LabelNodeRequest, ListEventsRequest,
    ListNodesRequest, ListTasksRequest, ListTokensRequest, ListTokensResponse, Node, RevokeNodeRequest,
    RevokeTokenRequest, Signed, SubmitTasksRequest, SubmitTasksResponse, TaskRecord, TaskUpdate, Token,
    WatchTasksRequest,
};
use crate::protocol::{Failure, fail, limits, names, random_bytes};

const TOKEN_LIFETIME: Duration = Duration::from_secs(3600);

type Reply<T> = Result<Response<T>, Status>;
type Items<T> = BoxStream<'static, Result<T, Status>>;

#[tonic::async_trait]
impl Operator for Controller {
    type ListNodesStream = Items<Node>;
    type ListTasksStream = Items<TaskRecord>;
    type WatchTasksStream = Items<TaskUpdate>;
    type ListEventsStream = Items<Event>;

    async fn create_token(&self, request: Request<CreateTokenRequest>) -> Reply<CreateTokenResponse> {
        let (actor, CreateTokenRequest { uses, ttl_seconds, labels, mut replace }) =
            self.authorize(request, Role::Admin).await?;
        names::check_labels(&labels).map_err(Status::invalid_argument)?;
        if !replace.is_empty() {
            replace = names::node_name(&replace).map_err(Status::invalid_argument)?;
            if uses > 1 {
                return Err(Status::invalid_argument("a token that replaces a node has one use"));
            }
        }
        let lifetime =
            if ttl_seconds == 0 { TOKEN_LIFETIME } else { Duration::from_secs(ttl_seconds.into()) };
        let secret = random_bytes();
        let token = Token {
            token_id: hex::encode(&random_bytes()[..6]),
            uses_left: uses.max(1),
            expires_at_us: (Micros::now() + lifetime).0,
            labels,
            replace,
            created_by: actor,
        };
        self.store.add_token(&token, &secret).await?;
        Ok(Response::new(CreateTokenResponse { token: Some(token), secret: hex::encode(secret) }))
    }

    async fn list_tokens(&self, request: Request<ListTokensRequest>) -> Reply<ListTokensResponse> {
        self.authorize(request, Role::Admin).await?;
        Ok(Response::new(ListTokensResponse { tokens: self.store.usable_tokens().await? }))
    }

    async fn revoke_token(&self, request: Request<RevokeTokenRequest>) -> Reply<Token> {
        let (_, request) = self.authorize(request, Role::Admin).await?;
        Ok(Response::new(self.store.revoke_token(&request.token_id).await?))
    }

    async fn list_nodes(&self, request: Request<ListNodesRequest>) -> Reply<Items<Node>> {
        let (_, request) = self.authorize(request, Role::Viewer).await?;
        Ok(Response::new(Box::pin(streams::nodes(self.store.clone(), request))))
    }

    async fn label_node(&self, request: Request<LabelNodeRequest>) -> Reply<Node> {
        let (_, request) = self.authorize(request, Role::Admin).await?;
        Ok(Response::new(self.store.label_node(request).await?))
    }

    async fn revoke_node(&self, request: Request<RevokeNodeRequest>) -> Reply<Node> {
        let (actor, RevokeNodeRequest { name, remove }) = self.authorize(request, Role::Admin).await?;
        let node = self.store.revoke_node(&name, remove, &actor).await?;
        tracing::info!(node = name, actor, remove, "revoked");
        Ok(Response::new(node))
    }

    async fn submit_tasks(&self, request: Request<SubmitTasksRequest>) -> Reply<SubmitTasksResponse> {
        let (actor, SubmitTasksRequest { tasks }) = self.authorize(request, Role::Operator).await?;
        if tasks.len() > limits::SUBMIT_BATCH {
            return Err(Status::invalid_argument(format!(
                "one call takes at most {} tasks",
                limits::SUBMIT_BATCH
            )));
        }
        let verdicts = self.store.submit(tasks.into_iter().map(inspect).collect(), &actor).await?;
        let outcome = |verdict: Result<(), Failure>| match verdict {
            Ok(()) => Outcome::default(),
            Err(failure) => Outcome { error: failure.code.name().into(), message: failure.message },
        };
        Ok(Response::new(SubmitTasksResponse { outcomes: verdicts.into_iter().map(outcome).collect() }))
    }

    async fn list_tasks(&self, request: Request<ListTasksRequest>) -> Reply<Items<TaskRecord>> {
        let (_, request) = self.authorize(request, Role::Viewer).await?;
        Ok(Response::new(Box::pin(streams::tasks(self.store.clone(), request))))
    }

    async fn watch_tasks(&self, request: Request<WatchTasksRequest>) -> Reply<Items<TaskUpdate>> {
        let (_, request) = self.authorize(request, Role::Viewer).await?;
        Ok(Response::new(Box::pin(streams::updates(self.store.clone(), request.task_ids, self.heartbeat))))
    }

    async fn cancel_task(&self, request: Request<CancelTaskRequest>) -> Reply<TaskRecord> {
        let (actor, CancelTaskRequest { task_id, cancel }) = self.authorize(request, Role::Operator).await?;
        Ok(Response::new(self.store.cancel_task(&task_id, &cancel.unwrap_or_default(), &actor).await?))
    }

    async fn list_events(&self, request: Request<ListEventsRequest>) -> Reply<Items<Event>> {
        let (_, request) = self.authorize(request, Role::Viewer).await?;
        Ok(Response::new(Box::pin(streams::events(self.store.clone(), request, self.heartbeat))))
    }
}

/// Checks the form only. Whether the signature is good, and whose it is, is for the node to say.
fn inspect(signed: Signed) -> Result<Submission, Failure> {
    let task = signed.peek()?;
    limits::check_task(&task)?;
    if signed.payload.len() > limits::TASK_BYTES
        || signed.public_key.len() != 32
        || signed.signature.len() != 64
    {
        fail!(
            InvalidTask,
            "a task is at most {} bytes, with a key of 32 and a signature of 64",
            limits::TASK_BYTES
        );
    }
    Ok(Submission { task, signed })
}
