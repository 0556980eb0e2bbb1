//! The one way to run a program: by argv, with a clean environment and a deadline.

use std::cell::RefCell;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use nix::sys::prctl;
use nix::sys::signal::Signal;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::process::Child;

use super::transcript::Transcript;
use super::{processes, progress};
use crate::base::time::show_duration;
use crate::protocol::{Because, Code, Failure, fail, limits};

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const DEFAULT_DEADLINE: Duration = Duration::from_secs(60);
const STDOUT_BYTES: usize = 16 << 20;
/// A daemon that the command left behind may hold its pipes open for ever.
const DRAIN_AFTER_EXIT: Duration = Duration::from_millis(250);

pub fn find(program: &str) -> Option<PathBuf> {
    PATH.split(':').map(|folder| Path::new(folder).join(program)).find(|path| path.is_file())
}

#[derive(Clone)]
pub struct Command {
    /// A name to look up in the usual folders, or an absolute path.
    program: String,
    /// Its `argv[0]`, and its name in messages.
    name: String,
    args: Vec<OsString>,
    env: Vec<(String, String)>,
    input: Vec<u8>,
    deadline: Duration,
    stdout: Stdout,
}

#[derive(Clone, Copy, PartialEq)]
enum Stdout {
    /// Kept for the caller, and out of every message.
    Data,
    /// Shown to the operator as it comes, with standard error.
    Progress,
}

pub struct Finished {
    name: String,
    status: ExitStatus,
    pub stdout: String,
    pub transcript: Transcript,
}

impl Command {
    pub fn new(program: &str) -> Self {
        let (program, name) = (program.to_owned(), program.to_owned());
        let (args, env, input) = Default::default();
        Self { program, name, args, env, input, deadline: DEFAULT_DEADLINE, stdout: Stdout::Data }
    }

    pub fn named(self, name: &str) -> Self {
        Self { name: name.into(), ..self }
    }

    pub fn arg(self, arg: impl AsRef<OsStr>) -> Self {
        self.args([arg])
    }

    pub fn args(mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.args.extend(args.into_iter().map(|arg| arg.as_ref().to_owned()));
        self
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    pub fn input(self, input: Vec<u8>) -> Self {
        Self { input, ..self }
    }

    pub fn deadline(self, deadline: Duration) -> Self {
        Self { deadline, ..self }
    }

    /// Shows the operator what the program prints.
    pub fn streamed(self) -> Self {
        Self { stdout: Stdout::Progress, ..self }
    }

    /// Runs a program that changes something, and fails unless it succeeds.
    pub async fn run(self) -> Result<(), Failure> {
        self.streamed().finish().await?.success().map(drop)
    }

    /// Runs a program for what it prints, and fails unless it succeeds.
    pub async fn read(self) -> Result<String, Failure> {
        self.finish().await?.success()
    }

    /// Runs a program whose exit code the caller will judge. Dropping the future ends its whole process tree.
    pub async fn finish(self) -> Result<Finished, Failure> {
        let mut running = self.spawn()?;
        let transcript = RefCell::new(Transcript::default());
        let mut stdout = Vec::new();
        let waited =
            tokio::time::timeout(self.deadline, self.attend(&mut running.0, &mut stdout, &transcript)).await;
        let transcript = transcript.into_inner();
        let Ok(status) = waited else {
            let circumstance =
                format!("{} did not finish within {}", self.name, show_duration(self.deadline));
            return Err(transcript.failure(Code::Timeout, &circumstance));
        };
        if stdout.len() > STDOUT_BYTES {
            fail!(
                CommandFailed,
                "{} printed more than the {STDOUT_BYTES} bytes that the agent reads",
                self.name
            );
        }
        let status = status.cannot(format!("wait for {}", self.name))?;
        Ok(Finished {
            name: self.name,
            status,
            stdout: String::from_utf8_lossy(&stdout).into_owned(),
            transcript,
        })
    }

    #[expect(unsafe_code, clippy::disallowed_methods)]
    fn spawn(&self) -> Result<Running, Failure> {
        let Some(path) = find(&self.program) else {
            fail!(Unsupported, "the program `{}` is not installed on this host", self.program);
        };
        let mut command = tokio::process::Command::new(path);
        command.arg0(&self.name).args(&self.args).current_dir("/").process_group(0);
        command
            .env_clear()
            .envs([("PATH", PATH), ("LC_ALL", "C.UTF-8"), ("HOME", "/root")])
            .envs(self.env.clone());
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let adopt_orphans_and_die_with_agent = || {
            prctl::set_child_subreaper(true)?;
            // This signal follows the spawning thread, which for the agent is its main one.
            Ok(prctl::set_pdeathsig(Signal::SIGKILL)?)
        };
        // SAFETY: between fork and exec the closure makes two prctl calls, which neither allocate nor lock.
        unsafe { command.pre_exec(adopt_orphans_and_die_with_agent) };
        command.spawn().map(Running).cannot(format!("start {}", self.name))
    }

    async fn attend(
        &self,
        child: &mut Child,
        data: &mut Vec<u8>,
        transcript: &RefCell<Transcript>,
    ) -> io::Result<ExitStatus> {
        let pipes = child.stdin.take().zip(child.stdout.take()).zip(child.stderr.take());
        let ((mut stdin, stdout), stderr) = pipes.ok_or(io::ErrorKind::BrokenPipe)?;
        let on_line = |line: &str| {
            let shown = transcript.borrow_mut().push(line);
            if let Some(line) = shown.filter(|_| self.stdout == Stdout::Progress) {
                progress::report(&line);
            }
        };
        let feed = async move { stdin.write_all(&self.input).await };
        let read_stdout = async {
            match self.stdout {
                Stdout::Progress => each_line(stdout, on_line).await,
                Stdout::Data => drop(stdout.take(STDOUT_BYTES as u64 + 1).read_to_end(data).await),
            }
        };
        let mut pipes = std::pin::pin!(async { tokio::join!(feed, read_stdout, each_line(stderr, on_line)) });
        tokio::select! {
            _ = &mut pipes => child.wait().await,
            status = child.wait() => {
                let _ = tokio::time::timeout(DRAIN_AFTER_EXIT, pipes).await;
                status
            }
        }
    }
}

/// Holds no more than one line's worth, whatever the program prints.
async fn each_line(mut pipe: impl AsyncRead + Unpin, on_line: impl Fn(&str)) {
    let (mut chunk, mut line) = (vec![0; 16 << 10], Vec::new());
    while let Ok(length @ 1..) = pipe.read(&mut chunk).await {
        for &byte in &chunk[..length] {
            if matches!(byte, b'\n' | b'\r') {
                on_line(&String::from_utf8_lossy(&std::mem::take(&mut line)));
            } else if line.len() <= limits::PROGRESS_LINE_BYTES {
                line.push(byte);
            }
        }
    }
    on_line(&String::from_utf8_lossy(&line));
}

struct Running(Child);

impl Drop for Running {
    /// Does not wait: a process stuck on a dead mount may outlast even SIGKILL.
    fn drop(&mut self) {
        if let Some(pid) = self.0.id() {
            processes::kill_tree(pid);
        }
    }
}

impl Finished {
    pub fn code(&self) -> Option<i32> {
        self.status.code()
    }

