//! What a compiled program needs from the host that it is installed on.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use crate::process::Checked;

/// Ubuntu 22.04's, the oldest of the supported hosts.
const OLDEST_GLIBC: (u32, u32) = (2, 35);

pub fn is_elf(program: &Path) -> Result<bool> {
    let mut magic = Vec::new();
    File::open(program)?.take(4).read_to_end(&mut magic)?;
    Ok(magic == b"\x7fELF")
}

pub fn strip(program: &Path) -> Result<()> {
    Command::new("strip").args(["--remove-section=.comment", "--strip-unneeded"]).arg(program).run()
}

/// The packages of its shared libraries, as they are written in a `Depends` field.
pub fn libraries(program: &Path) -> Result<String> {
    // dpkg-shlibdeps runs only in what looks like a source package.
    let source = tempfile::tempdir()?;
    fs::create_dir(source.path().join("debian"))?;
    fs::write(source.path().join("debian/control"), "")?;
    let answer = Command::new("dpkg-shlibdeps").arg("-O").arg(program).current_dir(&source).read()?;
    Ok(answer.strip_prefix("shlibs:Depends=").context("dpkg-shlibdeps found no library")?.to_owned())
}

/// Fails if those libraries rule out a supported host.
pub fn check_glibc(libraries: &str) -> Result<()> {
    let version = libraries.split(", ").find_map(|library| library.strip_prefix("libc6 (>= "));
    let mut numbers = version.unwrap_or_default().split(|c: char| !c.is_ascii_digit()).map(str::parse);
    let (Some(Ok(major)), Some(Ok(minor))) = (numbers.next(), numbers.next()) else {
        bail!("found no glibc version in `{libraries}`");
    };
    ensure!(
        (major, minor) <= OLDEST_GLIBC,
        "it needs glibc {major}.{minor}, which Ubuntu 22.04 lacks: build it on an older system"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::check_glibc;

    #[test]
    fn only_a_glibc_that_every_supported_host_has_is_accepted() {
        for (libraries, accepted) in [
            ("libc6 (>= 2.34), libgcc-s1 (>= 4.2)", true),
            ("libc6 (>= 2.35)", true),
            ("libc6 (>= 2.4)", true),
            ("libc6 (>= 2.2.5)", true),
            ("libbz2-1.0, libc6 (>= 2.36)", false),
            ("libc6 (>= 3.0)", false),
            ("libgcc-s1 (>= 4.2)", false),
        ] {
            assert_eq!(check_glibc(libraries).is_ok(), accepted, "{libraries}");
        }
    }
}
