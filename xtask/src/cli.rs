//! The command line of `cargo xtask`.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{Parser, Subcommand};

use crate::cargo::{Profile, VERSION, target_folder};
use crate::lab::{self, Lab};
use crate::{codegen, deb, host, test};

/// The project's chores
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Chore {
    /// Check formatting and lints, then run every test
    Test(test::Options),
    /// Build the three Debian packages
    Deb {
        #[arg(long, value_enum, default_value = "release")]
        profile: Profile,
        /// The version of the packages, which their programs report too
        #[arg(long, default_value = VERSION)]
        version: String,
        /// Where to put them [default: target/deb]
        #[arg(long, value_name = "DIR")]
        out: Option<PathBuf>,
    },
    /// Run a fleet of real Debian hosts on this machine (needs root)
    Lab {
        /// Which lab, when there are several
        #[arg(long, global = true, env = "GPUAAS_LAB", default_value = "default")]
        name: String,
        #[command(subcommand)]
        action: LabAction,
    },
    /// Write docs/tasks.md from the task catalog
    Codegen,
}

#[derive(Subcommand)]
enum LabAction {
    /// Build the packages, boot a hub and nodes, install and enroll
    Up {
        #[arg(long, default_value_t = 2)]
        nodes: usize,
        /// Only boot the machines, with nothing installed
        #[arg(long)]
        bare: bool,
    },
    /// Run a command as root on a node or on `hub`
    Exec {
        node: String,
        #[arg(last = true, required = true)]
        command: Vec<OsString>,
    },
    /// Run the CLI as admin on the hub
    Ctl {
        #[arg(last = true)]
        args: Vec<OsString>,
    },
    /// Silently lose all of a node's packets
    Cut { node: String },
    /// Undo a cut
    Heal { node: String },
    /// Remove the lab, and any lab that a killed test has left
    Down,
}

pub fn run() -> Result<()> {
    match Chore::parse() {
        Chore::Test(options) => test::run(options),
        Chore::Deb { profile, version, out } => {
            let out = out.map_or_else(|| target_folder().map(|target| target.join("deb")), Ok)?;
            deb::build(profile, &version, &out)?.iter().for_each(|package| println!("{}", package.display()));
            Ok(())
        }
        Chore::Lab { name, action } => run_lab(&name, action),
        Chore::Codegen => codegen::run(),
    }
}

fn run_lab(name: &str, action: LabAction) -> Result<()> {
    ensure!(host::is_root(), "the lab needs root");
    match action {
        LabAction::Up { nodes, bare } => up(name, nodes, bare),
        LabAction::Exec { node, command } => Err(Lab::open(name)?.exec(&node, command).exec().into()),
        LabAction::Ctl { args } => Err(Lab::open(name)?.ctl(args).exec().into()),
        LabAction::Cut { node } => Lab::open(name)?.cut(&node),
        LabAction::Heal { node } => Lab::open(name)?.heal(&node),
        LabAction::Down => lab::sweep().and(lab::down(name)),
    }
}

fn up(name: &str, nodes: usize, bare: bool) -> Result<()> {
    host::install_tools()?;
    let lab = if bare {
        Lab::bare(name, nodes)?
    } else {
        let packages = target_folder()?.join("lab-packages");
        deb::build(Profile::Dev, VERSION, &packages)?;
        Lab::up(name, nodes, &packages)?
    };
    if !bare {
        lab.start_registries()?;
        lab.nodes().first().map_or(Ok(()), |node1| lab.add_gpus(node1))?;
    }
    eprintln!("The lab `{name}` is up: {} {}", lab::HUB, lab.nodes().join(" "));
    lab.keep()
}