    /// What it printed, if it succeeded.
    pub fn success(self) -> Result<String, Failure> {
        if self.status.success() { Ok(self.stdout) } else { Err(self.failure(Code::CommandFailed)) }
    }

    pub fn failure(&self, code: Code) -> Failure {
        let circumstance = match (self.status.code(), self.status.signal()) {
            (Some(exit), _) => format!("{} exited with {exit}", self.name),
            (None, signal) => format!("{} was killed by signal {}", self.name, signal.unwrap_or_default()),
        };
        self.transcript.failure(code, &circumstance)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn script(text: &str) -> Command {
        Command::new("sh").args(["-c", text])
    }

    #[tokio::test]
    async fn arguments_arrive_verbatim_and_the_environment_is_clean() {
        let hostile = "$(id) `id` \"'; %s";
        assert_eq!(Command::new("printf").args(["%s", hostile]).read().await.unwrap(), hostile);
        assert_eq!(Command::new("env").read().await.unwrap().lines().count(), 3);
    }

    #[tokio::test]
    async fn a_missing_program_is_named() {
        let failure = Command::new("no-such-program").run().await.unwrap_err();
        assert_eq!(failure.code, Code::Unsupported);
        assert!(failure.message.contains("`no-such-program`"));
    }

    #[tokio::test]
    async fn dropping_a_command_ends_even_a_daemon_that_it_started() {
        let folder = tempfile::tempdir().unwrap();
        let pid_file = folder.path().join("pid");
        let daemon = script(r#"(setsid sleep 600 & echo $! > "$0"); sleep 600"#).arg(&pid_file).run();
        let pid = async {
            loop {
                match std::fs::read_to_string(&pid_file).ok().and_then(|text| text.trim().parse().ok()) {
                    Some(pid) => break pid,
                    None => tokio::time::sleep(Duration::from_millis(10)).await,
                }
            }
        };
        let pid: u32 = tokio::select! {
            pid = pid => pid,
            ended = daemon => panic!("{ended:?}"),
        };
        let gone = async {
            while processes::all().any(|process| process.pid == pid) {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        };
        tokio::time::timeout(Duration::from_secs(30), gone).await.expect("the daemon lives on");
    }

    #[tokio::test]
    async fn a_deadline_ends_the_wait() {
        let failure =
            Command::new("sleep").arg("600").deadline(Duration::from_millis(50)).run().await.unwrap_err();
        assert_eq!(failure.code, Code::Timeout);
    }
}
