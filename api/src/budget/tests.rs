use futures::{FutureExt, future::BoxFuture};

use super::*;

const MIB: usize = 1 << 20;

fn budget() -> Budget {
    Budget::new(Kind::Broker, 256 * MIB)
}

fn publish(budget: &Budget, user: User, bytes: usize) -> BoxFuture<'_, Reservation> {
    budget.reserve(Holder::Publishing, user, bytes).boxed()
}

/// Reserves for each user in turn, until none gets any more.
fn fill(budget: &Budget, users: std::ops::Range<User>, bytes: usize) -> Vec<Reservation> {
    let mut held = Vec::new();
    loop {
        let before = held.len();
        held.extend(users.clone().filter_map(|user| publish(budget, user, bytes).now_or_never()));
        if held.len() == before {
            return held;
        }
    }
}

#[test]
fn all_holders_together_stay_inside_the_budget_whichever_comes_first() {
    for first in 0..Holder::ALL.len() {
        let (budget, mut held) = (budget(), Vec::new());
        for holder in Holder::ALL.into_iter().cycle().skip(first).take(Holder::ALL.len()) {
            held.extend(std::iter::from_fn(|| budget.admit(holder, MIB / 4, "more").ok()));
        }
        let total: usize = held.iter().map(Reservation::bytes).sum();
        assert!((150 * MIB..216 * MIB).contains(&total), "{first}: {total}");
        let error = budget.admit(Holder::Clients, MIB, "another stream").unwrap_err();
        let text = "there is no room for another stream: the broker's memory budget is 256 MiB";
        assert_eq!(error, unavailable(text));
        drop(held);
        assert!(budget.usage().holders.iter().all(|(_, held, _)| *held == 0));
    }
}

#[test]
fn memory_that_nobody_has_counted_keeps_new_clients_out_too() {
    let budget = budget();
    budget.set_resident(240 * MIB);
    let _few = budget.admit(Holder::Clients, 15 * MIB, "a few").unwrap();
    assert!(budget.admit(Holder::Clients, MIB, "more").is_err());
    budget.set_resident(100 * MIB);
    assert!(budget.admit(Holder::Clients, MIB, "more").is_ok());
}

#[test]
fn users_that_are_stuck_leave_room_for_others() {
    let budget = budget();
    let _few = fill(&budget, 0..8, MIB);
    assert!(publish(&budget, 1_000, 3 * MIB).now_or_never().is_some());
    let _many = fill(&budget, 8..500, MIB);
    assert!(publish(&budget, 1_000, 3 * MIB).now_or_never().is_none());
    assert!(publish(&budget, 1_000, MIB / 4).now_or_never().is_some());
    assert!(budget.reserve(Holder::Requests, 0, MIB).now_or_never().is_some());
    assert!(budget.room(Holder::Publishing) > 0);
}

#[test]
fn a_user_is_served_in_order_and_one_that_gives_up_holds_nobody_back() {
    let budget = budget();
    let mut held = fill(&budget, 0..1, MIB);
    let mut waiting = [8 * MIB, MIB, 1].map(|bytes| publish(&budget, 0, bytes));
    let ready = |it: &mut BoxFuture<'_, Reservation>| it.now_or_never();
    assert!(waiting.iter_mut().all(|it| ready(it).is_none()));
    held.truncate(held.len() - 2);
    let [mut large, mut middle, mut small] = waiting;
    assert!(ready(&mut large).is_none() && ready(&mut small).is_none());
    assert_eq!(budget.usage().waiting, 3);
    drop(large);
    assert_eq!([ready(&mut middle), ready(&mut small)].map(|it| it.unwrap().bytes()), [MIB, 1]);
    assert_eq!(budget.usage().waiting, 0);
}

#[test]
fn a_waiter_is_served_when_clients_leave_or_the_limit_rises() {
    let makers: [fn(&Budget, &mut Reservation); 2] =
        [|_, clients| clients.resize(0), |budget, _| budget.set_limit(1 << 30)];
    for make_room in makers {
        let budget = budget();
        let mut clients = budget.charge(Holder::Clients, None, 100 * MIB);
        let _held = fill(&budget, 0..1, MIB);
        let mut waiting = publish(&budget, 0, MIB);
        assert!((&mut waiting).now_or_never().is_none());
        make_room(&budget, &mut clients);
        assert!(waiting.now_or_never().is_some());
    }
}

#[test]
fn attached_bytes_count_until_their_last_part_goes() {
    let budget = budget();
    let mut pressed = budget.deliveries_pressed().boxed();
    assert!((&mut pressed).now_or_never().is_none());
    let whole = budget.charge(Holder::Deliveries, None, 30 * MIB).attach("body".into());
    let part = whole.slice(1..2);
    drop(whole);
    assert!(pressed.now_or_never().is_some() && budget.is_pressed(Holder::Deliveries));
    drop(part);
    assert!(!budget.is_pressed(Holder::Deliveries));
}
