//! How a producer numbers, writes, resends and fails its batches.

use futures::FutureExt;

use super::*;
use crate::Reason;

const SECOND: Duration = Duration::from_secs(1);

struct Rig {
    pending: Pending,
    now: Instant,
}

impl Rig {
    fn new() -> Self {
        Self::with(Pending::new(false))
    }

    fn with(pending: Pending) -> Self {
        let mut rig = Self { pending, now: Instant::now() };
        rig.connect(1 << 20);
        rig
    }

    fn connect(&mut self, max_body_bytes: u64) {
        self.pending.connect(
            &v1::ProducerOpened {
                max_body_bytes,
                destination_window_bytes: 200_000,
                stream_window_bytes: 500_000,
                ..Default::default()
            },
            self.now,
        );
    }

    fn offer(&mut self, message: Message) -> Result<Option<Receipt>, Error> {
        self.pending.push(&message, || self.now + SECOND)
    }

    fn send(&mut self, destination: &str) -> Receipt {
        self.offer(Message::new(destination, "x")).unwrap().unwrap()
    }

    fn write_all(&mut self) -> Vec<v1::Batch> {
        let requests = std::iter::repeat_with(|| self.pending.write());
        requests.take_while(|batches| !batches.is_empty()).flatten().collect()
    }

    /// The first number, floor and message count of each batch that can be written.
    fn write(&mut self) -> Vec<(u64, u64, usize)> {
        let numbers = |b: v1::Batch| (b.first_sequence, b.floor, packed::items(&b.packed).count());
        self.write_all().into_iter().map(numbers).collect()
    }

    fn answer(&mut self, first_sequence: u64, count: u32, refusal: Option<Reason>) {
        self.pending.answer(&v1::BatchOutcome {
            destination: "topic:a".into(),
            transient: false,
            first_sequence,
            count,
            series: 7,
            refusal: refusal.map(|reason| Error::new(reason, "no").into()),
            duplicate: false,
        });
    }

    fn disconnect(&mut self) {
        self.pending.disconnect(&Error::new(Reason::Unavailable, "gone"));
    }

    fn pass(&mut self, time: Duration) -> Option<Instant> {
        self.now += time;
        self.pending.expire(self.now)
    }
}

fn outcome(receipt: Receipt) -> Option<Result<u64, Reason>> {
    Some(receipt.now_or_never()?.map(|id| id.sequence).map_err(|error| error.reason()))
}

#[test]
fn what_is_waiting_goes_as_one_batch_under_either_spelling() {
    let mut rig = Rig::new();
    let receipts = ["topic:a", "topic://a", "topic:a"].map(|name| rig.send(name));
    assert_eq!(rig.write(), [(1, 1, 3)]);
    let later = rig.send("topic:a");
    assert_eq!(rig.write(), [(4, 1, 1)]);

    rig.answer(1, 4, None);
    assert_eq!(receipts.map(outcome), [Some(Ok(1)), Some(Ok(2)), Some(Ok(3))]);
    assert_eq!(outcome(later), Some(Ok(4)));
    assert_eq!(rig.pending.load, Load::default());
}

#[test]
fn a_bad_message_takes_no_number() {
    let mut rig = Rig::new();
    let large = vec![0; (1 << 20) + 1];
    for (message, reason) in [
        (Message::new("topic:a.*", "x"), Reason::InvalidName),
        (Message::new("topic:a", &large), Reason::BodyTooLarge),
        (Message::new("topic:a", "x").header("spanmq-x", 1), Reason::ReservedHeader),
        (Message::new("topic:a", "x").reply_to("nowhere"), Reason::InvalidName),
    ] {
        assert_eq!(rig.offer(message).unwrap_err().reason(), reason);
    }
    rig.send("topic:a");
    assert_eq!(rig.write(), [(1, 1, 1)]);
}

#[test]
fn a_destination_without_credit_fills_its_own_buffer_and_delays_no_other() {
    let mut rig = Rig::new();
    (rig.pending.destination_window, rig.pending.stream_window) = (3 * BATCH_BYTES, usize::MAX);
    let mut written = 0;
    for _ in 0..2 {
        while rig.offer(Message::new("topic:a", &[0; 1000])).unwrap().is_some() {}
        for batch in rig.write_all() {
            assert!(batch.packed.len() <= BATCH_BYTES);
            written += batch.packed.len();
        }
    }
    assert!((2 * BATCH_BYTES..=3 * BATCH_BYTES).contains(&written), "{written}");

    rig.send("topic:b");
    assert_eq!(rig.write(), [(1, 1, 1)]);
    rig.answer(1, 253, None);
    assert_eq!(rig.write(), [(760, 254, 253)]);
}

