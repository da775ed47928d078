//! Partitioned queues under faults, moves and changes of count.

use spanmq_api::{Destination, internal::v1::HomeMap, packed, partitions::assign, v1::Properties};

use super::{
    for_each_seed, mover,
    partition_run::{IN, KEYS, Run},
};

fn load_for(run: &mut Run, ms: u64) {
    let end = run.world.now + ms;
    while run.world.now < end {
        let (producer, count) = (run.world.rng.usize(..120), run.world.rng.usize(1..9));
        if let Some(producer) = run.producers.get_mut(producer).filter(|it| it.is_connected()) {
            producer.publish(&mut run.world, count, 16);
        }
        run.step();
    }
}

fn heal(run: &mut Run) {
    run.world.mend();
    (1..=4).for_each(|broker| run.world.start(broker));
}

fn fault(run: &mut Run) {
    let (broker, kind) = (run.world.any_broker(), run.world.rng.u8(..9));
    match kind {
        0 | 1 => {
            run.world.crash(broker);
            run.world.start(broker);
        }
        2 => run.world.crash(broker),
        3 => run.world.cut(broker.min(3), broker.min(3) + 1),
        4 => run.producers[broker as usize % 2 * 2].connect(&mut run.world, broker),
        5 | 6 if run.plan.moving.is_none() => {
            let mut map = HomeMap::of(&run.plan);
            let rule = &mut map.rules[usize::from(kind - 5)];
            rule.homes.iter_mut().for_each(|home| *home = run.world.rng.u32(1..=4));
            rule.home = rule.homes[0];
            mover::begin(&mut run.plan, map);
        }
        _ => heal(run),
    }
}

#[test]
fn keys_keep_their_order_and_all_comes_once_while_partitions_move_in_a_storm() {
    let (mut moves, mut across_homes) = (0, 0);
    for_each_seed(4, |seed| {
        let mut run = Run::new(seed, 6);
        for _ in 0..14 {
            let ms = run.world.rng.u64(100..700);
            load_for(&mut run, ms);
            fault(&mut run);
        }
        heal(&mut run);
        run.check();
        moves += run.plan.homes_generation;
        across_homes += run.workers[0].across_homes;
    });
    assert!(moves > 0 && across_homes > 0);
}

#[test]
fn the_count_changes_under_faults_and_load_and_nothing_is_lost_doubled_or_passed() {
    for_each_seed(3, |seed| {
        let mut run = Run::new(seed, 1);
        for count in [4, 7, 1, 4] {
            run.wanted = Some(count);
            for _ in 0..3 {
                load_for(&mut run, 200);
                fault(&mut run);
            }
            heal(&mut run);
            let changed = |it: &Run| it.count() == count;
            run.until(
                "the count changed",
                |it| if it.world.rng.u8(..4) == 0 { load_for(it, 2) } else { it.step() },
                changed,
            );
        }
        load_for(&mut run, 300);
        run.check();
        assert_eq!(run.recounts, 4);
    });
}

#[test]
fn a_count_waits_for_the_queue_to_be_empty_and_producers_go_on_meanwhile() {
    let mut run = Run::new(1, 2);
    run.workers.iter_mut().for_each(|worker| worker.is_paused = true);
    run.producers[0].publish(&mut run.world, 1, 16);
    run.until("it is stored", Run::step, |it| it.producers[0].unanswered() == 0);
    run.wanted = Some(5);
    load_for(&mut run, 2_000);
    run.until("all are confirmed", Run::step, |it| {
        it.producers.iter().all(|it| it.unanswered() == 0)
    });
    assert_eq!(run.count(), 2);
    run.workers[0].is_paused = false;
    run.check();
    assert_eq!(run.count(), 5);
}

#[test]
fn a_resend_from_before_a_change_of_count_is_stored_once() {
    for (before, after) in [(1, 4), (4, 7), (4, 1)] {
        let mut run = Run::new(2, before);
        run.producers.iter_mut().for_each(|it| _ = it.poll(&mut run.world));
        // The producers never read these confirms, and never send the messages after them.
        run.producers.iter_mut().for_each(|it| it.publish(&mut run.world, 30, 16));
        run.until("they have come", Run::work, |it| it.reader.done.len() == 90);
        for producer in &mut run.producers {
            producer.disconnect(&mut run.world);
            producer.prepare(&mut run.world, 30, 16);
        }
        run.wanted = Some(after);
        run.until("the count changed", Run::work, |it| it.count() == after);
        run.check();
    }
}

#[test]
fn while_one_home_is_down_the_other_partitions_go_on() {
    let mut run = Run::new(3, 3);
    run.world.crash(4);
    let (queue, producer) = (IN.parse::<Destination>().unwrap(), &mut run.producers[0]);
    producer.publish(&mut run.world, 4 * KEYS as usize, 16);
    let is_elsewhere = |number: &u64| {
        let mut buffer = Default::default();
        packed::push(
            &mut buffer,
            &Properties { options: (producer.options)(*number), ..Default::default() },
            b"",
        );
        assign(&buffer, &queue, 3, 0).all(|index| index != 2)
    };
    let expected = (1..=4 * KEYS).filter(is_elsewhere).count();
    assert!((1..4 * KEYS as usize).contains(&expected));
    run.until("the others have come", Run::step, |it| it.reader.done.len() == expected);
    heal(&mut run);
    run.check();
}
