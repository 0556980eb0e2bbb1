//! Deciding whether a task may run. No I/O happens here.

use std::time::Duration;

use super::identity::Identity;
use super::registry::{Registry, Runnable};
use crate::base::time::Micros;
use crate::protocol::sealing::{self, Binding};
use crate::protocol::wire::{Cancel, Signed, Task};
use crate::protocol::{Digest, Failure, Keyring, PublicKey, SigningKey, fail, limits};

/// A well-formed task for this node, from a key that was on the keyring.
pub struct Authentic {
    pub task: Task,
    pub signer: PublicKey,
}

pub struct Prepared {
    pub work: Box<dyn Runnable>,
    pub timeout: Duration,
    pub changes_trust: bool,
}

pub struct Gate {
    pub node_id: String,
    pub node_name: String,
    pub identity: SigningKey,
    sealing_key: Vec<u8>,
    pub registry: Registry,
}

impl Gate {
    pub fn new(identity: Identity, node_name: String) -> Self {
        let signing_key = identity.signing_key();
        let node_id = signing_key.public_key().node_id();
        Self {
            node_id,
            node_name,
            identity: signing_key,
            sealing_key: identity.sealing_private_key,
            registry: Registry::new(),
        }
    }

    /// What fails here is never journaled: anyone could have sent it, under any id.
    pub fn authenticate(
        &self,
        task_id: &str,
        signed: &Signed,
        keyring: &Keyring,
    ) -> Result<Authentic, Failure> {
        let (task, signer) = signed.open::<Task>()?;
        keyring.require(&signer)?;
        signed.refuse_unknown_task_fields()?;
        limits::check_task(&task)?;
        if task.task_id != task_id {
            fail!(InvalidTask, "the task was delivered under another id than its own");
        }
        self.check_node(&task)?;
        Ok(Authentic { task, signer })
    }

    /// A task from the journal, which was authenticated on its way in.
    pub fn recall(&self, signed: &Signed) -> Result<Authentic, Failure> {
        let (task, signer) = (signed.peek()?, PublicKey::from_bytes(&signed.public_key));
        let Some(signer) = signer else { fail!(InvalidTask, "the journal holds no signer for this task") };
        self.check_node(&task)?;
        Ok(Authentic { task, signer })
    }

    fn check_node(&self, task: &Task) -> Result<(), Failure> {
        if (&task.node_id, &task.node_name) != (&self.node_id, &self.node_name) {
            let Self { node_name, node_id, .. } = self;
            fail!(
                WrongNode,
                "the task is for {} ({}), and this is {node_name} ({node_id})",
                task.node_name,
                task.node_id
            );
        }
        Ok(())
    }

    pub fn admit(
        &self,
        authentic: &Authentic,
        keyring: &Keyring,
        now: Micros,
        forgotten: Micros,
    ) -> Result<Prepared, Failure> {
        self.authorize(&authentic.signer, &authentic.task.task_type, keyring)?;
        let (issued, expires) = (Micros(authentic.task.issued_at_us), Micros(authentic.task.expires_at_us));
        if issued > now + limits::CLOCK_SKEW {
            fail!(
                ClockSkew,
                "the signer's clock read {issued}, which is more than 5 minutes ahead of the node's {now}"
            );
        }
        if expires <= forgotten {
            fail!(
                Expired,
                "the task expired at {expires}, too long ago for the node to remember whether it ran"
            );
        }
        if expires <= now {
            fail!(Expired, "the task expired at {expires} by the signer's clock, and the node's reads {now}");
        }
        self.prepare(authentic)
    }

    pub fn authorize(&self, signer: &PublicKey, task_type: &str, keyring: &Keyring) -> Result<(), Failure> {
        keyring.authorize(
            signer,
            task_type,
            self.registry.get(task_type).is_ok_and(|known| known.changes_trust),
        )
    }

