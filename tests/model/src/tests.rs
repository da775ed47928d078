//! Each test adds a few events to a sound history, and names all that is then wrong with it.

use crate::{Kind::*, Outcome::*, Settling::*, progress::ENOUGH_EACH, *};

const QUEUE: &str = "queue:q";
const KEPT: &str = "queue:kept";
const TOPIC: &str = "topic:t";
const PLAIN: Options = Options { key: None, colour: None, delay_ms: 0, ttl_ms: 0 };
const EXPIRING: Options = Options { ttl_ms: 500, ..PLAIN };

/// The records, and the time of the next.
#[derive(Default)]
struct Story(Vec<Record>, u64);

fn id(number: u64) -> Id {
    Id("p".into(), number)
}

impl Story {
    /// `c` consumes the queue and `s` subscribes to the topic. Numbers from 100 are unused.
    fn new() -> Self {
        let mut story = Self::default();
        story.subscribe("c", QUEUE, None).subscribe("s", TOPIC, None).fault().enter(Phase::Healed);
        for number in 0..ENOUGH_EACH as u64 {
            story.send(2 * number, QUEUE, Confirmed).consume("c", 2 * number);
            story.send(2 * number + 1, TOPIC, Confirmed).get("s", 2 * number + 1);
        }
        story.fault();
        story
    }

    fn add(&mut self, event: Event) -> &mut Self {
        self.0.push(Record { at_us: self.1, event });
        self.1 += 1;
        self
    }

    fn wait(&mut self, ms: u64) -> &mut Self {
        self.1 += ms * 1_000;
        self
    }

    fn fault(&mut self) -> &mut Self {
        self.add(Event::Fault { what: "a kill".into() })
    }

    fn enter(&mut self, phase: Phase) -> &mut Self {
        self.add(Event::Phase { phase })
    }

    fn subscribe(&mut self, consumer: &str, destination: &str, durable: Option<&str>) -> &mut Self {
        self.subscribe_as(consumer, Source::new(destination, durable), None, false)
    }

    fn subscribe_as(
        &mut self,
        consumer: &str,
        source: Source,
        selects: Option<Colour>,
        exclusive: bool,
    ) -> &mut Self {
        let (consumer, asked_us, selects) = (consumer.into(), self.1, Vec::from_iter(selects));
        self.add(Event::Subscribed {
            consumer,
            source,
            asked_us,
            selects,
            exclusive,
            began_apart: false,
        })
    }

    fn send_as(
        &mut self,
        id: Id,
        destination: &str,
        transient: bool,
        outcome: Outcome,
    ) -> &mut Self {
        let (destination, options) = (destination.into(), Options::default());
        self.add(Event::Sent {
            id: id.clone(),
            destination,
            transient,
            has_one_path: !transient,
            options,
        });
        self.add(Event::Published { id, outcome })
    }

    /// A confirmed message for the queue.
    fn send_with(&mut self, number: u64, options: Options) -> &mut Self {
        let destination = QUEUE.into();
        self.add(Event::Sent {
            id: id(number),
            destination,
            transient: false,
            has_one_path: true,
            options,
        });
        self.add(Event::Published { id: id(number), outcome: Confirmed })
    }

    fn dead(&mut self, number: u64, reason: &str) -> &mut Self {
        self.add(Event::Dead { destination: QUEUE.into(), id: id(number), reason: reason.into() })
    }

    fn send(&mut self, number: u64, destination: &str, outcome: Outcome) -> &mut Self {
        self.send_as(id(number), destination, false, outcome)
    }

    fn receive(&mut self, consumer: &str, id: Id, redelivered: bool) -> &mut Self {
        self.add(Event::Received {
            consumer: consumer.into(),
            id,
            redelivered,
            failures: 0,
            stamp: None,
        })
    }

    fn get(&mut self, consumer: &str, number: u64) -> &mut Self {
        self.receive(consumer, id(number), false)
    }

    fn get_marked(&mut self, consumer: &str, number: u64) -> &mut Self {
        self.receive(consumer, id(number), true)
    }

    fn settle(
        &mut self,
        consumer: &str,
        number: u64,
        how: Settling,
        outcome: Outcome,
    ) -> &mut Self {
        self.add(Event::Settled { consumer: consumer.into(), id: id(number), how, outcome })
    }

