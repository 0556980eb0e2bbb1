//! Docker and Podman, through the Engine API that both serve. Nothing here puts a tenant's text in an argv.

mod api;
pub mod binds;
pub mod cdi;
pub mod compose;
mod container;
mod images;
pub mod labels;
pub mod readiness;
pub mod spec;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use self::api::{Api, Version, if_found, or_empty};
pub use self::container::Container;
pub use self::images::LocalImage;
use self::labels::Labels;
use super::exec::{self, Command};
use crate::catalog::workloads::Runtime;
use crate::protocol::{Failure, fail};

/// What the requests here were written against. They mean the same from 1.40 to 1.52.
const PREFERRED_API: Version = Version(1, 44);

#[derive(Clone)]
pub struct Engine {
    pub runtime: Runtime,
    /// Such as `26.1.5+dfsg1`.
    pub release: String,
    socket: PathBuf,
    api: Api,
}

/// What a workload has besides its containers.
#[derive(Clone, Copy, PartialEq)]
pub enum Asset {
    Network,
    Volume,
}

impl Asset {
    pub fn noun(self) -> &'static str {
        match self {
            Self::Network => "network",
            Self::Volume => "volume",
        }
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Labelled {
    pub name: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub labels: Labels,
}

/// Where the runtime's program is, if it is installed. Some packages hold Docker's daemon without its client.
pub fn program(runtime: Runtime) -> Option<PathBuf> {
    exec::find(runtime.name()).or_else(|| exec::find("dockerd").filter(|_| runtime == Runtime::Docker))
}

impl Engine {
    pub async fn connect(runtime: Runtime) -> Result<Self, Failure> {
        let socket = Path::new(match runtime {
            Runtime::Docker => "/run/docker.sock",
            Runtime::Podman => "/run/podman/podman.sock",
        });
        if !socket.exists() {
            if program(runtime).is_none() {
                fail!(Unsupported, "{runtime} is not installed on this host");
            }
            if runtime == Runtime::Docker {
                fail!(Unsupported, "docker is not running: try `systemctl enable --now docker`");
            }
            // Podman has no daemon that someone chose to stop. Its socket only starts a helper on demand.
            Command::new("systemctl").args(["start", "podman.socket"]).read().await?;
        }
        Self::at(runtime, socket).await
    }

    async fn at(runtime: Runtime, socket: &Path) -> Result<Self, Failure> {
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct About {
            version: String,
            api_version: String,
            #[serde(default, rename = "MinAPIVersion")]
            oldest_api: String,
            #[serde(default, deserialize_with = "or_empty")]
            components: Vec<Labelled>,
        }
        let mut api = Api::new(runtime, socket)?;
        let about: About = api.get("/version", &[]).read("tell its version").await?;
        if runtime == Runtime::Docker && about.components.iter().any(|part| part.name == "Podman Engine") {
            fail!(Unsupported, "docker is not installed on this host: its socket leads to Podman");
        }
        // No one version suits both Podman and a recent Docker.
        api.version =
            Some(PREFERRED_API.max(Version::of(&about.oldest_api)).min(Version::of(&about.api_version)));
        Ok(Self { runtime, release: about.version, socket: socket.into(), api })
    }

    pub async fn assets(&self, asset: Asset) -> Result<Vec<Labelled>, Failure> {
        #[derive(Deserialize)]
        struct Volumes {
            #[serde(rename = "Volumes", deserialize_with = "or_empty")]
            list: Vec<Labelled>,
        }
        match asset {
            Asset::Network => self.api.get("/networks", &[]).read("list networks").await,
            Asset::Volume => Ok(self.api.get("/volumes", &[]).read::<Volumes>("list volumes").await?.list),
        }
    }

    /// The names of those that bear the workload's label.
    pub async fn assets_of(&self, asset: Asset, workload: &str) -> Result<Vec<String>, Failure> {
        let all = self.assets(asset).await?.into_iter();
        let mut names: Vec<_> =
            all.filter(|it| it.labels.workload() == Some(workload)).map(|it| it.name).collect();
        names.sort();
        Ok(names)
    }

    pub async fn ensure_volume(&self, name: &str, workload: &str) -> Result<(), Failure> {
        if self.assets_of(Asset::Volume, workload).await?.iter().any(|existing| existing == name) {
            return Ok(());
        }
        let volume = Labelled { name: name.into(), labels: Labels::of_workload(workload) };
        self.api
            .post("/volumes/create", &[])
            .body(&volume)?
            .send(&format!("create volume {name}"))
            .await
            .map(drop)
    }

    pub async fn remove_asset(&self, asset: Asset, name: &str) -> Result<(), Failure> {
        let call = self.api.delete(&format!("/{}s/{name}", asset.noun()), &[]);
        if_found(call.send(&format!("remove {} {name}", asset.noun())).await).map(drop)
    }
}
