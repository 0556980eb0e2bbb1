//! `init`: a new fleet.

use std::os::unix::fs::{MetadataExt, chown};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, ensure};

use super::Location;
use super::store::{Fleet, Role, Store};
use crate::base::file;
use crate::protocol::certificate::{self, Authority, Holder, TlsKey};
use crate::protocol::dial::Address;
use crate::protocol::profile::Profile;

const OPERATOR_LIFETIME: Duration = Duration::from_secs(365 * 86_400);
const FIRST_ADMIN: &str = "admin";

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    location: Location,
    /// Where nodes and operators reach this controller, as HOST:PORT. Repeat it for further names [default: this host's name]
    #[arg(long)]
    address: Vec<Address>,
    /// Where to write the admin's CLI config
    #[arg(long, env = "GPUAAS_CONFIG", default_value_os_t = Profile::default_path(), hide_default_value = true)]
    config: PathBuf,
}

pub async fn run(Options { location, address: mut addresses, config }: Options) -> anyhow::Result<()> {
    let (folder, database) = (&location.data_dir, location.database());
    ensure!(!database.exists(), "{} exists, and holds a fleet already", database.display());
    ensure!(!config.exists(), "{} exists; move it away, or name another with --config", config.display());
    if addresses.is_empty() {
        addresses.push(nix::unistd::gethostname()?.to_string_lossy().parse().map_err(anyhow::Error::msg)?);
    }
    for folder in [folder, file::folder_of(&config)] {
        file::create_private_folder(folder).with_context(|| format!("cannot create {}", folder.display()))?;
    }

    let fleet = Fleet {
        authority: Authority::generate()?,
        hosts: addresses.iter().map(|it| it.host.clone()).collect(),
    };
    let (authority, key) = (Authority::load(&fleet.authority)?, TlsKey::generate()?);
    let admin = authority.issue_client(
        &Holder::Operator { name: FIRST_ADMIN.into() },
        &key.public_key(),
        OPERATOR_LIFETIME,
    )?;
    let profile = Profile::new(addresses[0].clone(), authority.certificate.clone(), key.with(admin));

    // The database takes its name last, so an init that was cut short leaves no fleet without an admin.
    let staged = file::Staged::new(&database, b"", file::PRIVATE)
        .with_context(|| format!("cannot write in {}", folder.display()))?;
    let store = Store::open_sqlite(staged.path()).await?;
    store.found_fleet(&fleet, FIRST_ADMIN, Role::Admin).await?;
    store.close().await?;
    // Root runs this for a controller that has a user of its own.
    let owner = folder.metadata()?;
    if nix::unistd::geteuid().is_root() {
        chown(staged.path(), Some(owner.uid()), Some(owner.gid()))?;
    }
    file::replace(&config, toml::to_string_pretty(&profile)?, file::PRIVATE)
        .with_context(|| format!("cannot write {}", config.display()))?;
    staged.commit()?;

    println!("Database      {}", database.display());
    println!("Address       {}", profile.controller);
    println!("CA SHA-256    {}", hex::encode(certificate::fingerprint(&authority.certificate)?));
    println!("Admin config  {}", config.display());
    println!(
        "\nNext: start the controller, and copy the config to your own machine.\nRun `gpuaas keygen` there, so that the signing key is never on this one."
    );
    Ok(())
}
