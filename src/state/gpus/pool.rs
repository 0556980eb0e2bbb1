//! The ledger joined with a survey of the host, and the choice of GPUs from it. No I/O happens here.

use std::collections::BTreeMap;

use super::{GpuRecord, Tenure};
use crate::base::text::count;
use crate::catalog::gpu::{
    DriverState, Fault, Gpu, GpuDriver, GpuName, Gpus, Health, Reading, Sighting, Survey,
};
use crate::protocol::{Code, Failure, fail};
use crate::state::{Error, Record, State};

/// Every GPU that is there or ever was, by PCI address.
pub struct Pool {
    pub driver: GpuDriver,
    entries: Vec<Entry>,
}

struct Entry {
    record: GpuRecord,
    gpu: Gpu,
}

/// What one container or service asks for.
pub struct Want<'a> {
    pub gpus: &'a Gpus,
    /// The UUIDs that it has now, which a count keeps where it can.
    pub had: &'a [String],
}

impl State {
    pub fn gpu_pool(&self, survey: &Survey) -> Result<Pool, Error> {
        Ok(Pool::new(survey, self.all()?))
    }
}

impl Pool {
    fn new(survey: &Survey, mut known: Vec<GpuRecord>) -> Self {
        // Addresses shift when cards are added or moved. An entry follows its card.
        let mut records = BTreeMap::new();
        for (&address, sighting) in &survey.gpus {
            let uuid = sighting.answer.as_ref().map(|answer| &answer.uuid);
            if let Some(place) = known.iter().position(|old| uuid.is_some() && old.uuid.as_ref() == uuid) {
                records.insert(address, GpuRecord { address, ..known.remove(place) });
            }
        }
        for record in known {
            records.entry(record.address).or_insert(record);
        }
        for (&address, sighting) in &survey.gpus {
            let record = records.entry(address).or_insert_with(|| GpuRecord::new(address));
            if let Some(answer) = &sighting.answer {
                if record.uuid.replace(answer.uuid.clone()).is_some_and(|old| old != answer.uuid) {
                    // The card was replaced, and its fault left with it.
                    record.fault = None;
                }
                record.model.clone_from(&answer.model);
            }
        }
        let entry = |record: GpuRecord| Entry { gpu: describe(&record, survey), record };
        Self { driver: survey.driver.clone(), entries: records.into_values().map(entry).collect() }
    }

    pub(super) fn records(&self) -> impl Iterator<Item = &GpuRecord> {
        self.entries.iter().map(|entry| &entry.record)
    }

    pub fn gpus(&self) -> impl Iterator<Item = &Gpu> {
        self.entries.iter().map(|entry| &entry.gpu)
    }

