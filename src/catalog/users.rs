//! Accounts and their SSH keys.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::ssh_key::{AuthorizedKey, AuthorizedKeys, Fingerprint};
use super::values::{AbsolutePath, AllocationId, Reason, TenantId, Username, word, yes};
use super::{Effect, Precedence, Resource, Task};

word!(ManagedKeyId, "^[A-Za-z0-9][A-Za-z0-9._:@+-]{0,127}$", "1 to 128 letters, digits and `._:@+-`");

/// Makes an account with a home, `/bin/bash`, SSH keys and passwordless sudo.
///
/// A rerun brings ids, groups, keys and sudo to what it asks for. Lines in `authorized_keys` that the agent
/// did not install are kept. It is a `conflict` when the uid or the home is someone else's, and when two
/// allocations would share the node while either has sudo. The account gets no subordinate ids, so it cannot
/// run rootless containers.
#[derive(Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ProvisionUser {
    /// The account's name.
    pub username_on_node: Username,
    /// 10000 to 199999, less 61184 to 65535. So is every gid.
    pub uid: TenantId,
    /// The primary group. If no group has this gid, one is made with the user's name.
    pub gid: TenantId,
    /// The account's other groups. A missing one is made as `gpuaas-sup-<gid>`.
    #[serde(default)]
    pub supplemental_gids: Vec<TenantId>,
    /// 1 to 20 `authorized_keys` lines, options allowed. Blanks and repeats are dropped.
    pub ssh_public_keys: AuthorizedKeys,
    /// Whether the user may become root.
    #[serde(default = "yes")]
    pub sudo: bool,
    /// A folder under `/home` or a data root. Default `/home/<name>`. It cannot move later.
    pub home: Option<AbsolutePath>,
    /// The allocation that the account belongs to.
    pub allocation_id: Option<AllocationId>,
}

#[derive(Serialize, JsonSchema)]
pub struct ProvisionedUser {
    pub applied: bool,
    /// The account, its groups, home, keys and sudo rule were read back from the host.
    pub verified: bool,
    pub username: Username,
    pub uid: u32,
    pub gid: u32,
    pub home: String,
    pub ssh_key_count: usize,
}

impl ProvisionUser {
    /// The primary group, then the others.
    pub fn gids(&self) -> impl Iterator<Item = u32> {
        [&self.gid].into_iter().chain(&self.supplemental_gids).map(|gid| gid.get())
    }
}

impl Task for ProvisionUser {
    const TYPE: &str = "allocation.provision_user";
    type Output = ProvisionedUser;

    fn validate(&self) -> Result<(), String> {
        if self.supplemental_gids.len() > 256 {
            return Err("supplemental_gids: there are more than the limit of 256".into());
        }
        if self.home.as_ref().is_some_and(|home| home.to_string_lossy().contains(':')) {
            return Err("home: /etc/passwd cannot hold a path with `:`".into());
        }
        Ok(())
    }

    fn effect(&self) -> Effect {
        Effect::AddsWork
    }

    fn resources(&self) -> Vec<Resource> {
        let groups = self.gids().map(|gid| Resource::one("gid", gid));
        groups.chain([user(&self.username_on_node), Resource::one("uid", self.uid)]).collect()
    }

    fn precedence(&self) -> Precedence {
        let name = &self.username_on_node;
        installing(name, &self.ssh_public_keys).yielding_to([account(name)]).marking([account(name)])
    }
}

/// Replaces the keys that this task or provisioning installed.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct InstallAuthorizedKeys {
    /// An account that the agent made, or one in `GPUAAS_ADOPT_USERS`.
    pub username_on_node: Username,
    /// 1 to 20 `authorized_keys` lines, options allowed. Blanks and repeats are dropped.
    pub ssh_public_keys: AuthorizedKeys,
    /// Also drop every other line outside a managed block. Default true, but false for an adopted account.
    pub exclusive: Option<bool>,
}

#[derive(Serialize, JsonSchema)]
pub struct InstalledKeys {
    pub applied: bool,
    /// The key files were read back from the host.
    pub verified: bool,
    pub username: Username,
    pub ssh_key_count: usize,
}

impl Task for InstallAuthorizedKeys {
    const TYPE: &str = "allocation.install_authorized_keys";
    type Output = InstalledKeys;

    fn effect(&self) -> Effect {
        Effect::Changes
    }

    fn resources(&self) -> Vec<Resource> {
        vec![user(&self.username_on_node)]
    }

    fn precedence(&self) -> Precedence {
        installing(&self.username_on_node, &self.ssh_public_keys)
    }
}

