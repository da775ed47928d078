//! A session's subscriptions, and the legs that bring their messages.
//!
//! At QoS 0 a subscription is a live one. Above that, and when it is shared, a durable subscription
//! has its persistent messages, and a live one its transient ones. Retained messages come before both.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use spanmq_api::{
    Error, Selector,
    v1::{Action, Delivery, Keeper, Pull, Subscribe, start::Point},
};
use spanmq_front::session::{Role, Source};

use crate::{
    client::Client,
    convert::Own,
    deliveries::{Deliveries, Manner},
    entries::{Kept, SubscriptionEntry},
    flights::acknowledge,
    names::{self, Wanted},
    protocol::{Due, Leg, Promise, Purpose},
};

/// Retained messages cannot be given back, so few are asked for at a time.
const SNAPSHOT_PULL: u32 = 8;
const SUBSCRIPTION_BYTES: usize = 192;

#[derive(Default)]
struct Subscription {
    entry: SubscriptionEntry,
    /// As in [`Wanted`].
    is_open: bool,
    is_shared: bool,
    legs: Vec<u64>,
    has_live_legs: bool,
    has_durable_legs: bool,
    /// Its new messages wait, for its SUBACK or behind the retained ones.
    is_held: bool,
}

/// A leg that brings retained messages.
struct Snapshot {
    subscription: u64,
    leg: u64,
    /// What its pull has yet to bring, until that is answered.
    awaited: Option<u32>,
}

#[derive(Default)]
pub struct Subscriptions {
    all: BTreeMap<u64, Box<Subscription>>,
    /// They are read one after another.
    snapshots: VecDeque<Snapshot>,
    /// The subscriptions that wait to be held no longer, and those that are owed retained messages.
    starting: BTreeSet<u64>,
    /// The legs that wait for room, and those that give back all that comes until their pull is answered.
    starved: BTreeSet<u64>,
    spilling: BTreeSet<u64>,
    with_no_local: usize,
    bytes: usize,
}

/// The durable subscriptions that stand for an entry, to be kept for so long.
fn durables(client: &Client, key: u64, entry: &SubscriptionEntry, keep_ms: u64) -> Vec<Subscribe> {
    let Ok(wanted) = names::wanted(&entry.filter) else { return Vec::new() };
    let durable = match wanted.group {
        Some(_) => share_of(&wanted),
        None => format!("mqtt:{}:{key:x}", client.link.client_id),
    };
    let keeper = Some(Keeper { id: key, generation: client.session.generation, keep_ms });
    let to = Subscribe { durable, keeper, settles_together: true, ..Subscribe::default() };
    wanted
        .patterns
        .iter()
        .map(|it| Subscribe { destination: it.to_string(), ..to.clone() })
        .collect()
}

/// `a/#` and `a` have a pattern in common, and are two subscriptions.
fn share_of(Wanted { group, patterns, .. }: &Wanted) -> String {
    group.map_or(String::new(), |it| {
        format!("$share/{it}{}", if patterns.len() > 1 { "/#" } else { "" })
    })
}

fn open_leg(
    client: &mut Client,
    purpose: Purpose,
    to: Subscribe,
    promise: &Promise,
) -> Option<u64> {
    client.legs.open(
        &mut client.link,
        (Role::Consumer(purpose), Source::Consume(None)),
        to,
        promise.part(),
    )
}

/// Tells the homes of an entry's durable subscriptions how long to keep those.
fn notify(client: &mut Client, (key, entry): (u64, &SubscriptionEntry), keep_ms: u64, due: Due) {
    client.promising(due, |client, promise| {
        for to in durables(client, key, entry, keep_ms).into_iter().filter(|_| entry.is_durable) {
            open_leg(client, Purpose::Notice, to, promise);
        }
    });
}

/// Gives up the durable subscriptions of an entry. [`Due::Released`] follows.
pub fn release(client: &mut Client, key: u64, entry: &SubscriptionEntry) {
    notify(client, (key, entry), 0, Due::Released(key));
}

impl Subscriptions {
    pub fn len(&self) -> usize {
        self.all.len()
    }

    pub fn find(&self, filter: &str) -> Option<(u64, &SubscriptionEntry)> {
        self.all.iter().find(|(_, it)| it.entry.filter == filter).map(|(key, it)| (*key, &it.entry))
    }

    pub fn has_no_local(&self) -> bool {
        self.with_no_local > 0
    }

    /// Adds one, or changes its options. It is held until [`Self::start`].
    pub fn set(
        &mut self,
        client: &mut Client,
        key: u64,
        entry: SubscriptionEntry,
    ) -> Result<(), Error> {
        let Wanted { is_open, group, .. } = names::wanted(&entry.filter)?;
        let (is_shared, known) = (group.is_some(), self.take(key).unwrap_or_default());
        let it = Subscription { entry, is_open, is_shared, is_held: true, ..*known };
        client.legs.touch(&it.legs);
        self.with_no_local += usize::from(it.entry.no_local);
        self.bytes += SUBSCRIPTION_BYTES + it.entry.filter.len();
        self.all.insert(key, it.into());
        Ok(())
    }