#[test]
fn the_stream_window_bounds_all_destinations_and_a_large_body_goes_alone() {
    let mut rig = Rig::new();
    for name in ["topic:a", "topic:b", "topic:c"] {
        rig.offer(Message::new(name, &vec![0; 300_000])).unwrap().unwrap();
    }
    assert_eq!(rig.write().len(), 2);
    rig.answer(1, 1, None);
    assert_eq!(rig.write().len(), 1);
}

#[test]
fn credit_for_a_far_home_widens_its_destination_and_the_stream() {
    let mut rig = Rig::new();
    for name in ["topic:a", "topic:b"].repeat(4) {
        rig.offer(Message::new(name, &vec![0; 300_000])).unwrap().unwrap();
    }
    assert_eq!(rig.write().len(), 2);
    rig.pending.widen("topic:a", 1_000_000);
    rig.answer(1, 1, None);
    assert_eq!(
        Vec::from_iter(rig.write_all().into_iter().map(|it| it.destination)),
        ["topic:a"; 3]
    );
}

#[test]
fn a_trickle_that_gets_no_answers_ends_up_in_one_batch() {
    let mut rig = Rig::new();
    let written = (0..2000).flat_map(|_| (rig.send("topic:a"), rig.write()).1).count();
    assert_eq!(written, 1024);
    rig.answer(1, 1, None);
    assert_eq!(rig.write(), [(1025, 2, 976)]);
}

#[test]
fn only_unanswered_persistent_messages_are_resent() {
    let mut rig = Rig::new();
    let receipts = [(); 3].map(|()| rig.send("topic:a"));
    let transient = rig.offer(Message::new("topic:a", "x").transient(true)).unwrap().unwrap();
    assert_eq!(rig.write(), [(1, 1, 3), (1, 1, 1)]);
    rig.answer(1, 1, None);

    rig.disconnect();
    assert_eq!(outcome(transient), Some(Err(Reason::OutcomeUnknown)));
    rig.send("topic:a");
    assert_eq!(rig.write(), [(2, 2, 2), (4, 2, 1)]);
    rig.answer(2, 1, None);
    rig.answer(3, 1, Some(Reason::LimitReached));
    let expected = [Some(Ok(1)), Some(Ok(2)), Some(Err(Reason::OutcomeUnknown))];
    assert_eq!(receipts.map(outcome), expected);
}

#[test]
fn after_a_refusal_the_next_batch_waits_for_a_floor_past_it() {
    let mut rig = Rig::new();
    let [first, second] = [(); 2].map(|()| (rig.send("topic:a"), rig.write()).0);
    rig.answer(1, 1, Some(Reason::LimitReached));
    rig.send("topic:a");
    assert_eq!(rig.write(), []);
    rig.answer(2, 1, Some(Reason::LimitReached));
    assert_eq!(rig.write(), [(3, 3, 1)]);
    assert_eq!([first, second].map(outcome), [Some(Err(Reason::LimitReached)); 2]);
    assert_eq!(rig.pending.take_failure().unwrap().reason(), Reason::LimitReached);
}

#[test]
fn a_resend_steps_over_a_hole_only_at_the_floor() {
    let mut rig = Rig::new();
    for _ in 0..3 {
        rig.send("topic:a");
        rig.write();
    }
    rig.answer(2, 1, Some(Reason::LimitReached));
    rig.disconnect();
    assert_eq!(rig.write(), [(1, 1, 1)]);
    rig.answer(1, 1, None);
    assert_eq!(rig.write(), [(3, 3, 1)]);
}

#[test]
fn a_status_fails_the_first_unanswered_batch_and_no_other() {
    let mut rig = Rig::new();
    let receipts = ["topic:a", "queue:q", "topic:a"].map(|name| (rig.send(name), rig.write()).0);
    rig.answer(1, 1, None);
    let status = Error::new(Reason::LimitReached, "too many queues");
    assert!(rig.pending.reject_one(&status));

    assert_eq!(rig.write(), [(2, 2, 1)]);
    rig.answer(2, 1, None);
    assert_eq!(receipts.map(outcome), [Some(Ok(1)), Some(Err(Reason::LimitReached)), Some(Ok(2))]);
    assert!(!rig.pending.reject_one(&status));
}

