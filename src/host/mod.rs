//! The only code that touches the machine.

pub mod accounts;
pub mod authorized_keys;
pub mod exec;
pub mod homes;
pub mod isolated;
pub mod key_files;
pub mod machine;
pub mod mounts;
pub mod paths;
pub mod processes;
pub mod progress;
pub mod sessions;
pub mod sudoers;
pub mod systemd;
pub mod transcript;
pub mod tree;
