//! Work that can hang or must run as someone else, done by a short-lived copy of the agent.
//!
//! A thread stuck on a dead mount cannot be stopped. A process can at least be abandoned.

use std::io;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::exec::Command;
use super::{containers, gpu, homes, key_files, machine, processes, tree};
use crate::protocol::{Because, Failure, fail};

pub const AGENT_PROGRAM: &str = "gpuaas-node-agent";

pub trait Job: Serialize + DeserializeOwned {
    const NAME: &str;
    const DEADLINE: Duration = Duration::from_secs(20);
    type Output: Serialize + DeserializeOwned;

    /// What the job does, to follow "cannot".
    fn action(&self) -> String;

    /// Runs in the child.
    fn perform(self) -> Result<Self::Output, Failure>;

    async fn run(self) -> Result<Self::Output, Failure> {
        let request = serde_json::to_vec(&self).cannot(self.action())?;
        // This link leads to the running binary even after an update has replaced the file.
        let child = Command::new("/proc/self/exe").named(AGENT_PROGRAM).args(["job", Self::NAME]);
        let reply = child.input(request).deadline(Self::DEADLINE).read().await.map_err(|failure| {
            Failure { message: format!("cannot {}: {failure}", self.action()), ..failure }
        })?;
        serde_json::from_str(&reply).cannot(self.action())?
    }
}

/// The child's side: a request on standard input, and the reply on standard output.
pub fn serve(name: &str) -> Result<(), Failure> {
    fn answer<J: Job>() -> Result<(), Failure> {
        let job: J = serde_json::from_reader(io::stdin().lock()).cannot("read the job")?;
        serde_json::to_writer(io::BufWriter::new(io::stdout().lock()), &job.perform()).cannot("answer")
    }
    macro_rules! dispatch {
        ($($job:ty),+) => {
            match name {
                $(<$job>::NAME => answer::<$job>(),)+
                _ => fail!(NotFound, "there is no job called {name}"),
            }
        };
    }
    dispatch!(
        containers::binds::Check,
        gpu::nvml::Ask,
        homes::Inspect,
        homes::Create,
        homes::Delete,
        key_files::Read,
        key_files::Write,
        machine::Describe,
        processes::SignalUser,
        tree::Sweep
    )
}
