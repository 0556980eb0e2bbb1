//! From what the host has to what provisioning must do. No I/O happens here.

use std::collections::BTreeSet;
use std::fmt;

use super::{SUPPLEMENTAL_PREFIX, is_our_group};
use crate::base::text::count;
use crate::catalog::users::ProvisionUser;
use crate::host::accounts::{Account, Group};
use crate::host::sudoers::Rule;
use crate::host::tree::Owner;
use crate::protocol::{Failure, fail};
use crate::state::records::{Home, ManagedGroup};

#[derive(Clone)]
pub struct Observed {
    pub account: Option<Account>,
    pub open: bool,
    pub home: Home,
    pub home_owner: Option<Owner>,
    pub keys_in_place: bool,
    pub sudo: Rule,
    pub local_groups: Vec<Group>,
    /// From a directory service.
    pub other_groups: Vec<Group>,
    pub our_groups: Vec<ManagedGroup>,
    /// Those of ours that no other user needs.
    pub spare_groups: Vec<Group>,
}

#[derive(Debug, PartialEq)]
pub struct Step {
    pub account: Account,
    pub home: Home,
    pub action: Action,
}

#[derive(Debug, PartialEq)]
pub enum Action {
    WithdrawSudo,
    RenameGroup { from: String, to: String },
    CreateGroup { name: String, gid: u32 },
    CreateAccount { groups: Vec<u32> },
    ChangeIds { from: Owner },
    PointAtHome,
    SetGroups(Vec<u32>),
    Reopen,
    CreateHome,
    TransferHome,
    InstallKeys(usize),
    GrantSudo,
    RemoveGroup { name: String, gid: u32 },
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Account { name, uid, gid, home } = &self.account;
        match &self.action {
            Action::WithdrawSudo => write!(f, "take sudo from {name}"),
            Action::RenameGroup { from, to } => write!(f, "rename group {from} to {to}"),
            Action::CreateGroup { name, gid } => write!(f, "create group {name} (gid {gid})"),
            Action::CreateAccount { .. } => write!(f, "create user {name} (uid {uid})"),
            Action::ChangeIds { .. } => write!(f, "give {name} uid {uid} and gid {gid}"),
            Action::PointAtHome => write!(f, "set the home of {name} to {}", home.display()),
            Action::SetGroups(gids) => write!(f, "set the supplemental groups of {name} to {gids:?}"),
            Action::Reopen => write!(f, "unlock the account {name}"),
            Action::CreateHome => write!(f, "create home {}", home.display()),
            Action::TransferHome => write!(f, "give {} to uid {uid}", home.display()),
            Action::InstallKeys(keys) => write!(f, "install {} for {name}", count(*keys, "key")),
            Action::GrantSudo => write!(f, "grant sudo to {name}"),
            Action::RemoveGroup { name, .. } => write!(f, "remove group {name}"),
        }
    }
}

pub fn wanted_account(want: &ProvisionUser, home: &Home) -> Account {
    Account {
        name: want.username_on_node.to_string(),
        uid: want.uid.get(),
        gid: want.gid.get(),
        home: home.path.clone(),
    }
}

/// Privilege is taken away first and granted last.
pub fn plan(want: &ProvisionUser, have: &Observed) -> Result<Vec<Step>, Failure> {
    let account = wanted_account(want, &have.home);
    let supplemental: BTreeSet<u32> = want.gids().filter(|gid| *gid != account.gid).collect();
    let mut actions = Vec::new();
    if !want.sudo && have.sudo != Rule::Absent {
        actions.push(Action::WithdrawSudo);
    }
    actions.extend(primary_group(&account, have));
    for &gid in supplemental.iter().filter(|gid| have.local_groups.iter().all(|group| group.gid != **gid)) {
        if let Some(remote) = have.other_groups.iter().find(|group| group.gid == gid) {
            fail!(
                NotManaged,
                "group {} (gid {gid}) is not in /etc/group, so the agent cannot add to it",
                remote.name
            );
        }
        actions.push(Action::CreateGroup { name: format!("{SUPPLEMENTAL_PREFIX}{gid}"), gid });
    }
    let home = home(&account, have)?;
    // A home changes hands before the account does, so that a cut run still knows both uids as hers.
    let (before, after) = if home == Some(Action::TransferHome) { (home, None) } else { (None, home) };
    actions.extend(before.into_iter().chain(account_changes(&account, supplemental, have)).chain(after));
    if !have.keys_in_place {
        actions.push(Action::InstallKeys(want.ssh_public_keys.len()));
    }
    if want.sudo && have.sudo != Rule::InPlace {
        actions.push(Action::GrantSudo);
    }
    let left_behind = have.spare_groups.iter().filter(|group| want.gids().all(|gid| gid != group.gid));
    actions.extend(left_behind.map(|group| Action::RemoveGroup { name: group.name.clone(), gid: group.gid }));
    Ok(actions
        .into_iter()
        .map(|action| Step { account: account.clone(), home: have.home.clone(), action })
        .collect())
}

