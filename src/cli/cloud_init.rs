//! User data that installs the agent on a new host and lets it enroll.

use reqwest::Url;
use serde::Serialize;
use sha2::{Digest as _, Sha256};

use super::tokens::{Invitation, shell_word};
use crate::base::text::with_causes;
use crate::client::{Error, Result};
use crate::protocol::Digest;

#[derive(Serialize)]
struct CloudConfig {
    write_files: [File; 2],
    runcmd: [[&'static str; 1]; 1],
}

#[derive(Serialize)]
struct File {
    path: &'static str,
    permissions: &'static str,
    content: String,
}

const INSTALLER: &str = "/var/lib/cloud/gpuaas-install";

/// The settings are in place before the package, whose first start therefore enrolls.
pub fn user_data(invitation: &Invitation, package: &Url, sha256: Digest) -> String {
    let variable =
        |(flag, value): (&str, String)| format!("GPUAAS_{}={value}\n", flag.to_uppercase().replace('-', "_"));
    let installer = format!(
        "#!/bin/sh\n\
         set -eu\n\
         export DEBIAN_FRONTEND=noninteractive\n\
         deb=$(mktemp --suffix=.deb)\n\
         trap 'rm -f \"$deb\"' EXIT\n\
         curl --fail --silent --show-error --location --retry 10 --retry-connrefused --output \"$deb\" {}\n\
         echo \"{}  $deb\" | sha256sum --check\n\
         chmod 644 \"$deb\"\n\
         apt-get update || true\n\
         apt-get install --yes -o DPkg::Lock::Timeout=600 -o Dpkg::Options::=--force-confold \"$deb\"\n",
        shell_word(package.as_str()),
        hex::encode(sha256),
    );
    let settings = invitation.settings().into_iter().map(variable).collect();
    let write_files = [
        File { path: "/etc/gpuaas/node-agent.env", permissions: "0600", content: settings },
        File { path: INSTALLER, permissions: "0700", content: installer },
    ];
    format!(
        "#cloud-config\n{}",
        serde_saphyr::to_string(&CloudConfig { write_files, runcmd: [[INSTALLER]] })
            .unwrap_or_default()
            .trim_end()
    )
}

/// The hash of the package as it is served now.
pub async fn hash(package: &Url) -> Result<Digest> {
    let download = async {
        let client = reqwest::Client::builder().read_timeout(std::time::Duration::from_secs(60)).build()?;
        let (mut response, mut hash) =
            (client.get(package.clone()).send().await?.error_for_status()?, Sha256::new());
        while let Some(chunk) = response.chunk().await? {
            hash.update(&chunk);
        }
        Ok(hash.finalize().into())
    };
    download.await.map_err(|error: reqwest::Error| {
        Error::Usage(format!(
            "cannot download the package to hash it: {}; give --package-sha256",
            with_causes(&error.without_url())
        ))
    })
}
