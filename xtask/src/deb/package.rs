//! Packing one program.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use super::tree::{Tree, files_under};
use super::{Product, Profile, VERSION, elf, file_name, host_architecture};
use crate::cargo::workspace;
use crate::host;
use crate::process::Checked;

const MAINTAINER: &str = "The gpuaas authors <maintainers@gpuaas.example>";
const SCRIPTS: [&str; 4] = ["preinst", "postinst", "prerm", "postrm"];

/// A package to build. Left as it is, it is the real one; its methods make variants for tests.
pub struct Package {
    product: Product,
    program: PathBuf,
    name: String,
    version: String,
    architecture: Option<String>,
    profile: Profile,
    with_manual: bool,
    files: Vec<(String, Vec<u8>)>,
    preludes: Vec<(String, String)>,
}

impl Package {
    /// `program` is installed under the product's name. It may be a script.
    pub fn new(product: Product, program: impl Into<PathBuf>) -> Self {
        Self {
            product,
            program: program.into(),
            name: product.name().to_owned(),
            version: VERSION.to_owned(),
            architecture: None,
            profile: Profile::Dev,
            with_manual: false,
            files: Vec::new(),
            preludes: Vec::new(),
        }
    }

    pub fn name(self, name: &str) -> Self {
        Self { name: name.to_owned(), ..self }
    }

    /// The version that dpkg sees. The program still reports the one that it was compiled with.
    pub fn version(self, version: &str) -> Self {
        Self { version: version.to_owned(), ..self }
    }

    pub fn architecture(self, architecture: &str) -> Self {
        Self { architecture: Some(architecture.to_owned()), ..self }
    }

    /// `Dev`, the default, packs quickly, and `Release` tightly.
    pub fn profile(self, profile: Profile) -> Self {
        Self { profile, ..self }
    }

    /// Adds man pages and completions, by running the program's `manual` command.
    pub fn with_manual(self) -> Self {
        Self { with_manual: true, ..self }
    }

    /// Adds or replaces a file. Under `/etc` it is a conffile, and under `/usr/bin` executable.
    pub fn file(mut self, path: &str, content: impl Into<Vec<u8>>) -> Self {
        self.files.push((path.to_owned(), content.into()));
        self
    }

    /// Runs shell commands at the start of a maintainer script, such as `preinst` or `postinst`.
    pub fn prelude(mut self, script: &str, commands: &str) -> Self {
        self.preludes.push((script.to_owned(), commands.to_owned()));
        self
    }

    /// Writes `NAME_VERSION_ARCHITECTURE.deb` in the folder `out`, and returns its path.
    pub fn build(&self, out: &Path) -> Result<PathBuf> {
        let architecture = self.architecture.clone().map_or_else(host_architecture, Ok)?;
        let package = out.join(file_name(&self.name, &self.version, &architecture));
        self.lay_out(&architecture)
            .and_then(|tree| self.pack(&tree, out, &package))
            .with_context(|| format!("cannot build {}", package.display()))?;
        Ok(package)
    }

    fn lay_out(&self, architecture: &str) -> Result<Tree> {
        let tree = Tree::new()?;
        self.add_packaging(&tree)?;
        self.add_preludes(&tree)?;
        self.add_documents(&tree)?;
        let libraries = self.add_program(&tree)?;
        if self.with_manual {
            self.add_manual(&tree)?;
        }
        for (name, content) in &self.files {
            tree.put(name, content)?;
        }

        let Self { name, version, .. } = self;
        let size = tree.index()?;
        let rest = fs::read_to_string(tree.path("DEBIAN/control"))?.replace("@LIBRARIES@", &libraries);
        let control = format!(
            "Package: {name}\nVersion: {version}\nArchitecture: {architecture}\nMaintainer: {MAINTAINER}\n\
             Installed-Size: {size}\nSection: admin\nPriority: optional\n{rest}"
        );
        tree.put("DEBIAN/control", control)?;
        Ok(tree)
    }

