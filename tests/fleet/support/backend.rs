//! What a platform's backend does, written from the comments in `proto/` alone.

use std::time::{SystemTime, UNIX_EPOCH};

use base64::prelude::*;
use ed25519_dalek::{Signature, Signer, SigningKey, VerifyingKey};
use prost::Message;
use sha2::{Digest, Sha256};
use tokio::runtime::Runtime;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity};

use super::wire::operator_client::OperatorClient;
use super::wire::{Signed, SubmitTasksRequest, Task, TaskResult};
use super::{Fleet, Value, json, text};

pub const MINUTE: i64 = 60_000_000;

pub fn now() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_micros().try_into().unwrap()
}

/// A task that is valid for an hour. `node` is the agent's `status`.
pub fn task(node: &Value, task_type: &str, params: &Value) -> Task {
    Task {
        task_id: uuid::Uuid::new_v4().to_string(),
        node_id: text(&node["node_id"]).into(),
        node_name: text(&node["node_name"]).into(),
        task_type: task_type.into(),
        params_json: params.to_string(),
        issued_at_us: now(),
        expires_at_us: now() + 60 * MINUTE,
        ..Task::default()
    }
}

/// Checks a result's signature and that it answers this very task.
pub fn verdict(task: &Signed, result: &Signed) -> TaskResult {
    let key = VerifyingKey::try_from(&result.public_key[..]).unwrap();
    let message = [b"gpuaas.v1.TaskResult\0", &result.payload[..]].concat();
    key.verify_strict(&message, &Signature::from_slice(&result.signature).unwrap()).unwrap();
    let result = TaskResult::decode(&result.payload[..]).unwrap();
    assert_eq!(result.task_sha256, Sha256::digest(&task.payload).to_vec());
    result
}

/// An Ed25519 key, for signing tasks or for logging in. The same name always gives the same key.
pub struct Key(SigningKey, String);

impl Key {
    pub fn named(name: &str) -> Self {
        Self(SigningKey::from_bytes(&Sha256::digest(name).into()), name.into())
    }

    fn blob(&self) -> Vec<u8> {
        [&b"\0\0\0\x0bssh-ed25519\0\0\0\x20"[..], self.0.verifying_key().as_bytes()].concat()
    }

    /// As in a `.pub` file.
    pub fn line(&self) -> String {
        format!("ssh-ed25519 {} {}", BASE64_STANDARD.encode(self.blob()), self.1)
    }

    pub fn fingerprint(&self) -> String {
        format!("SHA256:{}", BASE64_STANDARD_NO_PAD.encode(Sha256::digest(self.blob())))
    }

    pub fn sign(&self, task: &Task) -> Signed {
        self.sign_as("Task", task.encode_to_vec())
    }

    pub fn sign_as(&self, message: &str, payload: Vec<u8>) -> Signed {
        let signature = self
            .0
            .sign(&[format!("gpuaas.v1.{message}\0").as_bytes(), &payload].concat())
            .to_bytes()
            .to_vec();
        Signed { payload, public_key: self.0.verifying_key().to_bytes().into(), signature }
    }
}

/// A stock gRPC client with ordinary certificate checks.
pub struct Backend {
    pub channel: Channel,
    pub runtime: Runtime,
}

impl Backend {
    pub fn admin(fleet: &Fleet) -> Self {
        Self::connect(fleet, Some(&config(fleet)))
    }

    /// `credential` has a `certificate` and a `private_key`.
    pub fn connect(fleet: &Fleet, credential: Option<&Value>) -> Self {
        let authority = Certificate::from_pem(text(&config(fleet)["ca_certificate"]));
        let mut tls = ClientTlsConfig::new().ca_certificate(authority);
        if let Some(credential) = credential {
            tls = tls.identity(Identity::from_pem(
                text(&credential["certificate"]),
                text(&credential["private_key"]),
            ));
        }
        let endpoint = Endpoint::from_shared(format!("https://{}", fleet.address)).unwrap();
        let runtime = Runtime::new().unwrap();
        Self { channel: runtime.block_on(endpoint.tls_config(tls).unwrap().connect()).unwrap(), runtime }
    }

    pub fn operator(&self) -> OperatorClient<Channel> {
        OperatorClient::new(self.channel.clone())
    }

    /// The controller's error code for each task, which is empty if it was stored.
    pub fn submit(&self, tasks: &[Signed]) -> Result<Vec<String>, tonic::Status> {
        let reply = self
            .runtime
            .block_on(self.operator().submit_tasks(SubmitTasksRequest { tasks: tasks.into() }))?;
        Ok(reply.into_inner().outcomes.into_iter().map(|outcome| outcome.error).collect())
    }

    /// Submits a task, and gives the CLI's report of its end.
    #[track_caller]
    pub fn run(&self, fleet: &Fleet, signed: Signed) -> Value {
        let task_id = Task::decode(&signed.payload[..]).unwrap().task_id;
        assert_eq!(self.submit(&[signed]).unwrap(), [""]);
        fleet.result_of(&json!({ "task_id": task_id }))
    }
}

fn config(fleet: &Fleet) -> Value {
    toml::from_str(&fleet.read("config.toml")).unwrap()
}
