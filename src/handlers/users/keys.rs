//! Changing one account's keys.

use std::fmt;

use super::{Tenant, tenant};
use crate::base::text::count;
use crate::catalog::ssh_key::{AuthorizedKey, Fingerprint};
use crate::catalog::users::{InstallAuthorizedKeys, InstalledKeys, ReconcileManagedKey, ReconciledKey};
use crate::catalog::values::Username;
use crate::handlers::{Context, Handler, expect_nothing_left};
use crate::host::authorized_keys::{self, Edit, KeyLine};
use crate::host::isolated::Job;
use crate::host::key_files::{self, KeyFiles, Looseness};
use crate::protocol::{Code, Failure, fail};
use crate::state::records::InstalledLines;

/// An account's key files as they are now.
pub struct Keys {
    files: KeyFiles,
    contents: Vec<(Vec<u8>, Looseness)>,
    adopted: bool,
}

pub struct Change(key_files::Write);

impl Keys {
    pub async fn read(tenant: &Tenant, cx: &Context) -> Result<Self, Failure> {
        let (files, doubt) = KeyFiles::locate(&tenant.account).await?;
        doubt.into_iter().for_each(|doubt| cx.warn(doubt));
        let contents = key_files::Read(files.clone()).run().await?;
        if tenant.adopted && contents.first().is_some_and(|(_, loose)| loose.home) {
            cx.warn(format!(
                "others can write to {}, so sshd may ignore its keys",
                tenant.account.home.display()
            ));
        }
        Ok(Self { files, contents, adopted: tenant.adopted })
    }

    pub fn lines(&self) -> impl Iterator<Item = KeyLine> {
        self.contents.iter().flat_map(|(content, _)| authorized_keys::keys(content))
    }

    pub fn authorize(&self, key: &Fingerprint) -> bool {
        self.lines().any(|line| line.fingerprint == *key)
    }

    /// `None` if the edit would change nothing.
    pub fn change(&self, edit: Edit) -> Option<Change> {
        let needed = self.files.edits(&edit).zip(&self.contents).any(|((_, edit), (content, loose))| {
            let ignored_by_sshd = loose.inside || (loose.home && !self.adopted);
            edit.apply(content) != *content || (edit.adds_keys() && ignored_by_sshd)
        });
        needed.then(|| {
            Change(key_files::Write { files: self.files.clone(), edit, may_tighten_home: !self.adopted })
        })
    }

    /// Checks the keys themselves, apart from the edit that was meant to put them there.
    pub fn expect(&self, keys: &[AuthorizedKey]) -> Result<(), Failure> {
        match keys.iter().find(|key| self.lines().all(|found| found.line != key.line())) {
            Some(key) => {
                fail!(VerificationFailed, "key {} was written, but is not there now", key.fingerprint())
            }
            None => Ok(()),
        }
    }
}

impl Change {
    pub async fn make(self) -> Result<(), Failure> {
        self.0.run().await
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = &self.0.files.account.name;
        match &self.0.edit {
            Edit::Install { lines, .. } => write!(f, "install {} for {name}", count(lines.len(), "key")),
            Edit::Manage { id, line: Some(_) } => write!(f, "set managed key {id} of {name}"),
            Edit::Manage { id, line: None } => write!(f, "remove managed key {id} of {name}"),
            Edit::Revoke(key) => write!(f, "remove key {key} from {name}"),
            Edit::Withdraw { .. } => write!(f, "remove the keys installed for {name}"),
        }
    }
}

/// The keys that provisioning and `install_authorized_keys` own between them.
pub struct Installation<'a> {
    pub username: &'a Username,
    pub keys: &'a [AuthorizedKey],
}

pub fn installed_lines(username: &Username, cx: &Context) -> Result<Vec<String>, Failure> {
    Ok(cx.state().get::<InstalledLines>(username)?.map(|record| record.lines).unwrap_or_default())
}

impl Installation<'_> {
    fn lines(&self) -> Vec<String> {
        self.keys.iter().map(|key| key.line().to_owned()).collect()
    }

    pub fn edit(&self, exclusive: bool, cx: &Context) -> Result<Edit, Failure> {
        Ok(Edit::Install { lines: self.lines(), previous: installed_lines(self.username, cx)?, exclusive })
    }

    /// Old lines and new are both ours until the file has been read back.
    pub fn reserve(&self, cx: &Context) -> Result<(), Failure> {
        let mut lines = installed_lines(self.username, cx)?;
        lines.retain(|line| self.keys.iter().all(|key| key.line() != line));
        lines.extend(self.lines());
        Ok(cx.state().put(&InstalledLines { username: self.username.clone(), lines })?)
    }

    pub fn settle(&self, cx: &Context) -> Result<(), Failure> {
        Ok(cx.state().put(&InstalledLines { username: self.username.clone(), lines: self.lines() })?)
    }
}

