//! Watching the GPUs' health, and telling the controller of them.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::execution::Shared;
use super::outbox::Item;
use crate::base::text::clip;
use crate::base::time::Micros;
use crate::catalog::gpu::{Fault, Gpu, Health, Holder, PciAddress};
use crate::catalog::values::AllocationId;
use crate::host::gpu::xid::{KernelLog, Verdict, Xid};
use crate::host::{gpu, machine};
use crate::protocol::wire::{GpuReport, NodeEvent, Signed, gpu_report};
use crate::protocol::{Because, Failure};
use crate::state::Record;
use crate::state::gpus::GpuRecord;

const READ_LOG_EVERY: Duration = Duration::from_secs(1);
/// Within this, the same Xid on the same GPU is the same incident.
const INCIDENT: Duration = Duration::from_secs(60);
/// The driver cleaning up after some other error. It comes in floods.
const CLEANUP_XID: u32 = 45;
/// With this many events waiting for the controller, only faults are still recorded.
const EVENT_BACKLOG: u32 = 1000;

/// What has been reported, so that nothing is reported twice, even after a restart.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Watched {
    boot_id: String,
    /// The kernel's log has been handled up to here.
    next_sequence: u64,
    /// When each Xid was last reported for each GPU, from this boot.
    reported: BTreeMap<PciAddress, BTreeMap<u32, Duration>>,
    /// The GPUs whose present fault has had its event.
    faulty: BTreeSet<PciAddress>,
}

impl Record for Watched {
    const KIND: &str = "gpu watch";
}

#[derive(Serialize)]
struct Details {
    summary: String,
    severity: &'static str,
    xid: Option<u32>,
    gpu: Option<String>,
    pci_address: PciAddress,
    holder: Option<Holder>,
    allocation_id: Option<AllocationId>,
    cause: String,
    advice: String,
}

/// Two loops, so that a driver which hangs delays no Xid.
pub async fn run(shared: Rc<Shared>, interval: Duration) {
    let (has_gpus, look_now) = (Notify::new(), Notify::new());
    let survey = async {
        loop {
            match shared.check_gpus().await {
                Ok(true) => has_gpus.notify_one(),
                Ok(false) => {}
                Err(failure) => tracing::error!("cannot check the GPUs: {failure}"),
            }
            let _ = timeout(interval, look_now.notified()).await;
        }
    };
    let read_log = async {
        let mut last_failure = None;
        loop {
            has_gpus.notified().await;
            let Err(failure) = shared.follow_kernel_log(&look_now).await;
            if last_failure.replace(failure.clone()).as_ref() != Some(&failure) {
                tracing::warn!("not watching for Xids: {failure}");
            }
        }
    };
    tokio::join!(survey, read_log);
}

impl Shared {
    /// Returns whether there are any. A host with none is spared the child process.
    async fn check_gpus(&self) -> Result<bool, Failure> {
        let state = &self.node.state;
        if gpu::bus::gpus()?.is_empty() && state.all::<GpuRecord>()?.is_empty() {
            return Ok(false);
        }
        let pool = state.gpu_pool(&gpu::survey().await?)?;
        self.update_watch(|watched| {
            state.remember_gpus(&pool)?;
            let mut events = Vec::new();
            for gpu in pool.gpus() {
                match (&gpu.fault, gpu.health) {
                    (Some(fault), _) if watched.faulty.insert(gpu.pci_address) => {
                        events.push(self.record_event(gpu.pci_address, "fault", fault.clone())?);
                    }
                    (None, Health::Healthy) => drop(watched.faulty.remove(&gpu.pci_address)),
                    _ => {}
                }
            }
            Ok(events)
        })?;
        Ok(true)
    }

    /// After a failure the log is opened anew, and read again from where the ledger says.
    async fn follow_kernel_log(&self, look_now: &Notify) -> Result<std::convert::Infallible, Failure> {
        let (mut log, boot_id) = (KernelLog::open()?, machine::boot_id()?);
        loop {
            let xids = log.read()?;
            if !xids.is_empty() {
                self.update_watch(|watched| {
                    if watched.boot_id != boot_id {
                        *watched = Watched {
                            boot_id: boot_id.clone(),
                            faulty: watched.faulty.clone(),
                            ..Watched::default()
                        };
                    }
                    let events =
                        xids.iter().filter_map(|xid| self.consider(xid, watched, look_now).transpose());
                    events.collect()
                })?;
            }
            sleep(READ_LOG_EVERY).await;
        }
    }

