//! A leaf's own envelopes, sent again with a number or a length that makes no sense.

use prost::{
    Message as _,
    encoding::{decode_varint, encode_varint},
};
use spanmq_api::{
    internal::v1::{Envelope, Lane, envelope::Body},
    v1::{BrowseQueueRequest, CommitRequest, Subscribe},
};
use spanmq_engine::{Input, Question, relay::Call};

use super::{super::for_each_seed, *};

const EXTREMES: [u64; 6] = [0, 2, 1 << 31, u32::MAX as u64, 1 << 63, u64::MAX];

/// Changes about one field in eight, at any depth. `None` if these bytes are no message.
fn garble(mut bytes: &[u8], rng: &mut fastrand::Rng) -> Option<Vec<u8>> {
    let mut out = Vec::new();
    while !bytes.is_empty() {
        let key = decode_varint(&mut bytes).ok().filter(|key| *key >= 8)?;
        let other = rng.choice(EXTREMES).filter(|_| rng.u8(..8) == 0);
        encode_varint(key, &mut out);
        match key & 7 {
            0 => encode_varint(other.unwrap_or(decode_varint(&mut bytes).ok()?), &mut out),
            1 => out.extend(bytes.split_off(..8)?),
            2 => {
                let length = decode_varint(&mut bytes).ok()? as usize;
                let inner = bytes.split_off(..length)?;
                let cut = || inner[..if other == Some(0) { length / 2 } else { length }].into();
                let inner = garble(inner, rng).unwrap_or_else(cut);
                encode_varint(inner.len() as u64, &mut out);
                out.extend(inner);
            }
            _ => return None,
        }
    }
    Some(out)
}

/// Has the leaves send the hub most kinds of envelope, and leaves the consumers there.
fn exercise(world: &mut World) {
    let consumers = [
        (BANK, "queue:east.in"),
        (BANK, "queue:east.*"),
        (BANK, "topic:>"),
        (TILL, "queue:shop"),
        (TILL, "topic:prices"),
    ];
    for (by, destination) in consumers {
        let subscribe =
            Subscribe { destination: destination.into(), ..Subscribe::default() }.into();
        world.open(by, |client| Input::ConsumerConnected {
            client,
            address: String::new(),
            subscribe,
        });
    }
    world.wait(100);
    for (by, to) in [
        (BANK, "queue:east.in"),
        (BANK, "queue:east.b"),
        (BANK, "queue:shop"),
        (DEPOT, "topic:east.t"),
        (TILL, "queue:orders"),
        (TILL, "topic:sales"),
    ] {
        for transient in [false, true] {
            world.publish_as(by, Message { transient, ..message(to) }).unwrap();
        }
    }
    let commit = CommitRequest { messages: vec![message("queue:orders")], ..Default::default() };
    world.call_as(TILL, Call::Commit(commit)).unwrap();
    let browse = BrowseQueueRequest { destination: "queue:east.in".into(), ..Default::default() };
    world.call_as(BANK, Call::BrowseQueue(browse)).unwrap();
    world.open(TILL, |client| Input::Ask { client, question: Question::Topology(None) });
    world.wait(100);
}

/// The world fails the test if a part of a broker panics.
#[test]
fn nonsense_from_a_leaf_restarts_nothing() {
    for_each_seed(5, |seed| {
        let (mut world, mut rng) = (world(), fastrand::Rng::with_seed(seed));
        exercise(&mut world);
        let sent = world.tap.take().unwrap().into_iter().filter(|(to, _)| *to == HUB);
        let samples = Vec::from_iter(sent.map(|(_, body)| Envelope { body: Some(body), epoch: 0 }));
        assert!(samples.iter().any(|it| matches!(it.body, Some(Body::ToRelay(_)))));
        for _ in 0..2_000 {
            let bytes = garble(&rng.choice(&samples).unwrap().encode_to_vec(), &mut rng);
            if let Some(body) = bytes.and_then(|it| Envelope::decode(&it[..]).ok()?.body) {
                let from = rng.choice([SHOP, EAST]).unwrap();
                world.engine(from).unwrap().forge(HUB, Lane::Homes, body);
                world.feed(from, Input::Disconnected { client: 0 });
                world.step();
            }
        }
        world.publish_as(BANK, message("queue:bank")).unwrap();
        assert_eq!(world.take(BANK, "queue:bank").len(), 1);
    });
}
