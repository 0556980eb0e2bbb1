//! `gpuaas-controller`: the queue, the fleet and the event feed.
//!
//! It holds no signing key and never parses a task's parameters, so it relays task types newer than itself.

mod access;
mod enrollment;
mod init;
mod link;
mod listener;
mod operator;
mod serve;
mod store;
mod streams;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::base::process;

/// Queues signed tasks for gpuaas nodes and keeps their results.
#[derive(Parser)]
#[command(name = "gpuaas-controller")]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Make the database, the certificate authority and the first admin's CLI config
    Init(init::Options),
    /// Serve nodes and operators
    Serve(serve::Options),
    #[command(hide = true)]
    Manual { folder: PathBuf },
}

#[derive(Args)]
struct Location {
    /// Where the database is kept
    #[arg(long, env = "GPUAAS_DATA_DIR", default_value = "/var/lib/gpuaas/controller")]
    data_dir: PathBuf,
}

impl Location {
    fn database(&self) -> PathBuf {
        self.data_dir.join("controller.db")
    }
}

pub fn main(version: &'static str) -> ExitCode {
    process::exit_with(run(version).map(|()| ExitCode::SUCCESS))
}

fn run(version: &'static str) -> anyhow::Result<()> {
    let definition = Arguments::command().version(version);
    let command = Arguments::from_arg_matches(&definition.clone().get_matches())?.command;
    let runtime = tokio::runtime::Runtime::new()?;
    match command {
        Command::Init(options) => runtime.block_on(init::run(options)),
        Command::Serve(options) => runtime.block_on(serve::run(options, version)),
        Command::Manual { folder } => Ok(process::write_manual(definition, &folder)?),
    }
}