/// Adds, replaces or removes one key in a block of its own.
///
/// The block runs from `# BEGIN GPUAAS MANAGED SSH KEY: <id>` to `# END GPUAAS MANAGED SSH KEY: <id>`.
/// Adding a key also drops another id's block that holds the very same line.
#[derive(Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ReconcileManagedKey {
    /// An account that the agent made, or one in `GPUAAS_ADOPT_USERS`.
    pub username_on_node: Username,
    /// Your own name for the key.
    pub managed_key_id: ManagedKeyId,
    /// Whether the key should be there.
    pub desired_state: DesiredState,
    /// One `authorized_keys` line. Required for `present`.
    pub public_key: Option<AuthorizedKey>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum DesiredState {
    #[default]
    Present,
    Absent,
}

#[derive(Serialize, JsonSchema)]
pub struct ReconciledKey {
    pub applied: bool,
    /// The key files were read back from the host.
    pub verified: bool,
    pub username: Username,
    pub managed_key_id: ManagedKeyId,
    pub desired_state: DesiredState,
    /// Other ids whose blocks held the same line and were dropped.
    pub replaced_ids: Vec<String>,
    /// The key that was removed stands elsewhere in the user's key files, so it still logs in.
    pub still_authorized: bool,
}

impl ReconcileManagedKey {
    pub fn wanted(&self) -> Option<&AuthorizedKey> {
        self.public_key.as_ref().filter(|_| self.desired_state == DesiredState::Present)
    }
}

impl Task for ReconcileManagedKey {
    const TYPE: &str = "allocation.reconcile_managed_authorized_key";
    type Output = ReconciledKey;

    fn validate(&self) -> Result<(), String> {
        match (self.desired_state, &self.public_key) {
            (DesiredState::Present, None) => Err("public_key: this field is required for `present`".into()),
            _ => Ok(()),
        }
    }

    fn effect(&self) -> Effect {
        self.wanted().map_or(Effect::RemovesAccess, |_| Effect::Changes)
    }

    fn resources(&self) -> Vec<Resource> {
        vec![user(&self.username_on_node)]
    }

    fn precedence(&self) -> Precedence {
        let name = &self.username_on_node;
        let revocations = self.wanted().map(|key| [user_revocation(name), key_revocation(key.fingerprint())]);
        Precedence::of(format!("managed key {} of {name}", self.managed_key_id))
            .yielding_to(revocations.into_iter().flatten())
    }
}

/// Closes an account's access, ends what it runs, and removes it.
///
/// Lingering, cron jobs, sessions and processes end first. Then the user's services and environment files, the sudo rule, the user's files in the
/// temporary folders, the home, the account and emptied groups of ours go. The task fails if any remains.
/// Deleting never crosses a mount, and a home on shared storage or one that was there before the account is
/// kept and reported. A user who does not exist is a success.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RevokeUser {
    /// An account that the agent made.
    pub username_on_node: Username,
    /// For the record.
    #[serde(default = "allocation_released")]
    pub reason: Reason,
    /// Keep the home, less the keys that the agent installed. Its uid stays reserved until the user is
    /// provisioned again, or revoked without this.
    #[serde(default)]
    pub keep_home: bool,
}

fn allocation_released() -> Reason {
    Reason::constant("allocation_released")
}

#[derive(Serialize, JsonSchema)]
pub struct RevokedUser {
    pub revoked: bool,
    /// There was nothing to do.
    pub idempotent: bool,
    pub username: Username,
    pub reason: Reason,
    pub user_existed_before: bool,
    pub user_absent_after: bool,
    pub home_existed_before: bool,
    pub home_absent_after: bool,
}

impl Task for RevokeUser {
    const TYPE: &str = "allocation.revoke_user";
    const TIMEOUT: Duration = Duration::from_secs(1800);
    type Output = RevokedUser;

    fn effect(&self) -> Effect {
        Effect::RemovesAccess
    }

    fn destructive(&self) -> bool {
        true
    }

    fn resources(&self) -> Vec<Resource> {
        vec![user(&self.username_on_node)]
    }

    fn precedence(&self) -> Precedence {
        let name = &self.username_on_node;
        Precedence::of(account(name)).marking([installed_keys(name), user_revocation(name)])
    }
}

/// Removes one key from every managed and adopted account, whoever put it there.
///
/// A task issued earlier can no longer install the key. Logins that are already open stay open.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RevokeKey {
    /// The key's `SHA256:…` fingerprint. Give this or `public_key`.
    pub fingerprint: Option<Fingerprint>,
    /// The key itself. Its options and comment do not matter.
    pub public_key: Option<AuthorizedKey>,
}

#[derive(Serialize, JsonSchema)]
pub struct RevokedKey {
    /// Every account's key files were read back, and none holds the key.
    pub verified: bool,
    pub fingerprint: Fingerprint,
    /// The accounts that it was removed from.
    pub accounts: Vec<Username>,
}

impl RevokeKey {
    pub fn target(&self) -> &Fingerprint {
        let of_key = self.public_key.as_ref().map(AuthorizedKey::fingerprint);
        self.fingerprint.as_ref().or(of_key).expect("validate requires one of the two")
    }
}

