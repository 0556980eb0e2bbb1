//! Running the programs that xtask drives, with failures that say what failed.

use std::process::Command;

use anyhow::{Context, Result, ensure};

/// Ways to run a command that must succeed.
pub trait Checked {
    /// Runs it with its output on ours.
    fn run(&mut self) -> Result<()>;

    /// Returns its standard output. A failure quotes all that it wrote.
    fn read_exactly(&mut self) -> Result<String>;

    /// The same, less the final newlines.
    fn read(&mut self) -> Result<String> {
        Ok(self.read_exactly()?.trim_end_matches('\n').to_owned())
    }
}

impl Checked for Command {
    fn run(&mut self) -> Result<()> {
        let status = self.status().with_context(|| format!("cannot start `{}`", line(self)))?;
        ensure!(status.success(), "`{}` failed ({status})", line(self));
        Ok(())
    }

    fn read_exactly(&mut self) -> Result<String> {
        let output = self.output().with_context(|| format!("cannot start `{}`", line(self)))?;
        let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
        ensure!(output.status.success(), "`{}` failed ({})\n{stdout}{stderr}", line(self), output.status);
        Ok(stdout.into_owned())
    }
}

fn line(command: &Command) -> String {
    let words = [command.get_program()].into_iter().chain(command.get_args());
    words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ")
}