    /// Adds the product's folder of `packaging/`, and its unit with the script parts that manage it.
    fn add_packaging(&self, tree: &Tree) -> Result<()> {
        let packaging = workspace().join("packaging");
        let own = packaging.join(self.product.name());
        for name in files_under(&own)? {
            tree.copy(&own.join(&name), &name)?;
        }

        let Some(unit) = self.product.unit() else { return Ok(()) };
        tree.copy(&workspace().join("systemd").join(&unit), &format!("usr/lib/systemd/system/{unit}"))?;
        for script in files_under(&packaging.join("service"))? {
            let part = fs::read_to_string(packaging.join("service").join(&script))?.replace("@UNIT@", &unit);
            let name = format!("DEBIAN/{script}");
            tree.put(&name, fs::read_to_string(tree.path(&name))?.replace("#SERVICE#\n", &part))?;
        }
        Ok(())
    }

    fn add_preludes(&self, tree: &Tree) -> Result<()> {
        for (script, commands) in &self.preludes {
            ensure!(SCRIPTS.contains(&script.as_str()), "`{script}` is not one of {}", SCRIPTS.join(", "));
            let name = format!("DEBIAN/{script}");
            let rest =
                if tree.path(&name).exists() { fs::read_to_string(tree.path(&name))? } else { "".into() };
            tree.put(&name, format!("#!/bin/sh\nset -e\n{commands}\n{rest}"))?;
        }
        Ok(())
    }

    fn add_documents(&self, tree: &Tree) -> Result<()> {
        let Self { name, version, .. } = self;
        tree.copy(&workspace().join("packaging/copyright"), &format!("usr/share/doc/{name}/copyright"))?;

        let moment = env::var("SOURCE_DATE_EPOCH").map_or("now".to_owned(), |seconds| format!("@{seconds}"));
        let date = Command::new("date").args(["--utc", "--rfc-email", "--date", &moment]).read()?;
        // To dpkg, what follows a hyphen is a Debian revision.
        let file = if version.contains('-') { "changelog.Debian" } else { "changelog" };
        let changelog = format!("usr/share/doc/{name}/{file}");
        let entry = format!(
            "{name} ({version}) stable; urgency=medium\n\n  * Release {version}.\n\n -- {MAINTAINER}  {date}\n"
        );
        tree.put(&changelog, entry)?;
        tree.gzip(&changelog)
    }

    /// Returns the libraries that it depends on.
    fn add_program(&self, tree: &Tree) -> Result<String> {
        let name = format!("usr/bin/{}", self.product.name());
        tree.copy(&self.program, &name)?;
        let program = tree.path(&name);
        if !elf::is_elf(&program)? {
            // What its interpreter needs.
            return Ok("libc6".to_owned());
        }
        elf::strip(&program)?;
        let libraries = elf::libraries(&program)?;
        match elf::check_glibc(&libraries) {
            // A developer on a new system can still use the lab.
            Err(error) if self.profile == Profile::Dev && !host::is_ci() => {
                eprintln!("warning: {name}: {error}")
            }
            outcome => outcome?,
        }
        Ok(libraries)
    }

    fn add_manual(&self, tree: &Tree) -> Result<()> {
        let written = tempfile::tempdir()?;
        Command::new(&self.program).arg("manual").arg(written.path()).read()?;

        let pages = written.path().join("man");
        for page in files_under(&pages)? {
            let name = format!("usr/share/man/man1/{page}");
            tree.copy(&pages.join(page), &name)?;
            tree.gzip(&name)?;
        }
        let program = self.product.name();
        for (from, to) in [
            (format!("{program}.bash"), format!("bash-completion/completions/{program}")),
            (format!("_{program}"), format!("zsh/vendor-completions/_{program}")),
            (format!("{program}.fish"), format!("fish/vendor_completions.d/{program}.fish")),
        ] {
            tree.copy(&written.path().join("completions").join(from), &format!("usr/share/{to}"))?;
        }
        Ok(())
    }

    fn pack(&self, tree: &Tree, out: &Path, package: &Path) -> Result<()> {
        let compression = match self.profile {
            Profile::Dev => ["-Zgzip", "-z1"],
            Profile::Release => ["-Zxz", "-z6"],
        };
        // Renamed into place, so that nobody installs half a package.
        fs::create_dir_all(out)?;
        let scratch = tempfile::tempdir_in(out)?;
        let unfinished = scratch.path().join("unfinished.deb");
        (Command::new("dpkg-deb").args(compression))
            .args(["--root-owner-group", "--build"])
            .args([tree.root(), &unfinished])
            .read()?;
        Ok(fs::rename(unfinished, package)?)
    }
}