    fn consume(&mut self, consumer: &str, number: u64) -> &mut Self {
        self.get(consumer, number).settle(consumer, number, Ack, Confirmed)
    }

    fn gap(&mut self) -> &mut Self {
        self.add(Event::Gap { consumer: "s".into(), reason: "NETWORK".into() })
    }

    fn find(&mut self, numbers: &[u64]) -> &mut Self {
        let found = |number: &u64| Event::Found { destination: KEPT.into(), id: id(*number) };
        numbers.iter().map(found).fold(self, Self::add)
    }

    /// One publication on `d`, whose home is `b`, with a subscriber on `c`.
    fn probe(&mut self, bridges: &[(&str, &str, u64, u64)]) -> &mut Self {
        let both_ways = |&(from, to, sent, received): &(&str, &str, u64, u64)| {
            [(from.into(), to.into(), sent), (to.into(), from.into(), received)]
        };
        let probe = Probe {
            publisher: "d".into(),
            home: Some("b".into()),
            subscribers: vec!["c".into()],
            publications: 1,
            crossings: bridges.iter().flat_map(both_ways).collect(),
        };
        self.add(Event::Probed { probe: probe.into() })
    }

    /// The clients that a test adds are not expected to do much.
    #[track_caller]
    fn breaks(&mut self, kinds: &[Kind]) {
        let mut verdict = check(&self.enter(Phase::Drained).enter(Phase::Ended).0);
        if progress::clients(&self.0).len() > 3 {
            verdict.0.retain(|kind, _| !matches!(kind, TooLittle | Stalled));
        }
        assert!(verdict.0.keys().eq(kinds), "expected {kinds:?}, and found:\n{verdict}");
    }

    #[track_caller]
    fn is_sound(&mut self) {
        self.breaks(&[]);
    }
}

#[test]
fn a_sound_history_passes() {
    Story::new().send_with(100, EXPIRING).dead(100, "expired").is_sound();
}

#[test]
fn a_publication_crosses_each_bridge_on_its_way_once_and_no_other() {
    let probe = |bridges: &[_], kinds: &[_]| Story::new().probe(bridges).breaks(kinds);
    let (a, c, d) = (("a", "b", 0, 0), ("c", "b", 1, 1), ("d", "c", 1, 0));
    probe(&[a, c, d], &[]);
    probe(&[a, ("c", "b", 1, 2), d], &[Misrouted]);
    probe(&[("a", "b", 0, 1), c, d], &[Misrouted]);
    probe(&[a, c, d, ("a", "c", 0, 0)], &[Misrouted]);
}

#[test]
fn no_duplicates_are_counted_without_a_fault() {
    Story::new().add(Event::Duplicates { broker: "b".into(), count: 0 }).is_sound();
    Story::new()
        .add(Event::Duplicates { broker: "b".into(), count: 1 })
        .breaks(&[DuplicatesCounted]);
}

#[test]
fn a_live_subscriber_gets_one_copy_even_across_a_gap() {
    Story::new()
        .send(100, TOPIC, Confirmed)
        .get("s", 100)
        .gap()
        .get("s", 100)
        .breaks(&[DoubleCopy]);
}

#[test]
fn a_confirmed_message_must_come_out() {
    Story::new().send(100, QUEUE, Confirmed).breaks(&[Lost]);
    Story::new().send(100, KEPT, Confirmed).breaks(&[Lost]);
    Story::new().send(100, KEPT, Confirmed).find(&[100]).is_sound();
}

#[test]
fn a_message_stays_until_it_may_have_been_acknowledged() {
    let settled = |how, outcome, kinds: &[_]| {
        let mut story = Story::new();
        story
            .send(100, QUEUE, Confirmed)
            .get("c", 100)
            .settle("c", 100, how, outcome)
            .breaks(kinds);
    };
    settled(Nack, Confirmed, &[Lost]);
    settled(Commit, Refused, &[Lost]);
    settled(Ack, Unknown, &[]);
}

#[test]
fn a_durable_subscription_is_owed_what_was_sent_after_it_was_made() {
    Story::new().subscribe("d", TOPIC, Some("audit")).is_sound();
    let mut story = Story::new();
    story
        .subscribe("d", TOPIC, Some("audit"))
        .send(100, TOPIC, Confirmed)
        .get("s", 100)
        .breaks(&[Lost]);
}

