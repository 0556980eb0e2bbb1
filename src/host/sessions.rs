//! Everything that keeps a user's programs running, or starts them again.

use std::path::PathBuf;

use super::exec::Command;
use super::processes;
use super::systemd::{self, Systemd};
use crate::base::file;
use crate::protocol::{Because, Failure};

fn linger_marker(user: &str) -> PathBuf {
    format!("/var/lib/systemd/linger/{user}").into()
}

fn crontab(user: &str) -> PathBuf {
    format!("/var/spool/cron/crontabs/{user}").into()
}

/// Holds her logins and her own service manager, with whatever she started there through sudo.
fn slice(uid: u32) -> String {
    format!("user-{uid}.slice")
}

pub fn lingers(user: &str) -> bool {
    linger_marker(user).exists()
}

pub async fn stop_lingering(user: &str) -> Result<(), Failure> {
    if systemd::is_running() {
        // It fails for an account that is already gone, whose marker must go all the same.
        Command::new("loginctl").args(["disable-linger", "--", user]).finish().await?;
    }
    file::remove(&linger_marker(user)).cannot(format!("stop {user} from lingering"))
}

pub fn has_crontab(user: &str) -> bool {
    crontab(user).exists()
}

pub fn remove_crontab(user: &str) -> Result<(), Failure> {
    file::remove(&crontab(user)).cannot(format!("remove the crontab of {user}"))
}

pub async fn any(uid: u32) -> Result<bool, Failure> {
    Ok(!processes::of_user(uid).is_empty()
        || (systemd::is_running() && Systemd::connect().await?.state(&slice(uid)).await?.is_live()))
}

pub async fn end_all(uid: u32) -> Result<(), Failure> {
    processes::end_all(uid).await?;
    if systemd::is_running() {
        let systemd = Systemd::connect().await?;
        systemd.kill(&slice(uid)).await;
        systemd.stop(&slice(uid)).await?;
        processes::end_all(uid).await?;
    }
    Ok(())
}