    fn take(&mut self, key: u64) -> Option<Box<Subscription>> {
        let it = self.all.remove(&key)?;
        self.with_no_local -= usize::from(it.entry.no_local);
        self.bytes -= SUBSCRIPTION_BYTES + it.entry.filter.len();
        self.starting.remove(&key);
        Some(it)
    }

    /// Opens the legs that it lacks. [`Due::Opened`] follows.
    pub fn open(&mut self, client: &mut Client, key: u64) {
        client.promising(Due::Opened(key), |client, promise| {
            let Some(it) = self.all.get_mut(&key) else { return };
            let Ok(wanted) = names::wanted(&it.entry.filter) else { return };
            if it.entry.is_durable && !std::mem::replace(&mut it.has_durable_legs, true) {
                for to in durables(client, key, &it.entry, client.session.expiry_ms) {
                    it.legs.extend(open_leg(client, Purpose::Durable(key), to, promise));
                }
            }
            if !std::mem::replace(&mut it.has_live_legs, true) {
                let selector =
                    it.entry.is_durable.then(|| format!("{} (TRUE)", Selector::TRANSIENT_AND));
                let to = Subscribe {
                    selector: selector.unwrap_or_default(),
                    share: share_of(&wanted),
                    ..Default::default()
                };
                for pattern in &wanted.patterns {
                    let to = Subscribe { destination: pattern.to_string(), ..to.clone() };
                    it.legs.extend(open_leg(client, Purpose::Live(key), to, promise));
                }
            }
        });
    }

    /// Asks for the retained messages that it is owed, as they are now. [`Due::Opened`] follows.
    pub fn open_snapshots(&mut self, client: &mut Client, key: u64) {
        self.close_snapshots(client, key);
        client.promising(Due::Opened(key), |client, promise| {
            let owed = self.all.get(&key).filter(|it| it.entry.is_owed_retained);
            let wanted = owed.and_then(|it| names::wanted(&it.entry.filter).ok());
            for pattern in wanted.into_iter().flat_map(|it| it.patterns) {
                let start = Some(Point::Snapshot(true).into());
                let to =
                    Subscribe { destination: pattern.to_string(), start, ..Default::default() };
                let leg = open_leg(client, Purpose::Snapshot(key), to, promise);
                self.snapshots.extend(leg.map(|leg| Snapshot {
                    subscription: key,
                    leg,
                    awaited: None,
                }));
            }
        });
    }

    fn close_snapshots(&mut self, client: &mut Client, key: u64) {
        let own = self.snapshots.iter().filter(|it| it.subscription == key);
        client.close_legs(own.map(|it| it.leg), Due::Nothing);
        self.snapshots.retain(|it| it.subscription != key);
    }

    /// The client has been told of it, so its messages may follow. Its new ones wait behind its retained
    /// ones, unless the homes of those are late.
    pub fn start(&mut self, client: &mut Client, key: u64, is_late: bool) {
        if let Some(it) = self.all.get_mut(&key) {
            it.is_held &= !is_late;
            client.legs.touch(&it.legs);
            self.starting.insert(key);
        }
    }

    /// Ends a subscription. `due` follows once its legs have closed.
    pub fn end(&mut self, client: &mut Client, deliveries: &mut Deliveries, key: u64, due: Due) {
        self.close_snapshots(client, key);
        deliveries.withdraw(key);
        let Some(it) = self.take(key) else { return client.close_legs([], due) };
        it.legs.iter().for_each(|leg| _ = (self.starved.remove(leg), self.spilling.remove(leg)));
        client.close_legs(it.legs, due);
        // Otherwise its durable subscriptions go as those legs quit.
        if client.session.is_lasting() {
            client.session.disown(key, Kept::Subscription(it.entry.clone()));
            release(client, key, &it.entry);
        }
    }

    /// Closes all legs, as the connection ends. Its client may have changed the session's expiry.
    pub fn close(&mut self, client: &mut Client, new_expiry_ms: Option<u64>) {
        let Self { all, snapshots, .. } = std::mem::take(self);
        let legs = all.values().flat_map(|it| it.legs.iter().copied());
        client.close_legs(legs.chain(snapshots.iter().map(|it| it.leg)), Due::Nothing);
        for ((key, it), keep_ms) in all.iter().zip(new_expiry_ms.into_iter().cycle()) {
            notify(client, (*key, &it.entry), keep_ms, Due::Nothing);
        }
    }