#[test]
fn an_unknown_outcome_may_go_either_way() {
    Story::new().send(100, QUEUE, Unknown).send(101, QUEUE, Unknown).consume("c", 101).is_sound();
    Story::new().send(100, TOPIC, Unknown).send(101, TOPIC, Unknown).get("s", 101).is_sound();
}

#[test]
fn a_message_is_stored_once() {
    Story::new().send(100, KEPT, Unknown).find(&[100, 100]).breaks(&[StoredTwice]);
}

#[test]
fn only_what_was_published_there_comes_out() {
    Story::new().consume("c", 100).breaks(&[Phantom]);
    Story::new().send(100, QUEUE, Refused).consume("c", 100).breaks(&[Phantom]);
    Story::new().send(100, KEPT, Unknown).consume("c", 100).breaks(&[Phantom]);
    Story::new().send(100, KEPT, Refused).find(&[100]).breaks(&[Phantom]);
}

fn with_two(destination: &str) -> Story {
    let mut story = Story::new();
    story.send(100, destination, Confirmed).send(101, destination, Confirmed);
    story
}

#[test]
fn a_producer_s_order_holds() {
    with_two(QUEUE).consume("c", 101).consume("c", 100).breaks(&[Reordered]);
    with_two(KEPT).find(&[101, 100]).breaks(&[Reordered]);
    with_two(TOPIC).get("s", 101).get("s", 100).breaks(&[Reordered]);
}

#[test]
fn a_redelivery_or_a_second_consumer_may_change_the_order() {
    with_two(QUEUE)
        .consume("c", 101)
        .get_marked("c", 100)
        .settle("c", 100, Ack, Confirmed)
        .is_sound();
    with_two(QUEUE).subscribe("d", QUEUE, None).consume("c", 101).consume("c", 100).is_sound();
}

#[test]
fn all_subscribers_see_persistent_messages_in_one_order() {
    for (transient, kinds) in [(false, &[Reordered][..]), (true, &[])] {
        let (mut story, other) = (Story::new(), Id("q".into(), 1));
        story.subscribe("t", TOPIC, None).send(100, TOPIC, Confirmed);
        story.send_as(other.clone(), TOPIC, transient, Confirmed);
        story.get("s", 100).receive("s", other.clone(), false);
        story.receive("t", other, false).get("t", 100).breaks(kinds);
    }
}

/// `d` consumes the queue too, and message 100 waits in it.
fn with_rival() -> Story {
    let mut story = Story::new();
    story.subscribe("d", QUEUE, None).send(100, QUEUE, Confirmed);
    story
}

#[test]
fn a_second_delivery_is_marked() {
    with_rival().get("d", 100).consume("c", 100).breaks(&[Unmarked]);
    with_rival().get_marked("c", 100).consume("c", 100).breaks(&[Unmarked]);
    // The first delivery was the slower one.
    with_rival().get_marked("d", 100).consume("c", 100).is_sound();
}

#[test]
fn a_confirmed_acknowledgement_is_final() {
    with_rival().consume("c", 100).get_marked("c", 100).breaks(&[Resurrected]);
    let mut story = with_rival();
    story.consume("c", 100).subscribe("d", QUEUE, None).get_marked("d", 100).breaks(&[Resurrected]);
    let mut story = with_rival();
    story.consume("c", 100).send(101, QUEUE, Confirmed).consume("d", 101);
    story.get_marked("d", 100).breaks(&[Resurrected]);
}

#[test]
fn a_stale_copy_may_be_late_and_an_unconfirmed_acknowledgement_undone() {
    with_rival().consume("c", 100).get_marked("d", 100).settle("d", 100, Ack, Confirmed).is_sound();
    with_rival().get("c", 100).settle("c", 100, Ack, Unknown).get_marked("c", 100).is_sound();
}

#[test]
fn one_commit_at_most_takes_a_message() {
    for (outcome, kinds) in [(Confirmed, &[CommittedTwice][..]), (Refused, &[])] {
        let mut story = with_rival();
        story.get("c", 100).get_marked("d", 100).settle("c", 100, Commit, Confirmed);
        story.settle("d", 100, Commit, outcome).breaks(kinds);
    }
}

