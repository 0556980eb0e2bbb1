//! Launching a Compose project.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use super::launch::{self, Action, Request, Site, Step};
use super::{containers, service_of, watch};
use crate::base::text;
use crate::catalog::params::invalid;
use crate::catalog::values::AbsolutePath;
use crate::catalog::workloads::{ComposeLaunch, Image, Kind, ProjectStatus, WorkloadName};
use crate::handlers::{Context, Handler};
use crate::host::containers::Container;
use crate::host::containers::compose::{Project, Provider, Reach, Service, files};
use crate::host::paths::Confined;
use crate::protocol::{Failure, fail};
use crate::state::workloads::{Bind, Workload};

pub struct Up {
    name: WorkloadName,
    provider: Provider,
    project: Box<Project>,
}

impl fmt::Display for Up {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let services: Vec<_> = self.project.services.keys().map(String::as_str).collect();
        write!(f, "bring up project {} ({})", self.name, services.join(", "))
    }
}

impl ComposeLaunch {
    /// Holds the project to the node's policy, and returns the host's paths that it mounts.
    fn admit(&self, project: &Project, cx: &Context) -> Result<Vec<Bind>, Failure> {
        let Reach { privileges, binds } = project.reach();
        launch::require_privilege(&privileges, cx)?;
        let own_files = files::folder(self)?;
        let mut admitted = Vec::new();
        for (source, writable) in binds {
            let text = source.to_string_lossy();
            // Compose reads the project a second time, and must find the very path that was checked.
            let Some(source) = AbsolutePath::try_from(text.to_string()).ok().filter(|_| !text.contains('$'))
            else {
                fail!(Policy, "compose: {text:?} cannot be mounted: use a plain path beneath a data root");
            };
            if !source.starts_with(&own_files) {
                Confined::new(&source, &cx.policy().data_roots)?;
                admitted.push(Bind { source: source.to_path_buf(), writable });
            }
        }
        Ok(admitted)
    }

    /// Leaves in the project only what will run, less its requests for GPUs.
    fn request(&self, project: &mut Project, cx: &Context) -> Result<Request<'_>, Failure> {
        self.admit(project, cx)?;
        if let Some(unknown) = self.gpus.keys().find(|name| !project.services.contains_key(*name)) {
            let nearest = text::suggestion(unknown, project.services.keys().map(String::as_str));
            return Err(invalid(&format!("gpus.{unknown}"), format!("there is no such service{nearest}")));
        }
        let services = project.keep_active(&self.profiles)?;
        let mut gpus = Vec::new();
        for (name, service) in &mut project.services {
            let reserved = service
                .take_gpu_requests()
                .map_err(|why| invalid("compose", format!("service {name}: {why}")));
            gpus.push((name.clone(), self.gpus.get(name).cloned().map_or(reserved, Ok)?));
        }
        Ok(Request {
            name: &self.name,
            kind: Kind::Project,
            runtime: self.runtime,
            allocation_id: self.allocation_id,
            services,
            gpus,
            binds: self.admit(project, cx)?,
            assets: project.assets(),
        })
    }

    /// A password goes to one registry only. Beside public images from the default one, the other is meant.
    fn private_registry<'a>(
        &self,
        images: impl Iterator<Item = &'a Image>,
    ) -> Result<Option<String>, Failure> {
        let Some(auth) = &self.registry_auth else { return Ok(None) };
        let mut candidates: BTreeSet<_> = images.map(Image::registry).collect();
        match auth.registry.as_deref() {
            Some(named) => candidates.retain(|registry| *registry == named),
            None if candidates.len() > 1 => {
                candidates.retain(|registry| *registry != Image::DEFAULT_REGISTRY)
            }
            None => {}
        }
        match Vec::from_iter(candidates)[..] {
            [only] => Ok(Some(only.into())),
            [] => Err(invalid("registry_auth.registry", "no image comes from there")),
            ref several => {
                Err(invalid("registry_auth.registry", format!("name one of {}", several.join(", "))))
            }
        }
    }

    async fn up(&self, Up { provider, project, .. }: Up, site: &Site, cx: &Context) -> Result<(), Failure> {
        let Site { engine, workload, .. } = site;
        site.use_gpus(cx)?;
        let outcome = provider.up(engine, self, &project).await;
        let containers = containers(engine, workload).await?;
        if let Err(failure) = outcome {
            // All that Compose says of a dependency that crashed is that it did.
            let crashed =
                |it: &&Container| watch::has_failed(it) && failure.message.contains(service_of(it, workload));
            return Err(match containers.iter().find(crashed) {
                Some(container) => watch::post_mortem(engine, container).await,
                None => failure,
            });
        }
        if !is_realized(&project, workload, &containers) {
            fail!(
                VerificationFailed,
                "Compose reported no error, but the containers are not the ones asked for"
            );
        }
        Ok(())
    }
}

