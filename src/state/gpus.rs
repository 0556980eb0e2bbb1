//! The GPU ledger: one entry for each GPU ever seen, saying who has it, who had it, and what ails it.
//!
//! A plan chooses from a [`Pool`], and `reserve` grants the choice. The holder calls [`State::use_gpus`]
//! before anything of the tenant's can touch them, and frees them once that is gone.

mod pool;
#[cfg(test)]
mod tests;

use std::fmt;

use serde::{Deserialize, Serialize};

pub use self::pool::{Pool, Want};
use super::{Error, Record, State};
use crate::catalog::gpu::{Fault, Gpu, Holder, PciAddress};
use crate::catalog::values::AllocationId;
use crate::protocol::{Failure, fail};

/// Whose data may be in a GPU's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Owner {
    Operator,
    Allocation(AllocationId),
}

impl Owner {
    pub fn allocation(self) -> Option<AllocationId> {
        match self {
            Self::Operator => None,
            Self::Allocation(id) => Some(id),
        }
    }
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Operator => f.write_str("the operator"),
            Self::Allocation(id) => write!(f, "allocation {id}"),
        }
    }
}

/// A holder, and the owner that it works for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tenure {
    pub holder: Holder,
    pub owner: Owner,
}

impl Tenure {
    /// Any kind of ledger entry can hold GPUs.
    pub fn of<R: Record>(record: &R) -> Self {
        Self {
            holder: Holder { kind: R::KIND.into(), name: record.name() },
            owner: record.allocation().map_or(Owner::Operator, Owner::Allocation),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GpuRecord {
    pub address: PciAddress,
    pub uuid: Option<String>,
    pub model: Option<String>,
    /// An allocation that has claimed GPUs draws only from those, and nobody else does.
    pub claimed_by: Option<AllocationId>,
    pub tenure: Option<Tenure>,
    /// Who has used it since it was last scrubbed.
    pub used_by: Option<Owner>,
    pub fault: Option<Fault>,
}

impl GpuRecord {
    fn new(address: PciAddress) -> Self {
        let (uuid, model, claimed_by, tenure, used_by, fault) = Default::default();
        Self { address, uuid, model, claimed_by, tenure, used_by, fault }
    }

    pub fn holder(&self) -> Option<&Holder> {
        self.tenure.as_ref().map(|tenure| &tenure.holder)
    }
}

impl Record for GpuRecord {
    const KIND: &str = "gpu";

    fn name(&self) -> String {
        self.address.to_string()
    }

    fn allocation(&self) -> Option<AllocationId> {
        self.tenure.as_ref().and_then(|tenure| tenure.owner.allocation()).or(self.claimed_by)
    }
}

impl State {
    /// Notes which GPUs there are, so that one that goes missing can be named. Call it in a transaction,
    /// with no `await` since the pool was made.
    pub fn remember_gpus(&self, pool: &Pool) -> Result<(), Error> {
        let known = self.all::<GpuRecord>()?;
        for moved in known.iter().filter(|old| pool.records().all(|new| new.address != old.address)) {
            self.forget::<GpuRecord>(&moved.name())?;
        }
        pool.records().filter(|record| !known.contains(record)).try_for_each(|record| self.put(record))
    }

    /// Adds these GPUs to what the holder has, or refuses if any is no longer to be had. Call it in `reserve`.
    pub fn grant_gpus(&self, tenure: &Tenure, gpus: &[Gpu]) -> Result<(), Failure> {
        for gpu in gpus {
            let mut record = self.gpu_record(gpu.pci_address)?;
            if let Some(obstacle) = pool::obstacle(&record, tenure) {
                fail!(Conflict, "{gpu} is {obstacle}");
            }
            record.tenure = Some(tenure.clone());
            self.put(&record)?;
        }
        Ok(())
    }

    /// From here on, these GPUs may hold their owner's data.
    pub fn use_gpus(&self, tenure: &Tenure) -> Result<(), Error> {
        let used = |record| GpuRecord { used_by: Some(tenure.owner), ..record };
        self.gpus_held_by(&tenure.holder)?.into_iter().try_for_each(|record| self.put(&used(record)))
    }

    /// Frees the holder's GPUs, but for those with these UUIDs.
    pub fn free_gpus(&self, holder: &Holder, kept: &[String]) -> Result<(), Error> {
        let mut held = self.gpus_held_by(holder)?;
        held.retain(|record| !record.uuid.as_ref().is_some_and(|uuid| kept.contains(uuid)));
        held.into_iter().try_for_each(|record| self.put(&GpuRecord { tenure: None, ..record }))
    }

    pub fn gpus_held_by(&self, holder: &Holder) -> Result<Vec<GpuRecord>, Error> {
        let mut records = self.all::<GpuRecord>()?;
        records.retain(|record| record.holder() == Some(holder));
        Ok(records)
    }

    /// Gives a GPU's holder, allocation and fault. The entry is blank for a GPU never seen.
    pub fn gpu_record(&self, address: PciAddress) -> Result<GpuRecord, Error> {
        Ok(self.get(&address.to_string())?.unwrap_or_else(|| GpuRecord::new(address)))
    }

    /// Sets or clears a fault. Its holder keeps a faulty GPU, and nobody gets it next.
    pub fn set_gpu_fault(&self, address: PciAddress, fault: Option<Fault>) -> Result<(), Error> {
        self.put(&GpuRecord { fault, ..self.gpu_record(address)? })
    }
}
