//! Consumers that select by correlation ID.

use super::world::*;

fn reply(id: u64) -> Sent {
    with(&id.to_string(), |it| it.correlation_id = format!("ID:{id}"))
}

fn selecting(selector: String) -> Subscribe {
    Subscribe { selector, ..to("queue:replies", 1000) }
}

#[test]
fn only_the_first_consumer_reads_the_backlog() {
    let mut world = World::new([]);
    for thousand in 0..100 {
        world.publish(
            "queue:replies",
            &Vec::from_iter((0..1000).map(|n| reply(1000 * thousand + n))),
        );
    }
    let mut turns_for = |id: u64| {
        let stream = world.open(1, selecting(format!("JMSCorrelationID = 'ID:{id}' AND TRUE")));
        let mut turns = 0;
        while world.stream(stream).got.is_empty() && turns < 100 {
            world.flush(1);
            world.write(1);
            while world.carry(1, 1) {}
            turns += 1;
        }
        assert_eq!(bodies(&world.drain(stream)), id.to_string());
        turns
    };
    assert!(turns_for(99_999) > 12);
    for id in [99_998, 0, 50_000, 98_304] {
        assert!(turns_for(id) <= 5, "{id}");
    }
}

/// `NOT (… <> …)` says the same in a way that cannot use the index.
#[test]
fn the_index_changes_nothing_that_a_consumer_gets() {
    let history = |seed, form: fn(u64) -> String| {
        let (mut world, mut random) = (World::new([]), fastrand::Rng::with_seed(seed));
        let (mut seen, mut count) = (Vec::new(), 0);
        for _ in 0..60 {
            let mut message = |_| {
                let (mut properties, _) = reply(random.u64(..40));
                let options = properties.options.as_mut().unwrap();
                match random.u8(..20) {
                    0 => options.priority = Some(9),
                    1 => options.delay = seconds(2),
                    2 => options.correlation_id.clear(),
                    3 => options.key = format!("k{}", random.u8(..)),
                    kind @ 4..6 => {
                        let text = Value::Text(format!("ID:{}", random.u64(..40)));
                        let value = Some(if kind == 4 { text } else { Value::Integer(1) });
                        properties.headers.insert(
                            "JMSCorrelationID".into(),
                            HeaderValue { value, ..Default::default() },
                        );
                    }
                    _ => {}
                }
                count += 1;
                (properties, count.to_string())
            };
            world.publish("queue:replies", &Vec::from_iter((0..100).map(&mut message)));
            let stream = world.subscribe(2, selecting(form(random.u64(..40))));
            let got = world.take(stream);
            world.settle(stream, if random.bool() { Action::Ack } else { Action::Nack }, &got);
            world.pass(1_500);
            seen.push((bodies(&got), bodies(&world.drain(stream))));
            world.quit(stream);
        }
        seen
    };
    for seed in 0..5 {
        let scanned = history(seed, |id| {
            format!("NOT (JMSCorrelationID <> 'ID:{id}') AND JMSCorrelationID LIKE '%'")
        });
        assert_eq!(
            history(seed, |id| format!("'ID:{id}' = JMSCorrelationID")),
            scanned,
            "seed {seed}"
        );
        assert!(scanned.iter().filter(|(first, _)| !first.is_empty()).count() > 50);
    }
}
