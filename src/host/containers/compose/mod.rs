//! Compose v2. It resolves the tenant's file, and brings up only what the agent has checked and rewritten.

pub mod files;
mod gpus;
mod policy;
mod project;
#[cfg(test)]
mod tests;

use std::time::Duration;

use self::files::Scratch;
pub use self::policy::Reach;
pub use self::project::{Project, Service};
use super::Engine;
use super::api::Version;
use super::container::explain_taken_port;
use super::labels::mask;
use crate::catalog::workloads::ComposeLaunch;
use crate::host::exec::Command;
use crate::protocol::{Because, Code, Failure};

/// `up` waits for the services that others depend on. The task's own timeout is the real limit.
const UP_DEADLINE: Duration = Duration::from_secs(7 * 24 * 3600);

pub struct Provider {
    words: &'static [&'static str],
    pub version: String,
}

impl Provider {
    pub async fn find() -> Result<Self, Failure> {
        let mut problem =
            "Compose v2 is not installed: neither `docker compose` nor `docker-compose` runs".into();
        for words in [&["docker", "compose"][..], &["docker-compose"]] {
            let provider = Self { words, version: String::new() };
            match provider.command().args(["version", "--short"]).read().await {
                Ok(version) if Version::of(&version) >= Version(2, 0) => {
                    return Ok(Self { version: version.trim().into(), ..provider });
                }
                Ok(version) => {
                    problem = format!("`{}` is {}, and Compose v2 is needed", provider.name(), version.trim())
                }
                Err(_) => {}
            }
        }
        Err(Code::Unsupported.with(problem))
    }

    pub fn name(&self) -> String {
        self.words.join(" ")
    }

    fn command(&self) -> Command {
        // The CLI greets its daemon before anything else, which would start a Docker that nobody has asked for.
        Command::new(self.words[0]).args(&self.words[1..]).env("DOCKER_HOST", "unix:///dev/null")
    }

    /// Root's own logins and contexts have no part in a tenant's project.
    fn command_for(&self, task: &ComposeLaunch, scratch: &Scratch) -> Command {
        let command = self.command().env("DOCKER_CONFIG", &scratch.no_settings().to_string_lossy());
        command
            .args(["--ansi", "never", "--file", "-", "--project-name", &task.name, "--project-directory"])
            .arg(scratch.project())
    }

    /// The project in every profile, with its variables filled in. No engine is asked.
    pub async fn resolve(&self, task: &ComposeLaunch) -> Result<Project, Failure> {
        policy::check_references(task)?;
        let scratch = Scratch::with_files(task)?;
        let command = self.command_for(task, &scratch).arg("--env-file").arg(scratch.project().join(".env"));
        let command = command.args(["--profile", "*", "config", "--format", "json"]);
        let finished = command.input(task.compose.0.clone().into()).finish().await?;
        if finished.code() != Some(0) {
            let failure = masked(finished.failure(Code::InvalidParams), task);
            return Err(Failure { message: format!("compose: {failure}"), ..failure });
        }
        let mut project: Project = serde_json::from_str(&finished.stdout).map_err(|error| {
            masked(
                Code::Unsupported.with(format!("compose: cannot read the resolved project: {error}")),
                task,
            )
        })?;
        project.use_files(task, &scratch.project())?;
        project.warnings =
            finished.transcript.lines().filter_map(warning).map(|it| mask(&it, &secrets(task))).collect();
        Ok(project)
    }

    /// Creates and starts what differs. The images must be there, and the project goes by standard input.
    pub async fn up(&self, engine: &Engine, task: &ComposeLaunch, project: &Project) -> Result<(), Failure> {
        files::install(task)?;
        let scratch = Scratch::empty(task)?;
        let mut command = self.command_for(task, &scratch);
        for (name, value) in &project.process_env {
            command = command.env(name, value);
        }
        let command = command.env("DOCKER_HOST", &format!("unix://{}", engine.socket.display()));
        let command =
            command.args(["up", "--detach", "--remove-orphans", "--no-build"]).deadline(UP_DEADLINE);
        let outcome = command.input(as_yaml(project)?.into()).read().await;
        outcome.map(drop).map_err(|failure| explain_taken_port(masked(failure, task)))
    }
}

fn secrets(task: &ComposeLaunch) -> Vec<&str> {
    task.secret_env.values().map(|secret| secret.expose()).collect()
}

/// Compose quotes the values that it cannot use.
fn masked(Failure { code, message, log_tail }: Failure, task: &ComposeLaunch) -> Failure {
    let secrets = secrets(task);
    // Go's quoting and JSON's agree on what a password is likely to hold.
    let quoted: Vec<_> = secrets.iter().filter_map(|secret| serde_json::to_string(secret).ok()).collect();
    let secrets: Vec<_> = quoted.iter().map(|quoted| &quoted[1..quoted.len() - 1]).chain(secrets).collect();
    let log_tail = log_tail.iter().map(|line| mask(line, &secrets)).collect();
    Failure { code, message: mask(&message, &secrets), log_tail }
}

/// Such as that a variable is not set.
fn warning(line: &str) -> Option<String> {
    let (_, message) = line.split_once("level=warning msg=")?;
    Some(format!("compose: {}", serde_json::from_str(message).unwrap_or_else(|_| message.to_owned())))
}

/// JSON is YAML, but for a few characters that YAML forbids or takes for line breaks.
fn as_yaml(project: &Project) -> Result<String, Failure> {
    let escape = |c: char| match c {
        '\u{7f}'..='\u{9f}' | '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}' => {
            format!("\\u{:04x}", u32::from(c))
        }
        _ => c.into(),
    };
    Ok(serde_json::to_string(project).cannot("encode the project")?.chars().map(escape).collect())
}
