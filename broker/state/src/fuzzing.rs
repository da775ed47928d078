//! What must hold for any log whose checksums are right. The target `log` in `fuzz/` runs this.

use std::collections::BTreeSet;

use spanmq_api::internal::v1::Checkpoint;
use spanmq_store::replay_arbitrary;

use crate::{
    offsets::span_from,
    state::{Replay, State},
};

/// A replay either finds damage, or gives a state that starts and that survives a checkpoint.
pub fn check_log(input: &[u8]) {
    let (mut replay, mut makes_sense) = (Replay::default(), true);
    replay_arbitrary(input, |replayed| replay.apply(replayed).inspect_err(|_| makes_sense = false));
    if !makes_sense {
        return;
    }
    let Replay(mut state) = replay;
    let (saved, _) = state.finish_draft();
    let mut restored = State::restore(saved.clone().into()).expect("a home reads its checkpoint");
    assert_eq!(meaning(restored.finish_draft().0), meaning(saved));
    assert_eq!(restored.streams.live_bytes(), state.streams.live_bytes());

    assert!(!state.queues.contains_key(&state.unused_queue_number()));
    for queue in state.queues.values_mut() {
        queue.start(1_000, 1_000);
        assert!(queue.backlog.delayed().end() <= queue.backlog.live.end());
    }
}

/// Takes apart what a checkpoint may group in more than one way.
fn meaning(saved: Vec<u8>) -> impl PartialEq + std::fmt::Debug {
    let mut saved: Checkpoint = prost::Message::decode(&saved[..]).expect("it has been restored");
    let mut rests = BTreeSet::new();
    for (index, queue) in saved.queues.iter_mut().enumerate() {
        for rest in queue.resting.drain(..) {
            rests.extend(span_from(rest.span).map(|offset| (index, offset, rest.due_ms)));
        }
    }
    let tables = [&mut saved.idempotency_keys, &mut saved.commits].map(|table| {
        let mut entries = BTreeSet::new();
        for group in table.drain(..) {
            let outcome = (group.until_ms, group.reason, group.message);
            entries.extend(group.hashes.chunks(16).map(|hash| (hash.to_vec(), outcome.clone())));
        }
        entries
    });
    (saved, rests, tables)
}

#[cfg(test)]
mod tests {
    use std::{fs, path::Path};

    use super::*;

    /// Those named `nonsense-*` must be refused, and the others taken.
    #[test]
    fn the_seeds_of_the_fuzzer_pass() {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fuzz/seeds/log");
        for seed in fs::read_dir(folder).unwrap().map(Result::unwrap) {
            let (name, input) = (seed.file_name(), fs::read(seed.path()).unwrap());
            check_log(&input);
            let (mut replay, mut why) = (Replay::default(), None);
            replay_arbitrary(&input, |it| {
                replay.apply(it).inspect_err(|it| why = Some(it.clone()))
            });
            let is_nonsense = name.to_string_lossy().starts_with("nonsense-");
            assert_eq!(why.is_some(), is_nonsense, "{name:?}: {why:?}");
        }
    }
}
