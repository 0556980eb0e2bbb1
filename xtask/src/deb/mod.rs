//! The Debian packages, made from `packaging/`, `systemd/` and the built programs.

mod elf;
mod package;
mod test_packages;
mod tree;

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

pub use self::package::Package;
pub use self::test_packages::TestPackages;
use crate::cargo;
pub use crate::cargo::{Profile, VERSION};
use crate::process::Checked;

/// A program, and the package of the same name.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Product {
    Agent,
    Controller,
    Cli,
}

impl Product {
    pub const ALL: [Self; 3] = [Self::Agent, Self::Controller, Self::Cli];

    pub fn name(self) -> &'static str {
        match self {
            Self::Agent => "gpuaas-node-agent",
            Self::Controller => "gpuaas-controller",
            Self::Cli => "gpuaas",
        }
    }

    /// Finds its package in a folder, at the crate's version.
    pub fn package_in(self, folder: &Path) -> Result<PathBuf> {
        let package = folder.join(file_name(self.name(), VERSION, &host_architecture()?));
        ensure!(package.exists(), "{} has not been built", package.display());
        Ok(package)
    }

    fn unit(self) -> Option<String> {
        (self != Self::Cli).then(|| format!("{}.service", self.name()))
    }
}

/// Builds the three programs at `version`, packs them into the folder `out`, and returns the packages.
pub fn build(profile: Profile, version: &str, out: &Path) -> Result<Vec<PathBuf>> {
    // Before minutes of compiling.
    Command::new("dpkg").args(["--validate-version", "--", version]).read()?;
    let programs = cargo::build(&Product::ALL.map(Product::name), profile, version)?;
    let pack = |product: Product| {
        let package = Package::new(product, programs.join(product.name()));
        package.version(version).profile(profile).with_manual().build(out)
    };
    Product::ALL.into_iter().map(pack).collect()
}

fn file_name(name: &str, version: &str, architecture: &str) -> String {
    format!("{name}_{version}_{architecture}.deb")
}

fn host_architecture() -> Result<String> {
    Command::new("dpkg").arg("--print-architecture").read()
}
