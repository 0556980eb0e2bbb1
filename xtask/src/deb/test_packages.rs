//! The packages that `cargo xtask test` builds once, for all the tests.

use std::fs;
use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::{Package, Product, Profile, VERSION, file_name, host_architecture};
use crate::cargo;

const AGENT: Product = Product::Agent;

pub struct TestPackages {
    /// Holds the three packages at the crate's version, as [`Lab::up`](crate::lab::Lab::up) wants.
    pub folder: PathBuf,
    /// The agent's package at [`Self::NEWER_VERSION`].
    pub newer_agent: PathBuf,
    /// The program in that package, to make variants from.
    pub newer_agent_binary: PathBuf,
}

impl TestPackages {
    pub const NEWER_VERSION: &str = "99.0.0";

    /// What the last `cargo xtask test` built. A plain `cargo test` does not bring them up to date.
    pub fn find() -> Result<Self> {
        let packages = Self::locate()?;
        ensure!(packages.newer_agent.exists(), "there are no test packages: run `cargo xtask test` as root");
        Ok(packages)
    }

    pub(crate) fn build() -> Result<()> {
        let Self { folder, newer_agent_binary, .. } = Self::locate()?;
        fs::create_dir_all(&folder)?;
        // This one first, so that the programs left in the target folder have the crate's version.
        let programs = cargo::build(&[AGENT.name()], Profile::Dev, Self::NEWER_VERSION)?;
        fs::copy(programs.join(AGENT.name()), &newer_agent_binary)?;
        Package::new(AGENT, newer_agent_binary).version(Self::NEWER_VERSION).with_manual().build(&folder)?;
        super::build(Profile::Dev, VERSION, &folder).map(drop)
    }

    fn locate() -> Result<Self> {
        let folder = cargo::target_folder()?.join("test-packages");
        Ok(Self {
            newer_agent: folder.join(file_name(AGENT.name(), Self::NEWER_VERSION, &host_architecture()?)),
            newer_agent_binary: folder.join(AGENT.name()),
            folder,
        })
    }
}
