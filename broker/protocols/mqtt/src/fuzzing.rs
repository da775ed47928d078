//! What must hold for any packet that a client could send.

use bytes::Bytes;
use spanmq_api::v1::{Delivery, Message};

use crate::{
    codec::{Connect, Outgoing, Packet, Publish, Replies, Version, size_of_next},
    convert::{self, Own},
    greeting, names,
};

/// Nothing panics, and a message reaches a subscriber as it was published.
pub fn check_packet(input: &[u8]) {
    let (frame, mut version) = (Bytes::copy_from_slice(input), Version::default());
    let _ = size_of_next(input);
    if let Ok(mut connect) = Connect::read(frame.clone(), &mut version) {
        let _ = (greeting::check(&mut connect, version), greeting::terms(&mut connect, version));
    }
    for version in [Version::V3_1, Version::V3_1_1, Version::V5] {
        match Packet::read(frame.clone(), version) {
            Ok(Packet::Publish(publish)) => check_message(publish, version),
            Ok(Packet::Subscribe { filters, .. }) => {
                filters.iter().for_each(|it| _ = names::wanted(&it.text))
            }
            _ => {}
        }
    }
}

fn check_message(publish: Publish, version: Version) {
    let essence = |it: &Publish| {
        let properties = it.properties.as_ref().map(|it| it.forwarded.clone()).unwrap_or_default();
        (it.topic.clone(), it.qos, it.payload.clone(), properties)
    };
    let sent = essence(&publish);
    let has_reply_address = sent.3.windows(5).any(|it| it == b"reply");
    let Ok(to) = names::destination(&publish.topic) else { return };
    let Ok(Message { destination, body, headers, transient, options }) =
        convert::message(publish, &to, 0, true)
    else {
        return;
    };
    let delivery =
        Delivery { destination, body, headers, transient, options, ..Delivery::default() };
    let (own, mut replies) = (Own::of(&delivery), Replies { version, ..Replies::default() });
    replies.publish(Outgoing {
        topic: &names::topic(&delivery.destination),
        qos: own.published_qos(transient),
        id: 1,
        is_repeat: false,
        retain: false,
        properties: &convert::properties(&delivery, &own, 0, 0),
        payload: &delivery.body,
    });
    if !sent.0.is_empty() && !sent.0.starts_with('$') && !has_reply_address && sent.3.len() < 60_000
    {
        let Ok(Packet::Publish(got)) = Packet::read(replies.bytes.into(), version) else {
            panic!("it cannot be read")
        };
        assert_eq!(essence(&got), sent);
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, path::Path};

    #[test]
    fn the_seeds_pass_with_any_byte_changed_or_cut_off() {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../fuzz/seeds/mqtt");
        for seed in fs::read_dir(folder).unwrap().map(|it| fs::read(it.unwrap().path()).unwrap()) {
            for at in 0..seed.len() {
                super::check_packet(&seed[..=at]);
                for byte in [0, 1, b'%', b'/', 0x7f, 0x80, 0xff] {
                    super::check_packet(&[&seed[..at], &[byte], &seed[at + 1..]].concat());
                }
            }
        }
    }
}
