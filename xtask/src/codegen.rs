//! Files that are generated from the code.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result};

use crate::cargo::{self, Profile, VERSION};
use crate::process::Checked;

const TASK_REFERENCE: &str = "docs/tasks.md";

pub fn run() -> Result<()> {
    let cli = cargo::build(&["gpuaas"], Profile::Dev, VERSION)?.join("gpuaas");
    let reference = Command::new(cli).args(["catalog", "--markdown"]).read_exactly()?;
    fs::write(cargo::workspace().join(TASK_REFERENCE), reference)
        .with_context(|| format!("cannot write {TASK_REFERENCE}"))
}
