//! Removing an account and every trace of it.

use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::keys::{Keys, installed_lines};
use super::{
    Standing, Tenant, confined_home, emptied_groups, not_managed, remove_group_if_emptied, standing,
};
use crate::catalog::users::{RevokeUser, RevokedUser};
use crate::catalog::values::Username;
use crate::handlers::{Context, Handler, expect_nothing_left, services};
use crate::host::accounts::{self, Account};
use crate::host::authorized_keys::Edit;
use crate::host::homes::Found;
use crate::host::isolated::Job;
use crate::host::key_files::KeyFiles;
use crate::host::sudoers::{self, Rule};
use crate::host::tree::{Sweep, Treatment};
use crate::host::{homes, mounts, sessions};
use crate::protocol::{Because, Failure};
use crate::state::records::{Home, InstalledLines, KeptHome, ManagedUser};

const BEFORE: &str = "before";

#[derive(Default, Serialize, Deserialize)]
struct Before {
    account: bool,
    home: bool,
}

pub struct Step(Username, Action);

enum Action {
    Close,
    WithdrawSudo,
    StopLingering,
    RemoveCrontab,
    RemoveRuntime(services::Step),
    EndProcesses(u32),
    WithdrawKeys(Account),
    RemoveKeyFile(PathBuf),
    SweepTemporaryFiles(u32),
    DeleteAccount(Account),
    DeleteHome(PathBuf),
    RemoveGroup { name: String, gid: u32 },
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(name, action) = self;
        match action {
            Action::Close => write!(f, "lock the account {name}"),
            Action::WithdrawSudo => write!(f, "take sudo from {name}"),
            Action::StopLingering => write!(f, "stop {name} from lingering"),
            Action::RemoveCrontab => write!(f, "remove the crontab of {name}"),
            Action::RemoveRuntime(step) => step.fmt(f),
            Action::EndProcesses(uid) => write!(f, "end the sessions and processes of uid {uid}"),
            Action::WithdrawKeys(_) => write!(f, "remove the keys installed for {name}"),
            Action::RemoveKeyFile(path) => write!(f, "remove {}", path.display()),
            Action::SweepTemporaryFiles(uid) => write!(f, "delete the temporary files of uid {uid}"),
            Action::DeleteAccount(_) => write!(f, "remove user {name}"),
            Action::DeleteHome(path) => write!(f, "delete home {}", path.display()),
            Action::RemoveGroup { name, .. } => write!(f, "remove group {name}"),
        }
    }
}

struct Observed {
    record: Option<ManagedUser>,
    account: Option<Account>,
    /// If it exists.
    home: Option<Home>,
}

impl RevokeUser {
    /// Touches nothing on shared storage, so a dead server cannot keep an account open.
    async fn observe(&self, cx: &Context) -> Result<Observed, Failure> {
        let name = &self.username_on_node;
        let (record, account) = match standing(name, cx).await? {
            Standing::Foreign(_) => return Err(not_managed(name)),
            Standing::Managed(record, account) => (Some(record), account),
            Standing::Unknown => (None, None),
        };
        let kept = cx.state().get::<KeptHome>(name)?;
        let uids: Vec<_> =
            record.iter().flat_map(ManagedUser::uids).chain(kept.iter().map(|kept| kept.uid)).collect();
        let mut home = record.as_ref().map(|record| record.home.clone()).or(kept.map(|kept| kept.home));
        if let Some(known) = &mut home {
            known.shared |= mounts::Table::read()?.is_shared(&known.path);
            if !known.shared {
                let inspect = async { homes::Inspect(confined_home(&known.path, cx)?).run().await };
                // A home that cannot be inspected counts as there. Deleting it will say what is wrong.
                match inspect.await {
                    Ok(Found { owner: None, .. }) => home = None,
                    Ok(Found { owner: Some(owner), shared }) => {
                        known.shared = shared;
                        known.ours &= uids.contains(&owner.uid) || (owner.uid == 0 && known.unfinished);
                    }
                    Err(_) => {}
                }
            }
        }
        Ok(Observed { record, account, home })
    }

    fn may_delete(&self, home: &Home) -> bool {
        home.ours && !home.shared && !self.keep_home
    }

    /// While the account exists she can start a process or leave a file at any moment, so those steps are always planned.
    async fn steps(&self, seen: &Observed, cx: &Context) -> Result<Vec<Step>, Failure> {
        let name = &self.username_on_node;
        let mut actions = Vec::new();
        if let Some(record) = &seen.record {
            let exists = seen.account.is_some();
            let first = [
                (exists, Action::Close),
                (sudoers::rule(name)? != Rule::Absent, Action::WithdrawSudo),
                (sessions::lingers(name), Action::StopLingering),
                (sessions::has_crontab(name), Action::RemoveCrontab),
            ];
            actions.extend(first.into_iter().filter_map(|(needed, action)| needed.then_some(action)));
            actions.extend(services::removals_for(name, cx)?.into_iter().map(Action::RemoveRuntime));
            // If the account was deleted by hand, its uid may be someone else's by now.
            let accounts = accounts::local_accounts()?;
            let is_hers =
                |uid: &u32| accounts.iter().all(|account| account.uid != *uid || *account.name == **name);
            for uid in record.uids().filter(is_hers) {
                if exists || sessions::any(uid).await? {
                    actions.push(Action::EndProcesses(uid));
                }
                if exists || Sweep(Treatment::Count { uid }).run().await?.matched > 0 {
                    actions.push(Action::SweepTemporaryFiles(uid));
                }
            }
        }
        if let Some(account) = &seen.account {
            actions.extend(self.key_removals(account, seen.home.as_ref()).await);
            actions.push(Action::DeleteAccount(account.clone()));
        }
        let groups = emptied_groups(name, cx)?.into_iter();
        actions.extend(groups.map(|group| Action::RemoveGroup { name: group.name, gid: group.gid }));
        actions.extend(
            seen.home
                .iter()
                .filter(|home| self.may_delete(home))
                .map(|home| Action::DeleteHome(home.path.clone())),
        );
        Ok(actions.into_iter().map(|action| Step(name.clone(), action)).collect())
    }

