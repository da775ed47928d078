//! The arguments that name a queue or a durable subscription.

use std::num::NonZeroU64;

use clap::builder::NonEmptyStringValueParser;
use spanmq_api::{Kind, Pattern, Selector, counted};
use spanmq_client::{Client, Queue};

use crate::{failure::Failure, flags::set};

#[derive(clap::Args)]
pub struct Target {
    /// A queue, or the topic pattern of a durable subscription
    #[arg(value_name = "DEST")]
    pub destination: String,
    /// The name of the durable subscription
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    pub durable: Option<String>,
}

#[derive(clap::Args)]
pub struct Selection {
    #[command(flatten)]
    pub target: Target,
    /// Only messages whose headers match
    #[arg(long, value_name = "EXPR", default_value = "", hide_default_value = true)]
    pub selector: String,
    /// No more than this many [default: all]
    #[arg(long, value_name = "N")]
    pub count: Option<NonZeroU64>,
}

pub fn messages(count: u64) -> String {
    counted(count, "message")
}

impl Target {
    pub fn check(&self) -> Result<(), Failure> {
        match (self.destination.parse::<Pattern>()?.kind(), &self.durable) {
            (Kind::Topic, None) => Err(Failure::usage(
                "a topic keeps messages only for durable subscriptions; name one with --durable",
            )),
            (Kind::Queue, Some(_)) => Err(Failure::usage("--durable is for topics")),
            _ => Ok(()),
        }
    }

    pub fn queue(&self, client: &Client) -> Queue {
        set(client.queue(&self.destination), self.durable.as_ref(), Queue::durable)
    }

    pub fn name(&self) -> String {
        match &self.durable {
            Some(name) => format!("durable subscription {name:?} to {}", self.destination),
            None => self.destination.clone(),
        }
    }
}

impl Selection {
    pub fn check(&self) -> Result<(), Failure> {
        self.target.check()?;
        self.selector.parse::<Selector>()?;
        Ok(())
    }
}