fn primary_group(account: &Account, have: &Observed) -> Vec<Action> {
    let mut groups = have.local_groups.iter().chain(&have.other_groups);
    if groups.clone().any(|group| group.gid == account.gid) {
        return Vec::new();
    }
    let create = |name: String| Action::CreateGroup { name, gid: account.gid };
    match groups.find(|group| group.name == account.name) {
        None => vec![create(account.name.clone())],
        Some(former) if is_our_group(former, &have.our_groups) => {
            let to = format!("{SUPPLEMENTAL_PREFIX}{}", former.gid);
            vec![Action::RenameGroup { from: former.name.clone(), to }, create(account.name.clone())]
        }
        Some(_) => vec![create(format!("{SUPPLEMENTAL_PREFIX}{}", account.gid))],
    }
}

fn account_changes(account: &Account, supplemental: BTreeSet<u32>, have: &Observed) -> Vec<Action> {
    let groups = supplemental.iter().copied().collect();
    let Some(current) = &have.account else { return vec![Action::CreateAccount { groups }] };
    let member_of = have.local_groups.iter().filter(|group| group.members.contains(&account.name));
    let new_ids = (current.uid, current.gid) != (account.uid, account.gid);
    [
        (new_ids, Action::ChangeIds { from: Owner { uid: current.uid, gid: current.gid } }),
        (!new_ids && current.home != account.home, Action::PointAtHome),
        (
            member_of.map(|group| group.gid).collect::<BTreeSet<_>>() != supplemental,
            Action::SetGroups(groups),
        ),
        (!have.open, Action::Reopen),
    ]
    .into_iter()
    .filter_map(|(needed, action)| needed.then_some(action))
    .collect()
}

fn home(account: &Account, have: &Observed) -> Result<Option<Action>, Failure> {
    let Some(owner) = have.home_owner else { return Ok(Some(Action::CreateHome)) };
    let may_change = have.home.ours && !have.home.shared;
    let current = have.account.as_ref().map(|current| Owner { uid: current.uid, gid: current.gid });
    let wanted = Owner { uid: account.uid, gid: account.gid };
    match owner.uid {
        _ if may_change && current == Some(owner) && owner != wanted => Ok(Some(Action::TransferHome)),
        uid if uid == account.uid => Ok(None),
        0 if have.home.unfinished => Ok(Some(Action::CreateHome)),
        uid if may_change && current.is_some_and(|current| current.uid == uid) => {
            Ok(Some(Action::TransferHome))
        }
        uid => {
            fail!(Conflict, "{} exists and belongs to uid {uid}, not {}", account.home.display(), account.uid)
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::catalog::ssh_key::tests::key_line;

    fn group(name: &str, gid: u32, members: &[&str]) -> Group {
        Group { name: name.into(), gid, members: members.iter().map(ToString::to_string).collect() }
    }

    /// A host on which ana is fully provisioned, with one change made to it.
    fn steps_after(change: impl FnOnce(&mut Observed)) -> Result<Vec<String>, String> {
        let params = json!({
            "username_on_node": "ana", "uid": 20001, "gid": 20001, "supplemental_gids": [30001], "ssh_public_keys": key_line(1),
        });
        let want: ProvisionUser = crate::catalog::tests::parse(params).unwrap();
        let home = Home { path: "/home/ana".into(), ours: true, unfinished: false, shared: false };
        let mut have = Observed {
            account: Some(wanted_account(&want, &home)),
            open: true,
            home,
            home_owner: Some(Owner { uid: 20001, gid: 20001 }),
            keys_in_place: true,
            sudo: Rule::InPlace,
            local_groups: vec![group("ana", 20001, &[]), group("team", 30001, &["ana"])],
            other_groups: Vec::new(),
            our_groups: Vec::new(),
            spare_groups: Vec::new(),
        };
        change(&mut have);
        plan(&want, &have)
            .map(|steps| steps.iter().map(ToString::to_string).collect())
            .map_err(|failure| failure.message)
    }

    #[test]
    fn only_what_differs_is_planned() {
        type Change = fn(&mut Observed);
        let rows: [(Change, &[&str]); 6] = [
            (|_| {}, &[]),
            (|have| have.sudo = Rule::Altered, &["grant sudo to ana"]),
            (|have| have.open = false, &["unlock the account ana"]),
            (
                |have| (have.home.unfinished, have.home_owner) = (true, Some(Owner { uid: 0, gid: 0 })),
                &["create home /home/ana"],
            ),
            (
                |have| have.local_groups.push(group("docker", 999, &["ana"])),
                &["set the supplemental groups of ana to [30001]"],
            ),
            (|have| have.local_groups[0].gid = 500, &["create group gpuaas-sup-20001 (gid 20001)"]),
        ];
        for (change, expected) in rows {
            assert_eq!(steps_after(change).unwrap(), expected);
        }
    }

    #[test]
    fn a_folder_that_the_agent_did_not_make_never_changes_hands() {
        for uid in [0, 1000] {
            let refusal =
                steps_after(|have| (have.home.ours, have.home_owner) = (false, Some(Owner { uid, gid: 0 })));
            assert_eq!(refusal.unwrap_err(), format!("/home/ana exists and belongs to uid {uid}, not 20001"));
        }
    }
}
