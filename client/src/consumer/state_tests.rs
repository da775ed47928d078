//! What a consumer writes, and what it declares after a reconnect.

use spanmq_api::{Token, v1::Drained};

use super::*;

fn stored(prefetch: u32) -> State {
    let mut state = State::new(Subscribe { prefetch: Some(prefetch), ..Default::default() }, true);
    state.declare();
    state
}

fn range(first_offset: u64, count: u32) -> TokenRange {
    TokenRange { lease: 7, first_offset, count }
}

fn deliver(state: &mut State, offset: u64, bytes: usize) {
    let (tokens, packed) = (Some(range(offset, 1)), vec![0; bytes].into());
    let batches = vec![DeliveryBatch { tokens, packed, ..Default::default() }];
    state.read(ConsumeResponse { batches, ..Default::default() });
}

fn answer(state: &mut State, id: u64) {
    state.read(ConsumeResponse { settled: Some(Settled { id, stale: 0 }), ..Default::default() });
}

fn ack(state: &mut State, offset: u64) {
    drop(state.requests.settle(Action::Ack, Token { lease: 7, offset }));
}

#[test]
fn acks_that_wait_together_travel_as_ranges_and_are_resent_as_held() {
    let mut state = stored(32);
    [1, 2, 3, 9].into_iter().for_each(|offset| ack(&mut state, offset));
    let first = state.write().unwrap().settle.unwrap();
    assert_eq!((first.ranges, first.resent), (vec![range(1, 3), range(9, 1)], false));
    ack(&mut state, 10);
    deliver(&mut state, 11, 2);

    let declared = state.declare();
    assert_eq!(declared.generation, 2);
    assert_eq!(declared.held, [range(1, 3), range(9, 1), range(10, 1), range(11, 1)]);
    let resent = [(); 2].map(|()| state.write().unwrap().settle.unwrap().resent);
    assert_eq!((resent, state.write()), ([true, false], None));
}

#[test]
fn a_waiting_pull_is_declared_on_each_connection_and_a_served_one_is_not() {
    let mut state = stored(0);
    state.begin_receive(false);
    for _ in 0..3 {
        assert_eq!(state.write().unwrap().pull.unwrap().count, 1);
        state.declare();
    }
    deliver(&mut state, 1, 2);
    state.declare();
    assert_eq!(state.write(), None);
}

#[test]
fn what_crosses_a_withdrawal_goes_back_and_nothing_overtakes_it() {
    let mut state = stored(0);
    state.begin_receive(false);
    state.write();
    state.end_receive();
    assert_eq!(state.write().unwrap().pull.unwrap().count, 0);

    deliver(&mut state, 1, 2);
    state.begin_receive(true);
    deliver(&mut state, 2, 2);
    assert!(state.take().is_none());
    for offset in [1, 2] {
        let request = state.write().unwrap();
        let settle = request.settle.unwrap();
        assert_eq!((settle.action(), request.pull), (Action::Release, None));
        assert_eq!(settle.ranges, [range(offset, 1)]);
        answer(&mut state, settle.id);
    }
    let pull = state.write().unwrap().pull.unwrap();
    for (id, is_pulling) in [(pull.id - 1, true), (pull.id, false)] {
        state.read(ConsumeResponse { drained: Some(Drained { id }), ..Default::default() });
        assert_eq!(state.is_pulling(), is_pulling);
    }
}

#[test]
fn a_full_inbox_stops_the_reading_unless_an_answer_is_due() {
    let mut state = stored(32);
    deliver(&mut state, 2, STORED_READ_AHEAD_BYTES);
    assert!(!state.should_read());
    ack(&mut state, 1);
    assert!(state.should_read());
}

#[test]
fn a_delivery_can_be_handled_inside_catch_unwind() {
    let deliveries = Vec::<crate::Delivery>::new();
    assert_eq!(std::panic::catch_unwind(|| deliveries.len()).ok(), Some(0));
}
