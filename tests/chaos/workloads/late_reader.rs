//! Readers that join late, again and again. Each must get every confirmed message of its retained
//! topics, once and in order, and no gap.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use fastrand::Rng;
use spanmq_client::{self as client, Consumer, Reason, Start, Subscription};
use spanmq_model::{Event, Id, Options, Outcome};
use tokio::time::{sleep, timeout};

use super::{Output, Part, Role, actor::Actor, body};

/// The topics, which have two homes, and the pattern of their rule.
const TOPICS: [&str; 2] = ["topic:b.log", "topic:c.log"];
pub const RETAINED: &str = "topic:*.log";
/// How long the last reader has for the rest, once the producers have stopped.
const CATCH_UP: Duration = Duration::from_secs(40);

/// For each producer and topic, the numbers in their order.
type Numbers = BTreeMap<(String, String), Vec<u64>>;

pub fn parts() -> Vec<Part> {
    let output = Output {
        destinations: &TOPICS,
        transient: false,
        pause_ms: 80..=200,
        eases_by: 2,
        burst: 1..=3,
        large_share: 0.0,
        options: |_| Options::default(),
    };
    let part = |name, brokers, role| Part { name, brokers, timeout_s: 20, role };
    vec![
        part("logger", "bdc", Role::Producer(output.clone())),
        part("edge-logger", "a", Role::Producer(output)),
        part("late-reader", "edcb", Role::LateReader(2_000..8_000)),
        part("steady-reader", "bca", Role::LateReader(u64::MAX - 1..u64::MAX)),
    ]
}

fn confirmed(actor: &Actor) -> Numbers {
    let (mut topics, mut all) = (BTreeMap::new(), Numbers::new());
    for record in actor.history.records().iter() {
        match &record.event {
            Event::Sent { id, destination, .. } if TOPICS.contains(&&**destination) => {
                topics.insert(id.clone(), destination.clone());
            }
            Event::Published { id, outcome: Outcome::Confirmed } if topics.contains_key(id) => {
                all.entry((id.0.clone(), topics[id].clone())).or_default().push(id.1);
            }
            _ => {}
        }
    }
    all
}

async fn read_one(reader: &mut Consumer, read: &mut Numbers) -> Result<()> {
    let client::Event::Message(message) = reader.receive().await? else { bail!("it got a gap") };
    let Id(producer, number) = body::read(message.body()).context("a message is garbled")?;
    let numbers = read.entry((producer, message.destination().into())).or_default();
    ensure!(numbers.last() < Some(&number), "it got {number} after {:?}", numbers.last());
    numbers.push(number);
    Ok(())
}

/// A confirmed message that has not been read, and whether a later one has been.
fn first_missing<'a>(
    confirmed: &'a Numbers,
    read: &'a Numbers,
) -> impl Iterator<Item = (String, bool)> {
    confirmed.iter().filter_map(|(key, numbers)| {
        let got = read.get(key).map_or(&[][..], |it| it);
        let number = numbers.iter().filter(|it| got.binary_search(it).is_err()).min()?;
        Some((format!("message {number} of {} on {}", key.0, key.1), got.last() > Some(number)))
    })
}

/// Each reader stays for a time within `stay_ms`.
pub async fn read(actor: Actor, stay_ms: std::ops::Range<u64>, mut rng: Rng) -> Result<()> {
    loop {
        let subscription = Subscription::new(RETAINED).start(Start::Beginning);
        let mut reader = match actor.call("subscribe", actor.client.subscribe(subscription)).await {
            Err(error) if error.reason() == Reason::TimedOut => continue,
            opened => opened.context("cannot subscribe")?,
        };
        let stay = Duration::from_millis(rng.u64(stay_ms.clone()));
        let (mut leaving, mut read) =
            (std::pin::pin!(actor.stop.run_until_cancelled(sleep(stay))), Numbers::new());
        loop {
            tokio::select! {
                _ = &mut leaving => break,
                taken = read_one(&mut reader, &mut read) => taken?,
            }
        }
        let (is_last, confirmed) = (actor.stop.is_cancelled(), confirmed(&actor));
        let catch_up = async {
            while is_last && first_missing(&confirmed, &read).any(|(_, is_hole)| !is_hole) {
                read_one(&mut reader, &mut read).await?;
            }
            anyhow::Ok(())
        };
        timeout(CATCH_UP, catch_up).await.unwrap_or(Ok(()))?;
        if let Some((missing, _)) =
            first_missing(&confirmed, &read).find(|(_, is_hole)| *is_hole || is_last)
        {
            bail!("it missed {missing}");
        }
        if is_last {
            ensure!(!read.is_empty(), "nothing was retained");
            return Ok(());
        }
    }
}
