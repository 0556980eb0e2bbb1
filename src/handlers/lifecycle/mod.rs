//! Draining, rebooting, updating and removing the node's agent.

mod drain;
mod reboot;
mod uninstall;
mod update;

use std::path::Path;

pub use uninstall::uninstall_once_reported;

use super::Context;
use crate::base::text::count;
use crate::catalog::lifecycle::{ExpectedPaths, RealPaths};
use crate::host::systemd::Systemd;
use crate::host::{installation, processes};
use crate::protocol::Failure;
use crate::state::records::{ManagedService, ManagedUser, service_unit};

/// What a reboot would interrupt, and a drain waits for.
async fn tenant_work(cx: &Context) -> Result<Vec<String>, Failure> {
    // These first: one that ends while the rest is read has by then left its work for us to find.
    let arriving = cx.node.arriving.borrow().clone();
    let mut work: Vec<_> =
        arriving.iter().filter_map(|task| Some(format!("a running {} task", task.upgrade()?))).collect();
    for user in cx.state().all::<ManagedUser>()? {
        let running = processes::of_user(user.uid).len();
        work.extend((running > 0).then(|| format!("{} of user {}", count(running, "process"), user.name)));
    }
    for service in cx.state().all::<ManagedService>()? {
        let live = Systemd::connect().await?.state(&service_unit(&service.name)).await?.is_live();
        work.extend(live.then(|| format!("service {}", service.name)));
    }
    Ok(work)
}

/// Gives the real value, with a warning if the caller expected another.
fn compared(field: &str, expected: Option<&Path>, real: &Path, cx: &Context) -> String {
    if let Some(expected) = expected.filter(|expected| *expected != real) {
        cx.warn(format!(
            "{field} is {}, not {}; the package owns its paths",
            real.display(),
            expected.display()
        ));
    }
    real.to_string_lossy().into_owned()
}

fn real_paths(expected: &ExpectedPaths, cx: &Context) -> RealPaths {
    let unit = expected
        .systemd_unit_name
        .as_deref()
        .map(|unit| format!("{}.service", unit.trim_end_matches(".service")));
    RealPaths {
        install_root: compared("install_root", expected.install_root.as_deref(), Path::new("/usr"), cx),
        env_file_path: compared(
            "env_file_path",
            expected.env_file_path.as_deref(),
            &cx.node.settings_file,
            cx,
        ),
        systemd_unit_name: compared(
            "systemd_unit_name",
            unit.as_ref().map(Path::new),
            Path::new(installation::UNIT),
            cx,
        ),
    }
}