    pub fn prepare(&self, Authentic { task, signer }: &Authentic) -> Result<Prepared, Failure> {
        let registration = self.registry.get(&task.task_type)?;
        let binding = Binding { node_id: &self.node_id, signer: *signer, task_type: &task.task_type };
        let open = |sealed: &str| {
            sealing::open(&self.sealing_key, &binding, sealed).map_err(|error| error.to_string())
        };
        Ok(Prepared {
            work: (registration.parse)(&task.params_json, &open)?,
            timeout: registration.timeout,
            changes_trust: registration.changes_trust,
        })
    }

    /// Whether this is a cancel of that very task, by a key that may send its type.
    pub fn may_cancel(
        &self,
        signed: &Signed,
        task: &Digest,
        task_type: &str,
        keyring: &Keyring,
    ) -> Result<(), Failure> {
        let (cancel, signer) = signed.open::<Cancel>()?;
        if cancel.task_sha256 != task {
            fail!(InvalidTask, "the cancel is for another task");
        }
        self.authorize(&signer, task_type, keyring)
    }
}

#[cfg(test)]
mod tests {
    use prost::Message;

    use super::*;
    use crate::protocol::Code;

    const NOW: i64 = 1_800_000_000_000_000;
    const MINUTE: i64 = 60_000_000;

    fn key(seed: u8) -> SigningKey {
        SigningKey::from_seed(&[seed; 32])
    }

    fn verdict(forgotten: i64, sign: impl FnOnce(Task) -> Signed) -> Option<Code> {
        let gate = Gate::new(Identity::generate().unwrap(), "gpu1".into());
        let keyring =
            format!("{}, tasks=workload.* {}", key(1).public_key(), key(2).public_key()).parse().unwrap();
        let signed = sign(Task {
            task_id: uuid::Uuid::new_v4().to_string(),
            node_id: gate.node_id.clone(),
            node_name: "gpu1".into(),
            task_type: "node.inventory".into(),
            issued_at_us: NOW - MINUTE,
            expires_at_us: NOW + 10 * MINUTE,
            ..Task::default()
        });
        let authentic = gate.authenticate(&signed.peek::<Task>().unwrap().task_id, &signed, &keyring);
        authentic
            .and_then(|task| gate.admit(&task, &keyring, Micros(NOW), Micros(forgotten)))
            .err()
            .map(|failure| failure.code)
    }

    #[test]
    fn each_fault_has_its_own_code() {
        let rows: [(fn(&mut Task), _); 11] = [
            (|_| {}, None),
            (|task| task.issued_at_us = NOW + 4 * MINUTE, None),
            (|task| task.issued_at_us = NOW + 6 * MINUTE, Some(Code::ClockSkew)),
            (|task| task.expires_at_us = NOW, Some(Code::Expired)),
            (|task| task.expires_at_us = i64::MAX, Some(Code::InvalidTask)),
            (|task| task.task_id = "1".into(), Some(Code::InvalidTask)),
            (|task| task.node_id = "other".into(), Some(Code::WrongNode)),
            (|task| task.node_name = "gpu2".into(), Some(Code::WrongNode)),
            (|task| task.task_type = "node.inventroy".into(), Some(Code::UnknownTaskType)),
            (|task| task.params_json = "{\"x\":1}".into(), Some(Code::InvalidParams)),
            (|task| task.params_json = "[".repeat(33), Some(Code::InvalidParams)),
        ];
        for (row, (alter, expected)) in rows.into_iter().enumerate() {
            let sign = |mut task| {
                alter(&mut task);
                key(1).sign(&task)
            };
            assert_eq!(verdict(0, sign), expected, "row {row}");
        }
        assert_eq!(verdict(0, |task| key(2).sign(&task)), Some(Code::OutOfScope));
        assert_eq!(verdict(0, |task| key(3).sign(&task)), Some(Code::UnknownKey));
    }

    #[test]
    fn a_field_from_the_future_is_refused() {
        let with_field_11 =
            |task: Task| key(1).sign_payload::<Task>([task.encode_to_vec(), vec![11 << 3, 1]].concat());
        assert_eq!(verdict(0, with_field_11), Some(Code::InvalidTask));
    }

    #[test]
    fn a_clock_set_back_revives_no_forgotten_task() {
        assert_eq!(verdict(NOW + 10 * MINUTE, |task| key(1).sign(&task)), Some(Code::Expired));
    }
}
