//! The project's chores and its test lab, for `cargo xtask` and for the integration tests.

mod cargo;
pub mod cli;
mod codegen;
pub mod deb;
mod host;
pub mod lab;
mod process;
mod test;

pub use process::Checked;
