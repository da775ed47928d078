//! A store with selectors of version 0, and with names that cannot be made today.

use std::path::Path;

use super::{storage::open_sample, world::*};

/// The sample's topic got `n` = 8, 9, 10 and 'x'. Never change the sample.
#[test]
fn stored_selectors_keep_their_meaning_and_stored_names_can_be_drained() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("samples/selectors-0");
    let mut world = World::new([]);
    world.start(1, open_sample(&folder));
    world.pass(5_000);
    world.publish("topic:t", &[8, 10].map(numbered));
    world.broker(1).0.home.checkpoint();
    world.run();
    world.crash(1);
    world.pass(5_000);
    for (name, selector, kept) in [
        ("topic:t decimal", "n = 010 OR n = 09", "9 10 10"),
        ("topic:t header", "JMSTimestamp IS NULL AND n NOT BETWEEN 9 AND 10", "8 text 8"),
        ("queue:a,queue:b", "", "composite"),
        ("queue:a?consumer.prefetchSize=1", "", "options"),
    ] {
        let stream = world.subscribe(2, Subscribe { selector: selector.into(), ..to(name, 9) });
        assert_eq!(bodies(&world.drain(stream)), kept);
    }

    world.subscribe(2, Subscribe { selector: "n = 010".into(), ..to("topic:t new", 0) });
    world.publish("topic:t", &[8, 10].map(numbered));
    world.crash(1);
    world.pass(5_000);
    let stream =
        world.subscribe(3, Subscribe { selector: "n = 010".into(), ..to("topic:t new", 9) });
    assert_eq!(bodies(&world.drain(stream)), "8");
}
