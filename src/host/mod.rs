//! The only code that touches the machine.

pub mod accounts;
pub mod authorized_keys;
pub mod containers;
pub mod download;
pub mod env_files;
pub mod exec;
pub mod gpu;
pub mod homes;
pub mod installation;
pub mod isolated;
pub mod journal;
pub mod key_files;
pub mod machine;
pub mod mounts;
pub mod packages;
pub mod paths;
pub mod processes;
pub mod progress;
pub mod repack;
pub mod sessions;
pub mod sudoers;
pub mod systemd;
pub mod transcript;
pub mod tree;
pub mod unit_syntax;
