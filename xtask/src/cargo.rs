//! The workspace, and Cargo run in it.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::process::Checked;

/// The version of every crate in the workspace.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Read by the binaries when they are compiled, in place of the crate's version.
const VERSION_OVERRIDE: &str = "GPUAAS_BUILD_VERSION";

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Profile {
    Dev,
    Release,
}

pub fn workspace() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

pub fn cargo() -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    command.current_dir(workspace()).env_remove(VERSION_OVERRIDE);
    // These describe xtask. Build scripts that watch them would run again after each plain `cargo`.
    for (name, _) in env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_"].iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            command.env_remove(name);
        }
    }
    command
}

pub fn target_folder() -> Result<PathBuf> {
    let metadata = cargo().args(["metadata", "--no-deps", "--format-version=1"]).read()?;
    let metadata: Value = serde_json::from_str(&metadata)?;
    Ok(metadata["target_directory"].as_str().context("Cargo names no target folder")?.into())
}

/// Builds binaries that report `version`, and returns the folder that they are in.
pub fn build(binaries: &[&str], profile: Profile, version: &str) -> Result<PathBuf> {
    let (arguments, folder) = match profile {
        // Asking for examples brings in the features of dev-dependencies, so `cargo test` shares this build.
        Profile::Dev => (["--workspace", "--examples"], "debug"),
        Profile::Release => (["--release", "--locked"], "release"),
    };
    let mut command = cargo();
    command.arg("build").args(arguments).args(binaries.iter().map(|name| format!("--bin={name}")));
    if version != VERSION {
        command.env(VERSION_OVERRIDE, version);
    }
    command.run()?;
    Ok(target_folder()?.join(folder))
}
