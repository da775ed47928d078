//! What must hold for any frame that a client could send.

use bytes::Bytes;
use spanmq_api::{
    message_id,
    v1::{Delivery, Message},
};

use crate::{
    addresses,
    codec::{Control, Frame, Performative, Value},
    message::{Intake, Outbound, Sections, read_collection},
    subscribing::Source,
};

const INTAKE: Intake = Intake { now_ms: 1, max_body_bytes: 1 << 16, sender: 1, is_jms: true };

/// Nothing panics, what a reply repeats is well formed, and a message leaves as it came.
pub fn check_frame(input: &[u8]) {
    match Frame::read(input).map(|frame| frame.performative) {
        Ok(Performative::Attach(attach)) => {
            for end in attach.source.iter().chain(&attach.target) {
                let _ = Source::read("container", &attach, end).and_then(|it| it.legs(false));
                for echo in [end.as_source(), end.as_target()] {
                    Value::read(&mut &echo[..]).expect("an echo is well formed");
                }
            }
        }
        Ok(Performative::Transfer(transfer)) => check_message(transfer.payload),
        _ => {}
    }
}

fn check_message(sent: &[u8]) {
    let Ok(sections) = Sections::read(sent) else { return };
    let _ = Control::read(sections.value());
    let _ = INTAKE.messages(&Bytes::copy_from_slice(sent), None);
    let Some(taken) = take(sent) else { return };
    let content_type = &taken
        .options
        .as_ref()
        .and_then(|it| it.metadata.as_ref())
        .expect("it has some")
        .content_type;
    let _ = read_collection(content_type, &taken.body);
    let native = written(taken.clone(), false);
    let back = Sections::read(&native).expect("what is written is well formed");
    assert_eq!((back.body, back.footer.raw), (sections.body, sections.footer.raw));
    assert_eq!(
        (back.annotations.raw, back.properties.raw),
        (sections.annotations.raw, sections.properties.raw)
    );
    Sections::read(&written(taken.clone(), true)).expect("so is what JMS gets");

    // As if it had come by another protocol, whose client may have put anything in the opaque part.
    for garbles in [false, true] {
        let mut foreign = taken.clone();
        let metadata = foreign.options.get_or_insert_default().metadata.get_or_insert_default();
        metadata.amqp = match garbles {
            false => Bytes::new(),
            true => [&metadata.amqp[..], taken.body.as_ref()].concat().into(),
        };
        let converted = written(foreign, true);
        Sections::read(&converted).expect("what is converted is well formed");
        // Bytes that their sender has labelled as sections are taken for those.
        let is_labelled = sent.windows(13).any(|it| it == b"amqp-sections");
        assert!(
            garbles || is_labelled || take(&converted).is_none_or(|again| again.body == taken.body)
        );
    }
}

fn take(message: &[u8]) -> Option<Message> {
    let target = addresses::destination("orders", None);
    INTAKE.messages(&Bytes::copy_from_slice(message), Some(&target)).ok()?.pop()
}

fn written(
    Message { destination, body, headers, transient, options }: Message,
    is_for_jms: bool,
) -> Vec<u8> {
    let (id, mut to) = (message_id(1, 1), Vec::new());
    let delivery =
        Delivery { id, destination, body, headers, transient, options, ..Default::default() };
    Outbound::new(delivery).write(is_for_jms, read_collection, &mut to);
    to
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The seeds are frames that Proton, rhea and Qpid JMS have sent.
    #[test]
    fn real_frames_and_their_mutations_pass() {
        let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../../fuzz/seeds/amqp");
        let seeds = std::fs::read_dir(folder).unwrap().map(|it| std::fs::read(it.unwrap().path()));
        let (seeds, mut random) = (Vec::from_iter(seeds.flatten()), fastrand::Rng::with_seed(1));
        assert!(seeds.len() > 10);
        for seed in seeds {
            assert!(Frame::read(&seed).is_ok());
            check_frame(&seed);
            for _ in 0..1_000 {
                let mut mutated = seed.clone();
                let codes = [0, 1, 0x40, 0x45, 0x53, 0x77, 0xa1, 0xc1, 0xe0, 0xff, random.u8(..)];
                mutated[random.usize(..seed.len())] = random.choice(codes).unwrap();
                mutated.truncate(random.usize(..8 * seed.len()));
                check_frame(&mutated);
            }
        }
    }
}
