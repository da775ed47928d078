//! What a load is, as flags, and how it is dealt out.

use std::{
    num::NonZeroU64,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use clap::builder::RangedU64ValueParser;

use crate::run::STAMP_BYTES;

const MOST_SPREAD: u64 = 10_000;

#[derive(clap::Args)]
pub struct Load {
    /// Bytes in each body; 16 or more, for its number and its time
    #[arg(
        long,
        default_value_t = 128,
        value_name = "N",
        value_parser = RangedU64ValueParser::<usize>::new().range(STAMP_BYTES as u64..=64 << 20)
    )]
    pub(crate) size: usize,
    /// How long to publish for
    #[arg(long, default_value = "5s", value_name = "D", value_parser = humantime::parse_duration)]
    pub(crate) duration: Duration,
    /// Messages a second, with latency timed from when each was due [default: flat out]
    #[arg(long, value_name = "N")]
    pub(crate) rate: Option<NonZeroU64>,
    /// Publish on this many connections, up to 10,000
    #[arg(long, default_value_t = 1, value_name = "N", value_parser = spread())]
    pub producers: usize,
    /// Publish to this many destinations, up to 10,000: DEST.0 to DEST.N-1 [default: DEST itself]
    #[arg(long, value_name = "N", value_parser = spread())]
    pub(crate) destinations: Option<usize>,
    #[arg(skip)]
    pub(crate) is_stopped: AtomicBool,
}

fn spread() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=MOST_SPREAD)
}

/// One destination of a load, and the connections that serve it.
#[derive(Debug, PartialEq, Eq)]
pub struct Share {
    pub destination: String,
    /// Each is below [`Load::producers`].
    pub producers: Vec<usize>,
    /// The connection of its consumer at each broker. It is below [`Load::consumers`].
    pub consumer: usize,
}

impl Load {
    /// Ends the publishing early. What was published is still consumed.
    pub fn stop(&self) {
        self.is_stopped.store(true, Relaxed);
    }

    pub fn is_single(&self) -> bool {
        self.producers == 1 && self.destinations.is_none()
    }

    /// How many connections the consumers have at each of their brokers.
    pub fn consumers(&self) -> usize {
        self.producers.min(self.destinations.unwrap_or(1))
    }

    /// Deals out the producers and the destinations, so that none is left idle.
    pub fn shares(&self, name: &str) -> Vec<Share> {
        let share = |at: usize| Share {
            destination: self.destinations.map_or(name.into(), |_| format!("{name}.{at}")),
            producers: (at % self.producers..self.producers)
                .step_by(self.destinations.unwrap_or(1))
                .collect(),
            consumer: at % self.producers,
        };
        (0..self.destinations.unwrap_or(1)).map(share).collect()
    }
}