    /// Meets all of one holder's wants, or none. Wants that name the same GPU share it; a count shares nothing.
    pub fn choose(&self, tenure: &Tenure, wants: &[Want<'_>]) -> Result<Vec<Vec<Gpu>>, Failure> {
        if let Some(problem) = &self.driver.problem
            && wants.iter().any(|want| !want.gpus.is_none())
        {
            fail!(Unsupported, "this node has no GPU to give: {problem}");
        }
        let claimed = |entry: &&Entry| {
            entry.record.claimed_by.is_some_and(|claimant| Some(claimant) == tenure.owner.allocation())
        };
        let has_claim = self.entries.iter().any(|entry| claimed(&entry));
        let scope: Vec<_> = self.entries.iter().filter(|entry| !has_claim || claimed(entry)).collect();

        let mut chosen: Vec<Vec<&Entry>> = Vec::new();
        for want in wants {
            let named = match want.gpus {
                Gpus::Count(_) => Vec::new(),
                Gpus::All => scope.clone(),
                Gpus::Named(names) => self.find(names, &scope)?,
            };
            if let Some((entry, why)) = named.iter().find_map(|entry| Some((entry, entry.obstacle(tenure)?)))
            {
                fail!(Conflict, "{} is {why}", entry.gpu);
            }
            chosen.push(named);
        }
        // Every count keeps what it has before any takes more, so that none is moved to make room.
        for keeping in [true, false] {
            for (place, want) in wants.iter().enumerate() {
                let Gpus::Count(wanted) = *want.gpus else { continue };
                let missing = wanted as usize - chosen[place].len();
                let mut open = scope.clone();
                open.retain(|entry| {
                    entry.obstacle(tenure).is_none() && !chosen.iter().flatten().any(|taken| taken.is(entry))
                });
                if keeping {
                    open.retain(|entry| entry.gpu.uuid.as_ref().is_some_and(|uuid| want.had.contains(uuid)));
                } else if open.len() < missing {
                    return Err(shortage(wants, &scope, tenure));
                }
                let more = close_together(open, missing, chosen[place].first().copied());
                chosen[place].extend(more);
            }
        }
        let in_order = |mut entries: Vec<&Entry>| {
            entries.sort_by_key(|entry| entry.gpu.pci_address);
            entries.dedup_by_key(|entry| entry.gpu.pci_address);
            entries.into_iter().map(|entry| entry.gpu.clone()).collect()
        };
        Ok(chosen.into_iter().map(in_order).collect())
    }

    fn find<'a>(&self, names: &[GpuName], scope: &[&'a Entry]) -> Result<Vec<&'a Entry>, Failure> {
        let find = |name: &GpuName| match scope.iter().find(|entry| entry.gpu.is_called(name)) {
            Some(entry) => Ok(*entry),
            None if self.gpus().any(|gpu| gpu.is_called(name)) => {
                fail!(Conflict, "{name} is not among the GPUs that this allocation has claimed")
            }
            None => {
                fail!(NotFound, "{name} is not on this node, or does not answer; node.inventory lists them")
            }
        };
        names.iter().map(find).collect()
    }
}

impl Entry {
    fn is(&self, other: &Self) -> bool {
        self.record.address == other.record.address
    }

    fn obstacle(&self, tenure: &Tenure) -> Option<String> {
        let is_ours = self.record.tenure.as_ref() == Some(tenure);
        obstacle(&self.record, tenure).or_else(|| match (self.gpu.health, &self.gpu.fault) {
            (Health::Healthy, _) => None,
            (Health::Faulty, _) if is_ours => None,
            (Health::Assigned, _) => Some("bound to vfio-pci".into()),
            (_, Some(fault)) => Some(out_of_service(fault)),
            (_, None) => Some("not bound to the NVIDIA driver".into()),
        })
    }
}

/// What the ledger has against giving this GPU to this holder, to follow "is".
pub(super) fn obstacle(record: &GpuRecord, tenure: &Tenure) -> Option<String> {
    match record {
        GpuRecord { tenure: Some(current), .. } if current == tenure => None,
        GpuRecord { tenure: Some(current), .. } => Some(format!("held by {}", current.holder)),
        GpuRecord { fault: Some(fault), .. } => Some(out_of_service(fault)),
        GpuRecord { claimed_by: Some(claimant), .. } if Some(*claimant) != tenure.owner.allocation() => {
            Some(format!("claimed by allocation {claimant}"))
        }
        GpuRecord { used_by: Some(last), .. } if *last != tenure.owner => {
            Some(format!("not scrubbed since {last} used it"))
        }
        _ => None,
    }
}

fn out_of_service(fault: &Fault) -> String {
    format!("out of service ({}; {})", fault.cause, fault.advice)
}

