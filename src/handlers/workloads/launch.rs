//! What launching a container and launching a project have in common.

use std::fmt;
use std::rc::Rc;

use super::{check_binds, containers, describe, expect_kind, is_stray, namesakes, prune_files, reconcile};
use super::{recorded, remove, service_of, settle, watch};
use crate::catalog::gpu::{Gpu, Gpus};
use crate::catalog::values::AllocationId;
use crate::catalog::workloads::{
    Image, Kind, ProjectStatus, Pull, Readiness, RegistryAuth, Runtime, WorkloadName,
};
use crate::handlers::Context;
use crate::host::containers::cdi::{Attachment, Specs};
use crate::host::containers::{Asset, Container, Engine, LocalImage};
use crate::host::{gpu, machine};
use crate::protocol::{Code, Failure, fail};
use crate::state::gpus::{Pool, Tenure, Want};
use crate::state::workloads::{Bind, KeptVolumes, Launch, Workload};

/// What a launch asks of the node.
pub struct Request<'a> {
    pub name: &'a WorkloadName,
    pub kind: Kind,
    pub runtime: Option<Runtime>,
    pub allocation_id: Option<AllocationId>,
    /// Each after those that it depends on.
    pub services: Vec<String>,
    pub gpus: Vec<(String, Gpus)>,
    pub binds: Vec<Bind>,
    pub assets: Vec<(Asset, String)>,
}

/// What the plan found, and what the launch will write in the ledger.
pub struct Site {
    pub engine: Engine,
    pub workload: Workload,
    pub containers: Vec<Container>,
    pool: Option<Pool>,
    gpus: Vec<Gpu>,
}

pub struct Step<C> {
    pub site: Rc<Site>,
    pub action: Action<C>,
}

pub enum Action<C> {
    Pull { image: Image, sends_login: bool },
    Remove(Box<Container>),
    Create(C),
    Start(Box<Container>),
}

impl<C: fmt::Display> fmt::Display for Step<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.action {
            Action::Pull { image, .. } => write!(f, "pull {image}"),
            Action::Remove(container) => write!(f, "remove the old container {}", container.name()),
            Action::Start(container) => write!(f, "start container {}", container.name()),
            Action::Create(creation) => {
                let addresses: Vec<_> =
                    self.site.gpus.iter().map(|gpu| gpu.pci_address.to_string()).collect();
                match addresses.len() {
                    0 => creation.fmt(f),
                    1 => write!(f, "{creation}, with GPU {}", addresses[0]),
                    _ => write!(f, "{creation}, with GPUs {}", addresses.join(", ")),
                }
            }
        }
    }
}

pub fn require_privilege(settings: &[impl AsRef<str>], cx: &Context) -> Result<(), Failure> {
    if settings.is_empty() || cx.policy().allow_privileged {
        return Ok(());
    }
    let settings: Vec<_> = settings.iter().map(AsRef::as_ref).collect();
    fail!(Policy, "this node allows {} only with GPUAAS_ALLOW_PRIVILEGED=true", settings.join(", "))
}

