//! What the tests are built from.

mod backend;
mod fleet;
mod node;
mod program;
mod proxy;
mod sandbox;
mod site;
mod stand_in;

use std::thread::sleep;
use std::time::{Duration, Instant};

pub use serde_json::{Value, json};

pub use self::backend::{Backend, Key, MINUTE, now, task, verdict};
pub use self::fleet::Fleet;
pub use self::node::Node;
pub use self::program::{AGENT, CLI, Daemon, Finish, own_address, program};
pub use self::proxy::Proxy;
pub use self::sandbox::Sandbox;
pub use self::site::{Site, user};
pub use self::stand_in::StandIn;

#[allow(dead_code, reason = "generated, and no test needs every message")]
pub mod wire {
    tonic::include_proto!("gpuaas.v1");
}

pub const HEARTBEAT: &str = "node.heartbeat_check";
pub const TRUST: &str = "node.trust_update";
pub const PROVISION: &str = "allocation.provision_user";
pub const INSTALL_KEYS: &str = "allocation.install_authorized_keys";
pub const MANAGE_KEY: &str = "allocation.reconcile_managed_authorized_key";
pub const REVOKE: &str = "allocation.revoke_user";

/// Far more than anything needs, since other tests and a compiler may share the machine.
const PATIENCE: Duration = Duration::from_secs(90);

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        sleep(Duration::from_millis(40));
    }
}

/// Asserts the fields that `wanted` names, at any depth, and ignores the others.
#[track_caller]
pub fn assert_has(found: &Value, wanted: Value) {
    fn has(found: &Value, wanted: &Value) -> bool {
        match wanted.as_object() {
            Some(fields) => {
                fields.iter().all(|(name, it)| found.get(name).is_some_and(|found| has(found, it)))
            }
            None => found == wanted,
        }
    }
    assert!(has(found, &wanted), "wanted {wanted:#}\nin {found:#}");
}

#[track_caller]
pub fn assert_says(text: &str, part: &str) {
    assert!(text.contains(part), "wanted {part:?} in {text:?}");
}

#[track_caller]
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is not text"))
}

/// One text field of each object.
pub fn column<'a>(rows: &'a [Value], field: &str) -> Vec<&'a str> {
    rows.iter().map(|row| text(&row[field])).collect()
}

/// `base`, with some fields added or replaced.
pub fn with(mut base: Value, more: Value) -> Value {
    base.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    base
}
