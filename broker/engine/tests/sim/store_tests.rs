//! The operator's verdict on a store, when it comes after the broker has begun to serve.

use spanmq_api::{
    Reason,
    internal::v1::{KnownStore, Loss},
    v1::Subscribe,
};
use spanmq_engine::{Effect, Input};

use super::{plan, world::World};

#[test]
fn a_late_verdict_ends_the_consumers_of_a_home_that_was_serving() {
    let mut world = World::new(1, &plan(1, &[(1, 2)]));
    let consumers = [1, 2].map(|broker| {
        let subscribe = Subscribe { destination: "queue:q".into(), ..Subscribe::default() }.into();
        let input = |client| Input::ConsumerConnected { client, address: String::new(), subscribe };
        world.connect(broker, input).unwrap()
    });
    world.pass(500, |_| {});
    for consumer in consumers {
        assert!(matches!(world.receive(consumer)[..], [Effect::Consumed { .. }]));
    }

    let mut verdict = plan(2, &[(1, 2)]);
    let id = world.engine(1).unwrap().report().store.unwrap().id;
    verdict.brokers[0].store =
        Some(KnownStore { id, loss: Loss::Older.into(), ..Default::default() });
    world.give_plan(1, &verdict);
    world.pass(3_000, |_| {});
    for consumer in consumers {
        let effects = world.receive(consumer);
        let Some(Effect::Close { error: Some(error), .. }) = effects.last() else {
            panic!("it is still open: {effects:?}");
        };
        assert_eq!(error.reason(), Reason::StoreLost);
    }
}