/// Whether these are the project's containers, no more and no fewer.
fn is_realized(project: &Project, workload: &Workload, containers: &[Container]) -> bool {
    let is_complete = |(name, service): (&String, &Service)| {
        let is_its =
            |it: &&Container| service_of(it, workload) == name && it.labels().spec() == service.labels.spec();
        containers.iter().filter(is_its).count() == service.replicas()
    };
    project.services.iter().all(is_complete)
        && containers.len() == project.services.values().map(Service::replicas).sum::<usize>()
}

impl Handler for ComposeLaunch {
    type Step = Step<Up>;

    async fn plan(&self, cx: &Context) -> Result<Vec<Self::Step>, Failure> {
        let provider = Provider::find().await?;
        let mut project = Box::new(provider.resolve(self).await?);
        let request = self.request(&mut project, cx)?;
        let images = project.services.iter().map(|(name, service)| Ok((name.clone(), service.image(name)?)));
        let images: BTreeMap<_, _> = images.collect::<Result<_, Failure>>()?;
        let registry = self.private_registry(images.values())?;
        let is_private = |image: &Image| registry.as_deref() == Some(image.registry());

        let mut site = request.inspect(cx).await?;
        let (mut pulls, mut has_old_image) = (BTreeSet::new(), false);
        for (name, image) in &images {
            let auth = self.registry_auth.as_ref().filter(|_| is_private(image));
            let (local, must_pull) = site.find_image(image, project.services[name].pull(), auth).await?;
            pulls.extend(must_pull.then(|| image.clone()));
            let mut own =
                site.containers.iter().filter(|container| service_of(container, &site.workload) == name);
            has_old_image |= local.is_some_and(|local| own.any(|container| container.image_id != local.id));
        }
        let gpus = site.choose_gpus(&request, cx).await?;
        project.equip(self, &gpus)?;
        project.warnings.iter().for_each(|warning| cx.warn(warning));

        // Another `up` would run the one-shot services again.
        if pulls.is_empty() && !has_old_image && is_realized(&project, &site.workload, &site.containers) {
            let starts = site.starts().collect();
            return Ok(site.steps(starts));
        }
        let pull = |image: Image| Action::Pull { sends_login: is_private(&image), image };
        let mut actions: Vec<_> = pulls.into_iter().map(pull).collect();
        actions.push(Action::Create(Up { name: self.name.clone(), provider, project }));
        Ok(site.steps(actions))
    }

    fn reserve(&self, steps: &[Self::Step], cx: &Context) -> Result<(), Failure> {
        launch::reserve(steps, cx)
    }

    async fn apply(&self, Step { site, action }: Self::Step, cx: &Context) -> Result<(), Failure> {
        match action {
            Action::Pull { image, sends_login } => {
                site.engine.pull(&image, self.registry_auth.as_ref().filter(|_| sends_login)).await
            }
            Action::Create(up) => self.up(up, &site, cx).await,
            Action::Remove(container) => site.remove(&container).await,
            Action::Start(container) => site.start(&container, cx).await,
        }
    }

    async fn verify(&self, cx: &Context) -> Result<ProjectStatus, Failure> {
        launch::verify(&self.name, None, cx).await
    }

    async fn undo(&self, cx: &Context) -> Result<(), Failure> {
        launch::undo(&self.name, cx).await
    }
}