#[test]
fn a_gap_stands_in_the_place_of_a_missed_message() {
    with_two(TOPIC).gap().get("s", 101).is_sound();
    with_two(TOPIC).get("s", 100).gap().is_sound();
    with_two(TOPIC).get("s", 101).breaks(&[SilentLoss]);
    with_two(TOPIC).get("s", 101).gap().breaks(&[SilentLoss]);
    with_two(TOPIC).gap().get("s", 100).breaks(&[SilentLoss]);
}

#[test]
fn the_gap_for_a_transient_message_comes_after_it_was_sent() {
    Story::new().send_as(id(100), TOPIC, true, Confirmed).gap().is_sound();
    Story::new().gap().send_as(id(100), TOPIC, true, Confirmed).breaks(&[SilentLoss]);
}

#[test]
fn a_subscriber_that_hears_no_gaps_may_miss_a_message_but_not_get_one_twice() {
    let deaf = || Event::HearsNoGaps { consumer: "s".into() };
    with_two(TOPIC).add(deaf()).get("s", 101).is_sound();
    with_two(TOPIC).add(deaf()).get("s", 101).get("s", 101).breaks(&[DoubleCopy]);
    with_two(TOPIC).add(deaf()).get("s", 101).get("s", 100).breaks(&[Reordered]);
}

#[test]
fn a_subscriber_that_has_left_is_owed_nothing_more() {
    let closed = || Event::Closed { consumer: "s".into() };
    with_two(TOPIC).get("s", 100).add(closed()).is_sound();
    with_two(TOPIC).get("s", 101).add(closed()).breaks(&[SilentLoss]);
    with_two(TOPIC).get("s", 100).enter(Phase::Drained).add(closed()).breaks(&[SilentLoss]);
}

#[test]
fn every_client_gets_on_after_each_healing() {
    let mut story = Story::new();
    story
        .send(100, QUEUE, Confirmed)
        .enter(Phase::Healed)
        .send(101, TOPIC, Confirmed)
        .get("s", 101);
    // Neither an older message counts, nor one that a later fault shakes loose.
    story
        .consume("c", 100)
        .send(102, QUEUE, Confirmed)
        .fault()
        .consume("c", 102)
        .breaks(&[Stalled]);
    Story::new().add(Event::Unsettled { why: "b-1 is behind".into() }).breaks(&[Stalled]);
}

#[test]
fn a_message_that_waits_for_ever_is_stuck_and_not_lost() {
    let left = Event::Left { source: Source::new(QUEUE, None), is_outbox: false, messages: 1 };
    Story::new().send(100, QUEUE, Confirmed).add(left).breaks(&[Stuck]);
}

#[test]
fn a_late_call_or_a_failed_process_fails_the_run() {
    Story::new().add(Event::Overdue { client: "c".into(), call: "ack".into() }).breaks(&[Overdue]);
    Story::new().add(Event::Failed { who: "b-0".into(), why: "panic".into() }).breaks(&[Failure]);
}

/// Messages 100 and 101 wait in the queue with these keys, and `c` has the first.
fn with_keys(first: u8, second: u8) -> Story {
    let (mut story, keyed) = (Story::new(), |key| Options { key: Some(key), ..PLAIN });
    story.subscribe("d", QUEUE, None).send_with(100, keyed(first)).send_with(101, keyed(second));
    story.get("c", 100);
    story
}

#[test]
fn a_key_s_messages_succeed_in_order() {
    let passed = |mut story: Story, how, kinds: &[_]| {
        story.settle("c", 100, how, Unknown).consume("d", 101);
        story.get_marked("c", 100).settle("c", 100, Ack, Confirmed).breaks(kinds);
    };
    passed(with_keys(1, 1), Nack, &[KeyPassed]);
    passed(with_keys(1, 2), Nack, &[]);
    // It had succeeded already, or had left the line.
    passed(with_keys(1, 1), Ack, &[]);
    passed(with_keys(1, 1), Reject, &[]);
    // Only the answer was late.
    with_keys(1, 1).consume("d", 101).settle("c", 100, Ack, Confirmed).is_sound();
}

