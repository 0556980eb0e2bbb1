//! HTTP over an engine's Unix socket.

use std::fmt;
use std::path::Path;
use std::time::Duration;

use reqwest::header::CONTENT_TYPE;
use reqwest::{Client, Method, RequestBuilder, Response, StatusCode, Url};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize};

use crate::base::text::with_causes;
use crate::catalog::workloads::Runtime;
use crate::host::transcript::redact;
use crate::protocol::{Because, Code, Failure};

/// For a question. What changes something may take as long as its task allows.
const ANSWER_DEADLINE: Duration = Duration::from_secs(90);

/// The first two numbers of a release or of an API.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u32, pub u32);

impl Version {
    pub fn of(text: &str) -> Self {
        let mut numbers = text.trim().trim_start_matches('v').split(|c: char| !c.is_ascii_digit());
        let mut next = || numbers.next().and_then(|number| number.parse().ok()).unwrap_or_default();
        Self(next(), next())
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

/// A client that reaches only this host, and speaks no TLS.
pub fn local_client() -> reqwest::ClientBuilder {
    Client::builder().no_proxy().tls_certs_only([]).redirect(reqwest::redirect::Policy::none())
}

#[derive(Clone)]
pub struct Api {
    runtime: Runtime,
    client: Client,
    /// Absent until the engine has said which versions it takes.
    pub version: Option<Version>,
}

impl Api {
    pub fn new(runtime: Runtime, socket: &Path) -> Result<Self, Failure> {
        // Podman's service exits when it is idle, and a kept connection would race with that.
        let client = local_client().unix_socket(socket).pool_max_idle_per_host(0).build();
        Ok(Self { runtime, client: client.cannot(format!("make a client for {runtime}"))?, version: None })
    }

    pub fn get(&self, path: &str, query: &[(&str, &str)]) -> Call {
        self.call(Method::GET, path, query).with(|request| request.timeout(ANSWER_DEADLINE))
    }

    pub fn post(&self, path: &str, query: &[(&str, &str)]) -> Call {
        self.call(Method::POST, path, query)
    }

    pub fn delete(&self, path: &str, query: &[(&str, &str)]) -> Call {
        self.call(Method::DELETE, path, query)
    }

    fn call(&self, method: Method, path: &str, query: &[(&str, &str)]) -> Call {
        let mut url = Url::parse_with_params("http://localhost", query).expect("the URL is a constant");
        url.set_path(&self.version.map_or(path.into(), |version| format!("/v{version}{path}")));
        Call { runtime: self.runtime, request: self.client.request(method, url) }
    }
}

/// A request. Each way to send it takes what it does, to follow "cannot".
pub struct Call {
    runtime: Runtime,
    request: RequestBuilder,
}

impl Call {
    pub fn with(self, change: impl FnOnce(RequestBuilder) -> RequestBuilder) -> Self {
        Self { request: change(self.request), ..self }
    }

    pub fn body(self, body: &impl Serialize) -> Result<Self, Failure> {
        let json = serde_json::to_vec(body).cannot("encode a request")?;
        Ok(self.with(|request| request.header(CONTENT_TYPE, "application/json").body(json)))
    }

    /// A 404 is `not_found`. A 304, for what is already so, is a success.
    pub async fn send(self, action: &str) -> Result<Response, Failure> {
        #[derive(Deserialize)]
        struct Refusal {
            message: String,
        }
        let runtime = self.runtime;
        let response = self.request.send().await.map_err(|error| broken(runtime, action, error))?;
        let code = match response.status() {
            status if status.is_success() || status == StatusCode::NOT_MODIFIED => return Ok(response),
            StatusCode::NOT_FOUND => Code::NotFound,
            _ => Code::CommandFailed,
        };
        let text = response.text().await.map_err(|error| broken(runtime, action, error))?;
        let cause = serde_json::from_str::<Refusal>(&text).map_or(text, |refusal| refusal.message);
        Err(code.with(format!("{runtime} cannot {action}: {}", redact(cause.trim()))))
    }

    pub async fn read<T: DeserializeOwned>(self, action: &str) -> Result<T, Failure> {
        let runtime = self.runtime;
        let body = self.send(action).await?.bytes().await.map_err(|error| broken(runtime, action, error))?;
        serde_json::from_slice(&body).cannot(format!("understand {runtime} when asked to {action}"))
    }
}

pub fn broken(runtime: Runtime, action: &str, error: reqwest::Error) -> Failure {
    let code = if error.is_timeout() { Code::Timeout } else { Code::HostError };
    code.with(format!(
        "{runtime} did not answer when asked to {action}: {}",
        with_causes(&error.without_url())
    ))
}

pub fn if_found<T>(result: Result<T, Failure>) -> Result<Option<T>, Failure> {
    match result {
        Err(Failure { code: Code::NotFound, .. }) => Ok(None),
        other => other.map(Some),
    }
}

/// Go writes an empty list or map as `null`.
pub fn or_empty<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(source: D) -> Result<T, D::Error> {
    Option::deserialize(source).map(Option::unwrap_or_default)
}
