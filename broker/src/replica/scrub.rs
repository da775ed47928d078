//! Reads a follower's store through, slowly, so that damage is repaired before it has to lead.

use std::{convert::Infallible, io, time::Duration};

use spanmq_api::internal::v1::{Addressee, ReadPartRequest, StorePart};
use spanmq_store::{Position, View};
use tokio::time::{sleep, timeout};

use super::{
    group::Group,
    protocol::{MAX_MESSAGE_BYTES, PART_WITHIN, PROTOCOL},
};

const BYTES_PER_SECOND: f64 = (4 << 20) as f64;
/// After a pass it rests this many times as long as it read, within the two bounds.
const REST_FACTOR: u32 = 20;
const MIN_REST: Duration = Duration::from_secs(10);
const MAX_REST: Duration = Duration::from_hours(24);

pub async fn scrub(group: &Group) -> Infallible {
    let mut rest = MIN_REST;
    loop {
        sleep(rest).await;
        // It fails only when the journal has closed, which ends this too.
        let reading = pass(group).await.unwrap_or_default();
        rest = match group.scrub_report.borrow().damage.is_empty() {
            true => (reading * REST_FACTOR).clamp(MIN_REST, MAX_REST),
            false => MIN_REST,
        };
    }
}

/// Checks all that had committed when it began. Gives the time that it spent on reading.
async fn pass(group: &Group) -> io::Result<Duration> {
    for damage in group.journal.ask(|log| log.scrub_own_files()).await? {
        note_repair(group, &damage.to_string());
    }
    let end = group.standby.inspect(View::end).await?;
    let (mut from, mut reading, mut unrepaired) = (Position::default(), Duration::ZERO, None);
    // A leader's disk and cache are its clients', unless it knows of damage.
    while from < end
        && (group.leadership().is_none() || !group.scrub_report.borrow().damage.is_empty())
    {
        let check = move |view: &View| {
            let part = view.part_from(from)?;
            Some((part, view.read_part(part).map(|bytes| bytes.len())))
        };
        let Some((part, checked)) = group.standby.inspect(check).await? else { break };
        let bytes = match checked {
            Ok(bytes) => Some(bytes),
            Err(error) if error.is_damage() => {
                let (damage, repaired) = (error.to_string(), repair(group, part).await?);
                match repaired {
                    Some(_) => note_repair(group, &damage),
                    None if unrepaired.is_none() => {
                        report(group, &damage);
                        unrepaired = Some(damage);
                    }
                    None => {}
                }
                repaired
            }
            Err(error) => {
                tracing::warn!("a file is not scrubbed: {error}");
                None
            }
        };
        from = Position::past(part, bytes);
        let pause = Duration::from_secs_f64(bytes.unwrap_or(0) as f64 / BYTES_PER_SECOND);
        reading += pause;
        sleep(pause).await;
    }
    group
        .scrub_report
        .send_modify(|scrub_report| scrub_report.damage = unrepaired.unwrap_or_default());
    Ok(reading)
}

fn note_repair(group: &Group, damage: &str) {
    tracing::warn!("{damage}; this replica has repaired it");
    group.scrub_report.send_modify(|scrub_report| scrub_report.repairs += 1);
}

fn report(group: &Group, damage: &str) {
    if group.scrub_report.borrow().damage != damage {
        tracing::error!("{damage}; no other replica has given a sound copy, so it will ask again");
        group.scrub_report.send_modify(|scrub_report| scrub_report.damage = damage.into());
    }
}

/// Asks each other member in turn for the start of a part. Gives how many bytes it has replaced.
async fn repair(group: &Group, part: StorePart) -> io::Result<Option<usize>> {
    let answers = group.probed.borrow().answers.clone();
    for (replica, other) in answers.into_iter().filter(|(_, other)| other.group == group.id) {
        let Some(client) = group.peers.open_to(replica) else { continue };
        let mut client = client.max_decoding_message_size(MAX_MESSAGE_BYTES);
        let to =
            Addressee { protocol: PROTOCOL, group: group.id, member: other.member, incarnation: 0 };
        let request = ReadPartRequest { to: Some(to), part: Some(part) };
        if let Ok(Ok(answer)) = timeout(PART_WITHIN, client.read_part(request)).await {
            let bytes = answer.into_inner().bytes;
            let length = bytes.len();
            if group.journal.ask(move |log| log.repair(part, &bytes)).await? {
                return Ok(Some(length));
            }
        }
    }
    Ok(None)
}
