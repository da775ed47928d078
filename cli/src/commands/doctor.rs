//! `spanmq doctor`.

use serde_json::{Value, json};
use spanmq_api::v1::{DiagnoseRequest, Finding};
use spanmq_client::{Client, Error, internal::ask};

use crate::{admin, connect::Connection, failure::Failure};

#[derive(clap::Args)]
pub struct Args {
    /// Look only at this destination or pattern, and more closely
    #[arg(value_name = "DEST")]
    destination: Option<String>,
    #[command(flatten)]
    connection: Connection,
}

pub async fn json(client: &Client, destination: &str) -> Result<Value, Error> {
    let request = || DiagnoseRequest { destination: destination.into() };
    let found = ask(client, async |mut admin| admin.diagnose(request()).await).await?;
    let json = json!({"findings": found.findings.iter().map(finding_json).collect::<Value>()});
    Ok(admin::partial(json, Vec::new(), found.omitted))
}

pub async fn run(Args { destination, connection }: Args) -> Result<(), Failure> {
    let filter = admin::filter(destination.as_deref())?;
    let found = json(&admin::connect(&connection).await?, &filter).await?;
    admin::print(connection.output, &found, |out| {
        let findings = admin::items(&found["findings"]);
        for finding in findings {
            let [problem, fix] = ["problem", "fix"].map(|key| admin::text(&finding[key]));
            out.line(format!("{problem}.").as_bytes());
            out.line(format!("  fix: {fix}.").as_bytes());
        }
        if findings.is_empty() {
            let what = if filter.is_empty() { "the network" } else { &filter };
            out.line(format!("nothing is wrong with {what}.").as_bytes());
            out.line(b"  `spanmq stats` shows whether anything is published, and `spanmq trace ID` where it went.");
        }
    })
    .await
}

pub fn finding_json(finding: &Finding) -> Value {
    json!({
        "cause": finding.cause().as_str_name().trim_start_matches("CAUSE_"),
        "broker": admin::or_null(&finding.broker),
        "site": admin::or_null(&finding.site),
        "destination": admin::or_null(&finding.destination),
        "pod": admin::or_null(&finding.pod),
        "node": admin::or_null(&finding.node),
        "problem": finding.problem,
        "fix": finding.fix,
    })
}
