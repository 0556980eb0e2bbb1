//! `gpuaas demo`: a whole fleet on loopback, out of this one binary.

mod fleet;
mod sandbox;
mod tour;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::bail;
use nix::sys::prctl;
use nix::sys::signal::Signal;

use self::fleet::Fleet;
use super::output::say;
use crate::base::process;

const CONTROLLER: &str = "gpuaas-controller";
const AGENT: &str = "gpuaas-node-agent";
/// Set for a part that must not outlive the demo.
const TIED: &str = "GPUAAS_DEMO_TIED";

#[derive(clap::Args)]
pub struct Options {
    /// Leave the fleet running afterwards, and print how to use and stop it
    #[arg(long)]
    keep: bool,
    /// A new or empty folder for its files, which is left in place [default: a temporary one]
    #[arg(long)]
    dir: Option<PathBuf>,
}

/// `cargo run` builds only this binary, so the demo starts it again under the other programs' names.
pub fn play_part(version: &'static str) -> Option<ExitCode> {
    let part: fn(&'static str) -> ExitCode = match std::env::args_os().next()?.to_str()? {
        CONTROLLER => crate::controller::main,
        AGENT => crate::agent::main,
        sandbox::OUTER => |_| process::exit_with(sandbox::outer()),
        sandbox::INIT => |_| process::exit_with(sandbox::init()),
        _ => return None,
    };
    if std::env::var_os(TIED).is_some() {
        let _ = prctl::set_pdeathsig(Signal::SIGKILL);
    }
    Some(part(version))
}

fn part(name: &str) -> std::process::Command {
    let mut command = std::process::Command::new("/proc/self/exe");
    std::os::unix::process::CommandExt::arg0(&mut command, name);
    command
}

pub async fn run(Options { keep, dir }: Options) -> anyhow::Result<()> {
    let interrupted = process::stop_signal()?;
    let mut fleet = Fleet::new(dir, keep)?;
    tokio::select! {
        toured = tour::give(&mut fleet) => toured.map_err(|error| fleet.with_logs(error))?,
        () = interrupted => bail!("interrupted"),
    }
    say(&if keep {
        fleet.keep()?
    } else {
        "\nThat was all. `gpuaas demo --keep` leaves the fleet running for you to try.".into()
    });
    Ok(())
}
