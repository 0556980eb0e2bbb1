//! Launching one container.

use std::fmt;

use super::launch::{self, Action, Request, Site, Step};
use crate::catalog::workloads::{Kind, OciLaunch, OciStatus, Source, WorkloadName};
use crate::handlers::{Context, Handler};
use crate::host::containers::Asset;
use crate::host::containers::spec::{Spec, volume_name};
use crate::protocol::Failure;
use crate::state::workloads::Bind;

pub struct Creation {
    name: WorkloadName,
    spec: Box<Spec>,
    occasion: Occasion,
}

#[derive(PartialEq)]
enum Occasion {
    New,
    Changed,
    /// Nothing differs yet, but the pull may bring another image.
    Pulled,
}

impl fmt::Display for Creation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.occasion {
            Occasion::New => write!(f, "run container {}", self.name),
            Occasion::Changed => write!(f, "replace container {}", self.name),
            Occasion::Pulled => write!(f, "replace container {} if its image has changed", self.name),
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
        if let Some(old) = site.containers.first() {
            if creation.occasion == Occasion::Pulled
                && engine.image(&self.image.to_string()).await?.is_some_and(|image| image.id == old.image_id)
            {
                return site.start(old, cx).await;
            }
            engine.stop(old, None).await?;
            engine.remove(old, false).await?;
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

        let occasion = match site.containers.first() {
            None => Some(Occasion::New),
            Some(old) if old.labels().spec() != spec.labels.spec() => Some(Occasion::Changed),
            Some(_) if must_pull => Some(Occasion::Pulled),
            Some(old) => image.filter(|image| image.id != old.image_id).map(|_| Occasion::Changed),
        };
        let mut actions =
            Vec::from_iter(must_pull.then(|| Action::Pull { image: self.image.clone(), sends_login: true }));
        match occasion {
            Some(occasion) => {
                actions.push(Action::Create(Creation { name: self.name.clone(), spec, occasion }))
            }
            None => actions.extend(site.starts()),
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
