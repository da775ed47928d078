//! What must hold for any bytes that a client could send, and for any output.

use super::{
    decoder::{Decoder, End},
    encoder::{Encoder, Framing},
    handshake::answer,
    opcode::{FINAL, MAX_SHORT_BYTES, TEXT},
};

/// Nothing panics. Frames carry the same however they are cut, and output arrives as it was.
pub fn check_bytes(input: &[u8]) {
    if let Err(refusal) = answer(input, &|_| false) {
        assert_eq!(refusal.response().matches("\r\n\r\n").count(), 1);
    }
    assert_eq!(decoded(input, usize::MAX), decoded(input, 3));
    let by_line = |it: &[u8]| it.iter().position(|it| *it == b'\n').map_or(it.len(), |at| at + 1);
    for framing in [Framing::BINARY, Framing { cut: by_line, prefers_text: true }] {
        let frames = encoded(input, framing, usize::MAX);
        assert_eq!(frames, encoded(input, framing, 7));
        assert_eq!(payloads(&frames), input);
    }
}

/// What frames carry that come so many bytes at a time, their last ping, and their end.
fn decoded(frames: &[u8], step: usize) -> (Vec<u8>, Option<Vec<u8>>, Option<End>) {
    let (mut decoder, mut carried) = (Decoder::default(), Vec::new());
    for part in frames.to_vec().chunks_mut(step) {
        let bytes = decoder.decode(part);
        carried.extend_from_slice(&part[..bytes]);
    }
    (carried, decoder.ping, decoder.end)
}

/// To a socket that takes so many bytes at a time.
fn encoded(mut output: &[u8], framing: Framing, step: usize) -> Vec<u8> {
    let (mut encoder, mut frames) = (Encoder::default(), Vec::new());
    while !output.is_empty() {
        encoder.plan(output, framing);
        let before = frames.len();
        frames.extend(encoder.slices(output).iter().flat_map(|it| it.iter()).take(step));
        output = &output[encoder.advance(frames.len() - before)..];
    }
    assert!(encoder.is_idle());
    frames
}

/// As a client reads them.
fn payloads(mut frames: &[u8]) -> Vec<u8> {
    let mut all = Vec::new();
    while let [first, short, rest @ ..] = frames {
        let (length, rest) = match *short {
            ..=MAX_SHORT_BYTES => (std::slice::from_ref(short), rest),
            126 => rest.split_at(2),
            _ => rest.split_at(8),
        };
        let payload;
        (payload, frames) = rest.split_at(length.iter().fold(0, |sum, it| sum << 8 | *it as usize));
        assert!(*first != FINAL | TEXT || str::from_utf8(payload).is_ok());
        all.extend_from_slice(payload);
    }
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ping_may_come_between_the_parts_of_a_message() {
        let frames =
            b"\x01\x83\x01\x02\x03\x04``\x60\x89\x81\0\0\0\0?\x80\x81\x01\0\0\0e\x88\x80mask\x81";
        assert_eq!(decoded(frames, 1), (b"abcd".into(), Some(b"?".into()), Some(End::Closed)));
        for bad in [&b"\x81\x01a"[..], b"\xc1\x80mask", b"\x80\x80mask", b"\x09\x80mask"] {
            assert!(matches!(decoded(bad, 1).2, Some(End::Fault(_))), "{bad:?}");
        }
    }

    #[test]
    fn each_size_of_length_is_written() {
        [125, 126, 65_535, 65_536].into_iter().for_each(|bytes| check_bytes(&vec![b'a'; bytes]));
    }

    #[test]
    fn the_seeds_and_their_mutations_pass() {
        let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../../fuzz/seeds/websocket");
        let mut random = fastrand::Rng::with_seed(1);
        for file in std::fs::read_dir(folder).unwrap() {
            let seed = std::fs::read(file.unwrap().path()).unwrap();
            for _ in 0..300 {
                let mut mutated = seed.clone();
                mutated[random.usize(..seed.len())] = random.u8(..);
                check_bytes(&mutated);
            }
        }
    }
}
