//! Shows that the checker catches brokers that break a promise. They are in `broker/src/planted.rs`.

use std::time::Duration;

use anyhow::Result;

use crate::{
    check::Kind,
    faults::Fault,
    round::{Round, Setting},
};

/// Each with the faults that bring it out, and what it must be caught as.
const PLANTED: [(&str, &[Fault], Kind); 3] = [
    ("confirm-before-sync", &[Fault::CutLeader], Kind::Lost),
    ("no-resend-records", &[Fault::KillUnheard], Kind::StoredTwice),
    ("forgotten-pull", &[Fault::KillLeader], Kind::Stalled),
];
const ROUND: Duration = Duration::from_secs(15);
/// Each needs a message to be in the wrong place at the wrong time.
const ROUNDS: u64 = 4;

pub async fn run(mut setting: Setting, seed: u64) -> Result<()> {
    for (name, faults, kind) in PLANTED {
        println!("planted: {name}");
        setting.program.planted_fault = Some(name);
        for number in 1..=ROUNDS {
            let round =
                Round::chaos(&setting, seed.wrapping_add(number - 1), ROUND, faults, None).await?;
            let verdict = round.verdict();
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
    println!("all {} planted faults were caught", PLANTED.len());
    Ok(())
}
