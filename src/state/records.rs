//! The ledger's entries. Their names and fields are a stored format.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::workloads::Workload;
use super::{Error, Record, State};
use crate::catalog::services::RuntimeName;
use crate::catalog::values::{AllocationId, Reason, Username};
use crate::protocol::Keyring;

/// The kinds that are a tenant's presence on the node.
pub const TENANT_KINDS: &[&str] =
    &[ManagedUser::KIND, ManagedService::KIND, ManagedEnvFile::KIND, Workload::KIND];

impl Record for Keyring {
    const KIND: &str = "keyring";
}

impl State {
    pub fn keyring(&self) -> Result<Keyring, Error> {
        Ok(self.get("")?.unwrap_or_default())
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ManagedUser {
    pub name: Username,
    pub uid: u32,
    /// Set while the account may still have the uid that it is moving from.
    pub former_uid: Option<u32>,
    /// The primary group first.
    pub gids: Vec<u32>,
    pub home: Home,
    pub sudo: bool,
    pub allocation_id: Option<AllocationId>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Home {
    pub path: PathBuf,
    /// The agent made the folder.
    pub ours: bool,
    /// The agent is making it, so it may still be root's.
    pub unfinished: bool,
    /// It was on shared storage when it was last seen.
    pub shared: bool,
}

impl ManagedUser {
    pub fn uids(&self) -> impl Iterator<Item = u32> {
        [self.uid].into_iter().chain(self.former_uid)
    }
}

impl Record for ManagedUser {
    const KIND: &str = "user";

    fn name(&self) -> String {
        self.name.to_string()
    }

    fn allocation(&self) -> Option<AllocationId> {
        self.allocation_id
    }
}

/// A revoked user's home. Whoever got its uid next would own it.
#[derive(Serialize, Deserialize)]
pub struct KeptHome {
    pub username: Username,
    pub uid: u32,
    pub home: Home,
    pub allocation_id: Option<AllocationId>,
}

impl Record for KeptHome {
    const KIND: &str = "kept home";

    fn name(&self) -> String {
        self.username.to_string()
    }

    fn allocation(&self) -> Option<AllocationId> {
        self.allocation_id
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ManagedGroup {
    pub gid: u32,
    /// The name that it was made with.
    pub name: String,
}

impl Record for ManagedGroup {
    const KIND: &str = "group";

    fn name(&self) -> String {
        self.gid.to_string()
    }
}

/// The lines that the agent may have put in a user's key file, outside managed blocks.
#[derive(Serialize, Deserialize)]
pub struct InstalledLines {
    pub username: Username,
    pub lines: Vec<String>,
}

impl Record for InstalledLines {
    const KIND: &str = "installed keys";

    fn name(&self) -> String {
        self.username.to_string()
    }
}

#[derive(Serialize, Deserialize)]
pub struct ManagedEnvFile {
    pub name: RuntimeName,
    pub owner: Option<Username>,
    pub allocation_id: Option<AllocationId>,
}

impl Record for ManagedEnvFile {
    const KIND: &str = "environment file";

    fn name(&self) -> String {
        self.name.to_string()
    }

    fn allocation(&self) -> Option<AllocationId> {
        self.allocation_id
    }
}

#[derive(Serialize, Deserialize)]
pub struct ManagedService {
    pub name: RuntimeName,
    pub user: Username,
    pub env_files: Vec<RuntimeName>,
    /// The unit file may be newer than what systemd has read.
    pub needs_reload: bool,
    /// The invocation that was running when the unit last changed.
    pub outdated_run: Option<String>,
    pub allocation_id: Option<AllocationId>,
}

pub fn service_unit(name: &RuntimeName) -> String {
    format!("gpuaas-svc-{name}.service")
}

impl Record for ManagedService {
    const KIND: &str = "service";

    fn name(&self) -> String {
        self.name.to_string()
    }

    fn allocation(&self) -> Option<AllocationId> {
        self.allocation_id
    }
}

#[derive(Serialize, Deserialize)]
pub struct Drained {
    pub reason: Option<Reason>,
}

impl Record for Drained {
    const KIND: &str = "drain";
}

/// The agent removes itself once all its results have been stored.
#[derive(Serialize, Deserialize)]
pub struct Uninstalling {}

impl Record for Uninstalling {
    const KIND: &str = "uninstall";
}
