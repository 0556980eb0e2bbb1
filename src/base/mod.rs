//! Plumbing that all three programs share. Nothing here knows about tasks or nodes.

pub mod file;
pub mod process;
pub mod text;
pub mod time;
pub mod variables;

/// The same cases on every run.
#[cfg(test)]
pub fn seeded_cases() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
