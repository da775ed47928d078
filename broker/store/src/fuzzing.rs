//! Makes a store out of a fuzzer's input, with valid checksums, and reads it back.

use std::sync::Arc;

use prost::Message;
use spanmq_api::internal::v1::{SegmentFile, StoreIndex};

use crate::{
    error::StoreError,
    fake::FakeDisk,
    format::{self, FORMAT, Framing, INDEX, SEAL, SYNCED},
    log::FileLog,
    open::Replayed,
    write,
};

const STORE_ID: u64 = 7;
const SEGMENT: u64 = 2;
/// Parts the input into pieces. The first byte of each says what the rest is: `R` a record, `S` a
/// seal, `Y` a sync's mark, `C` the checkpoint, `I` the index, and any other a torn write.
const SEPARATOR: u8 = 0xfe;

/// Checks that `apply` is given just what was sealed, and that damage is told from a torn tail.
pub fn replay_arbitrary(input: &[u8], mut apply: impl FnMut(Replayed) -> Result<(), String>) {
    let (framing, mut segment) = (Framing::new(STORE_ID, SEGMENT), format::file_header(FORMAT));
    let (mut checkpoint, mut index, mut records) = (None, None, Vec::new());
    let (mut sealed, mut is_torn, mut is_damaged) = (0, false, false);
    for piece in input.split(|byte| *byte == SEPARATOR) {
        let mut frame = |tag, record| {
            segment.extend(framing.header(segment.len() as u64, tag, record));
            segment.extend(record);
        };
        match piece {
            [] | [b'R'] => {}
            [b'C', rest @ ..] => checkpoint = Some(rest),
            [b'I', rest @ ..] => index = Some(rest),
            [b'R', record @ ..] => {
                frame((record.len() as u32).to_le_bytes(), record);
                records.extend((!is_torn).then_some(record));
            }
            [kind @ (b'S' | b'Y'), ..] => {
                frame(if *kind == b'S' { SEAL } else { SYNCED }, &[]);
                sealed = records.len().min(if is_torn { sealed } else { usize::MAX });
                is_damaged |= is_torn && *kind == b'Y';
            }
            torn => {
                // A fuzzer that sees comparisons can find a checksum, so this cannot be a frame.
                segment.extend([&[0xff; 4], torn].concat());
                is_torn = true;
            }
        }
    }
    let usual_index = StoreIndex {
        store_id: STORE_ID,
        generation: 1,
        segments: vec![SegmentFile { number: SEGMENT, bytes: 0 }],
        checkpoint: checkpoint.map_or(0, |_| SEGMENT),
    };
    let disk = FakeDisk::new(1 << 30);
    for (name, contents) in [
        (INDEX.into(), format::whole_file(index.unwrap_or(&usual_index.encode_to_vec()))),
        (format::checkpoint_name(SEGMENT), format::whole_file(checkpoint.unwrap_or_default())),
        (format::segment_name(SEGMENT - 1), format::file_header(FORMAT)),
        (format::segment_name(SEGMENT), segment),
    ] {
        assert!(write::new_file(&disk, &name, &contents).is_ok());
    }

    let (mut given, mut was_refused) = (Vec::new(), false);
    let outcome = FileLog::open(Arc::new(disk), STORE_ID).and_then(|log| {
        log.replay(|replayed| {
            let (Replayed::Checkpoint(bytes) | Replayed::Record(_, bytes)) = &replayed;
            given.push(bytes.clone());
            apply(replayed).inspect_err(|_| was_refused = true)
        })
    });
    assert!(outcome.as_ref().err().is_none_or(StoreError::is_damage), "{outcome:?}");
    if index.is_none() {
        let expected: Vec<_> = checkpoint.iter().chain(&records[..sealed]).copied().collect();
        assert_eq!(outcome.is_err(), is_damaged || was_refused, "{outcome:?}");
        assert_eq!(given, expected[..if outcome.is_ok() { expected.len() } else { given.len() }]);
    }
}