impl Task for RevokeKey {
    const TYPE: &str = "node.revoke_key";
    const TIMEOUT: Duration = Duration::from_secs(900);
    type Output = RevokedKey;

    fn validate(&self) -> Result<(), String> {
        match (&self.fingerprint, &self.public_key) {
            (None, None) => Err("fingerprint: give this or public_key".into()),
            (Some(fingerprint), Some(key)) if fingerprint != key.fingerprint() => {
                Err("fingerprint: it is not that of public_key".into())
            }
            _ => Ok(()),
        }
    }

    fn effect(&self) -> Effect {
        Effect::RemovesAccess
    }

    fn resources(&self) -> Vec<Resource> {
        vec![Resource::every("user")]
    }

    fn precedence(&self) -> Precedence {
        Precedence::default().marking([key_revocation(self.target())])
    }
}

pub fn user(name: &Username) -> Resource {
    Resource::one("user", name)
}

fn installing(name: &Username, keys: &[AuthorizedKey]) -> Precedence {
    Precedence::of(installed_keys(name)).yielding_to(keys.iter().map(|key| key_revocation(key.fingerprint())))
}

// Nodes store these names, so they must not change.

fn account(name: &Username) -> String {
    format!("user {name}")
}

fn installed_keys(name: &Username) -> String {
    format!("the keys of {name}")
}

pub(super) fn user_revocation(name: &Username) -> String {
    format!("the revocation of {name}")
}

fn key_revocation(fingerprint: &Fingerprint) -> String {
    format!("the revocation of key {fingerprint}")
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::catalog::ssh_key::tests::key_line;
    use crate::catalog::tests::{parse, refused};

    fn provision(changes: Value) -> Value {
        let mut params =
            json!({"username_on_node": "ana", "uid": 20001, "gid": 20001, "ssh_public_keys": [key_line(1)]});
        params.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        params
    }

    #[test]
    fn untidy_input_means_the_same_as_clean_input() {
        let clean =
            provision(json!({"sudo": false, "supplemental_gids": [30001, 30002], "home": "/data/ana"}));
        let untidy = json!({
            " username_on_node ": " ana\r\n",
            "uid": "20001",
            "gid": 20001.0,
            "ssh_public_keys": ["", format!("\u{feff}{}\r\n", key_line(1)), key_line(1)],
            "sudo": "False",
            "supplemental_gids": "30001, 30002",
            "home": "/data//ana/",
            "allocation_id": null,
        });
        assert_eq!(parse::<ProvisionUser>(untidy), Ok(parse(clean).unwrap()));

        let managed = |state| json!({"username_on_node": "ana", "managed_key_id": 7, "desired_state": state});
        assert_eq!(parse::<ReconcileManagedKey>(managed(" Absent")), Ok(parse(managed("absent")).unwrap()));
    }

    #[test]
    fn a_refusal_gives_the_path_and_the_cause() {
        for (changes, expected) in [
            (json!({"username_on_node": "../etc"}), "username_on_node: \"../etc\" is not allowed"),
            (json!({"username_on_node": "ana.b"}), "username_on_node: \"ana.b\" is not allowed"),
            (json!({"username_on_node": "-rf"}), "is not allowed"),
            (json!({"username_on_node": "ana\nroot"}), "is not allowed"),
            (json!({"uid": 0}), "uid: 0 is outside 10000 to 199999"),
            (json!({"uid": 65534}), "uid: 65534 is among the ids that the system keeps"),
            (json!({"uid": 4_294_987_297_u64}), "is outside"),
            (json!({"uid": 20001.5}), "uid: expected a whole number, found 20001.5"),
            (json!({"uid": null}), "uid: this field is required"),
            (json!({"supplemental_gids": [30001, 27]}), "supplemental_gids[1]: 27 is outside"),
            (json!({"sudo": "maybe"}), "sudo: expected true or false"),
            (json!({"suod": false}), "suod: unknown field; did you mean `sudo`?"),
            (json!({"home": "/home/../etc"}), "home: a path may not hold `..`"),
            (json!({"allocation_id": "a-1"}), "allocation_id: "),
            (json!({"ssh_public_keys": [" "]}), "ssh_public_keys: at least one key"),
            (
                json!({"ssh_public_keys": (0..21).map(key_line).collect::<Vec<_>>()}),
                "more than the limit of 20",
            ),
        ] {
            refused::<ProvisionUser>(provision(changes), expected);
        }
        refused::<RevokeKey>(json!({}), "give this or public_key");
        refused::<RevokeKey>(json!({"fingerprint": "MD5:aa:bb"}), "expected `SHA256:…`");
        refused::<RevokeUser>(json!([]), "expected names with values, found a list");
    }
}
