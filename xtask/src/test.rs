//! `cargo xtask test`: everything that CI checks.

use anyhow::{Result, ensure};

use crate::cargo::cargo;
use crate::deb::TestPackages;
use crate::process::Checked;
use crate::{host, lab};

const LEFT_OUT: &str = "
================================================================================
  NOT EVERYTHING WAS TESTED. Every test marked \"needs root\" was left out: the
  lab, the packages, and whatever changes a host. Run this again as root.
================================================================================";

#[derive(clap::Args)]
pub struct Options {
    /// Leave out rustfmt and Clippy
    #[arg(long)]
    skip_lints: bool,
    /// Arguments for `cargo test`
    #[arg(last = true)]
    cargo_args: Vec<String>,
}

pub fn run(options: Options) -> Result<()> {
    ensure!(host::is_root() || !host::is_ci(), "CI must run as root, or the lab's tests would be left out");
    if !options.skip_lints {
        cargo().args(["fmt", "--all", "--check"]).run()?;
        cargo().args(["clippy", "--workspace", "--all-targets", "--", "-D", "warnings"]).run()?;
    }

    let mut tests = cargo();
    tests.args(["test", "--workspace"]).args(&options.cargo_args);
    if !host::is_root() {
        let outcome = tests.run();
        eprintln!("{LEFT_OUT}");
        return outcome;
    }

    host::install_tools()?;
    lab::sweep()?;
    lab::image()?;
    TestPackages::build()?;
    if !options.cargo_args.iter().any(|argument| argument == "--") {
        tests.arg("--");
    }
    let outcome = tests.arg("--include-ignored").run();
    // A test program that aborted has dropped nothing.
    outcome.and(lab::sweep())
}
