use super::*;
use crate::catalog::gpu::{Answer, DriverState, GpuDriver, Gpus, Health, Reading, Sighting, Survey};
use crate::protocol::Code;

/// A ledger, and eight GPUs with four on each NUMA node. A GPU's bus is its index.
struct Host {
    state: State,
    survey: Survey,
}

fn address(index: u32) -> PciAddress {
    format!("{index:x}:00.0").parse().unwrap()
}

fn tenure(name: &str, owner: Owner) -> Tenure {
    Tenure { holder: Holder { kind: "container".into(), name: name.into() }, owner }
}

fn allocation(number: u128) -> Owner {
    Owner::Allocation(serde_json::from_value(uuid::Uuid::from_u128(number).to_string().into()).unwrap())
}

fn indexes(gpus: &[Gpu]) -> Vec<u32> {
    gpus.iter().map(|gpu| gpu.reading.as_ref().unwrap().index).collect()
}

impl Host {
    fn new() -> Self {
        let gpu = |index| {
            let reading = Reading { index, ..Reading::default() };
            let answer = Some(Answer { uuid: format!("GPU-{index}"), model: None, reading });
            (
                address(index),
                Sighting { numa_node: Some(index / 4), kernel_driver: Some("nvidia".into()), answer },
            )
        };
        let driver = GpuDriver { state: DriverState::Ready, version: None, problem: None };
        Self { state: State::in_memory(), survey: Survey { driver, gpus: (0..8).map(gpu).collect() } }
    }

    fn pool(&self) -> Pool {
        let pool = self.state.gpu_pool(&self.survey).unwrap();
        self.state.remember_gpus(&pool).unwrap();
        pool
    }

    fn take(&self, name: &str, owner: Owner, gpus: &str) -> Result<Vec<u32>, Failure> {
        let tenure = tenure(name, owner);
        let chosen =
            self.pool().choose(&tenure, &[Want { gpus: &gpus.parse().unwrap(), had: &[] }])?.concat();
        self.state.grant_gpus(&tenure, &chosen)?;
        Ok(indexes(&chosen))
    }

    #[track_caller]
    fn refuses(&self, owner: Owner, gpus: &str, code: Code, part: &str) {
        let failure = self.take("refused", owner, gpus).unwrap_err();
        assert!(failure.code == code && failure.message.contains(part), "{failure:?}");
    }
}

#[test]
fn a_count_stays_on_one_numa_node_and_keeps_the_other_whole() {
    let host = Host::new();
    for (name, gpus, given) in
        [("a", "5,", &[5][..]), ("b", "2", &[4, 6]), ("c", "3", &[0, 1, 2]), ("d", "2", &[3, 7])]
    {
        assert_eq!(host.take(name, Owner::Operator, gpus).unwrap(), given, "{name}");
    }
    host.refuses(
        Owner::Operator,
        "1",
        Code::Busy,
        "only 0 of 8 can be had: 0000:00:00.0 is held by container c",
    );
    host.refuses(Owner::Operator, "5,", Code::Conflict, "GPU-5 (0000:05:00.0) is held by container a");
    host.refuses(Owner::Operator, "9", Code::Unsupported, "only 8");
    host.refuses(Owner::Operator, "8,", Code::NotFound, "GPU 8");
}

#[test]
fn a_grant_looks_at_the_ledger_again() {
    let host = Host::new();
    let late = tenure("late", Owner::Operator);
    let chosen = host.pool().choose(&late, &[Want { gpus: &Gpus::Count(2), had: &[] }]).unwrap().concat();
    host.take("early", Owner::Operator, "1,").unwrap();
    assert!(host.state.atomically(|| host.state.grant_gpus(&late, &chosen)).is_err());
    assert_eq!(host.state.gpus_held_by(&late.holder).unwrap(), []);
}

#[test]
fn a_used_gpu_goes_only_to_the_same_owner_and_an_unused_one_to_anybody() {
    let host = Host::new();
    let (first, second) = (allocation(1), allocation(2));
    host.take("used", first, "0,").unwrap();
    host.take("unused", first, "1,").unwrap();
    host.state.use_gpus(&tenure("used", first)).unwrap();
    for name in ["used", "unused"] {
        host.state.free_gpus(&tenure(name, first).holder, &[]).unwrap();
    }
    host.refuses(second, "0,", Code::Conflict, "not scrubbed");
    host.refuses(Owner::Operator, "all", Code::Conflict, "not scrubbed");
    assert_eq!(host.take("other", second, "1").unwrap(), [1]);
    assert_eq!(host.take("again", first, "1").unwrap(), [0]);
}

#[test]
fn a_faulty_gpu_stays_with_its_holder_and_goes_to_nobody() {
    let host = Host::new();
    host.take("a", Owner::Operator, "0,").unwrap();
    host.state.set_gpu_fault(address(0), Some(Fault::new("Xid 48", "reset the GPU"))).unwrap();
    assert_eq!(host.take("a", Owner::Operator, "0,").unwrap(), [0]);
    host.state.free_gpus(&tenure("a", Owner::Operator).holder, &[]).unwrap();
    host.refuses(Owner::Operator, "8", Code::Busy, "Xid 48; reset the GPU");
    host.state.set_gpu_fault(address(0), None).unwrap();
    assert_eq!(host.take("b", Owner::Operator, "all").unwrap().len(), 8);
}

#[test]
fn an_allocation_draws_from_its_claim_and_nobody_else_does() {
    let (host, owner) = (Host::new(), allocation(1));
    for index in [6, 7] {
        host.state
            .put(&GpuRecord { claimed_by: owner.allocation(), ..GpuRecord::new(address(index)) })
            .unwrap();
    }
    host.refuses(owner, "0,", Code::Conflict, "has claimed");
    host.refuses(Owner::Operator, "7,", Code::Conflict, "claimed by allocation");
    assert_eq!(host.take("a", owner, "all").unwrap(), [6, 7]);
}

#[test]
fn services_keep_what_they_had_and_counts_share_nothing() {
    let (one, first) = (Gpus::Count(1), "0,".parse().unwrap());
    let had = ["GPU-1".to_owned()];
    let wants =
        [(&one, &[][..]), (&one, &had), (&first, &[]), (&first, &[])].map(|(gpus, had)| Want { gpus, had });
    let chosen = Host::new().pool().choose(&tenure("a", Owner::Operator), &wants).unwrap();
    assert_eq!(chosen.iter().map(|gpus| indexes(gpus)).collect::<Vec<_>>(), [[2], [1], [0], [0]]);
}

#[test]
fn an_entry_follows_its_card_and_a_new_card_starts_without_the_fault() {
    let mut host = Host::new();
    host.pool();
    for index in [0, 1] {
        host.state.set_gpu_fault(address(index), Some(Fault::new("Xid 48", "reset the GPU"))).unwrap();
    }
    let moved = host.survey.gpus.remove(&address(0)).unwrap();
    host.survey.gpus.insert(address(9), moved);
    host.survey.gpus.get_mut(&address(1)).unwrap().answer.as_mut().unwrap().uuid = "GPU-new".into();

    let pool = host.pool();
    let unwell: Vec<_> =
        pool.gpus().filter(|gpu| gpu.health != Health::Healthy).map(Gpu::to_string).collect();
    assert_eq!(unwell, ["GPU-0 (0000:09:00.0)"]);
    assert_eq!(host.state.all::<GpuRecord>().unwrap().len(), 8);
}