impl Request<'_> {
    fn wants_gpus(&self) -> bool {
        self.gpus.iter().any(|(_, gpus)| !gpus.is_none())
    }

    /// Finds the runtime and what it has of this workload, and refuses what is someone else's.
    pub async fn inspect(&self, cx: &Context) -> Result<Site, Failure> {
        let (name, kind) = (self.name, self.kind);
        let current = cx.state().get::<Workload>(name)?;
        let kept = cx.state().get::<KeptVolumes>(name)?.map(|kept| kept.0);
        if let Some(earlier) = current.as_ref().or(kept.as_ref()) {
            self.may_follow(
                earlier,
                if current.is_some() { "it" } else { "its volumes (remove_volumes=true)" },
            )?;
        }
        check_binds(&self.binds, cx.policy()).await?;
        let engine =
            self.engine(current.as_ref().or(kept.as_ref()).map(|it| it.runtime).or(self.runtime)).await?;

        let is_ours = |container: &Container| {
            is_stray(container, name) || (current.is_some() && container.labels().workload() == Some(name))
        };
        if !namesakes(&engine, kind, name).await?.iter().all(is_ours) {
            fail!(
                Conflict,
                "{} has a {kind} named {name} that the agent did not make; use another name",
                engine.runtime
            );
        }
        for (asset, wanted) in &self.assets {
            let is_known = current.is_some() || kept.is_some() || *asset == Asset::Network;
            let existing = engine.assets(*asset).await?.into_iter().find(|existing| existing.name == *wanted);
            if existing.is_some_and(|existing| !is_known || existing.labels.workload() != Some(name)) {
                fail!(
                    Conflict,
                    "the {} {wanted} exists and is not this workload's; use another name",
                    asset.noun()
                );
            }
        }

        let mut workload = Workload {
            name: name.clone(),
            kind,
            runtime: engine.runtime,
            allocation_id: self.allocation_id,
            services: self.services.clone(),
            binds: self.binds.clone(),
            launch: Launch { task_id: cx.task_id.clone(), found: Vec::new(), former_services: Vec::new() },
            finished: Vec::new(),
            stopped: false,
            boot_id: machine::boot_id()?,
        };
        let containers = containers(&engine, &workload).await?;
        if let Some(current) = current {
            // These change only once the launch has succeeded.
            (workload.finished, workload.stopped, workload.boot_id) =
                (current.finished, current.stopped, current.boot_id);
            if current.launch.task_id == cx.task_id {
                // After a crash, some of what is there is this launch's own.
                workload.launch = current.launch;
            } else {
                workload.launch.found = containers.iter().map(|container| container.id.clone()).collect();
                workload.launch.former_services = current.services;
            }
        }
        Ok(Site { engine, workload, containers, pool: None, gpus: Vec::new() })
    }

    fn may_follow(&self, earlier: &Workload, remains: &str) -> Result<(), Failure> {
        expect_kind(earlier, self.kind)?;
        if earlier.allocation_id != self.allocation_id {
            fail!(
                Conflict,
                "{} belongs to {}; remove {remains}, or use another name",
                self.name,
                Tenure::of(earlier).owner
            );
        }
        if self.runtime.is_some_and(|runtime| runtime != earlier.runtime) {
            fail!(
                Conflict,
                "{} is in {}; remove {remains} to change the runtime",
                self.name,
                earlier.runtime
            );
        }
        Ok(())
    }

    async fn engine(&self, only: Option<Runtime>) -> Result<Engine, Failure> {
        let mut problems = Vec::new();
        for runtime in Runtime::ALL.into_iter().filter(|runtime| only.is_none_or(|only| only == *runtime)) {
            let problem = match Engine::connect(runtime).await {
                Ok(engine) if !self.wants_gpus() => return Ok(engine),
                Ok(engine) => match engine.gpu_obstacle(&Specs::read()).await? {
                    Some(obstacle) => obstacle,
                    None => return Ok(engine),
                },
                Err(failure) => failure.message,
            };
            if !problems.contains(&problem) {
                problems.push(problem);
            }
        }
        if self.wants_gpus() {
            // A missing driver comes before everything that depends on it.
            problems.splice(..0, gpu::survey().await?.driver.problem);
        }
        Err(Code::Unsupported.with(problems.join("; ")))
    }
}

impl Site {
    /// Returns the image if the runtime has it, and whether to pull it.
    pub async fn find_image(
        &self,
        image: &Image,
        pull: Pull,
        auth: Option<&RegistryAuth>,
    ) -> Result<(Option<LocalImage>, bool), Failure> {
        let local = self.engine.image(&image.to_string()).await?;
        let must_pull = match (&local, pull) {
            (None, Pull::Never) => {
                fail!(NotFound, "{} does not have {image}, and may not pull it", self.engine.runtime)
            }
            (None, _) => true,
            (Some(local), Pull::Always) => !self.engine.is_current(image, local, auth).await,
            (Some(_), _) => false,
        };
        Ok((local, must_pull))
    }

    /// Chooses each service's GPUs. It must be the plan's last `await`, so that the choice holds until `reserve`.
    pub async fn choose_gpus(
        &mut self,
        request: &Request<'_>,
        cx: &Context,
    ) -> Result<Vec<Attachment>, Failure> {
        if !request.wants_gpus() {
            return Ok(request.gpus.iter().map(|_| Attachment::default()).collect());
        }
        reconcile(cx.state()).await?;
        let pool = cx.state().gpu_pool(&gpu::survey().await?)?;
        let gpus_of = |service: &str| -> Vec<String> {
            let own =
                self.containers.iter().filter(|container| service_of(container, &self.workload) == service);
            own.flat_map(|container| container.labels().gpus()).collect()
        };
        let had: Vec<_> = request.gpus.iter().map(|(service, _)| gpus_of(service)).collect();
        let wants: Vec<_> =
            request.gpus.iter().zip(&had).map(|((_, gpus), had)| Want { gpus, had }).collect();
        let chosen = pool.choose(&Tenure::of(&self.workload), &wants)?;

        self.gpus = chosen.concat();
        self.gpus.sort_by_key(|gpu| gpu.pci_address);
        self.gpus.dedup_by_key(|gpu| gpu.pci_address);
        for (gpu, fault) in self.gpus.iter().filter_map(|gpu| Some((gpu, gpu.fault.as_ref()?))) {
            cx.warn(format!("{gpu}, which the workload keeps, is faulty: {}; {}", fault.cause, fault.advice));
        }
        self.pool = Some(pool);
        let specs = Specs::read();
        chosen.iter().map(|gpus| specs.attach(gpus)).collect()
    }

    /// Starts what is as it should be, but down. What this launch has already run once is not run again.
    pub fn starts<C>(&self) -> impl Iterator<Item = Action<C>> {
        let Workload { finished, launch, .. } = &self.workload;
        let is_due = |it: &&Container| {
            it.is_down()
                && !finished.contains(&it.id)
                && (launch.found.contains(&it.id) || !it.has_ever_started())
        };
        self.containers.iter().filter(is_due).map(|container| Action::Start(container.clone().into()))
    }