fn no_such_user(name: &Username) -> Failure {
    Code::NotFound.with(format!("there is no user {name} on this node"))
}

async fn keys_of(name: &Username, cx: &Context) -> Result<Option<Keys>, Failure> {
    match tenant(name, cx).await? {
        Some(tenant) => Keys::read(&tenant, cx).await.map(Some),
        None => Ok(None),
    }
}

impl InstallAuthorizedKeys {
    fn installation(&self) -> Installation<'_> {
        Installation { username: &self.username_on_node, keys: &self.ssh_public_keys }
    }

    async fn observe(&self, cx: &Context) -> Result<(Keys, Vec<Change>), Failure> {
        let keys =
            keys_of(&self.username_on_node, cx).await?.ok_or_else(|| no_such_user(&self.username_on_node))?;
        let change = keys.change(self.installation().edit(self.exclusive.unwrap_or(!keys.adopted), cx)?);
        Ok((keys, change.into_iter().collect()))
    }
}

impl Handler for InstallAuthorizedKeys {
    type Step = Change;

    async fn plan(&self, cx: &Context) -> Result<Vec<Change>, Failure> {
        Ok(self.observe(cx).await?.1)
    }

    fn reserve(&self, _: &[Change], cx: &Context) -> Result<(), Failure> {
        self.installation().reserve(cx)
    }

    async fn apply(&self, change: Change, _: &Context) -> Result<(), Failure> {
        change.make().await
    }

    async fn verify(&self, cx: &Context) -> Result<InstalledKeys, Failure> {
        let (keys, left) = self.observe(cx).await?;
        expect_nothing_left(&left)?;
        keys.expect(&self.ssh_public_keys)?;
        self.installation().settle(cx)?;
        let username = self.username_on_node.clone();
        Ok(InstalledKeys {
            applied: true,
            verified: true,
            username,
            ssh_key_count: self.ssh_public_keys.len(),
        })
    }
}

const REPLACED_IDS: &str = "replaced_ids";
const FORMER_KEYS: &str = "former_keys";

impl ReconcileManagedKey {
    /// A key is trivially absent from an account that does not exist.
    async fn observe(&self, cx: &Context) -> Result<(Option<Keys>, Vec<Change>), Failure> {
        let keys = keys_of(&self.username_on_node, cx).await?;
        if keys.is_none() && self.wanted().is_some() {
            return Err(no_such_user(&self.username_on_node));
        }
        let edit = Edit::Manage {
            id: self.managed_key_id.to_string(),
            line: self.wanted().map(|key| key.line().into()),
        };
        let change = keys.as_ref().and_then(|keys| keys.change(edit));
        Ok((keys, change.into_iter().collect()))
    }
}

impl Handler for ReconcileManagedKey {
    type Step = Change;

    async fn plan(&self, cx: &Context) -> Result<Vec<Change>, Failure> {
        let (keys, changes) = self.observe(cx).await?;
        let (mut former, mut replaced) = (Vec::new(), Vec::new());
        for KeyLine { managed_id, line, fingerprint } in keys.iter().flat_map(Keys::lines) {
            match managed_id {
                Some(id) if *id == *self.managed_key_id => former.push(fingerprint),
                Some(id) if self.wanted().is_some_and(|key| key.line() == line) => replaced.push(id),
                _ => {}
            }
        }
        let contents = keys.iter().flat_map(|keys| &keys.contents);
        for orphan in
            contents.flat_map(|(content, _)| authorized_keys::orphaned_keys(content, &self.managed_key_id))
        {
            cx.warn(format!(
                "the block of {} had lost its END, so key {orphan} after it was kept",
                self.managed_key_id
            ));
            former.push(orphan);
        }
        cx.remember(FORMER_KEYS, former)?;
        cx.remember(REPLACED_IDS, replaced)?;
        Ok(changes)
    }

    async fn apply(&self, change: Change, _: &Context) -> Result<(), Failure> {
        change.make().await
    }

    async fn verify(&self, cx: &Context) -> Result<ReconciledKey, Failure> {
        let (keys, left) = self.observe(cx).await?;
        expect_nothing_left(&left)?;
        let mut removed: Vec<Fingerprint> = cx.recall(FORMER_KEYS)?.unwrap_or_default();
        removed.extend(self.public_key.iter().map(|key| key.fingerprint().clone()));
        if let (Some(keys), Some(wanted)) = (&keys, self.wanted()) {
            keys.expect(std::slice::from_ref(wanted))?;
            removed.retain(|key| key != wanted.fingerprint());
        }
        Ok(ReconciledKey {
            applied: true,
            verified: true,
            username: self.username_on_node.clone(),
            managed_key_id: self.managed_key_id.clone(),
            desired_state: self.desired_state,
            replaced_ids: cx.recall(REPLACED_IDS)?.unwrap_or_default(),
            still_authorized: keys.is_some_and(|keys| removed.iter().any(|key| keys.authorize(key))),
        })
    }
}
