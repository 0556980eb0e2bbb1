//! The three real programs, driven from outside over loopback.
//!
//! A test that may change a host gives its agent a [`support::Sandbox`], and is marked "needs root".

mod access;
mod accounts;
mod commands;
mod crashes;
mod delivery;
mod demo;
mod enrollment;
mod input;
mod keys;
mod limits;
mod link;
mod refusals;
mod revocation;
mod running;
mod sudo;
mod support;
mod trust;
