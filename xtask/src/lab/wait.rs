//! Waiting for a condition, with a limit.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

/// Far more than anything needs, since parallel tests and a compiler may share two cores.
const PATIENCE: Duration = Duration::from_secs(120);
const PAUSE: Duration = Duration::from_millis(50);

/// Repeats `attempt` until it succeeds. After two minutes, returns its last error.
pub fn wait_for<T>(what: &str, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match attempt() {
            Err(_) if Instant::now() < deadline => sleep(PAUSE),
            outcome => return outcome.with_context(|| format!("gave up waiting for {what}")),
        }
    }
}
