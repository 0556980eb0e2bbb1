//! Making an account, or bringing one up to date.

use std::path::PathBuf;

use super::keys::{Installation, Keys};
use super::provision_plan::{self, Action, Observed, Step};
use super::{
    Standing, Tenant, confined_home, emptied_groups, not_managed, remove_group_if_emptied, standing,
};
use crate::catalog::users::{ProvisionUser, ProvisionedUser};
use crate::handlers::{Context, Handler, allocation_of, expect_nothing_left, services};
use crate::host::accounts::{self, Account};
use crate::host::isolated::Job;
use crate::host::key_files::KeyFiles;
use crate::host::sudoers::{self, Rule};
use crate::host::tree::{Owner, Sweep, Treatment};
use crate::host::{homes, processes};
use crate::protocol::{Code, Failure, fail};
use crate::state::records::{Home, KeptHome, ManagedGroup, ManagedUser, TENANT_KINDS};

impl ProvisionUser {
    fn installation(&self) -> Installation<'_> {
        Installation { username: &self.username_on_node, keys: &self.ssh_public_keys }
    }

    async fn observe(&self, cx: &Context) -> Result<Observed, Failure> {
        let name = &self.username_on_node;
        let (known_home, account) = match standing(name, cx).await? {
            Standing::Foreign(_) => return Err(not_managed(name)),
            Standing::Managed(record, account) => (Some(record.home), account),
            Standing::Unknown => (cx.state().get::<KeptHome>(name)?.map(|kept| kept.home), None),
        };
        self.check_uid_is_free(account.as_ref()).await?;
        let (home, home_owner) = self.observe_home(known_home, cx).await?;

        let wanted = provision_plan::wanted_account(self, &home);
        let keys_in_place = match account
            .clone()
            .filter(|account| home_owner.is_some_and(|owner| owner.uid == account.uid))
        {
            Some(account) => {
                let keys = Keys::read(
                    &Tenant { account: Account { home: wanted.home, ..account }, adopted: false },
                    cx,
                )
                .await?;
                keys.change(self.installation().edit(false, cx)?).is_none()
                    && keys.expect(&self.ssh_public_keys).is_ok()
            }
            // Finding the files now refuses an sshd that reads none, before anything is made.
            None => KeyFiles::locate(&wanted).await.map(|_| false)?,
        };
        let group_keys: Vec<_> = self.gids().map(|gid| gid.to_string()).chain([name.to_string()]).collect();
        let (before, mut other_groups) =
            (accounts::local_groups()?, accounts::resolve_groups(&group_keys).await?);
        other_groups.retain(|group| before.iter().all(|local| local.gid != group.gid));

        // With the lock, no group is half removed. From here to `reserve`, nothing else runs.
        let _editor = accounts::editor().await;
        Ok(Observed {
            open: account.is_some() && accounts::is_open(name)?,
            account,
            home,
            home_owner,
            keys_in_place,
            sudo: sudoers::rule(name)?,
            local_groups: accounts::local_groups()?,
            other_groups,
            our_groups: cx.state().all()?,
            spare_groups: emptied_groups(name, cx)?,
        })
    }

    async fn check_uid_is_free(&self, account: Option<&Account>) -> Result<(), Failure> {
        if account.is_some_and(|account| account.uid == self.uid.get()) {
            return Ok(());
        }
        if let Some(holder) = accounts::resolve_accounts(&[self.uid.to_string()]).await?.first() {
            fail!(Conflict, "uid {} belongs to {}", self.uid, holder.name);
        }
        let running = account.map(|account| processes::of_user(account.uid)).unwrap_or_default();
        if !running.is_empty() {
            fail!(
                Busy,
                "the uid of {} cannot change while these run: {}",
                self.username_on_node,
                processes::list(&running)
            );
        }
        Ok(())
    }

    async fn observe_home(
        &self,
        known: Option<Home>,
        cx: &Context,
    ) -> Result<(Home, Option<Owner>), Failure> {
        let name = &self.username_on_node;
        let path: PathBuf = match (&self.home, &known) {
            (Some(asked), Some(known)) if **asked != known.path => {
                fail!(Conflict, "the home of {name} is {}, and a home cannot move", known.path.display())
            }
            (_, Some(known)) => known.path.clone(),
            (Some(asked), None) => asked.to_path_buf(),
            (None, None) => format!("/home/{name}").into(),
        };
        let found = homes::Inspect(confined_home(&path, cx)?).run().await?;
        // A folder is ours only once we start to make it. Until then, someone else may.
        let known = known.filter(|_| found.owner.is_some());
        let (ours, unfinished) = known.map_or((false, false), |known| (known.ours, known.unfinished));
        Ok((Home { path, ours, unfinished, shared: found.shared }, found.owner))
    }

    fn note_home(&self, unfinished: bool, cx: &Context) -> Result<(), Failure> {
        let Some(mut user) = cx.state().get::<ManagedUser>(&self.username_on_node)? else { return Ok(()) };
        user.home = Home { ours: true, unfinished, ..user.home };
        Ok(cx.state().put(&user)?)
    }

    /// Refuses what the ledger has promised to someone else, though the host may not show it yet.
    fn check_claims(&self, me: &ManagedUser, cx: &Context) -> Result<(), Failure> {
        let mut others = cx.state().all::<ManagedUser>()?;
        others.retain(|user| user.name != me.name);
        let kept = cx.state().all::<KeptHome>()?;
        if let Some(holder) = others.iter().find(|user| user.uids().any(|uid| uid == me.uid)) {
            fail!(Conflict, "uid {} belongs to {}", me.uid, holder.name);
        }
        if let Some(KeptHome { username, home, .. }) =
            kept.iter().find(|kept| kept.uid == me.uid && kept.username != me.name)
        {
            let path = home.path.display();
            fail!(
                Conflict,
                "uid {} owns {path}, the kept home of {username}; revoke that user without keep_home first",
                me.uid
            );
        }
        let homes = others
            .iter()
            .map(|user| (&user.name, &user.home))
            .chain(kept.iter().map(|kept| (&kept.username, &kept.home)));
        let overlaps =
            |home: &Home| home.path.starts_with(&me.home.path) || me.home.path.starts_with(&home.path);
        if let Some((name, home)) =
            homes.filter(|(name, _)| **name != me.name).find(|(_, home)| overlaps(home))
        {
            fail!(
                Conflict,
                "{} overlaps {}, the home of {name}",
                me.home.path.display(),
                home.path.display()
            );
        }

        let Some(mine) = me.allocation_id else { return Ok(()) };
        let shared = |kind: &str, name: &str, theirs: &dyn std::fmt::Display, sudoer: &str| {
            Code::Conflict.with(format!(
                "{kind} {name} is of allocation {theirs}, and two allocations cannot share a node while {sudoer} has sudo"
            ))
        };
        for user in others.iter().filter(|user| user.sudo) {
            if let Some(theirs) = user.allocation_id.filter(|theirs| *theirs != mine) {
                return Err(shared("user", &user.name, &theirs, &user.name));
            }
        }
        for holding in cx.state().holdings(TENANT_KINDS)?.iter().filter(|_| me.sudo) {
            if let Some(theirs) = holding.allocation_id.as_ref().filter(|theirs| **theirs != mine.to_string())
            {
                return Err(shared(&holding.kind, &holding.name, theirs, &me.name));
            }
        }
        Ok(())
    }
}