    /// Takes what a leg has brought. `is_drained` says that its latest pull has been answered.
    pub fn take_in(
        &mut self,
        (client, out): (&mut Client, &mut Deliveries),
        (leg, purpose): (u64, Purpose),
        deliveries: Vec<Delivery>,
        is_drained: bool,
    ) {
        let (Purpose::Live(key) | Purpose::Durable(key) | Purpose::Snapshot(key)) = purpose else {
            return;
        };
        let is_retained = purpose == Purpose::Snapshot(key);
        if is_retained {
            self.count_retained(client, leg, deliveries.len() as u32, is_drained);
        } else if purpose == Purpose::Durable(key)
            && !deliveries.is_empty()
            && out.is_overfull()
            && self.spilling.insert(leg)
        {
            let withdrawal = Pull { no_wait: true, ..Pull::default() };
            client.legs.get_mut(leg).into_iter().for_each(|leg| leg.pull(withdrawal));
        }
        let is_spilling =
            if is_drained { self.spilling.remove(&leg) } else { self.spilling.contains(&leg) };
        let Some(Subscription { entry, is_open, .. }) = self.all.get(&key).map(|it| &**it) else {
            return;
        };
        let SubscriptionEntry { subscription_id, retain_as_published, .. } = *entry;
        for delivery in deliveries {
            let (own, token) =
                (Own::of(&delivery), Some(&delivery.token).filter(|it| !it.is_empty()));
            let token = token.and_then(|it| it.parse().ok());
            let qos = own.published_qos(delivery.transient).min(entry.qos as u8);
            let manner = Manner {
                subscription: key,
                subscription_id,
                qos,
                retain_as_published,
                is_retained,
            };
            if is_spilling {
                client.legs.settle(leg, Action::Release, token);
            } else if *is_open && names::is_hidden(&delivery.destination)
                || entry.no_local && own.sender == client.session.id && !is_retained
            {
                acknowledge(client, token.map(|it| (leg, it)));
            } else if purpose != Purpose::Live(key) {
                out.push(delivery, manner, token.map(|it| (leg, it)));
            } else if delivery.transient || !entry.is_durable {
                out.send_now(client, (&delivery, &own), manner);
            }
        }
    }

    /// A snapshot has ended where it leaves a pull unfilled.
    fn count_retained(&mut self, client: &mut Client, leg: u64, count: u32, is_drained: bool) {
        let Some(first) = self.snapshots.front_mut().filter(|it| it.leg == leg) else { return };
        first.awaited = first.awaited.map(|it| it.saturating_sub(count));
        if is_drained && first.awaited.take().is_some_and(|left| left > 0) {
            self.snapshots.pop_front();
            client.close_legs([leg], Due::Nothing);
        }
    }

    /// Lets new messages follow the retained ones, and notes when the client has those.
    fn advance_starting(&mut self, client: &mut Client, out: &Deliveries) {
        let reading = BTreeSet::from_iter(self.snapshots.iter().map(|it| it.subscription));
        let has_unsent = out.has_retained_unsent();
        self.starting.retain(|key| {
            let Some(it) = self.all.get_mut(key) else { return false };
            if it.entry.is_owed_retained && (has_unsent || reading.contains(key)) {
                return true;
            }
            if std::mem::take(&mut it.is_held) {
                client.legs.touch(&it.legs);
            }
            if it.entry.is_owed_retained && !out.has_retained_in_flight(*key) {
                it.entry.is_owed_retained = false;
                client.session.set(*key, Kept::Subscription(it.entry.clone()));
            }
            it.entry.is_owed_retained
        });
        if self.starting.is_empty() && self.snapshots.is_empty() {
            // Empty ones keep their room.
            (self.starting, self.snapshots) = Default::default();
        }
    }

    /// Has the legs that have room ask for more.
    pub fn prepare_pulls(&mut self, client: &mut Client, out: &Deliveries) {
        if !self.starting.is_empty() {
            self.advance_starting(client, out);
        }
        if out.room(false) == 0 {
            return;
        }
        std::mem::take(&mut self.starved).into_iter().for_each(|leg| client.legs.touch(&[leg]));
        if let Some(first) = self.snapshots.front_mut()
            && first.awaited.is_none()
            && self.starting.contains(&first.subscription)
            && let Some(leg) = client.legs.get_mut(first.leg)
        {
            first.awaited = Some(SNAPSHOT_PULL);
            leg.pull(Pull { count: SNAPSHOT_PULL, no_wait: true, ..Pull::default() });
        }
    }

    /// Renews the pull of a leg that has been touched.
    pub fn pull(&mut self, out: &Deliveries, purpose: Purpose, leg: &mut Leg) {
        let (Purpose::Live(key) | Purpose::Durable(key)) = purpose else { return };
        let Some(it) = self.all.get(&key).filter(|_| !self.spilling.contains(&leg.number)) else {
            return;
        };
        let count = match purpose {
            _ if it.is_held => 0,
            Purpose::Live(_) => u32::MAX,
            _ => out.room(it.is_shared),
        };
        if it.is_held && leg.outstanding > 0 || count > 0 && leg.outstanding <= count / 2 {
            leg.pull(Pull { count, ..Pull::default() });
        } else if !it.is_held && leg.outstanding == 0 {
            self.starved.insert(leg.number);
        }
    }

    pub fn memory_bytes(&self) -> usize {
        self.bytes
    }
}
