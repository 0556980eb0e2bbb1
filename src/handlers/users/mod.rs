//! Accounts and their keys.

mod keys;
mod provision;
mod provision_plan;
mod revoke;
mod revoke_key;

use std::path::Path;

use super::Context;
use crate::catalog::values::Username;
use crate::host::accounts::{self, Account, Group};
use crate::host::paths::Confined;
use crate::protocol::{Code, Failure, fail};
use crate::state::records::{ManagedGroup, ManagedUser};

const SUPPLEMENTAL_PREFIX: &str = "gpuaas-sup-";

/// What a name means on this host.
enum Standing {
    /// The ledger has it. The account is missing if a task was cut short or someone deleted it.
    Managed(ManagedUser, Option<Account>),
    /// Someone else made it.
    Foreign(Account),
    Unknown,
}

async fn standing(name: &Username, cx: &Context) -> Result<Standing, Failure> {
    let record = cx.state().get::<ManagedUser>(name)?;
    Ok(match (record, accounts::local_account(name)?) {
        (Some(record), Some(account)) if record.uids().any(|uid| uid == account.uid) => {
            Standing::Managed(record, Some(account))
        }
        (_, Some(account)) => Standing::Foreign(account),
        (Some(record), None) => Standing::Managed(record, None),
        (None, None) => accounts::resolve_accounts(&[name.to_string()])
            .await?
            .pop()
            .map_or(Standing::Unknown, Standing::Foreign),
    })
}

fn not_managed(name: &Username) -> Failure {
    Code::NotManaged.with(format!("the agent did not make the account {name}, so it leaves it alone"))
}

/// An account whose keys tasks may change.
pub struct Tenant {
    pub account: Account,
    pub adopted: bool,
}

/// `None` if there is no such account.
pub async fn tenant(name: &Username, cx: &Context) -> Result<Option<Tenant>, Failure> {
    match standing(name, cx).await? {
        Standing::Managed(_, account) => Ok(account.map(|account| Tenant { account, adopted: false })),
        Standing::Foreign(account) if account.uid == 0 => {
            fail!(NotManaged, "{name} has uid 0, and is never managed or adopted")
        }
        Standing::Foreign(account) if cx.policy().adopt_users.contains(name) => {
            Ok(Some(Tenant { account, adopted: true }))
        }
        Standing::Foreign(_) => fail!(
            NotManaged,
            "the agent did not make the account {name}, and GPUAAS_ADOPT_USERS does not name it"
        ),
        Standing::Unknown => Ok(None),
    }
}

fn confined_home(path: &Path, cx: &Context) -> Result<Confined, Failure> {
    Confined::new(path, &[&["/home".into()], &cx.policy().data_roots[..]].concat())
}

fn is_our_group(group: &Group, ours: &[ManagedGroup]) -> bool {
    ours.iter().any(|made| {
        made.gid == group.gid && (made.name == group.name || group.name.starts_with(SUPPLEMENTAL_PREFIX))
    })
}

/// The groups that we made and `leaving` was given, which no one else belongs to or is about to.
fn emptied_groups(leaving: &Username, cx: &Context) -> Result<Vec<Group>, Failure> {
    let (ours, users) = (cx.state().all::<ManagedGroup>()?, cx.state().all::<ManagedUser>()?);
    let mut others = accounts::local_accounts()?;
    others.retain(|account| *account.name != **leaving);
    let in_use = |group: &Group| {
        users.iter().any(|user| user.name != *leaving && user.gids.contains(&group.gid))
            || others.iter().any(|account| account.gid == group.gid)
            || group.members.iter().any(|member| **member != **leaving)
    };
    let hers =
        |group: &Group| users.iter().any(|user| user.name == *leaving && user.gids.contains(&group.gid));
    let mut groups = accounts::local_groups()?;
    groups.retain(|group| hers(group) && is_our_group(group, &ours) && !in_use(group));
    Ok(groups)
}

/// Looks again while holding the account lock, since another task may have claimed the group since the plan.
async fn remove_group_if_emptied(gid: u32, leaving: &Username, cx: &Context) -> Result<(), Failure> {
    let editor = accounts::editor().await;
    if let Some(group) = emptied_groups(leaving, cx)?.into_iter().find(|group| group.gid == gid) {
        editor.delete_group(&group.name).await?;
    }
    if accounts::local_groups()?.iter().all(|group| group.gid != gid) {
        cx.state().forget::<ManagedGroup>(&gid.to_string())?;
    }
    Ok(())
}