    /// Keys in a shared home stay: other nodes may be letting her in by them.
    async fn key_removals(&self, account: &Account, home: Option<&Home>) -> Vec<Action> {
        let Ok((files, _)) = KeyFiles::locate(account).await else { return Vec::new() };
        let local = mounts::Table::read().ok();
        let on_this_node =
            |path: &&PathBuf| local.as_ref().is_some_and(|table| !table.is_shared(path)) && path.exists();
        let outside = files.paths.iter().filter(|path| !files.is_in_home(path)).filter(on_this_node);
        let kept_here = home.is_some_and(|home| !home.shared && !self.may_delete(home));
        let withdrawal = kept_here.then(|| Action::WithdrawKeys(account.clone()));
        withdrawal.into_iter().chain(outside.cloned().map(Action::RemoveKeyFile)).collect()
    }
}

impl Handler for RevokeUser {
    type Step = Step;
    const PERSEVERES: bool = true;

    async fn plan(&self, cx: &Context) -> Result<Vec<Step>, Failure> {
        let (name, seen) = (&self.username_on_node, self.observe(cx).await?);
        cx.remember(BEFORE, Before { account: seen.account.is_some(), home: seen.home.is_some() })?;
        match &seen.home {
            Some(home) if home.shared => {
                cx.warn(format!("{} is a mount or on shared storage, so it is kept", home.path.display()))
            }
            Some(home) if !home.ours => cx.warn(format!(
                "{} is not a folder that the agent made for {name}, so it is kept",
                home.path.display()
            )),
            _ => {}
        }
        self.steps(&seen, cx).await
    }

    async fn apply(&self, Step(name, action): Step, cx: &Context) -> Result<(), Failure> {
        match action {
            Action::Close => accounts::editor().await.close(&name).await,
            Action::WithdrawSudo => sudoers::withdraw(&name),
            Action::StopLingering => sessions::stop_lingering(&name).await,
            Action::RemoveCrontab => sessions::remove_crontab(&name),
            Action::RemoveRuntime(step) => services::remove_if_still_hers(step, &name, cx).await,
            Action::EndProcesses(uid) => sessions::end_all(uid).await,
            Action::WithdrawKeys(account) => {
                let keys = Keys::read(&Tenant { account, adopted: false }, cx).await?;
                let Some(change) = keys.change(Edit::Withdraw { installed: installed_lines(&name, cx)? })
                else {
                    return Ok(());
                };
                change.make().await
            }
            Action::RemoveKeyFile(path) => {
                crate::base::file::remove(&path).cannot(format!("remove {}", path.display()))
            }
            Action::SweepTemporaryFiles(uid) => Sweep(Treatment::Delete { uid }).run().await.map(drop),
            Action::DeleteAccount(account) => {
                let editor = accounts::editor().await;
                let namesake = accounts::local_groups()?
                    .into_iter()
                    .find(|group| *group.name == *name && group.gid == account.gid);
                let emptied = emptied_groups(&name, cx)?;
                editor.delete(&account, namesake.is_some_and(|group| !emptied.contains(&group))).await
            }
            Action::DeleteHome(path) => homes::Delete(confined_home(&path, cx)?).run().await,
            Action::RemoveGroup { gid, .. } => remove_group_if_emptied(gid, &name, cx).await,
        }
    }

    async fn verify(&self, cx: &Context) -> Result<RevokedUser, Failure> {
        let name = &self.username_on_node;
        let seen = self.observe(cx).await?;
        let mut left = self.steps(&seen, cx).await?;
        left.retain(|step| !matches!(step.1, Action::RemoveGroup { .. }));
        expect_nothing_left(&left)?;
        // Two users who leave together each saw the other in their shared group. It falls to the later.
        for group in emptied_groups(name, cx)? {
            remove_group_if_emptied(group.gid, name, cx).await?;
        }

        let kept = seen.home.clone().filter(|home| home.ours && !home.shared);
        cx.state().atomically(|| {
            match (kept, seen.record.as_ref()) {
                (Some(home), Some(&ManagedUser { uid, allocation_id, .. })) => {
                    cx.state().put(&KeptHome { username: name.clone(), uid, home, allocation_id })?;
                }
                (Some(_), None) => {}
                (None, _) => cx.state().forget::<KeptHome>(name)?,
            }
            cx.state().forget::<InstalledLines>(name)?;
            Ok::<_, Failure>(cx.state().forget::<ManagedUser>(name)?)
        })?;
        let before: Before = cx.recall(BEFORE)?.unwrap_or_default();
        Ok(RevokedUser {
            revoked: true,
            idempotent: !cx.has_begun(),
            username: name.clone(),
            reason: self.reason.clone(),
            user_existed_before: before.account,
            user_absent_after: seen.account.is_none(),
            home_existed_before: before.home,
            home_absent_after: seen.home.is_none(),
        })
    }
}
