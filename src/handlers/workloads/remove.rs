//! Removing a workload. It goes by labels, so it needs no Compose file, and no profile hides anything from it.

use std::fmt;

use super::{containers, expect_kind, namesakes, prune_files, refuse_strangers, service_of};
use crate::catalog::workloads::{Family, Kind, Remove, Removed, WorkloadName};
use crate::handlers::{Context, Handler, expect_nothing_left};
use crate::host::containers::{Asset, Container, Engine};
use crate::protocol::{Failure, fail};
use crate::state::State;
use crate::state::gpus::Tenure;
use crate::state::workloads::{KeptVolumes, Workload};

pub enum Step {
    Container(Box<Container>),
    Volume(String),
    Retire(WorkloadName),
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Container(container) => write!(f, "remove container {}", container.name()),
            Self::Volume(name) => write!(f, "delete volume {name}"),
            Self::Retire(name) => write!(f, "release what workload {name} held"),
        }
    }
}

/// Its own containers, and any that someone has added to its project by hand.
async fn remains(engine: &Engine, workload: &Workload) -> Result<Vec<Container>, Failure> {
    let mut remains = containers(engine, workload).await?;
    if workload.kind == Kind::Project {
        let added = namesakes(engine, workload.kind, &workload.name).await?;
        remains.extend(added.into_iter().filter(|container| container.labels().workload().is_none()));
    }
    Ok(remains)
}

/// Takes a workload that has no container left out of the ledger, with its networks, files and GPUs.
pub async fn retire(engine: &Engine, workload: &Workload, state: &State) -> Result<(), Failure> {
    if let Some(container) = containers(engine, workload).await?.first() {
        fail!(VerificationFailed, "container {} is still there, so its GPUs stay held", container.name());
    }
    for network in engine.assets_of(Asset::Network, &workload.name).await? {
        engine.remove_asset(Asset::Network, &network).await?;
    }
    prune_files(workload, &[])?;
    let has_volumes = !engine.assets_of(Asset::Volume, &workload.name).await?.is_empty();
    Ok(state.atomically(|| {
        state.free_gpus(&Tenure::of(workload).holder, &[])?;
        state.forget::<Workload>(&workload.name)?;
        if has_volumes {
            state.put(&KeptVolumes(workload.clone()))
        } else {
            state.forget::<KeptVolumes>(&workload.name)
        }
    })?)
}

impl<F: Family> Remove<F> {
    /// The workload, or what an earlier removal kept of it.
    async fn open(&self, cx: &Context) -> Result<Option<(Engine, Workload)>, Failure> {
        let kept = cx.state().get::<KeptVolumes>(&self.name)?.map(|kept| kept.0);
        let Some(workload) = cx.state().get(&self.name)?.or(kept) else { return Ok(None) };
        expect_kind(&workload, F::KIND)?;
        Ok(Some((Engine::connect(workload.runtime).await?, workload)))
    }
}

impl<F: Family> Handler for Remove<F> {
    type Step = Step;

    async fn plan(&self, cx: &Context) -> Result<Vec<Step>, Failure> {
        let is_live = cx.state().get::<Workload>(&self.name)?.is_some();
        if !is_live && !cx.has_begun() {
            refuse_strangers(F::KIND, &self.name).await?;
        }
        let Some((engine, workload)) = self.open(cx).await? else { return Ok(Vec::new()) };
        let mut steps = Vec::new();
        if is_live {
            let remains = remains(&engine, &workload).await?;
            let held = cx.state().gpus_held_by(&Tenure::of(&workload).holder)?;
            cx.remember("gpus", Vec::from_iter(held.into_iter().filter_map(|gpu| gpu.uuid)))?;
            cx.remember(
                "services",
                Vec::from_iter(remains.iter().map(|it| service_of(it, &workload).to_owned())),
            )?;
            steps.extend(remains.into_iter().rev().map(|container| Step::Container(container.into())));
        }
        if self.remove_volumes {
            steps.extend(engine.assets_of(Asset::Volume, &self.name).await?.into_iter().map(Step::Volume));
        }
        steps.extend((is_live || self.remove_volumes).then(|| Step::Retire(self.name.clone())));
        Ok(steps)
    }

    async fn apply(&self, step: Step, cx: &Context) -> Result<(), Failure> {
        let Some((engine, workload)) = self.open(cx).await? else { return Ok(()) };
        match step {
            Step::Container(container) => {
                engine.stop(&container, None).await?;
                engine.remove(&container, self.remove_volumes).await
            }
            Step::Volume(name) => engine.remove_asset(Asset::Volume, &name).await,
            Step::Retire(_) => retire(&engine, &workload, cx.state()).await,
        }
    }

    async fn verify(&self, cx: &Context) -> Result<Removed, Failure> {
        if cx.has_begun() {
            expect_nothing_left(&self.plan(cx).await?)?;
        }
        let kept_volumes = match self.open(cx).await? {
            Some((engine, _)) => engine.assets_of(Asset::Volume, &self.name).await?,
            None => Vec::new(),
        };
        Ok(Removed {
            name: self.name.clone(),
            verified: true,
            services: cx.recall("services")?.unwrap_or_default(),
            freed_gpus: cx.recall("gpus")?.unwrap_or_default(),
            kept_volumes,
        })
    }
}
