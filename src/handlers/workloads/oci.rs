//! Launching one container.

use std::fmt;

use super::launch::{self, Action, Request, Site, Step};
use crate::catalog::workloads::{Kind, OciLaunch, OciStatus, Source, WorkloadName};
use crate::handlers::{Context, Handler};
use crate::host::containers::spec::{Spec, volume_name};
use crate::host::containers::{Asset, Container};
use crate::protocol::Failure;
use crate::state::workloads::Bind;

pub struct Creation {
    name: WorkloadName,
    spec: Box<Spec>,
    /// A container that differs in nothing yet, though the pull may bring another image.
    incumbent: Option<Box<Container>>,
}

impl fmt::Display for Creation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.incumbent {
            None => write!(f, "run container {}", self.name),
            Some(_) => write!(f, "replace container {} if its image has changed", self.name),
        }
    }
}

impl OciLaunch {
    fn volumes(&self) -> impl Iterator<Item = String> {
        self.mounts.iter().filter_map(|mount| match &mount.source {
            Source::Volume(volume) => Some(volume_name(&self.name, volume)),
            Source::Host(_) => None,
        })
    }

    fn request(&self) -> Request<'_> {
        let binds = self.mounts.iter().filter_map(|mount| match &mount.source {
            Source::Host(path) => Some(Bind { source: path.to_path_buf(), writable: !mount.read_only }),
            Source::Volume(_) => None,
        });
        Request {
            name: &self.name,
            kind: Kind::Container,
            runtime: self.runtime,
            allocation_id: self.allocation_id,
            services: vec![self.name.to_string()],
            gpus: vec![(self.name.to_string(), self.gpus.clone())],
            binds: binds.collect(),
            assets: self.volumes().map(|name| (Asset::Volume, name)).collect(),
        }
    }

    async fn create(&self, creation: Creation, site: &Site, cx: &Context) -> Result<(), Failure> {
        let engine = &site.engine;
        if let Some(old) = &creation.incumbent {
            if engine.image(&self.image.to_string()).await?.is_some_and(|image| image.id == old.image_id) {
                return site.start(old, cx).await;
            }
            site.remove(old).await?;
        }
        for volume in self.volumes() {
            engine.ensure_volume(&volume, &self.name).await?;
        }
        let id = engine.create(&self.name, &creation.spec).await?;
        site.use_gpus(cx)?;
        engine.start(&id, &self.name).await
    }
}

impl Handler for OciLaunch {
    type Step = Step<Creation>;

    async fn plan(&self, cx: &Context) -> Result<Vec<Self::Step>, Failure> {
        let privileges = [
            ("privileged", self.privileged),
            ("cap_add", !self.cap_add.is_empty()),
            ("host_network", self.host_network),
        ];
        let asked: Vec<_> =
            privileges.into_iter().filter_map(|(name, asked)| asked.then_some(name)).collect();
        launch::require_privilege(&asked, cx)?;

        let request = self.request();
        let mut site = request.inspect(cx).await?;
        let (image, must_pull) = site.find_image(&self.image, self.pull, self.registry_auth.as_ref()).await?;
        let gpus = site.choose_gpus(&request, cx).await?.pop().unwrap_or_default();
        let spec = Box::new(Spec::new(self, &gpus)?);

        let old = site.containers.first().cloned().map(Box::new);
        let same_spec = old.as_ref().is_some_and(|old| old.labels().spec() == spec.labels.spec());
        let same_image = old.as_ref().zip(image).is_some_and(|(old, image)| old.image_id == image.id);
        let create = |incumbent| Action::Create(Creation { name: self.name.clone(), spec, incumbent });

        let mut actions =
            Vec::from_iter(must_pull.then(|| Action::Pull { image: self.image.clone(), sends_login: true }));
        if same_spec && must_pull {
            actions.push(create(old));
        } else if same_spec && same_image {
            actions.extend(site.starts());
        } else {
            actions.extend(old.map(Action::Remove).into_iter().chain([create(None)]));
        }
        Ok(site.steps(actions))
    }

    fn reserve(&self, steps: &[Self::Step], cx: &Context) -> Result<(), Failure> {
        launch::reserve(steps, cx)
    }

    async fn apply(&self, Step { site, action }: Self::Step, cx: &Context) -> Result<(), Failure> {
        match action {
            Action::Pull { image, .. } => site.engine.pull(&image, self.registry_auth.as_ref()).await,
            Action::Create(creation) => self.create(creation, &site, cx).await,
            Action::Remove(container) => site.remove(&container).await,
            Action::Start(container) => site.start(&container, cx).await,
        }
    }

    async fn verify(&self, cx: &Context) -> Result<OciStatus, Failure> {
        launch::verify(&self.name, self.readiness.as_ref(), cx).await.map(Into::into)
    }

    async fn undo(&self, cx: &Context) -> Result<(), Failure> {
        launch::undo(&self.name, cx).await
    }
}
