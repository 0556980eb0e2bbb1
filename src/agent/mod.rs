//! `gpuaas-node-agent`: verify, journal, run, report.

mod admission;
mod backoff;
mod doctor;
mod engine;
mod enroll;
mod execution;
mod gpu_watch;
mod identity;
mod link;
mod outbox;
mod registry;
mod renewal;
mod scheduler;
mod service;
mod settings;
mod status;
mod updater;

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
    /// Check that this host has what tasks need, and say how to mend what it lacks. Exits with 1 on a problem
    Doctor {
        #[command(flatten)]
        settings: Settings,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    #[command(hide = true)]
    Manual { folder: PathBuf },
}

/// How the agent starts copies of itself.
#[derive(Parser)]
enum Internal {
    Job { name: String },
    Updater { work: updater::Work, state_folder: PathBuf },
}

pub fn main(version: &'static str) -> ExitCode {
    process::exit_with(run(version))
}

fn run(version: &'static str) -> anyhow::Result<ExitCode> {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build();
    // These two read no settings, so a broken settings file cannot stop a rollback.
    if std::env::args_os().nth(1).is_some_and(|word| word == "job" || word == "updater") {
        match Internal::parse() {
            Internal::Job { name } => isolated::serve(&name)?,
            Internal::Updater { work, state_folder } => {
                runtime()?.block_on(updater::run(work, &state_folder))?
            }
        }
        return Ok(ExitCode::SUCCESS);
    }
    let definition = Arguments::command().version(version);
    let command = Arguments::from_arg_matches(&settings::parse(definition.clone())?)?.command;
    let runtime = runtime()?;
    match command {
        Command::Enroll { settings, new_identity } => {
            runtime.block_on(enroll::command(&settings, new_identity))?
        }
        Command::Run(settings) => {
            tokio::task::LocalSet::new().block_on(&runtime, service::run(settings, version))?
        }
        Command::Status { settings, json } => return status::command(&settings, json, version),
        Command::Doctor { settings, json } => return runtime.block_on(doctor::command(&settings, json)),
        Command::Manual { folder } => process::write_manual(definition, &folder)?,
    }
    Ok(ExitCode::SUCCESS)
}
