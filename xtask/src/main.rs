//! The project's chores, run as `cargo xtask`.

use std::process::Command;

use anyhow::{Result, ensure};
use clap::Parser;

#[derive(Parser)]
enum Chore {
    /// Check formatting and lints, then run every test
    Test,
}

fn main() -> Result<()> {
    let Chore::Test = Chore::parse();
    for line in ["fmt --all --check", "clippy --workspace --all-targets -- -D warnings", "test --workspace"] {
        ensure!(Command::new(env!("CARGO")).args(line.split(' ')).status()?.success(), "cargo {line} failed");
    }
    Ok(())
}
