//! Fetching a file whose hash is known.

use std::path::Path;
use std::time::Duration;

use reqwest::{Certificate, Client, RequestBuilder};
use sha2::{Digest as _, Sha256};
use tokio::io::AsyncWriteExt;
use tokio::time::Instant;

use super::progress;
use super::transcript::redact;
use crate::base::text::{self, with_causes};
use crate::base::variables;
use crate::catalog::values::{self, Url};
use crate::protocol::{Because, Code, Failure, fail};

const SILENCE: Duration = Duration::from_secs(60);
const REPORT_EVERY: Duration = Duration::from_secs(2);

pub struct Download<'a> {
    pub url: &'a Url,
    pub sha256: values::Sha256,
    pub most_bytes: u64,
    /// A PEM file with authorities to trust besides the host's.
    pub ca_bundle: Option<&'a Path>,
    /// A file of variables with a token, or a user name and password.
    pub credentials: Option<&'a Path>,
}

impl Download<'_> {
    /// What is at `target` after a failure is of no use.
    pub async fn to(&self, target: &Path) -> Result<(), Failure> {
        let shown = redact(self.url.0.as_str());
        let lost = |error: reqwest::Error| {
            Code::DownloadFailed
                .with(format!("cannot download {shown}: {}", with_causes(&error.without_url())))
        };
        let mut response =
            self.request()?.send().await.and_then(reqwest::Response::error_for_status).map_err(lost)?;
        let total = response.content_length().map(|bytes| format!(" of {}", bytes >> 20)).unwrap_or_default();
        progress::report(&format!("downloading {shown}"));

        let writing = format!("write {}", target.display());
        let mut file = tokio::fs::File::create(target).await.cannot(&writing)?;
        let (mut hash, mut bytes, mut reported) = (Sha256::new(), 0, Instant::now());
        while let Some(chunk) = response.chunk().await.map_err(lost)? {
            bytes += chunk.len() as u64;
            if bytes > self.most_bytes {
                fail!(BadDownload, "{shown} is larger than the limit of {} MiB", self.most_bytes >> 20);
            }
            hash.update(&chunk);
            file.write_all(&chunk).await.cannot(&writing)?;
            if reported.elapsed() > REPORT_EVERY {
                reported = Instant::now();
                progress::report(&format!("downloaded {}{total} MiB", bytes >> 20));
            }
        }
        file.flush().await.cannot(&writing)?;
        file.sync_all().await.cannot(&writing)?;
        let found: [u8; 32] = hash.finalize().into();
        if found != self.sha256.0 {
            fail!(
                BadDownload,
                "the SHA-256 of {shown} is {}, not {}",
                hex::encode(found),
                hex::encode(self.sha256.0)
            );
        }
        Ok(())
    }

    fn request(&self) -> Result<RequestBuilder, Failure> {
        let read = |path: &Path| text::read_file(path).cannot(format!("read {}", path.display()));
        let mut client = Client::builder().connect_timeout(SILENCE).read_timeout(SILENCE).referer(false);
        if let Some(path) = self.ca_bundle {
            match Certificate::from_pem_bundle(read(path)?.as_bytes()) {
                Ok(authorities) if !authorities.is_empty() => client = client.tls_certs_merge(authorities),
                _ => fail!(InvalidParams, "{} holds no PEM certificate", path.display()),
            }
        }
        let request = client.build().cannot("set up TLS for the download")?.get(self.url.0.clone());
        let Some(path) = self.credentials else { return Ok(request) };
        let values = variables::parse(&read(path)?)
            .map_err(|cause| Code::InvalidParams.with(format!("{}: {cause}", path.display())))?;
        match ["REGISTRY_TOKEN", "REGISTRY_USERNAME", "REGISTRY_PASSWORD"].map(|name| values.get(name)) {
            [_, Some(username), Some(password)] => Ok(request.basic_auth(username, Some(password))),
            [Some(token), ..] => Ok(request.bearer_auth(token)),
            _ => fail!(
                InvalidParams,
                "{} sets neither REGISTRY_TOKEN nor REGISTRY_USERNAME and REGISTRY_PASSWORD",
                path.display()
            ),
        }
    }
}
