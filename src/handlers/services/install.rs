use super::steps::{Action, Step};
use super::{account, check_reader, managed, status};
use crate::catalog::services::{InstallServiceUnit, Restart, ServiceStatus};
use crate::catalog::values::Username;
use crate::handlers::{Context, Handler, allocation_of, expect_nothing_left};
use crate::host::systemd::{self, Systemd};
use crate::host::{env_files, unit_syntax};
use crate::protocol::{Failure, fail};
use crate::state::records::{ManagedEnvFile, ManagedService, service_unit};

impl InstallServiceUnit {
    fn render(&self, user: &Username) -> String {
        let description = self
            .description
            .as_deref()
            .map_or_else(|| format!("gpuaas service {}", self.name), unit_syntax::plain);
        let restart = match self.restart {
            Restart::No => "no",
            Restart::OnFailure => "on-failure",
            Restart::OnAbnormal => "on-abnormal",
            Restart::Always => "always",
        };
        let mut lines = vec!["# Managed by gpuaas.\n[Unit]".into(), format!("Description={description}")];
        lines.push("Wants=network-online.target\nAfter=network-online.target".into());
        let mounts = self.requires_mounts.iter().map(|path| unit_syntax::word(&path.to_string_lossy()));
        lines.extend(mounts.map(|path| format!("RequiresMountsFor={path}")));
        lines.push(format!("\n[Service]\nType=exec\nUser={user}\nRestart={restart}\nRestartSec=2"));
        lines.push(format!(
            "SyslogIdentifier={}",
            service_unit(&self.name).strip_suffix(".service").unwrap_or_default()
        ));
        let folder = self.working_directory.iter().map(|path| unit_syntax::plain(&path.to_string_lossy()));
        lines.extend(folder.map(|path| format!("WorkingDirectory={path}")));
        lines.extend(
            self.env_files.iter().map(|name| format!("EnvironmentFile={}", env_files::path(name).display())),
        );
        lines.push(format!(
            "ExecStart={}",
            unit_syntax::command(self.command.iter().map(|argument| argument.0.as_str()))
        ));
        lines.push("\n[Install]\nWantedBy=multi-user.target\n".into());
        lines.join("\n")
    }

    async fn actions(&self, cx: &Context) -> Result<Vec<Action>, Failure> {
        let (systemd, unit) = (Systemd::connect().await?, service_unit(&self.name));
        let record = managed(&self.name, cx)?;
        let Some(user) = self.wanted_as() else {
            return Ok(record.map(|_| Action::Remove).into_iter().collect());
        };
        account(user).await?;
        for name in &self.env_files {
            if cx.state().get::<ManagedEnvFile>(name)?.is_none() {
                fail!(NotFound, "there is no environment file {name}; runtime.write_env_file makes one");
            }
        }
        let (content, state) = (self.render(user), systemd.state(&unit).await?);
        if record.is_none() && state.loaded {
            fail!(NotManaged, "the agent did not install {unit}");
        }
        let rewrite = systemd::read_unit(&unit)?.as_deref() != Some(content.as_bytes());
        let unread = rewrite || record.as_ref().is_some_and(|record| record.needs_reload);
        let outdated =
            unread || record.is_some_and(|record| record.outdated_run.as_ref() == Some(&state.invocation));
        let toggle = systemd.is_enabled(&unit).await? != self.enable;
        if outdated && state.is_running() && !self.start {
            cx.warn("the service runs on with its old definition until it is restarted");
        }
        let actions = [
            (rewrite, Action::WriteUnit(content)),
            (toggle, Action::SetEnabled(self.enable)),
            (unread || toggle || !state.loaded, Action::Reload),
            (self.start && !state.is_running(), Action::Start),
            (self.start && state.is_running() && outdated, Action::Restart),
        ];
        Ok(actions.into_iter().filter_map(|(needed, action)| needed.then_some(action)).collect())
    }
}

impl Handler for InstallServiceUnit {
    type Step = Step;

    async fn plan(&self, cx: &Context) -> Result<Vec<Step>, Failure> {
        Ok(self.actions(cx).await?.into_iter().map(|action| Step(self.name.clone(), action)).collect())
    }

    fn reserve(&self, steps: &[Step], cx: &Context) -> Result<(), Failure> {
        let allocation_id = allocation_of::<ManagedService>(&self.name, self.allocation_id, cx)?;
        let Some(user) = self.wanted_as() else { return Ok(()) };
        let before = cx.state().get::<ManagedService>(&self.name)?;
        let rewrite = steps.iter().any(|step| matches!(step.1, Action::WriteUnit(_)));
        let service = ManagedService {
            name: self.name.clone(),
            user: user.clone(),
            env_files: self.env_files.clone(),
            needs_reload: rewrite || before.as_ref().is_some_and(|before| before.needs_reload),
            outdated_run: before.and_then(|before| before.outdated_run),
            allocation_id,
        };
        cx.state().all()?.iter().try_for_each(|file| check_reader(file, &service))?;
        Ok(cx.state().put(&service)?)
    }

    async fn apply(&self, step: Step, cx: &Context) -> Result<(), Failure> {
        step.take(cx).await
    }

    async fn verify(&self, cx: &Context) -> Result<ServiceStatus, Failure> {
        expect_nothing_left(&self.plan(cx).await?)?;
        status(&self.name).await
    }
}