    pub fn steps<C>(self, actions: Vec<Action<C>>) -> Vec<Step<C>> {
        let site = Rc::new(self);
        actions.into_iter().map(|action| Step { site: site.clone(), action }).collect()
    }

    /// Call it before anything of the tenant's runs.
    pub fn use_gpus(&self, cx: &Context) -> Result<(), Failure> {
        Ok(cx.state().atomically(|| cx.state().use_gpus(&Tenure::of(&self.workload)))?)
    }

    /// Its volumes stay.
    pub async fn remove(&self, container: &Container) -> Result<(), Failure> {
        self.engine.stop(container, None).await?;
        self.engine.remove(container, false).await
    }

    pub async fn start(&self, container: &Container, cx: &Context) -> Result<(), Failure> {
        self.use_gpus(cx)?;
        watch::start(&self.engine, &self.workload, container).await
    }
}

pub fn reserve<C>(steps: &[Step<C>], cx: &Context) -> Result<(), Failure> {
    let Some(Site { workload, pool, gpus, .. }) = steps.first().map(|step| &*step.site) else {
        return Ok(());
    };
    let (state, mut workload) = (cx.state(), workload.clone());
    let (own, others): (Vec<_>, Vec<_>) =
        state.all::<Workload>()?.into_iter().partition(|it| it.name == workload.name);
    for other in others.iter().chain([&workload]) {
        refuse_nesting(&workload, other)?;
        refuse_nesting(other, &workload)?;
    }
    // The old containers have their mounts until they are gone.
    let former: Vec<_> =
        own.into_iter().flat_map(|old| old.binds).filter(|it| !workload.binds.contains(it)).collect();
    workload.binds.extend(former);
    state.put(&workload)?;
    state.forget::<KeptVolumes>(&workload.name)?;
    pool.iter().try_for_each(|pool| state.remember_gpus(pool))?;
    state.grant_gpus(&Tenure::of(&workload), gpus)
}

/// Root in a container that can write above a source could swap it for a symlink, which the next start follows.
fn refuse_nesting(outer: &Workload, inner: &Workload) -> Result<(), Failure> {
    for Bind { source: above, .. } in outer.binds.iter().filter(|bind| bind.writable) {
        if let Some(Bind { source, .. }) =
            inner.binds.iter().find(|it| it.source != *above && it.source.starts_with(above))
        {
            fail!(
                Policy,
                "{} mounts {}, beneath {}, which {} can write to; mount the same folder, or the outer one read-only",
                inner.name,
                source.display(),
                above.display(),
                outer.name
            );
        }
    }
    Ok(())
}

pub async fn verify(
    name: &WorkloadName,
    readiness: Option<&Readiness>,
    cx: &Context,
) -> Result<ProjectStatus, Failure> {
    let workload = recorded(name, cx.state())?;
    let engine = Engine::connect(workload.runtime).await?;
    let containers = watch::until_ready(&engine, &workload, readiness, cx).await?;
    let boot_id = machine::boot_id()?;
    cx.state().amend_workload(name, |workload| {
        workload.finished = containers.iter().filter(|it| it.is_down()).map(|it| it.id.clone()).collect();
        (workload.stopped, workload.boot_id) = (false, boot_id);
    })?;
    settle(&workload, &containers, cx.state())?;
    prune_files(&workload, &containers)?;
    describe(&engine, &workload, &containers, None).await
}

/// Removes the containers that this launch made, and frees the GPUs that no other has. Named volumes stay.
pub async fn undo(name: &WorkloadName, cx: &Context) -> Result<(), Failure> {
    let Some(workload) = cx.state().get::<Workload>(name)?.filter(|it| it.launch.task_id == cx.task_id)
    else {
        return Ok(());
    };
    let (engine, found) = (Engine::connect(workload.runtime).await?, &workload.launch.found);
    // Once more after each round, since the engine may still be acting on a request that was cut off.
    let left = loop {
        let (old, new): (Vec<_>, Vec<_>) =
            containers(&engine, &workload).await?.into_iter().partition(|it| found.contains(&it.id));
        if new.is_empty() {
            break old;
        }
        for container in new.iter().rev() {
            // Compose hands an old container's anonymous volumes on to the new one.
            engine.remove(container, found.is_empty()).await?;
            cx.warn(format!(
                "container {} was removed again, since the launch did not succeed",
                container.name()
            ));
        }
    };
    settle(&workload, &left, cx.state())?;
    if left.len() < found.len() {
        cx.warn(
            "what the launch had already replaced is gone; launch the earlier parameters to have it back",
        );
    }
    if left.is_empty() {
        return remove::retire(&engine, &workload, cx.state()).await;
    }
    let former = workload.launch.former_services.clone();
    if !former.is_empty() {
        cx.state().amend_workload(name, |workload| workload.services = former)?;
    }
    prune_files(&workload, &left)
}
