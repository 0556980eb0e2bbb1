//! Taking one key away from every account.

use super::keys::{Change, Keys};
use super::tenant;
use crate::catalog::users::{RevokeKey, RevokedKey};
use crate::catalog::values::Username;
use crate::handlers::{Context, Handler, expect_nothing_left};
use crate::host::authorized_keys::Edit;
use crate::protocol::{Code, Failure, fail};
use crate::state::records::ManagedUser;

const ACCOUNTS: &str = "accounts";

#[derive(Default)]
struct Survey {
    holders: Vec<Username>,
    changes: Vec<Change>,
    /// One tenant's broken key file must not protect the key in the other accounts.
    unreadable: Vec<String>,
}

impl RevokeKey {
    async fn survey(&self, cx: &Context) -> Result<Survey, Failure> {
        let mut names: Vec<_> = cx.state().all::<ManagedUser>()?.into_iter().map(|user| user.name).collect();
        names.extend(cx.policy().adopt_users.iter().cloned());
        names.sort();
        names.dedup();

        let mut survey = Survey::default();
        for name in names {
            let keys = match tenant(&name, cx).await {
                Ok(Some(tenant)) => Keys::read(&tenant, cx).await,
                Ok(None) | Err(Failure { code: Code::NotManaged, .. }) => continue,
                Err(failure) => Err(failure),
            };
            match keys.map(|keys| keys.change(Edit::Revoke(self.target().clone()))) {
                Ok(Some(change)) => {
                    survey.changes.push(change);
                    survey.holders.push(name);
                }
                Ok(None) => {}
                Err(failure) => survey.unreadable.push(format!("{name} ({failure})")),
            }
        }
        Ok(survey)
    }
}

impl Handler for RevokeKey {
    type Step = Change;
    const PERSEVERES: bool = true;

    async fn plan(&self, cx: &Context) -> Result<Vec<Change>, Failure> {
        let survey = self.survey(cx).await?;
        cx.remember(ACCOUNTS, survey.holders)?;
        survey.unreadable.iter().for_each(|account| cx.warn(format!("cannot check {account}")));
        Ok(survey.changes)
    }

    async fn apply(&self, change: Change, _: &Context) -> Result<(), Failure> {
        change.make().await
    }

    async fn verify(&self, cx: &Context) -> Result<RevokedKey, Failure> {
        let survey = self.survey(cx).await?;
        expect_nothing_left(&survey.changes)?;
        if !survey.unreadable.is_empty() {
            fail!(VerificationFailed, "the key may still log in as {}", survey.unreadable.join(", "));
        }
        let accounts = cx.recall(ACCOUNTS)?.unwrap_or_default();
        Ok(RevokedKey { verified: true, fingerprint: self.target().clone(), accounts })
    }
}