impl Handler for ProvisionUser {
    type Step = Step;

    async fn plan(&self, cx: &Context) -> Result<Vec<Step>, Failure> {
        if self.sudo {
            sudoers::require_sudo()?;
        }
        provision_plan::plan(self, &self.observe(cx).await?)
    }

    fn reserve(&self, steps: &[Step], cx: &Context) -> Result<(), Failure> {
        let name = &self.username_on_node;
        let before = cx.state().get::<ManagedUser>(name)?;
        let kept = cx.state().get::<KeptHome>(name)?;
        let home = steps.first().map(|step| &step.home).or(before.as_ref().map(|before| &before.home));
        let Some(home) = home.cloned() else { fail!(HostError, "the plan named no home") };
        let former_gids = before
            .iter()
            .flat_map(|before| before.gids.clone())
            .filter(|gid| self.gids().all(|new| new != *gid));
        let record = ManagedUser {
            name: name.clone(),
            uid: self.uid.get(),
            former_uid: accounts::local_account(name)?
                .map(|account| account.uid)
                .filter(|uid| *uid != self.uid.get()),
            gids: self.gids().chain(former_gids).collect(),
            home,
            sudo: self.sudo || sudoers::rule(name)? != Rule::Absent,
            allocation_id: allocation_of::<ManagedUser>(name, self.allocation_id, cx)?,
        };
        self.check_claims(&record, cx)?;
        cx.state().put(&record)?;
        if kept.is_some() {
            cx.state().forget::<KeptHome>(name)?;
        }
        for step in steps {
            if let Action::CreateGroup { name, gid } = &step.action {
                cx.state().put(&ManagedGroup { gid: *gid, name: name.clone() })?;
            }
        }
        self.installation().reserve(cx)
    }

