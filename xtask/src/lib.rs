//! The project's chores and its test lab, for `cargo xtask` and for the integration tests.

pub mod lab;
mod process;
