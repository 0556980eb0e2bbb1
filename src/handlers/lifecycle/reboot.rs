use std::time::Duration;

use crate::base::time::show_duration;
use crate::catalog::Task;
use crate::catalog::lifecycle::{Reboot, Rebooted};
use crate::handlers::census::tenant_work;
use crate::handlers::{Context, Handler};
use crate::host::systemd::Systemd;
use crate::host::{machine, packages};
use crate::protocol::{Failure, fail};

const BOOT_ID: &str = "boot_id";
const SHUTDOWN_PATIENCE: Duration = Duration::from_secs(30 * 60);

impl Handler for Reboot {
    type Step = &'static str;

    async fn plan(&self, cx: &Context) -> Result<Vec<&'static str>, Failure> {
        if cx.remember(BOOT_ID, machine::boot_id()?)? != machine::boot_id()? {
            return Ok(Vec::new());
        }
        Systemd::connect().await?;
        if !self.force && !cx.has_begun() {
            // Cutting dpkg off could leave a host that does not boot.
            packages::wait_for_lock(cx.timeout(Self::TIMEOUT) / 2).await?;
            let work = tenant_work(cx).await?;
            if !work.is_empty() {
                fail!(Busy, "tenant work is running: {}; force=true reboots all the same", work.join(", "));
            }
        }
        Ok(vec!["reboot"])
    }

    /// Never returns if all goes well: the next boot's agent runs the task again, and finds nothing to do.
    async fn apply(&self, _: &'static str, cx: &Context) -> Result<(), Failure> {
        let systemd = Systemd::connect().await?;
        cx.hand_over()?;
        if let Err(failure) = systemd.reboot().await {
            // The bus may go down before it has carried the answer.
            tokio::time::sleep(Duration::from_secs(30)).await;
            return Err(failure);
        }
        tokio::time::sleep(SHUTDOWN_PATIENCE).await;
        fail!(
            Timeout,
            "the host was told to reboot {} ago, and is still up",
            show_duration(SHUTDOWN_PATIENCE)
        )
    }

    async fn verify(&self, cx: &Context) -> Result<Rebooted, Failure> {
        let previous_boot_id = cx.recall(BOOT_ID)?.unwrap_or_default();
        Ok(Rebooted {
            reboot_scheduled: true,
            reason: self.reason.clone(),
            previous_boot_id,
            boot_id: machine::boot_id()?,
        })
    }
}