    async fn apply(&self, Step { account, action, .. }: Step, cx: &Context) -> Result<(), Failure> {
        let (name, owner) = (&self.username_on_node, Owner { uid: account.uid, gid: account.gid });
        match action {
            Action::WithdrawSudo => sudoers::withdraw(name),
            Action::RenameGroup { from, to } => accounts::editor().await.rename_group(&from, &to).await,
            Action::CreateGroup { name, gid } => accounts::editor().await.create_group(&name, gid).await,
            Action::CreateAccount { groups } => accounts::editor().await.create(&account, &groups).await,
            Action::ChangeIds { from } => {
                services::transfer_files(name, owner, cx)?;
                Sweep(Treatment::Transfer { from, to: owner }).run().await?;
                accounts::editor().await.set_ids(&account).await
            }
            Action::PointAtHome => accounts::editor().await.set_home(name, &account.home).await,
            Action::SetGroups(groups) => accounts::editor().await.set_groups(name, &groups).await,
            Action::Reopen => accounts::editor().await.open(name).await,
            Action::CreateHome => {
                self.note_home(true, cx)?;
                homes::Create { home: confined_home(&account.home, cx)?, owner }.run().await?;
                self.note_home(false, cx)
            }
            Action::TransferHome => {
                homes::Create { home: confined_home(&account.home, cx)?, owner }.run().await
            }
            Action::InstallKeys(_) => {
                let keys = Keys::read(&Tenant { account, adopted: false }, cx).await?;
                let Some(change) = keys.change(self.installation().edit(false, cx)?) else { return Ok(()) };
                change.make().await
            }
            Action::GrantSudo => sudoers::grant(name).await,
            Action::RemoveGroup { gid, .. } => remove_group_if_emptied(gid, name, cx).await,
        }
    }

    async fn verify(&self, cx: &Context) -> Result<ProvisionedUser, Failure> {
        let name = &self.username_on_node;
        let observed = self.observe(cx).await?;
        expect_nothing_left(&provision_plan::plan(self, &observed)?)?;
        if self.sudo
            && let Some(complaint) = sudoers::confirm(name).await?
        {
            cx.warn(format!("visudo finds fault with another sudoers file: {complaint}"));
        }
        let (Some(account), Some(record)) = (observed.account, cx.state().get::<ManagedUser>(name)?) else {
            fail!(VerificationFailed, "the account {name} is not there");
        };
        cx.state().atomically(|| {
            cx.state().put(&ManagedUser {
                former_uid: None,
                gids: self.gids().collect(),
                sudo: self.sudo,
                home: Home { unfinished: false, ..observed.home },
                ..record
            })?;
            self.installation().settle(cx)
        })?;
        Ok(ProvisionedUser {
            applied: true,
            verified: true,
            username: name.clone(),
            uid: account.uid,
            gid: account.gid,
            home: account.home.to_string_lossy().into_owned(),
            ssh_key_count: self.ssh_public_keys.len(),
        })
    }
}
