//! What must hold for any bytes that a client could send, and for any text that a message could have.

use bytes::Bytes;
use spanmq_api::v1::{Delivery, HeaderValue, Message, Metadata, Options, header_value::Value};
use spanmq_front::session::Size;

use super::{
    client::Client,
    codec::{Command, Frame, Output, RawFrame, Scanner, Version, first_frame_bytes},
    intake::Intake,
    message,
    names::Names,
    subscribing,
};

/// Nothing panics, and frames end at the same places however they are cut. A message that is
/// dispatched and sent again is the same message, and no text gets out of its header.
pub fn check_frames(input: &[u8]) {
    let frames = cut(input, usize::MAX);
    let parts = |frames: &[RawFrame]| {
        Vec::from_iter(frames.iter().map(|it| (it.head.clone(), it.body.clone())))
    };
    assert_eq!(parts(&frames), parts(&cut(input, 3)));
    let names = Names::default();
    for version in Version::ALL {
        frames.iter().for_each(|raw| check_frame(raw, &names, version));
        check_text(&String::from_utf8_lossy(&input[..input.len().min(4_096)]), &names, version);
    }
}

/// The frames up to the first fault, of bytes that come so many at a time.
fn cut(mut input: &[u8], step: usize) -> Vec<RawFrame> {
    let (mut frames, mut scanner, mut come) = (Vec::new(), Scanner::default(), 0);
    loop {
        match scanner.size(&input[..come]) {
            Ok(Size::Exactly(bytes)) if bytes <= come => {
                let Ok(frame) = scanner.split(Bytes::copy_from_slice(&input[..bytes])) else {
                    break;
                };
                frames.extend(Some(frame).filter(|it| !it.head.is_empty()));
                (input, come) = (&input[bytes..], come - bytes);
            }
            Ok(_) if come < input.len() => come = come.saturating_add(step).min(input.len()),
            _ => break,
        }
    }
    frames
}

fn check_frame(raw: &RawFrame, names: &Names, version: Version) {
    let _ = Frame::read_first(&raw.head);
    let Ok(frame) = Frame::read(&raw.head, version) else { return };
    let frame = frame.trimmed_for(version);
    match frame.command {
        Command::Connect => drop(Client::new(0).negotiate(&frame)),
        Command::Subscribe => drop(subscribing::read(&frame, (names, version), ("c", "1".into()))),
        Command::Send => {
            for first in taken(&frame, raw.body.clone(), names) {
                let raw = dispatched(first.clone(), names, Version::V12);
                let again = taken(&Frame::read(&raw.head, Version::V12).unwrap(), raw.body, names);
                let essence = |it: &Message| {
                    let options = it.options.clone().unwrap_or_default();
                    let texts =
                        [&it.destination, &options.reply_to, &options.correlation_id, &options.key];
                    (texts.map(String::clone), it.body.clone())
                };
                assert_eq!(Vec::from_iter(again.iter().map(essence)), [essence(&first)]);
            }
        }
        _ => {}
    }
}

fn taken(frame: &Frame, body: Bytes, names: &Names) -> Vec<Message> {
    let intake = Intake { names, now_ms: 0, max_body_bytes: 1 << 16, id: String::new() };
    intake.messages(frame, body).unwrap_or_default()
}

/// As a SEND frame, which must be the only one.
fn dispatched(message: Message, names: &Names, version: Version) -> RawFrame {
    let Message { destination, body, headers, transient, options } = message;
    let mut output = Output::default();
    output.version = version;
    let mut frame = output.frame("SEND");
    frame.optional("destination", names.show(&destination).as_deref());
    let delivery =
        Delivery { destination, body, headers, transient, options, ..Default::default() };
    message::write(&mut frame, &delivery, names);
    output.heart_beat();
    assert_eq!(first_frame_bytes(&output.bytes), output.bytes.len() - 1);
    let raw = cut(&output.bytes, usize::MAX).remove(0);
    assert_eq!(raw.body, delivery.body);
    raw
}

/// Another protocol has put this text wherever it can.
fn check_text(text: &str, names: &Names, version: Version) {
    let lines_with = |text: &str| {
        let metadata =
            Metadata { is_text: true, r#type: format!("t{text}"), ..Metadata::default() };
        let options = Options { metadata: Some(metadata.into()), ..Options::default() };
        let header = (format!("{text}~"), HeaderValue::from(Value::Text(text.into())));
        let (headers, options) = ([header].into(), Some(options));
        let message = Message { body: "body".into(), headers, options, ..Message::default() };
        let head = dispatched(message, names, version).head;
        assert!(Frame::read(&head, version).is_ok());
        head.split(|it| b"\r\n".contains(it)).count()
    };
    assert_eq!(lines_with(text), lines_with("a"));
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The seeds are what stomp.py has written.
    #[test]
    fn real_frames_and_their_mutations_pass() {
        let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../../fuzz/seeds/stomp");
        let (mut random, mut frames) = (fastrand::Rng::with_seed(1), 0);
        for file in std::fs::read_dir(folder).unwrap() {
            let seed = std::fs::read(file.unwrap().path()).unwrap();
            frames += cut(&seed, 1).len();
            for _ in 0..300 {
                let mut mutated = seed.clone();
                for _ in 0..3 {
                    mutated[random.usize(..seed.len())] =
                        random.choice(*b"\0\n\r:\\/,%. 9\xff").unwrap();
                }
                check_frames(&mutated);
            }
        }
        assert!(frames > 20);
    }
}
