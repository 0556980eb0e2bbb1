//! The packages on real hosts with systemd. `docs/lab.md` says how to run these.

mod containers;
mod gpu_health;
mod gpus;
mod joining;
mod lifecycle;
mod logins;
mod services;
mod support;
mod updates;
