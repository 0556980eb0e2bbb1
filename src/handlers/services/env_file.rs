use super::steps::{Action, Step};
use super::{account, check_reader};
use crate::catalog::services::{RuntimeName, WriteEnvFile, WrittenEnvFile};
use crate::catalog::users::DesiredState;
use crate::handlers::{Context, Handler, allocation_of, expect_nothing_left};
use crate::host::tree::Owner;
use crate::host::{env_files, unit_syntax};
use crate::protocol::{Failure, fail};
use crate::state::records::{ManagedEnvFile, ManagedService};

impl WriteEnvFile {
    fn readers(&self, cx: &Context) -> Result<Vec<RuntimeName>, Failure> {
        let services = cx.state().all::<ManagedService>()?.into_iter();
        Ok(services
            .filter(|service| service.env_files.contains(&self.name))
            .map(|service| service.name)
            .collect())
    }
}

impl Handler for WriteEnvFile {
    type Step = Step;

    async fn plan(&self, cx: &Context) -> Result<Vec<Step>, Failure> {
        let (name, path) = (&self.name, env_files::path(&self.name));
        let ours = cx.state().get::<ManagedEnvFile>(name)?.is_some();
        if !ours && path.symlink_metadata().is_ok() {
            fail!(NotManaged, "the agent did not write {}", path.display());
        }
        if self.desired_state == DesiredState::Absent {
            if let Some(service) = self.readers(cx)?.first().filter(|_| ours) {
                fail!(Conflict, "the service {service} reads {name}; change or remove it first");
            }
            return Ok(ours.then(|| Step(name.clone(), Action::RemoveEnvFile)).into_iter().collect());
        }
        let owner = match &self.owner {
            Some(owner) => {
                account(owner).await.map(|account| Owner { uid: account.uid, gid: account.gid })?
            }
            None => Owner { uid: 0, gid: 0 },
        };
        let lines = self.variables().into_iter().map(|(name, value)| unit_syntax::variable(name, value));
        let content = ["# Managed by gpuaas.\n".into()].into_iter().chain(lines).collect::<String>();
        let needed = !env_files::is_in_place(name, &content, owner)?;
        Ok(needed.then(|| Step(name.clone(), Action::WriteEnvFile { content, owner })).into_iter().collect())
    }

    fn reserve(&self, _: &[Step], cx: &Context) -> Result<(), Failure> {
        let allocation_id = allocation_of::<ManagedEnvFile>(&self.name, self.allocation_id, cx)?;
        if self.desired_state == DesiredState::Present {
            let file = ManagedEnvFile { name: self.name.clone(), owner: self.owner.clone(), allocation_id };
            cx.state().all()?.iter().try_for_each(|service| check_reader(&file, service))?;
            cx.state().put(&file)?;
        }
        Ok(())
    }

    async fn apply(&self, step: Step, cx: &Context) -> Result<(), Failure> {
        step.take(cx).await
    }

    async fn verify(&self, cx: &Context) -> Result<WrittenEnvFile, Failure> {
        expect_nothing_left(&self.plan(cx).await?)?;
        let used_by = self.readers(cx)?;
        for service in used_by.iter().filter(|_| cx.has_begun()) {
            cx.warn(format!("the service {service} reads the new values when it is next started"));
        }
        let variables = self.variables().into_keys().filter(|_| self.desired_state == DesiredState::Present);
        Ok(WrittenEnvFile {
            applied: true,
            verified: true,
            name: self.name.clone(),
            path: env_files::path(&self.name).to_string_lossy().into_owned(),
            variables: variables.cloned().collect(),
            used_by,
        })
    }
}
