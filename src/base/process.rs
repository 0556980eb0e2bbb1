//! What each program's `main` needs: logs, stop signals, an exit code, man pages.

use std::io;
use std::path::Path;
use std::process::ExitCode;

use clap_complete::Shell;
use tokio::signal::unix::{SignalKind, signal};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// Logs to standard error, with priorities that journald understands when it is listening there.
pub fn start_logging(level: Level) {
    let filter = Targets::new().with_target("gpuaas", level).with_default(Level::ERROR);
    let logs = tracing_subscriber::registry().with(filter);
    let lines = tracing_subscriber::fmt::layer().with_target(false);
    if std::env::var_os("JOURNAL_STREAM").is_some() {
        logs.with(lines.without_time().with_level(false).with_writer(Journald)).init();
    } else {
        logs.with(lines.with_writer(io::stderr)).init();
    }
}

struct Journald;

impl tracing_subscriber::fmt::MakeWriter<'_> for Journald {
    type Writer = io::StderrLock<'static>;

    fn make_writer(&self) -> Self::Writer {
        io::stderr().lock()
    }

    fn make_writer_for(&self, event: &tracing::Metadata<'_>) -> Self::Writer {
        let priority = match *event.level() {
            Level::ERROR => "<3>",
            Level::WARN => "<4>",
            Level::INFO => "<6>",
            _ => "<7>",
        };
        let mut stderr = self.make_writer();
        let _ = io::Write::write_all(&mut stderr, priority.as_bytes());
        stderr
    }
}

/// Resolves at the first SIGTERM or SIGINT after this call.
pub fn stop_signal() -> io::Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

/// Tells systemd, if it started us.
pub fn notify(state: sd_notify::NotifyState<'_>) {
    let _ = sd_notify::notify(&[state]);
}

pub fn exit_with(result: anyhow::Result<ExitCode>) -> ExitCode {
    result.unwrap_or_else(|error| {
        eprintln!("error: {}", super::text::with_causes(error.as_ref()));
        ExitCode::FAILURE
    })
}

/// Writes the man pages and shell completions that the packages ship.
pub fn write_manual(mut command: clap::Command, folder: &Path) -> io::Result<()> {
    let (man, completions) = (folder.join("man"), folder.join("completions"));
    std::fs::create_dir_all(&man)?;
    std::fs::create_dir_all(&completions)?;
    clap_mangen::generate_to(command.clone(), man)?;
    let name = command.get_name().to_owned();
    for shell in [Shell::Bash, Shell::Zsh, Shell::Fish] {
        clap_complete::generate_to(shell, &mut command, &name, &completions)?;
    }
    Ok(())
}
