//! `gpuaas tokens`.

use std::time::Duration;

use serde::Serialize;

use super::output::{self, Format, Row};
use super::session::Session;
use super::{cloud_init, params};
use crate::base::text::count;
use crate::base::time::{Micros, parse_duration, whole_seconds};
use crate::catalog::values::Url;
use crate::client::Result;
use crate::protocol::dial::Address;
use crate::protocol::names::{self, Labels};
use crate::protocol::wire::{CreateTokenRequest, ListTokensRequest, RevokeTokenRequest, Token};
use crate::protocol::{Digest, Keyring};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make a token, and print the line to run on a new node
    Create(Box<Create>),
    /// List the tokens that can still be used
    List,
    /// End a token's use. Nodes that enrolled with it stay
    Revoke { token_id: String },
}

#[derive(clap::Args)]
pub struct Create {
    /// How many nodes may enroll with it
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    uses: u32,
    /// How long it lasts
    #[arg(long, default_value = "1h", value_parser = parse_duration)]
    ttl: Duration,
    /// A label for the nodes that enroll with it
    #[arg(long, value_name = "K=V")]
    label: Vec<String>,
    /// For a re-imaged host: it takes over this name and its labels, and the old identity's tasks end
    #[arg(long, value_name = "NAME", value_parser = names::node_name)]
    replace: Option<String>,
    /// The node's keyring: `[tasks=PATTERN+PATTERN] KEY [NAME]`, with commas between [default: your signing key]
    #[arg(long, value_name = "KEYS")]
    trust: Option<Keyring>,
    /// Where nodes reach the controller [default: where you do]
    #[arg(long, value_name = "HOST:PORT")]
    controller: Option<Address>,
    /// Print cloud-init user data that installs the agent, checks its hash and enrolls it
    #[arg(long, requires = "package_url")]
    cloud_init: bool,
    /// Where new hosts fetch the agent's .deb
    #[arg(long, value_name = "URL", requires = "cloud_init", value_parser = |text: &str| Url::try_from(text.to_owned()))]
    package_url: Option<Url>,
    /// Its SHA-256 [default: that of what the URL serves now]
    #[arg(long, value_name = "HEX", requires = "cloud_init", value_parser = names::hex_256)]
    package_sha256: Option<Digest>,
}

#[derive(Serialize)]
struct Listed {
    token_id: String,
    uses_left: u32,
    expires_at: Micros,
    labels: Labels,
    replace: Option<String>,
    created_by: String,
}

impl From<Token> for Listed {
    fn from(Token { token_id, uses_left, expires_at_us, labels, replace, created_by }: Token) -> Self {
        let replace = Some(replace).filter(|name| !name.is_empty());
        Self { token_id, uses_left, expires_at: Micros(expires_at_us), labels, replace, created_by }
    }
}

impl Row for Listed {
    const HEADER: &[&str] = &["ID", "USES LEFT", "EXPIRES", "CREATED BY", "REPLACES", "LABELS"];

    fn cells(&self) -> Vec<String> {
        let Self { token_id, uses_left, expires_at, labels, replace, created_by } = self;
        let replace = replace.clone().unwrap_or_else(|| "-".into());
        vec![
            token_id.clone(),
            uses_left.to_string(),
            expires_at.to_string(),
            created_by.clone(),
            replace,
            output::labels(labels),
        ]
    }
}

/// What a new node must be told.
#[derive(Serialize)]
pub struct Invitation {
    controller: Address,
    ca_sha256: String,
    token: String,
    task_signing_pubkeys: String,
    #[serde(skip)]
    node_name: Option<String>,
}

impl Invitation {
    /// Flag names with their values.
    pub fn settings(&self) -> Vec<(&'static str, String)> {
        let always = [
            ("controller", self.controller.to_string()),
            ("ca-sha256", self.ca_sha256.clone()),
            ("enrollment-token", self.token.clone()),
            ("task-signing-pubkeys", self.task_signing_pubkeys.clone()),
        ];
        always.into_iter().chain(self.node_name.clone().map(|name| ("node-name", name))).collect()
    }

    fn command(&self) -> String {
        let flags =
            self.settings().into_iter().map(|(flag, value)| format!(" --{flag} {}", shell_word(&value)));
        "gpuaas-node-agent enroll".to_owned() + &flags.collect::<String>()
    }
}

pub fn shell_word(text: &str) -> String {
    let plain =
        !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.,:/=@+".contains(c));
    if plain { text.into() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

#[derive(Serialize)]
struct Created {
    #[serde(flatten)]
    listed: Listed,
    #[serde(flatten)]
    invitation: Invitation,
    command: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    cloud_init: Option<String>,
}

pub async fn run(command: Command, session: &Session) -> Result<()> {
    match command {
        Command::Create(options) => create(*options, session).await?,
        Command::List => {
            let reply = session
                .connect()
                .await?
                .call(async |api| api.list_tokens(ListTokensRequest {}).await)
                .await?;
            session.output.list(&reply.tokens.into_iter().map(Listed::from).collect::<Vec<_>>());
        }
        Command::Revoke { token_id } => {
            let request = RevokeTokenRequest { token_id: token_id.trim().to_lowercase() };
            let token = Listed::from(
                session.connect().await?.call(async |api| api.revoke_token(request).await).await?,
            );
            session.output.one(&token, || format!("Revoked token {}.", token.token_id));
        }
    }
    Ok(())
}

async fn create(options: Create, session: &Session) -> Result<()> {
    let profile = session.profile()?;
    let keys = match options.trust {
        Some(keyring) => keyring.keys().to_vec(),
        None => vec![session.key_file()?.public()?],
    };
    let request = CreateTokenRequest {
        uses: options.uses,
        ttl_seconds: whole_seconds(options.ttl),
        labels: params::labels(&options.label)?,
        replace: options.replace.clone().unwrap_or_default(),
    };
    let package = match (options.package_url, options.package_sha256) {
        (Some(Url(url)), Some(sha256)) => Some((url, sha256)),
        (Some(Url(url)), None) => Some((url.clone(), cloud_init::hash(&url).await?)),
        (None, _) => None,
    };
    let client = crate::client::Client::connect(profile).await?;
    let reply = client.call(async |api| api.create_token(request).await).await?;
    let invitation = Invitation {
        controller: options.controller.unwrap_or(client.controller),
        ca_sha256: hex::encode(client.ca_sha256),
        token: reply.secret,
        task_signing_pubkeys: keys.iter().map(ToString::to_string).collect::<Vec<_>>().join(","),
        node_name: options.replace,
    };
    let created = Created {
        listed: reply.token.unwrap_or_default().into(),
        command: invitation.command(),
        cloud_init: package.map(|(url, sha256)| cloud_init::user_data(&invitation, &url, sha256)),
        invitation,
    };
    if session.output == Format::Text {
        let Listed { token_id, uses_left, expires_at, .. } = &created.listed;
        let next = if options.cloud_init { "Give them this user data:" } else { "On the node, run as root:" };
        eprintln!(
            "Token {token_id} is good for {} until {expires_at}. {next}",
            count(*uses_left as usize, "node")
        );
    }
    session.output.one(&created, || created.cloud_init.as_ref().unwrap_or(&created.command).clone());
    Ok(())
}
