//! `spanmq invite`.

use std::{
    io::{self, IsTerminal},
    time::{Duration, SystemTime},
};

use serde_json::json;
use spanmq_api::{
    Error, Reason,
    v1::{InviteSiteRequest, InviteSiteResponse},
};
use spanmq_client::internal::ask;
use spanmq_control::{
    manifest::{API_VERSION, KIND},
    sites::Invitation,
};

use crate::{
    connect::{DEFAULT_TIMEOUT, Servers},
    failure::Failure,
    flags,
    output::{Stdout, note},
};

#[derive(clap::Args)]
pub struct Args {
    /// The `site` of some broker in the manifest
    site: String,
    /// Shut out the machine or cluster that is this site now, so that another can join
    #[arg(long)]
    replace: bool,
    /// How long the invitation can be used, up to 30 days
    #[arg(long, value_name = "DURATION", default_value = "24h", value_parser = flags::positive_duration)]
    valid_for: Duration,
    /// text is for `spanmq join`, and yaml for `kubectl apply` in another cluster
    #[arg(short, long, value_enum, default_value_t)]
    output: Form,
    #[command(flatten)]
    servers: Servers,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum Form {
    #[default]
    Text,
    Yaml,
    Json,
}

pub async fn run(Args { site, replace, valid_for, output, servers }: Args) -> Result<(), Failure> {
    let client = servers.client("admin", DEFAULT_TIMEOUT).await?;
    let request =
        InviteSiteRequest { site: site.clone(), replace, valid_for: valid_for.try_into().ok() };
    let InviteSiteResponse { invitation: line, expires, has_joined } =
        ask(&client, async |mut admin| admin.invite_site(request.clone()).await)
            .await
            .map_err(refusal)?;
    let invitation = Invitation::read(line.as_bytes()).map_err(Failure::failed)?;
    let expires = expires.and_then(|it| it.try_into().ok()).unwrap_or(SystemTime::UNIX_EPOCH);
    let expires = humantime::format_rfc3339_seconds(expires).to_string();

    let mut stdout = Stdout::new();
    match output {
        Form::Text => stdout.line(line.as_bytes()),
        Form::Yaml => objects(&invitation).lines().for_each(|it| stdout.line(it.as_bytes())),
        Form::Json => {
            stdout.json(&json!({"site": site, "invitation": line, "expires": expires}))?
        }
    }
    stdout.flush().await?;
    if has_joined {
        note(format_args!(
            "site {site} has joined already, so this invitation will be refused: to put another \
             machine or cluster in its place, run this again with --replace"
        ));
    } else if io::stderr().is_terminal() {
        // Anywhere else it may end up in the invitation's file.
        note(format_args!("it works once, until {expires}; keep it secret until then"));
    }
    Ok(())
}

/// A broker's advice on a refused `Admin` call is to add a rule, and no rule allows this one.
fn refusal(error: Error) -> Error {
    let message = "only the network's own administrator may invite a site: use --network in the first cluster";
    if error.reason() == Reason::PermissionDenied {
        Error::new(error.reason(), message)
    } else {
        error
    }
}

/// The names are DNS labels, which need only quotes to stay text.
fn objects(invitation: &Invitation) -> String {
    let (namespace, name) = invitation.network.split_once('/').unwrap_or_default();
    let line = invitation.to_line();
    format!(
        r#"apiVersion: v1
kind: Namespace
metadata: {{name: "{namespace}"}}
---
apiVersion: v1
kind: Secret
metadata: {{name: "{name}-spanmq-invitation", namespace: "{namespace}"}}
stringData:
  invitation: {line}
---
apiVersion: {API_VERSION}
kind: {KIND}
metadata: {{name: "{name}", namespace: "{namespace}"}}
spec:
  join: {{invitationSecretName: "{name}-spanmq-invitation"}}
"#
    )
}
