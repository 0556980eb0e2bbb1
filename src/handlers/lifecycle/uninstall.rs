use std::time::Duration;

use super::{compared, real_paths};
use crate::catalog::lifecycle::{Uninstall, Uninstalled};
use crate::catalog::values::AbsolutePath;
use crate::handlers::{Context, Handler, Node};
use crate::host::installation;
use crate::protocol::{Failure, fail};
use crate::state::Record;
use crate::state::records::{InstalledLines, KeptHome, TENANT_KINDS, Uninstalling};
use crate::state::workloads::KeptVolumes;

impl Handler for Uninstall {
    type Step = &'static str;

    async fn plan(&self, cx: &Context) -> Result<Vec<&'static str>, Failure> {
        installation::require_packaged().await?;
        let held: Vec<_> = cx
            .state()
            .holdings(&[TENANT_KINDS, &[KeptHome::KIND, KeptVolumes::KIND]].concat())?
            .iter()
            .map(|it| format!("{} {}", it.kind, it.name))
            .collect();
        let mut keys = cx.state().all::<InstalledLines>()?;
        keys.retain(|installed| cx.policy().adopt_users.contains(&installed.username));
        // An adopted account never leaves the ledger, so it cannot be a reason to refuse.
        keys.iter()
            .for_each(|keys| cx.warn(format!("the keys installed for {} stay on the host", keys.username)));
        if !held.is_empty() && !self.force {
            fail!(Busy, "the node still holds {}; force=true leaves these behind", held.join(", "));
        }
        held.iter().for_each(|holding| cx.warn(format!("{holding} stays on the host, unmanaged")));
        Ok(vec!["schedule the agent's removal"])
    }

    async fn apply(&self, _: &'static str, cx: &Context) -> Result<(), Failure> {
        cx.hand_over()?;
        Ok(cx.state().put(&Uninstalling {})?)
    }

    async fn verify(&self, cx: &Context) -> Result<Uninstalled, Failure> {
        let real = |field, expected: &Option<AbsolutePath>| {
            compared(field, expected.as_deref(), &cx.node.credential_file, cx)
        };
        Ok(Uninstalled {
            uninstall_scheduled: cx.state().get::<Uninstalling>("")?.is_some(),
            reason: self.reason.clone(),
            paths: real_paths(&self.expected, cx),
            cert_path: real("cert_path", &self.cert_path),
            key_path: real("key_path", &self.key_path),
            ca_bundle_path: real("ca_bundle_path", &self.ca_bundle_path),
            node_cert_ca_bundle_path: real("node_cert_ca_bundle_path", &self.node_cert_ca_bundle_path),
        })
    }
}

/// Runs for as long as the agent does. The purge starts only once the controller has stored every result.
pub async fn uninstall_once_reported(node: &Node) {
    let attempt = async || {
        if node.state.get::<Uninstalling>("")?.is_none() || !node.state.is_all_reported()? {
            return Ok(false);
        }
        installation::copy_self_as_updater()?;
        installation::start_updater("uninstall", &node.state_folder).await.map(|()| true)
    };
    loop {
        match attempt().await {
            Ok(true) => return tracing::info!("uninstalling"),
            Ok(false) => node.acknowledged.notified().await,
            Err(failure) => {
                tracing::error!("cannot uninstall yet: {failure}");
                tokio::time::sleep(Duration::from_secs(10)).await;
            }
        }
    }
}
