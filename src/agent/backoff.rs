//! Pauses that grow, with jitter so that a fleet does not return all at once.

use std::time::Duration;

const FIRST: Duration = Duration::from_millis(250);
const LONGEST: Duration = Duration::from_secs(15);

#[derive(Default)]
pub struct Backoff {
    ceiling: Duration,
}

impl Backoff {
    pub fn pause(&mut self) -> Duration {
        self.ceiling = self.ceiling.mul_f64(1.6).clamp(FIRST, LONGEST);
        self.ceiling.mul_f64(0.5 + fastrand::f64() / 2.0)
    }
}
