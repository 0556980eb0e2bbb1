//! The options that every command takes, and what they lead to.

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use serde::Serialize;

use super::output::Format;
use crate::base::file;
use crate::client::signer::KeyFile;
use crate::client::{self, Client, Error, Result};
use crate::protocol::profile::{self, Profile};
use crate::protocol::{PublicKey, SigningKey};

const PASSPHRASE_VARIABLE: &str = "GPUAAS_SIGNING_PASSPHRASE";

#[derive(clap::Args)]
#[command(next_help_heading = "Global options")]
pub struct Session {
    /// How to print: tables on a terminal and plain lines in a pipe, or one JSON object a line
    #[arg(short, long, global = true, value_enum, ignore_case = true, default_value = "text")]
    pub output: Format,
    /// Do not ask first
    #[arg(short, long, global = true)]
    yes: bool,
    /// The config file [default: $XDG_CONFIG_HOME/gpuaas/config.toml]
    #[arg(long, global = true, env = "GPUAAS_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// An OpenSSH Ed25519 private key, in place of the config's. GPUAAS_SIGNING_PASSPHRASE opens a locked one
    #[arg(long, global = true, env = "GPUAAS_SIGNING_KEY", value_name = "FILE")]
    signing_key: Option<PathBuf>,
}

impl Session {
    fn config_path(&self) -> PathBuf {
        self.config.clone().unwrap_or_else(Profile::default_path)
    }

    pub fn profile(&self) -> Result<Profile> {
        client::load_profile(&self.config_path())
    }

    pub async fn connect(&self) -> Result<Client> {
        Client::connect(self.profile()?).await
    }

    fn key_path(&self) -> Result<PathBuf> {
        match (&self.signing_key, self.config_path()) {
            (Some(path), _) => Ok(path.clone()),
            (None, config) if config.exists() => Ok(self.profile()?.signing_key),
            (None, config) => Ok(file::folder_of(&config).join(profile::signing_key())),
        }
    }

    pub fn key_file(&self) -> Result<KeyFile> {
        KeyFile::read(&self.key_path()?)
    }

    pub fn signer(&self) -> Result<SigningKey> {
        self.key_file()?.unlock(|| {
            let typed = |_| rpassword::prompt_password("Passphrase for the signing key: ");
            let no_terminal =
                |_| Error::Usage(format!("the signing key has a passphrase; set {PASSPHRASE_VARIABLE}"));
            std::env::var(PASSPHRASE_VARIABLE).or_else(typed).map_err(no_terminal)
        })
    }

    /// Never overwrites: nodes may be trusting the key that is there.
    pub fn keygen(&self, name: Option<String>) -> Result<()> {
        #[derive(Serialize)]
        struct Key {
            path: PathBuf,
            created: bool,
            public_key: PublicKey,
            fingerprint: String,
        }
        let path = self.key_path()?;
        let created = path.symlink_metadata().is_err();
        let name = name.unwrap_or_else(|| {
            let host = nix::unistd::gethostname().unwrap_or_default();
            format!(
                "{}@{}",
                std::env::var("USER").unwrap_or_else(|_| "operator".into()),
                host.to_string_lossy()
            )
        });
        let public = if created { KeyFile::create(&path, &name) } else { KeyFile::read(&path) }?.public()?;
        eprintln!(
            "{} {}. Its public key is:",
            if created { "Made the signing key" } else { "Kept the signing key in" },
            path.display()
        );
        let key = Key { path, created, public_key: public.key, fingerprint: public.key.fingerprint() };
        self.output.one(&key, || public.to_string());
        Ok(())
    }

    /// Asks only a person: a script is taken at its word.
    pub fn confirm(&self, question: &str) -> Result<()> {
        if self.yes || !io::stdin().is_terminal() || !io::stderr().is_terminal() {
            return Ok(());
        }
        eprint!("{question} [y/N] ");
        match io::stdin()
            .lines()
            .next()
            .and_then(io::Result::ok)
            .map(|answer| answer.trim().to_lowercase())
            .as_deref()
        {
            Some("y" | "yes") => Ok(()),
            _ => Err(Error::Usage("nothing was sent".into())),
        }
    }
}
