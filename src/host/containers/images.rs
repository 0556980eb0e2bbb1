//! Pulling images, and what the engine has of them.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE;
use serde::Deserialize;

use super::Engine;
use super::api::{Call, broken, if_found, or_empty};
use crate::catalog::workloads::{Image, RegistryAuth};
use crate::host::progress;
use crate::host::transcript::redact;
use crate::protocol::{Because, Code, Failure, fail};

/// The engine counts bytes many times a second, for each layer.
const BYTE_COUNT_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct LocalImage {
    pub id: String,
    #[serde(default, deserialize_with = "or_empty")]
    repo_digests: Vec<String>,
}

impl LocalImage {
    fn digests(&self) -> impl Iterator<Item = (&str, &str)> {
        self.repo_digests.iter().filter_map(|reference| reference.split_once('@'))
    }

    /// Its digest in the repository that `reference` names, or else in any.
    pub fn digest(&self, reference: &str) -> Option<&str> {
        let best = self.digests().max_by_key(|(repository, digest)| {
            (reference.ends_with(digest), reference.starts_with(repository))
        });
        best.map(|(_, digest)| digest)
    }
}

/// One line of a pull's reply, which has status 200 even when it ends in an error.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Event {
    id: String,
    status: String,
    progress_detail: Option<Bytes>,
    error: Option<String>,
    error_detail: Option<Detail>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Bytes {
    current: i64,
    total: i64,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Detail {
    message: String,
}

impl Engine {
    /// By reference or by id.
    pub async fn image(&self, name: &str) -> Result<Option<LocalImage>, Failure> {
        if_found(
            self.api.get(&format!("/images/{name}/json"), &[]).read(&format!("inspect image {name}")).await,
        )
    }

    /// Whether the registry is known to have what we have. Podman cannot ask without pulling.
    pub async fn is_current(&self, image: &Image, local: &LocalImage, auth: Option<&RegistryAuth>) -> bool {
        #[derive(Deserialize)]
        struct Remote {
            #[serde(rename = "Descriptor")]
            descriptor: Descriptor,
        }
        #[derive(Deserialize)]
        struct Descriptor {
            digest: String,
        }
        let call = authorized(self.api.get(&format!("/distribution/{image}/json"), &[]), image, auth);
        let remote = call.read::<Remote>("ask a registry").await;
        remote.is_ok_and(|remote| local.digests().any(|(_, digest)| digest == remote.descriptor.digest))
    }

    pub async fn pull(&self, image: &Image, auth: Option<&RegistryAuth>) -> Result<(), Failure> {
        self.follow_pull(image, auth).await.map_err(|failure| explain(failure, image, auth))?;
        if self.image(&image.to_string()).await?.is_none() {
            fail!(VerificationFailed, "{} reported no error, but does not have {image}", self.runtime);
        }
        Ok(())
    }

    async fn follow_pull(&self, image: &Image, auth: Option<&RegistryAuth>) -> Result<(), Failure> {
        let (runtime, action) = (self.runtime, format!("pull {image}"));
        let call =
            self.api.post("/images/create", &[("fromImage", &image.repository), ("tag", &image.version)]);
        let mut response = authorized(call, image, auth).send(&action).await?;
        let (mut pending, mut last_shown) = (Vec::new(), BTreeMap::new());
        while let Some(chunk) = response.chunk().await.map_err(|error| broken(runtime, &action, error))? {
            pending.extend(chunk);
            let mut events = serde_json::Deserializer::from_slice(&pending).into_iter::<Event>();
            for event in
                events.by_ref().take_while(|event| !event.as_ref().is_err_and(|error| error.is_eof()))
            {
                let event = event.cannot(format!("follow the pull of {image}"))?;
                if let Some(cause) =
                    event.error.as_ref().or(event.error_detail.as_ref().map(|it| &it.message))
                {
                    fail!(CommandFailed, "{runtime} cannot {action}: {}", redact(cause));
                }
                show(event, &mut last_shown);
            }
            let read = events.byte_offset();
            pending.drain(..read);
        }
        Ok(())
    }
}

fn show(Event { id, status, progress_detail, .. }: Event, last_shown: &mut BTreeMap<String, Instant>) {
    let line = if id.is_empty() { status } else { format!("{id}: {status}") };
    if last_shown.get(&line).is_some_and(|shown| shown.elapsed() < BYTE_COUNT_INTERVAL) {
        return;
    }
    match progress_detail {
        Some(Bytes { current, total: total @ 1.. }) => {
            progress::report(&format!("{line} {:.1} of {:.1} MB", current as f64 / 1e6, total as f64 / 1e6))
        }
        _ => progress::report(&line),
    }
    last_shown.insert(line, Instant::now());
}

fn authorized(call: Call, image: &Image, auth: Option<&RegistryAuth>) -> Call {
    let Some(RegistryAuth { username, password, .. }) = auth else { return call };
    let login = serde_json::json!({ "username": &**username, "password": password.expose(), "serveraddress": image.registry() });
    // Docker takes the other base64 alphabet for no login at all, which only some passwords reveal.
    call.with(|request| request.header("X-Registry-Auth", URL_SAFE.encode(login.to_string())))
}

/// Leads with what to do. Registries word the same refusal in many ways.
fn explain(failure: Failure, image: &Image, auth: Option<&RegistryAuth>) -> Failure {
    let (registry, cause) = (image.registry(), failure.message.replace(&image.repository, "").to_lowercase());
    let says = |signs: &[&str]| signs.iter().any(|sign| cause.contains(sign));
    let (code, advice) = match auth {
        // Some do not tell a stranger whether a repository exists.
        _ if says(&["does not exist or may require", "access to the resource is denied"]) => (
            Code::NotFound,
            format!("{registry} has no such image, or hides it: check the name and registry_auth"),
        ),
        Some(auth) if says(&["unauthorized", "authentication", "password", "denied"]) => (
            Code::CommandFailed,
            format!(
                "{registry} refused the login of {}: check the username and password in registry_auth",
                &*auth.username
            ),
        ),
        None if says(&["unauthorized", "authentication", "no basic auth"]) => {
            (Code::CommandFailed, format!("{registry} wants a login: give registry_auth"))
        }
        _ if failure.code == Code::NotFound || says(&["manifest unknown", "not found"]) => {
            (Code::NotFound, format!("{registry} has no such image: check the name and the tag"))
        }
        _ => return failure,
    };
    code.with(format!("{advice}; {failure}"))
}
