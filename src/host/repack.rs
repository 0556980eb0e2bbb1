//! Making a `.deb` again from an installed package, since dpkg keeps no copy to go back to.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use super::exec::Command;
use crate::base::file::{self, if_exists};
use crate::protocol::{Because, Failure};

/// What dpkg has added to the package's own control fields.
const STATUS_FIELDS: [&str; 5] =
    ["Status:", "Conffiles:", "Config-Version:", "Triggers-Pending:", "Triggers-Awaited:"];
/// Packed in place of a conffile that was edited. Packing the edit would make it the package's own default,
/// which the next upgrade would overwrite without asking.
const STAND_IN: &str = "# The default content of this file was not kept.\n";

pub async fn repack(package: &str, deb: &Path) -> Result<(), Failure> {
    let action = format!("save the installed {package}");
    let tree = tempfile::tempdir_in(file::folder_of(deb)).cannot(&action)?;
    let root = tree.path().join("root");
    let control = root.join("DEBIAN");
    fs::create_dir_all(&control).cannot(&action)?;

    let query =
        async |arguments: &[&str]| Command::new("dpkg-query").args(arguments).arg(package).read().await;
    let status = query(&["--status"]).await?;
    file::replace(&control.join("control"), without_status(&status), file::PUBLIC).cannot(&action)?;
    for path in query(&["--control-path"]).await?.lines().map(Path::new) {
        fs::copy(path, control.join(path.extension().unwrap_or_default())).cannot(&action)?;
    }
    for path in query(&["--listfiles"]).await?.lines().filter_map(|path| path.strip_prefix('/')) {
        copy_entry(&Path::new("/").join(path), &root.join(path)).cannot(format!("{action}: /{path}"))?;
    }

    let mut conffiles = String::new();
    for line in query(&["--show", "--showformat=${Conffiles}"]).await?.lines() {
        let [path, original] = line.split_whitespace().collect::<Vec<_>>()[..] else { continue };
        if !Command::new("md5sum").arg(path).finish().await?.stdout.starts_with(original) {
            file::replace(&root.join(path.trim_start_matches('/')), STAND_IN, file::PRIVATE)
                .cannot(&action)?;
        }
        conffiles += &format!("{path}\n");
    }
    file::replace(&control.join("conffiles"), conffiles, file::PUBLIC).cannot(&action)?;
    Command::new("dpkg-deb")
        .args(["--root-owner-group", "-Znone", "--build"])
        .arg(root)
        .arg(deb)
        .read()
        .await?;
    fs::File::open(deb).and_then(|deb| deb.sync_all()).cannot(action)
}

fn without_status(status: &str) -> String {
    let lines: Vec<_> = status.lines().collect();
    let fields = lines.chunk_by(|_, next| next.starts_with(' '));
    let own = fields.filter(|field| !STATUS_FIELDS.iter().any(|name| field[0].starts_with(name)));
    own.flatten().map(|line| format!("{line}\n")).collect()
}

/// A file that is listed may be missing, as man pages are on a minimized host.
fn copy_entry(from: &Path, to: &Path) -> std::io::Result<()> {
    match if_exists(from.symlink_metadata())? {
        None => Ok(()),
        Some(_) if from.is_dir() => fs::create_dir_all(to),
        Some(entry) if entry.is_symlink() => symlink(fs::read_link(from)?, to),
        Some(_) => fs::copy(from, to).map(drop),
    }
}
