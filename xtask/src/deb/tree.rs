//! The files of a package, laid out as `dpkg-deb` wants them.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::process::Checked;

pub struct Tree(TempDir);

impl Tree {
    pub fn new() -> Result<Self> {
        Ok(Self(tempfile::tempdir()?))
    }

    pub fn root(&self) -> &Path {
        self.0.path()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root().join(name.trim_start_matches('/'))
    }

    /// Writes a file, with a mode that follows from where it is and not from our umask.
    pub fn put(&self, name: &str, content: impl AsRef<[u8]>) -> Result<()> {
        let path = self.path(name);
        for folder in path.ancestors().skip(1).take_while(|folder| folder.starts_with(self.root())) {
            fs::create_dir_all(folder)?;
            fs::set_permissions(folder, Permissions::from_mode(0o755))?;
        }
        fs::write(&path, content).with_context(|| format!("cannot write {name} into the package"))?;
        Ok(fs::set_permissions(path, Permissions::from_mode(mode(name.trim_start_matches('/'))))?)
    }

    pub fn copy(&self, from: &Path, name: &str) -> Result<()> {
        self.put(name, fs::read(from).with_context(|| format!("cannot read {}", from.display()))?)
    }

    /// Replaces a file by `NAME.gz`.
    pub fn gzip(&self, name: &str) -> Result<()> {
        Command::new("gzip").args(["--best", "--no-name"]).arg(self.path(name)).run()
    }

    /// Lists the files for dpkg, so it must come last. Returns their size in KiB.
    pub fn index(&self) -> Result<u64> {
        let mut files = files_under(self.root())?;
        files.retain(|name| !name.starts_with("DEBIAN/"));
        let mut size = 0;
        for name in &files {
            size += self.path(name).metadata()?.len().div_ceil(1024);
        }

        let (conffiles, others): (Vec<_>, Vec<_>) = files.iter().partition(|name| name.starts_with("etc/"));
        if !conffiles.is_empty() {
            self.put(
                "DEBIAN/conffiles",
                conffiles.iter().map(|name| format!("/{name}\n")).collect::<String>(),
            )?;
        }
        self.put(
            "DEBIAN/md5sums",
            Command::new("md5sum").args(others).current_dir(self.root()).read_exactly()?,
        )?;
        Ok(size)
    }
}

fn mode(name: &str) -> u32 {
    match name {
        "DEBIAN/preinst" | "DEBIAN/postinst" | "DEBIAN/prerm" | "DEBIAN/postrm" => 0o755,
        // It can hold an enrollment token.
        "etc/gpuaas/node-agent.env" => 0o600,
        _ if name.starts_with("usr/bin/") => 0o755,
        _ => 0o644,
    }
}

/// The files in and below a folder, relative to it and sorted.
pub fn files_under(folder: &Path) -> Result<Vec<String>> {
    let listing = Command::new("find").arg(folder).args(["-type", "f", "-printf", "%P\n"]).read()?;
    let mut files: Vec<_> = listing.lines().map(str::to_owned).collect();
    files.sort();
    Ok(files)
}
