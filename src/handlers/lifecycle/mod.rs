//! Draining, rebooting, updating and removing the node's agent.

mod drain;
mod reboot;
mod uninstall;
mod update;

use std::path::Path;

pub use uninstall::uninstall_once_reported;

use super::Context;
use crate::catalog::lifecycle::{ExpectedPaths, RealPaths};
use crate::host::installation;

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