#[test]
fn at_its_deadline_a_message_is_unknown_only_if_it_was_ever_written() {
    let mut rig = Rig::new();
    let written = rig.send("topic:a");
    rig.write();
    rig.disconnect();
    let unwritten = rig.send("topic:a");
    assert_eq!(rig.pass(SECOND / 2), Some(rig.now + SECOND / 2));
    let later = rig.send("topic:a");

    assert_eq!(rig.pass(SECOND / 2), Some(rig.now + SECOND / 2));
    assert_eq!(outcome(written), Some(Err(Reason::OutcomeUnknown)));
    assert_eq!(outcome(unwritten), Some(Err(Reason::TimedOut)));
    assert_eq!(rig.write(), [(2, 2, 1)]);

    assert_eq!(rig.pass(SECOND), None);
    assert_eq!(outcome(later), Some(Err(Reason::OutcomeUnknown)));
    assert!(rig.pending.load.written > 0, "the broker still holds it");
    rig.disconnect();
    assert_eq!(rig.pending.load, Load::default());
}

#[test]
fn a_lowered_body_limit_fails_what_no_longer_fits() {
    let mut rig = Rig::new();
    let large = rig.offer(Message::new("topic:a", &vec![0; BATCH_BYTES])).unwrap().unwrap();
    rig.send("topic:a");
    rig.connect(1000);
    assert_eq!(rig.write(), [(1, 1, 1)]);
    assert_eq!(outcome(large), Some(Err(Reason::BodyTooLarge)));
}

#[test]
fn a_forgotten_destination_never_uses_a_number_again() {
    let mut rig = Rig::new();
    let held = rig.send("topic:held");
    rig.send("topic:a");
    rig.write();
    rig.answer(1, 1, None);
    for n in 0..3 * IDLE_DESTINATIONS {
        let destination = format!("topic:n.{n}");
        rig.send(&destination);
        let (first_sequence, ..) = rig.write()[0];
        let confirmed = v1::BatchOutcome { first_sequence, count: 1, ..Default::default() };
        rig.pending.answer(&v1::BatchOutcome { destination, ..confirmed });
    }
    assert!(rig.pending.buffers.len() <= IDLE_DESTINATIONS + 2);

    rig.send("topic:a");
    let (first, floor, _) = rig.write()[0];
    assert!(first > 1 && floor == first);
    rig.pending.abandon(&Error::new(Reason::Quit, "quit"));
    assert_eq!(outcome(held), Some(Err(Reason::OutcomeUnknown)));
}

const THREE_HOURS: Duration = Duration::from_secs(3 * 3600);

#[test]
fn a_producer_that_was_blocked_past_its_timeout_goes_on_in_sequence() {
    let mut rig = Rig::new();
    let blocked = rig.send("topic:a");
    assert_eq!(rig.write(), [(1, 1, 1)]);
    rig.pass(THREE_HOURS);
    assert_eq!(outcome(blocked), Some(Err(Reason::OutcomeUnknown)));

    let later = rig.send("topic:a");
    assert_eq!(rig.write(), [(2, 1, 1)]);
    rig.answer(1, 2, None);
    assert_eq!(outcome(later), Some(Ok(2)));
}

#[test]
fn a_proxy_waits_for_a_full_queue_without_limit() {
    let mut rig = Rig::with(Pending::new(true));
    let written = rig.send("topic:a");
    rig.write();
    let waiting = rig.send("topic:a");
    assert!(rig.pass(THREE_HOURS).is_some_and(|next| next > rig.now));

    assert_eq!(rig.write(), [(2, 1, 1)]);
    rig.answer(1, 2, None);
    assert_eq!([written, waiting].map(outcome), [Some(Ok(1)), Some(Ok(2))]);
}

#[test]
fn a_proxy_resends_nothing_that_its_home_may_have_forgotten() {
    let mut rig = Rig::with(Pending::new(true));
    let old = rig.send("topic:a");
    rig.write();
    rig.pass(THREE_HOURS);
    rig.send("topic:a");
    rig.write();

    rig.disconnect();
    rig.connect(1 << 20);
    assert_eq!(outcome(old), Some(Err(Reason::OutcomeUnknown)));
    assert_eq!(rig.write(), [(2, 2, 1)]);
}

#[tokio::test]
async fn a_message_is_confirmed_without_waiting_for_the_rest_of_its_batch() {
    let mut rig = Rig::new();
    let [first, second, third] = [(); 3].map(|()| tokio::spawn(rig.send("topic:a")));
    assert_eq!(rig.write(), [(1, 1, 3)]);
    for (number, waiting) in [(1, first), (2, second)] {
        tokio::task::yield_now().await;
        assert!(!waiting.is_finished());
        rig.answer(number, 1, None);
        let woken = tokio::time::timeout(60 * SECOND, waiting).await;
        assert_eq!(woken.unwrap().unwrap().unwrap().sequence, number);
    }
    drop(rig);
    assert_eq!(third.await.unwrap().unwrap_err().reason(), Reason::OutcomeUnknown);
}
