//! A node agent, controller and CLI for GPU clouds. `docs/architecture.md` is the map.
//!
//! The three programs' entry points are all that is public. Other software talks to them over gRPC.

mod agent;
mod base;
mod catalog;
mod cli;
mod client;
mod controller;
mod handlers;
mod host;
mod protocol;
mod state;

pub use agent::main as agent_main;
pub use cli::main as cli_main;
pub use controller::main as controller_main;
