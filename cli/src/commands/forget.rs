//! `spanmq forget`.

use std::time::Duration;

use serde_json::json;
use spanmq_api::v1::ForgetBrokerRequest;
use spanmq_client::internal::ask;

use crate::{
    admin,
    connect::Connection,
    failure::Failure,
    output::{note, progress::with_spinner},
};

/// Longer than a broker waits for the operator, so that its own account of a failure arrives.
const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Args {
    /// A broker that came back with an empty or an older store, a dead one that is being removed, or one of a removed site
    broker: String,
    /// Do not ask first
    #[arg(long, short)]
    yes: bool,
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(args: Args) -> Result<(), Failure> {
    let broker = &args.broker;
    if !args.yes {
        let question = format!(
            "What broker {broker} has lost stays lost, and an older copy delivers again what was \
             acknowledged since. Accept that?"
        );
        admin::confirm(question).await?;
    }
    let client = args.connection.client("admin", TIMEOUT).await?;
    let request = || ForgetBrokerRequest { broker: broker.clone() };
    let forget = ask(&client, async |mut admin| admin.forget_broker(request()).await);
    with_spinner("waiting for the operator", forget).await?;
    admin::print(args.connection.output, &json!({"broker": broker}), |_| {
        note(format_args!("the network goes on without what broker {broker} has lost"));
    })
    .await
}