    fn consider(
        &self,
        xid: &Xid,
        watched: &mut Watched,
        look_now: &Notify,
    ) -> Result<Option<Signed>, Failure> {
        if xid.sequence < watched.next_sequence {
            return Ok(None);
        }
        watched.next_sequence = xid.sequence + 1;
        let (state, verdict) = (&self.node.state, xid.verdict());
        let (Verdict::Notice(advice) | Verdict::Warning(advice) | Verdict::Fault(advice)) = verdict;
        let fault = Fault {
            cause: format!("Xid {}: {}", xid.code, clip(&xid.text, 400)),
            advice: advice.into(),
            xid: Some(xid.code),
        };
        let reported = watched.reported.entry(xid.gpu).or_default();
        reported.retain(|_, at| xid.since_boot.saturating_sub(*at) < INCIDENT);
        let repeat = reported.contains_key(&xid.code) || (xid.code == CLEANUP_XID && !reported.is_empty());

        let severity = match verdict {
            Verdict::Fault(_) => {
                if state.gpu_record(xid.gpu)?.fault.is_none() {
                    state.set_gpu_fault(xid.gpu, Some(fault.clone()))?;
                    look_now.notify_one();
                }
                if !watched.faulty.insert(xid.gpu) {
                    return Ok(None);
                }
                "fault"
            }
            _ if repeat || watched.faulty.contains(&xid.gpu) || state.count_events()? >= EVENT_BACKLOG => {
                return Ok(None);
            }
            Verdict::Warning(_) => "warning",
            Verdict::Notice(_) => "notice",
        };
        reported.insert(xid.code, xid.since_boot);
        self.record_event(xid.gpu, severity, fault).map(Some)
    }

    /// A fault, its event and the note that it has been reported are stored together or not at all.
    fn update_watch(
        &self,
        change: impl FnOnce(&mut Watched) -> Result<Vec<Signed>, Failure>,
    ) -> Result<(), Failure> {
        let state = &self.node.state;
        let events = state.atomically(|| {
            let before: Watched = state.get("")?.unwrap_or_default();
            let mut watched = before.clone();
            let events = change(&mut watched)?;
            if watched != before {
                state.put(&watched)?;
            }
            Ok::<_, Failure>(events)
        })?;
        self.report_gpus();
        events.into_iter().for_each(|event| self.outbox.push(Item::Event(event)));
        Ok(())
    }

    fn record_event(
        &self,
        address: PciAddress,
        severity: &'static str,
        fault: Fault,
    ) -> Result<Signed, Failure> {
        let (record, Fault { cause, advice, xid }) = (self.node.state.gpu_record(address)?, fault);
        let summary = format!("GPU {address}: {}; {advice}", cause.trim_end_matches('.'));
        tracing::warn!(severity, "{summary}");
        let (holder, allocation_id) = (record.holder().cloned(), record.allocation());
        let details = Details {
            summary,
            severity,
            xid,
            gpu: record.uuid,
            pci_address: address,
            holder,
            allocation_id,
            cause,
            advice,
        };
        let event = NodeEvent {
            event_id: uuid::Uuid::new_v4().to_string(),
            kind: if severity == "fault" { "gpu_fault" } else { "gpu_xid" }.into(),
            at_us: Micros::now().0,
            details_json: serde_json::to_string(&details).cannot("encode an event")?,
        };
        let signed = self.gate.identity.sign(&event);
        self.node.state.add_event(&event.event_id, &signed)?;
        Ok(signed)
    }

    /// Tells the controller, if the ledger or the last survey says anything new.
    pub fn report_gpus(&self) {
        let Some(Ok(pool)) = gpu::latest().map(|survey| self.node.state.gpu_pool(&survey)) else { return };
        let report = GpuReport { gpus: pool.gpus().cloned().map(on_the_wire).collect() };
        if self.reported_gpus.replace(Some(report.clone())).as_ref() != Some(&report) {
            self.outbox.push(Item::Gpus(report));
        }
    }
}

fn on_the_wire(gpu: Gpu) -> gpu_report::Gpu {
    let (fault, advice) = gpu.fault.map(|fault| (fault.cause, fault.advice)).unwrap_or_default();
    let (holder_kind, holder_name) = gpu.holder.map(|holder| (holder.kind, holder.name)).unwrap_or_default();
    let health = match gpu.health {
        Health::Healthy => "healthy",
        Health::Faulty => "faulty",
        Health::Lost => "lost",
        Health::Assigned => "assigned",
        Health::Unknown => "unknown",
    };
    gpu_report::Gpu {
        pci_address: gpu.pci_address.to_string(),
        uuid: gpu.uuid.unwrap_or_default(),
        model: gpu.model.unwrap_or_default(),
        index: gpu.reading.as_ref().map(|reading| reading.index),
        memory_bytes: gpu.reading.and_then(|reading| reading.memory_bytes),
        health: health.into(),
        fault,
        advice,
        holder_kind,
        holder_name,
        allocation_id: gpu.allocation_id.map(|id| id.to_string()).unwrap_or_default(),
        needs_scrub: gpu.needs_scrub,
    }
}
