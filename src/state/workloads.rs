//! The ledger's entries for containers and Compose projects. Their names and fields are a stored format.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{Error, Record, State};
use crate::catalog::values::AllocationId;
use crate::catalog::workloads::{Kind, Runtime, WorkloadName};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Workload {
    pub name: WorkloadName,
    pub kind: Kind,
    pub runtime: Runtime,
    pub allocation_id: Option<AllocationId>,
    /// Each after those that it depends on. A lone container is one service, with the workload's name.
    pub services: Vec<String>,
    pub binds: Vec<Bind>,
    /// The last launch that changed anything.
    pub launch: Launch,
    /// The containers that ran to their end during a launch, as a migration does. Nothing starts them again.
    pub finished: Vec<String>,
    /// A task stopped it.
    pub stopped: bool,
    /// The last boot in which it was started.
    pub boot_id: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Launch {
    pub task_id: String,
    /// The containers that were there before it, which undoing it leaves alone.
    pub found: Vec<String>,
    /// The services from before it, which undoing it lists again.
    pub former_services: Vec<String>,
}

/// A folder or file of the host that a container has mounted.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Bind {
    pub source: PathBuf,
    pub writable: bool,
}

impl Record for Workload {
    const KIND: &str = "workload";

    fn name(&self) -> String {
        self.name.to_string()
    }

    fn allocation(&self) -> Option<AllocationId> {
        self.allocation_id
    }
}

/// A removed workload whose volumes are still there. Whoever launched under its name next would get them.
#[derive(Serialize, Deserialize)]
pub struct KeptVolumes(pub Workload);

impl Record for KeptVolumes {
    const KIND: &str = "kept volumes";

    fn name(&self) -> String {
        self.0.name()
    }

    fn allocation(&self) -> Option<AllocationId> {
        self.0.allocation_id
    }
}

impl State {
    /// While it is, the workload may hold GPUs for containers that do not exist yet.
    pub fn is_launching(&self, workload: &Workload) -> Result<bool, Error> {
        Ok(self.journal_entry(&workload.launch.task_id)?.is_some_and(|entry| entry.result.is_none()))
    }

    /// Changes a workload's entry as it stands now, if there still is one.
    pub fn amend_workload(&self, name: &str, change: impl FnOnce(&mut Workload)) -> Result<(), Error> {
        let Some(before) = self.get::<Workload>(name)? else { return Ok(()) };
        let mut after = before.clone();
        change(&mut after);
        if after == before { Ok(()) } else { self.put(&after) }
    }
}
