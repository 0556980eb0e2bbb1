//! The packages on real hosts with systemd. `docs/lab.md` says how to run these.

mod support;