#[test]
fn a_crash_with_several_messages_charges_no_more_than_cuts_explain() {
    let crash = |charged: u64, back_after_ms, kinds: &[_]| {
        let (mut story, numbers) = (Story::new(), 100..108);
        for number in numbers.clone() {
            story.send(number, QUEUE, Confirmed).get("c", number);
        }
        story.add(Event::Crashed { consumer: "c".into(), held: numbers.clone().map(id).collect() });
        story.subscribe("c", QUEUE, None).wait(back_after_ms);
        for number in numbers {
            let (consumer, failures) = ("c".into(), u32::from(number < 100 + charged));
            story.add(Event::Received {
                consumer,
                id: id(number),
                redelivered: true,
                failures,
                stamp: None,
            });
            story.settle("c", number, Ack, Confirmed);
        }
        story.breaks(kinds);
    };
    crash(0, 2_000, &[]);
    crash(3, 2_000, &[]);
    crash(4, 2_000, &[Overcharged]);
    crash(8, 10_000, &[Overcharged]);
    crash(8, 12_000, &[]);
}

#[test]
fn a_delayed_message_waits() {
    let delayed = Options { delay_ms: 1_000, ..PLAIN };
    Story::new().send_with(100, delayed).wait(700).consume("c", 100).breaks(&[Early]);
    Story::new().send_with(100, delayed).wait(1_000).consume("c", 100).is_sound();
}

#[test]
fn a_selector_lets_only_its_own_through() {
    let (red, blue) = (Some(Colour::Red), Some(Colour::Blue));
    for (colour, kinds) in [(red, &[][..]), (blue, &[Unselected]), (None, &[Unselected])] {
        let mut story = Story::new();
        story.subscribe_as("d", Source::new(QUEUE, None), red, false);
        story.send_with(100, Options { colour, ..PLAIN }).consume("d", 100).breaks(kinds);
    }
}

/// `x/1` and `x/2` are exclusive. The first has had message 100, and 101 waits.
fn with_standby() -> Story {
    let mut story = with_two(QUEUE);
    for consumer in ["x/1", "x/2"] {
        story.subscribe_as(consumer, Source::new(QUEUE, None), None, true);
    }
    story.consume("x/1", 100);
    story
}

#[test]
fn a_standby_takes_over_only_after_a_close_or_a_grace() {
    with_standby().consume("x/1", 101).is_sound();
    with_standby().consume("x/2", 101).breaks(&[TwoActive]);
    with_standby().wait(2_000).consume("x/2", 101).is_sound();
    let closed = || Event::Closed { consumer: "x/1".into() };
    with_standby().add(closed()).consume("x/2", 101).is_sound();
    with_standby().consume("x/2", 101).add(closed()).breaks(&[TwoActive]);
}

#[test]
fn a_standby_is_not_stalled_while_the_active_one_is_served() {
    let story = with_standby();
    let lagging = progress::lagging(&progress::clients(&story.0), &story.0, 1);
    assert_eq!(lagging, []);
}

/// `c` has settled message 100 in this way.
fn with_settled(how: Settling) -> Story {
    let mut story = Story::new();
    story.send(100, QUEUE, Confirmed).get("c", 100).settle("c", 100, how, Confirmed);
    story
}

#[test]
fn what_expires_or_is_rejected_is_a_dead_letter() {
    Story::new().send_with(100, EXPIRING).breaks(&[Vanished]);
    Story::new().send_with(100, EXPIRING).dead(100, "expired").is_sound();
    Story::new().send_with(100, EXPIRING).consume("c", 100).is_sound();
    with_settled(Reject).breaks(&[Vanished]);
    with_settled(Reject).dead(100, "rejected").is_sound();
}

#[test]
fn a_dead_letter_is_there_once_and_for_a_true_reason() {
    with_settled(Nack).dead(100, "nacked").is_sound();
    with_settled(Nack).dead(100, "consumer-lost").is_sound();
    with_settled(Nack).dead(100, "nacked").dead(100, "nacked").breaks(&[StoredTwice]);
    with_settled(Reject).dead(100, "nacked").breaks(&[WronglyDead]);
    for reason in ["rejected", "expired", "ack-timeout", ""] {
        with_settled(Nack).dead(100, reason).breaks(&[WronglyDead]);
    }
    Story::new().dead(100, "consumer-lost").breaks(&[Phantom]);
}

