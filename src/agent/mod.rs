//! `gpuaas-node-agent`: verify, journal, run, report.

mod admission;
mod backoff;
mod engine;
mod enroll;
mod execution;
mod identity;
mod link;
mod outbox;
mod registry;
mod renewal;
mod scheduler;
mod service;
mod settings;
mod status;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use self::settings::Settings;
use crate::base::process;
use crate::host::isolated;

/// Runs signed tasks on this host for a gpuaas controller.
///
/// Each setting comes from its flag, else from the environment, else from /etc/gpuaas/node-agent.env.
#[derive(Parser)]
#[command(name = isolated::AGENT_PROGRAM)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Join a fleet with a token from `gpuaas tokens create`
    Enroll {
        #[command(flatten)]
        settings: Settings,
        /// Give up this host's identity and join as a new node. The ledger is kept
        #[arg(long)]
        new_identity: bool,
    },
    /// Connect to the controller and run tasks, enrolling first if the settings say how
    Run(Settings),
    /// Show this node's identity, link, keyring and tasks. Exits with 1 unless it is connected
    Status {
        #[command(flatten)]
        settings: Settings,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    #[command(hide = true)]
    Manual { folder: PathBuf },
}

pub fn main(version: &'static str) -> ExitCode {
    process::exit_with(run(version))
}

fn run(version: &'static str) -> anyhow::Result<ExitCode> {
    // Jobs are frequent and need no settings.
    if let [_, word, job] = &std::env::args_os().collect::<Vec<_>>()[..]
        && word == "job"
    {
        isolated::serve(&job.to_string_lossy())?;
        return Ok(ExitCode::SUCCESS);
    }
    let definition = Arguments::command().version(version);
    let command = Arguments::from_arg_matches(&settings::parse(definition.clone())?)?.command;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    match command {
        Command::Enroll { settings, new_identity } => {
            runtime.block_on(enroll::command(&settings, new_identity))?
        }
        Command::Run(settings) => {
            tokio::task::LocalSet::new().block_on(&runtime, service::run(settings, version))?
        }
        Command::Status { settings, json } => return status::command(&settings, json, version),
        Command::Manual { folder } => process::write_manual(definition, &folder)?,
    }
    Ok(ExitCode::SUCCESS)
}