/// Takes up to `wanted` from as few NUMA nodes as it can: the one `beside` is on, else the fullest that has
/// room, which keeps the others whole for larger requests.
fn close_together<'a>(mut open: Vec<&'a Entry>, wanted: usize, beside: Option<&Entry>) -> Vec<&'a Entry> {
    let mut room = BTreeMap::new();
    open.iter().for_each(|entry| *room.entry(entry.gpu.numa_node).or_insert(0_usize) += 1);
    open.sort_by_key(|entry| {
        let (node, room) = (entry.gpu.numa_node, room[&entry.gpu.numa_node]);
        let is_far = beside.is_some_and(|other| other.gpu.numa_node != node);
        // An owner takes back what it has used first, and leaves the scrubbed ones for anybody.
        (is_far, room < wanted, room.abs_diff(wanted), node, entry.record.used_by.is_none())
    });
    open.truncate(wanted);
    open
}

fn shortage(wants: &[Want<'_>], scope: &[&Entry], tenure: &Tenure) -> Failure {
    let size = |want: &Want<'_>| match want.gpus {
        Gpus::Count(wanted) => *wanted as usize,
        Gpus::All => scope.len(),
        Gpus::Named(names) => names.len(),
    };
    let wanted = wants.iter().map(size).sum();
    let asked = format!("the task asks for {}", count(wanted, "GPU"));
    if wanted > scope.len() {
        return Code::Unsupported.with(format!("{asked}, and it has only {} to draw from", scope.len()));
    }
    let explain = |entry: &&Entry| Some(format!("{} is {}", entry.gpu.pci_address, entry.obstacle(tenure)?));
    let reasons: Vec<_> = scope.iter().filter_map(explain).collect();
    let free = scope.len() - reasons.len();
    Code::Busy.with(format!("{asked}, and only {free} of {} can be had: {}", scope.len(), reasons.join("; ")))
}

fn describe(record: &GpuRecord, survey: &Survey) -> Gpu {
    let sighting = survey.gpus.get(&record.address);
    let (health, seen_fault) = examine(sighting, survey.driver.state);
    let Sighting { numa_node, kernel_driver, answer } = sighting.cloned().unwrap_or_default();
    Gpu {
        pci_address: record.address,
        uuid: record.uuid.clone(),
        model: record.model.clone(),
        numa_node,
        driver: kernel_driver,
        reading: answer.map(|answer| answer.reading),
        health: if record.fault.is_some() && health != Health::Lost { Health::Faulty } else { health },
        fault: record.fault.clone().or(seen_fault),
        holder: record.holder().cloned(),
        allocation_id: record.allocation(),
        needs_scrub: record.used_by.is_some(),
    }
}

fn examine(sighting: Option<&Sighting>, driver: DriverState) -> (Health, Option<Fault>) {
    let lost =
        |cause| (Health::Lost, Some(Fault::new(cause, "restart the host, and check the card if it recurs")));
    let driver_answers = matches!(driver, DriverState::Ready | DriverState::NoGpus);
    let Some(sighting) = sighting else { return lost("it is no longer on the PCI bus") };
    match (&sighting.answer, sighting.kernel_driver.as_deref()) {
        (Some(answer), _) => match memory_fault(&answer.reading) {
            Some(fault) => (Health::Faulty, Some(fault)),
            None => (Health::Healthy, None),
        },
        // Some models have a variant of their own, such as nvgrace_gpu_vfio_pci.
        (None, Some(name)) if name.replace('_', "-").ends_with("vfio-pci") => (Health::Assigned, None),
        (None, Some("nvidia")) if driver_answers => lost("it does not answer the driver"),
        (None, _) => (Health::Unknown, None),
    }
}

fn memory_fault(reading: &Reading) -> Option<Fault> {
    match *reading {
        Reading { row_remap_failed: Some(true), .. } => {
            Some(Fault::new("a bad row of its memory could not be remapped", "replace the GPU"))
        }
        Reading { row_remap_pending: Some(true), .. } => {
            Some(Fault::new("a bad row of its memory is waiting to be remapped", "reset the GPU"))
        }
        Reading { uncorrected_ecc_errors: Some(1..), .. } => {
            Some(Fault::new("its memory has uncorrected ECC errors", "reset the GPU"))
        }
        _ => None,
    }
}
