//! What must hold for any frame that a client could send.

use bytes::Bytes;
use spanmq_api::{
    message_id,
    v1::{Delivery, Message},
};
use spanmq_front::jms::names;

use super::{
    codec::{Command, Frame, FromBroker, Greeting, JmsMessage},
    convert::{Intake, inflate, read_collection, to_jms},
};

const MAX_BODY_BYTES: usize = 1 << 16;

/// Nothing panics, and a message that is dispatched and sent again is the same message.
pub fn check_frame(input: &[u8]) {
    let _ = Greeting::read(Bytes::copy_from_slice(input));
    let _ = FromBroker::read(Bytes::copy_from_slice(input));
    match Frame::read(Bytes::copy_from_slice(input)).map(|frame| frame.command) {
        Ok(Command::AddConsumer(info)) => drop(names::patterns(&info.destination)),
        Ok(Command::Send(message)) => {
            for first in taken(*message) {
                let metadata = first.options.as_ref().and_then(|it| it.metadata.as_ref());
                metadata.inspect(|it| drop(read_collection(&it.content_type, &first.body)));
                let again = taken(sent_again(first.clone()));
                let essence =
                    |it: &Message| (it.destination.clone(), it.body.clone(), it.headers.len());
                assert_eq!(Vec::from_iter(again.iter().map(essence)), [essence(&first)]);
            }
        }
        _ => {}
    }
}

fn taken(mut message: JmsMessage) -> Vec<Message> {
    let intake = Intake { now_ms: 0, max_body_bytes: MAX_BODY_BYTES, may_resend: false };
    let inflated = inflate(&mut message, MAX_BODY_BYTES).ok();
    inflated.and_then(|()| intake.messages(message).ok()).unwrap_or_default()
}

fn sent_again(Message { destination, body, headers, transient, options }: Message) -> JmsMessage {
    let delivery = Delivery {
        id: message_id(1, 1),
        destination,
        body,
        headers,
        transient,
        options,
        ..Default::default()
    };
    match Frame::read(encoded(
        &to_jms(delivery, |_, _| None).expect("what was taken can be dispatched"),
    )) {
        Ok(Frame { command: Command::Send(message), .. }) => *message,
        other => panic!("a dispatched message is read as {other:?}"),
    }
}

/// As a frame of its own.
fn encoded(message: &JmsMessage) -> Bytes {
    let mut nested = Vec::new();
    message.write(&mut nested, |to| to.push(0));
    Bytes::from(nested).slice(1..)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The seeds are frames that ActiveMQ's client has sent.
    #[test]
    fn real_frames_and_their_mutations_pass() {
        let (folder, mut random) = (
            concat!(env!("CARGO_MANIFEST_DIR"), "/../../../fuzz/seeds/openwire"),
            fastrand::Rng::with_seed(1),
        );
        let seeds = Vec::from_iter(
            std::fs::read_dir(folder).unwrap().map(|it| std::fs::read(it.unwrap().path()).unwrap()),
        );
        assert!(seeds.len() > 10);
        for seed in seeds {
            let whole = Bytes::from(seed.clone());
            assert!(Frame::read(whole.clone()).is_ok() || Greeting::read(whole).is_ok());
            for _ in 0..1_000 {
                let mut mutated = seed.clone();
                mutated[random.usize(..seed.len())] =
                    random.choice([0, 1, b'%', b'.', 0xff, 0x7f]).unwrap();
                mutated.truncate(random.usize(..8 * seed.len()));
                check_frame(&mutated);
            }
        }
    }
}
