//! `gpuaas`: the operator's commands.

mod catalog;
mod cloud_init;
mod demo;
mod events;
mod gpus;
mod nodes;
mod output;
mod params;
mod reference;
mod run;
mod session;
mod tasks;
mod tokens;
mod watch;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use self::session::Session;
use crate::base::{process, text};
use crate::client::{Error, Result};

const EXIT_CODES: &str = "Exit codes: 0 all succeeded, 1 some task has not, 2 bad usage or parameters (nothing sent), \
                          3 controller unreachable.";

/// Runs signed tasks on a fleet of GPU hosts.
#[derive(Parser)]
#[command(name = "gpuaas", after_help = EXIT_CODES)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    session: Session,
}

#[derive(Subcommand)]
enum Command {
    /// Start a controller and a sandboxed node on loopback, and take a short tour
    Demo(demo::Options),
    /// Make a signing key, or show the one that is there
    Keygen {
        /// Whose key it is [default: user@host]
        #[arg(long)]
        name: Option<String>,
    },
    /// Let new nodes join
    #[command(subcommand)]
    Tokens(tokens::Command),
    /// See and manage the fleet
    #[command(subcommand)]
    Nodes(nodes::Command),
    /// List the fleet's GPUs, with holder and health
    Gpus(gpus::Options),
    /// List the task types, or describe one
    Catalog(catalog::Options),
    /// Sign a task, send it to nodes, and wait for their results
    Run(run::Options),
    /// See, follow and cancel tasks
    #[command(subcommand)]
    Tasks(tasks::Command),
    /// Read the feed of results, GPU faults, and nodes coming and going
    Events(events::Options),
    /// Print completions for a shell
    Completions { shell: clap_complete::Shell },
    #[command(hide = true)]
    Manual { folder: PathBuf },
}

/// Whether all that a command waited for succeeded.
type Verdict = Result<bool>;

pub fn main(version: &'static str) -> ExitCode {
    if let Some(exit) = demo::play_part(version) {
        return exit;
    }
    let definition = Arguments::command().version(version);
    let arguments =
        Arguments::from_arg_matches(&definition.clone().get_matches()).unwrap_or_else(|error| error.exit());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(|error| Error::Refused(format!("cannot start: {error}")));
    match runtime.and_then(|runtime| runtime.block_on(dispatch(arguments, definition))) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("error: {}", text::printable(&error.to_string()));
            ExitCode::from(match error {
                Error::Refused(_) => 1,
                Error::Usage(_) => 2,
                Error::Unreachable(_) => 3,
            })
        }
    }
}

async fn dispatch(Arguments { command, session }: Arguments, mut definition: clap::Command) -> Verdict {
    match command {
        Command::Run(options) => return run::run(options, &session).await,
        Command::Tasks(command) => return tasks::run(command, &session).await,
        Command::Demo(options) => {
            demo::run(options).await.map_err(|error| Error::Refused(text::with_causes(error.as_ref())))?
        }
        Command::Keygen { name } => session.keygen(name)?,
        Command::Tokens(command) => tokens::run(command, &session).await?,
        Command::Nodes(command) => nodes::run(command, &session).await?,
        Command::Gpus(options) => gpus::run(options, &session).await?,
        Command::Catalog(options) => catalog::run(&options, session.output)?,
        Command::Events(options) => events::run(options, &session).await?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut definition, "gpuaas", &mut script);
            output::say(String::from_utf8_lossy(&script).trim_end());
        }
        Command::Manual { folder } => {
            process::write_manual(definition, &folder).map_err(|error| Error::Refused(error.to_string()))?
        }
    }
    Ok(true)
}
