//! `spanmq queue remove`, `move` and `release`.

use clap::builder::NonEmptyStringValueParser;
use serde_json::{Value, json};
use spanmq_api::{Destination, Kind, checks::parse_selector};
use spanmq_client::{Affected, Choice, Client, Kept};

use super::target::{Target, messages};
use crate::{
    admin,
    failure::Failure,
    output::{Format, Stdout, progress::with_spinner},
};

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
struct Chosen {
    /// The message with this ID, or with this JMSMessageID
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    id: Option<String>,
    /// The messages whose headers match; TRUE chooses all
    #[arg(long, value_name = "EXPR")]
    selector: Option<String>,
}

#[derive(clap::Args)]
pub struct Remove {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    chosen: Chosen,
}

#[derive(clap::Args)]
pub struct Move {
    #[command(flatten)]
    from: Remove,
    /// The queue to put them in
    #[arg(long, value_name = "DEST")]
    to: String,
}

#[derive(clap::Args)]
pub struct Release {
    #[command(flatten)]
    pub target: Target,
    /// Only the message with this ID, or with this JMSMessageID
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    id: Option<String>,
}

impl Remove {
    pub fn check(&self) -> Result<(), Failure> {
        self.target.check()?;
        match self.choice() {
            // As when a shell's variable is not set.
            Choice::Selector(text) if parse_selector(text)?.is_none() => {
                Err(Failure::usage("--selector is empty; to choose all messages, give TRUE"))
            }
            _ => Ok(()),
        }
    }

    fn choice(&self) -> Choice<'_> {
        let Chosen { id, selector } = &self.chosen;
        id.as_deref().map_or(Choice::Selector(selector.as_deref().unwrap_or_default()), Choice::Id)
    }

    pub async fn run(self, client: &Client, format: Format) -> Result<(), Failure> {
        let queue = self.target.queue(client);
        let done = with_spinner("removing", queue.remove(self.choice())).await?;
        report("removed", &done, &self.target.name(), format).await
    }
}

impl Move {
    pub fn check(&self) -> Result<(), Failure> {
        self.from.check()?;
        match self.to.parse::<Destination>()?.kind() {
            Kind::Topic => {
                Err(Failure::usage("--to takes a queue, since a topic may keep nothing"))
            }
            Kind::Queue if self.to == self.from.target.destination => {
                Err(Failure::usage(format!("the messages are in {} already", self.to)))
            }
            Kind::Queue => Ok(()),
        }
    }

    pub async fn run(self, client: &Client, format: Format) -> Result<(), Failure> {
        let (Self { from, to }, queue) = (&self, self.from.target.queue(client));
        let done = with_spinner("moving", queue.move_to(to, from.choice())).await?;
        report("moved", &done, &format!("{} to {to}", from.target.name()), format).await
    }
}

impl Release {
    pub async fn run(self, client: &Client, format: Format) -> Result<(), Failure> {
        let queue = self.target.queue(client);
        let done = with_spinner("releasing", queue.release(self.id.as_deref())).await?;
        report("released", &done, &self.target.name(), format).await
    }
}

/// `{VERB: count}`, and those that stay if there are any.
pub fn outcome_json(verb: &str, count: u64, kept: &[Kept]) -> Value {
    let one = |Kept { count, cause, .. }: &Kept| json!({"count": count, "reason": cause.reason().as_str(), "message": cause.message()});
    let mut json = json!({verb: count});
    if !kept.is_empty() {
        json["kept"] = kept.iter().map(one).collect();
    }
    json
}

pub fn print_kept(out: &mut Stdout, kept: &[Kept]) {
    for Kept { count, cause, .. } in kept {
        let reason = cause.reason().as_str();
        out.line(format!("kept {}: {cause} ({reason})", messages(*count)).as_bytes());
    }
}

/// Fails if any message that was chosen stays.
pub fn check_none_kept(kept: &[Kept], verb: &str) -> Result<(), Failure> {
    match kept.iter().map(|kept| kept.count).sum() {
        0 => Ok(()),
        kept => Err(Failure::failed(format!("{} could not be {verb}", messages(kept)))),
    }
}

async fn report(verb: &str, done: &Affected, from: &str, format: Format) -> Result<(), Failure> {
    admin::print(format, &outcome_json(verb, done.count, &done.kept), |out| {
        out.line(format!("{verb} {} from {from}", messages(done.count)).as_bytes());
        print_kept(out, &done.kept);
    })
    .await?;
    check_none_kept(&done.kept, verb)
}
