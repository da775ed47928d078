//! Shows that the checker catches brokers that break a promise. They are in `broker/state/src/planted.rs`.

use std::time::Duration;

use anyhow::Result;
use spanmq_model::Kind;

use crate::{
    faults::Fault,
    round::{Round, Setting},
    workloads::mix::Mix,
};

/// Each with the fault that brings it out, if it needs one, and what it must be caught as.
const PLANTED: [(&str, Option<Fault>, Kind); 11] = [
    ("confirm-before-sync", Some(Fault::CutLeader), Kind::Lost),
    ("no-resend-records", Some(Fault::KillUnheard), Kind::StoredTwice),
    ("forgotten-pull", Some(Fault::KillLeader), Kind::Stalled),
    ("no-key-window", None, Kind::KeyPassed),
    ("charge-all", None, Kind::Overcharged),
    ("no-delay", None, Kind::Early),
    ("no-selector", None, Kind::Unselected),
    ("no-exclusive", None, Kind::TwoActive),
    ("lost-expired", None, Kind::Vanished),
    ("lost-dead-letter", None, Kind::Vanished),
    ("lost-redrive", None, Kind::Vanished),
];
const ROUND: Duration = Duration::from_secs(15);
/// Each needs a message to be in the wrong place at the wrong time.
const ROUNDS: u64 = 4;

pub fn names() -> [&'static str; PLANTED.len()] {
    PLANTED.map(|(name, ..)| name)
}

/// No names means all.
pub async fn run(mut setting: Setting, seed: u64, names: &[String]) -> Result<()> {
    let is_chosen = |name: &str| names.is_empty() || names.iter().any(|it| it == name);
    let chosen = Vec::from_iter(PLANTED.into_iter().filter(|(name, ..)| is_chosen(name)));
    for &(name, fault, kind) in &chosen {
        println!("planted: {name}");
        setting.program.planted_fault = Some(name);
        // The rest show in the jobs alone, in one episode of a fault that clients do not feel.
        let (fault, duration, replicas, mix) = match fault {
            Some(fault) => (fault, ROUND, None, Mix::All),
            None => (Fault::OperatorAway, Duration::ZERO, Some(1), Mix::Jobs),
        };
        setting.mix = mix;
        for number in 1..=ROUNDS {
            let round =
                Round::chaos(&setting, seed.wrapping_add(number - 1), duration, &[fault], replicas)
                    .await?;
            let verdict = round.verdict();
            // All that it did not read would pass for lost, and its clients would resend to the next.
            if !round.has_ended() {
                return round.condemn(&format!("the round of {name} broke off:\n{verdict}"));
            }
            if verdict.has(kind) {
                println!("caught: {name}\n{verdict}");
                break;
            } else if number == ROUNDS {
                let hint = "is this a build with the feature planted-faults?";
                return round
                    .condemn(&format!("{name} was not caught as \"{kind}\": {hint}\n{verdict}"));
            }
        }
    }
    println!("all {} planted faults were caught", chosen.len());
    Ok(())
}