#[test]
fn a_redrive_brings_a_message_back_as_new_once_for_each_reject() {
    let redriven = || Event::Redriven { count: 1 };
    with_settled(Reject).add(redriven()).consume("c", 100).is_sound();
    with_settled(Reject).add(redriven()).breaks(&[Vanished]);
    with_settled(Reject).add(redriven()).consume("c", 100).consume("c", 100).breaks(&[Unmarked]);
}

#[test]
fn a_run_in_which_little_happened_proves_nothing() {
    Story::default().breaks(&[TooLittle]);
    let mut story = Story::new();
    assert!(check(&story.0).has(TooLittle), "it has no end");
    story.0.retain(|record| !matches!(record.event, Event::Fault { .. }));
    story.breaks(&[TooLittle]);
    let mut story = Story::new();
    story.0.truncate(story.0.len() - 4);
    story.breaks(&[TooLittle]);
}

impl Story {
    /// `c` gets a message from this place, under this lease.
    fn get_from(&mut self, number: u64, offset: u64, lease: u64) -> &mut Self {
        let stamp = Some(Stamp { message_id: number.to_string(), offset, lease });
        let (consumer, id) = ("c".into(), id(number));
        self.add(Event::Received { consumer, id, redelivered: true, failures: lease as u32, stamp })
    }

    fn work(&mut self, number: u64, result: Work) -> &mut Self {
        self.add(Event::Worked { consumer: "c".into(), id: id(number), result })
    }

    fn inspect(&mut self, numbers: &[u64]) -> &mut Self {
        let ids = numbers.iter().copied().map(id).collect();
        self.add(Event::Inspected { source: Source::new(QUEUE, None), ids })
    }

    #[track_caller]
    fn breaks_exactly(&mut self, rule: exact::Rule, kinds: &[Kind]) {
        let mut verdict = Verdict::default();
        rule(&self.0, &mut verdict);
        assert!(verdict.0.keys().eq(kinds), "expected {kinds:?}, and found:\n{verdict}");
    }
}

#[test]
fn tokens_show_a_second_copy_a_wrong_order_and_a_reuse() {
    let second = |(number, offset, lease), kinds: &[_]| {
        let mut story = with_two(QUEUE);
        story.get_from(100, 5, 0).get_from(number, offset, lease);
        story.breaks_exactly(exact::stored_once_and_in_order, kinds);
    };
    second((100, 5, 1), &[]);
    second((101, 6, 0), &[]);
    second((100, 6, 1), &[StoredTwice]);
    second((101, 4, 0), &[Reordered]);
    second((100, 5, 0), &[TokenReused]);
}

#[test]
fn a_disk_holds_what_is_unacknowledged_once_and_in_order() {
    for (held, kinds) in
        [(&[101][..], &[][..]), (&[100, 101], &[Resurrected]), (&[102, 101], &[Reordered])]
    {
        with_two(QUEUE)
            .consume("c", 100)
            .inspect(held)
            .breaks_exactly(exact::disks_are_right, kinds);
    }
}

#[test]
fn the_exact_rules_allow_for_no_delay() {
    let mut late = with_rival();
    late.consume("c", 100).get_marked("d", 100);
    late.breaks_exactly(exact::acknowledgements_are_final, &[Resurrected]);
    let mut early = Story::new();
    early.send_with(100, Options { delay_ms: 1_000, ..PLAIN }).wait(999).consume("c", 100);
    early.breaks_exactly(exact::delays_are_kept, &[Early]);
    let mut taken_over = with_standby();
    taken_over.wait(2_000).consume("x/2", 101);
    taken_over.breaks_exactly(exact::no_standby_takes_over, &[TwoActive]);
}

#[test]
fn recorded_work_decides_charges_and_the_order_of_a_key() {
    let rule = exact::only_work_is_charged;
    with_two(QUEUE).work(100, Work::Failed).get_from(100, 5, 1).breaks_exactly(rule, &[]);
    with_two(QUEUE)
        .work(100, Work::Failed)
        .get_from(101, 6, 1)
        .breaks_exactly(rule, &[Overcharged]);
    let mut story = with_keys(1, 1);
    story.get("c", 101).work(101, Work::Succeeded).work(100, Work::Succeeded);
    story.settle("c", 100, Ack, Confirmed).settle("c", 101, Ack, Confirmed).breaks(&[KeyPassed]);
}
