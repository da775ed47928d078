//! Sends dead letters back. One that has nowhere to go stays, and the answer says why.

use std::collections::BTreeMap;

use spanmq_api::{
    Destination, Error, Reason, Selector,
    checks::{invalid, parse_selector, stored_selector},
    internal::v1::{Found, Lookup, to_home::Request, to_relay::Answer},
    v1::{Kept, RedriveQueueRequest},
    without_owner,
};
use spanmq_store::{Room, StoreResult};

use crate::{
    access::Account,
    batch::IndexedBatch,
    context::Context,
    dead_letters::{Origin, origin, revived},
    delivery::{Delivery, QueueDelivery},
    offsets::{Span, length, runs_by},
    outbox,
    placement::serves,
    planted::Planted,
    queues,
    request::{RequestResult, Route, to_home},
    trace_step::TraceStep,
    work::CLOSE_LOOK,
};

const MAX_REDRIVES: usize = 64;
/// How long a redrive waits for another home to say which subscriptions it has.
const LOOKUP_MS: u64 = 3_000;
/// Redrives log about this much in a millisecond, so that they make no other queue's sync long.
const SLICE_BYTES: u64 = 32 << 10;
/// After this much they wait for the log to commit it.
const UNCOMMITTED_BYTES: u64 = 1 << 20;
/// The work of sending one letter back.
const EACH: u64 = 3 * CLOSE_LOOK;
/// Further causes are counted together.
const MAX_CAUSES: usize = 100;

/// The selectors of the subscriptions that a letter would reach, or why it would reach none.
type Subscriptions = Result<Vec<Option<Selector>>, Error>;

/// The redrives that are under way. Each goes on a little at each flush.
#[derive(Default)]
pub struct Redrives {
    by_route: BTreeMap<Route, Redrive>,
    begun: u64,
    /// They go on at this time, once this many records have committed.
    resume: (u64, u64),
    /// What they have logged since they last waited for the log.
    logged_bytes: u64,
}

#[derive(Default)]
struct Redrive {
    queue: u32,
    /// What was there at the start, so that a message that dies again does not go round.
    rest: Span,
    selector: Option<Selector>,
    /// A letter stays if this account may neither publish to nor manage where it came from.
    caller: Option<Account>,
    limit: u64,
    done: u64,
    kept: Vec<Kept>,
    /// What other homes have said, by the home and [`subscription_of`].
    known: BTreeMap<(u32, (String, String)), Subscriptions>,
    asking: Option<Asking>,
    /// The ID of its last lookup. The upper half tells it from other redrives' IDs.
    lookup_id: u64,
    /// Homes that have failed to answer, and are not waited for again.
    silent: Vec<u32>,
}

/// A lookup that another home has yet to answer.
struct Asking {
    home: u32,
    origin: Origin,
    until_ms: u64,
}

/// The durable name with the pattern, or with the topic if the letter names no pattern.
fn subscription_of(origin: &Origin) -> (String, String) {
    let pattern =
        if origin.pattern.is_empty() { origin.destination.as_str() } else { &origin.pattern };
    (origin.durable.clone(), pattern.to_owned())
}

fn title(origin: &Origin) -> String {
    let (durable, pattern) = subscription_of(origin);
    format!("durable subscription {:?} to {pattern}", without_owner(&durable))
}

fn subscriptions_in(found: &Found, origin: &Origin) -> Subscriptions {
    if found.moving {
        let message = format!("{} is moving to another home; try again", title(origin));
        return Err(Error::new(Reason::Unavailable, message));
    }
    if found.subscriptions.is_empty() {
        let message = format!("there is no {}; subscribe again first", title(origin));
        return Err(Error::new(Reason::NotFound, message));
    }
    found.subscriptions.iter().map(stored_selector).collect()
}

/// The durable subscriptions here that a letter would go back to.
fn look_up(cx: &mut Context, lookup: &Lookup) -> Found {
    let topic = lookup.topic.parse::<Destination>().ok().filter(|topic| serves(cx, topic));
    let all = topic.iter().flat_map(|topic| cx.state.subscriptions(topic)).collect::<Vec<_>>();
    let queues = all.iter().map(|id| &cx.state.queues[id]);
    let called = queues.filter(|queue| queue.is_called(&lookup.durable, &lookup.pattern));
    let subscriptions = called.map(|queue| queue.created.clone()).collect();
    Found { id: lookup.id, subscriptions, moving: topic.is_none() }
}

pub fn answer_lookup(cx: &mut Context, home: u32, lookup: &Lookup) {
    let found = look_up(cx, lookup);
    cx.effects.send(home, to_home(0, Request::Found(found)));
}

impl Redrives {
    pub fn begin(
        &mut self,
        cx: &mut Context,
        route: Route,
        request: &RedriveQueueRequest,
        account: &str,
    ) -> RequestResult<()> {
        let queue = queues::existing(cx, &request.destination, &request.durable)?;
        if self.by_route.len() >= MAX_REDRIVES {
            return Err(cx.unavailable("is busy with other redrives").into());
        }
        self.begun += 1;
        let redrive = Redrive {
            queue,
            rest: 0..cx.queue(queue).backlog.live.end(),
            selector: parse_selector(&request.selector)?,
            caller: cx.grants_of(account)?.map(|grants| grants.account),
            limit: if request.max_messages == 0 { u64::MAX } else { request.max_messages },
            lookup_id: self.begun << 32,
            ..Redrive::default()
        };
        self.by_route.insert(route, redrive);
        Ok(())
    }

    pub fn closed(&mut self, peer: u32) {
        self.by_route.retain(|route, _| route.peer != peer);
    }

    pub fn is_empty(&self) -> bool {
        self.by_route.is_empty()
    }

    /// When there is more to do, unless that waits for the disk or for another home.
    pub fn next_deadline(&self, cx: &Context) -> Option<u64> {
        let is_ready =
            |it: &Redrive| it.asking.is_none() && !cx.work.waiting_for_disk.contains(&it.queue);
        let (at_ms, records) = self.resume;
        (self.by_route.values().any(is_ready) && cx.log.committed() >= records)
            .then_some(at_ms.max(cx.now_ms))
    }

    pub fn advance(&mut self, cx: &mut Context, delivery: &mut Delivery) -> StoreResult {
        if self.by_route.is_empty()
            || cx.now_ms < self.resume.0
            || cx.log.committed() < self.resume.1
        {
            return Ok(());
        }
        cx.work.begin_slice();
        let before = cx.log.uncommitted_bytes();
        for (route, mut redrive) in std::mem::take(&mut self.by_route) {
            if let Some(asking) = redrive.asking.take_if(|it| it.until_ms <= cx.now_ms) {
                redrive.silent.push(asking.home);
            }
            let queue = cx.state.queues.get(&redrive.queue);
            if cx.log.room(0) == Room::Full {
                let message = format!("{}; {} were redriven", cx.disk_full(), redrive.done);
                cx.refuse(route, Error::new(Reason::DiskFull, message));
            } else if queue.is_some_and(|it| it.is_stopped()) {
                let message = format!("the queue has moved; {} were redriven", redrive.done);
                cx.refuse(route, Error::new(Reason::OutcomeUnknown, message));
            } else if queue.is_none() || redrive.advance(&mut delivery.queue(cx, redrive.queue))? {
                redrive.kept.into_iter().for_each(|kept| cx.answer(route, Answer::Kept(kept)));
                cx.answer(route, Answer::Affected(redrive.done));
            } else {
                self.by_route.insert(route, redrive);
            }
        }
        let logged = cx.log.uncommitted_bytes() - before;
        self.resume.0 = cx.now_ms + u64::from(logged > 0 && !self.by_route.is_empty());
        self.logged_bytes += logged;
        if self.logged_bytes >= UNCOMMITTED_BYTES {
            (self.resume.1, self.logged_bytes) = (cx.log.appended(), 0);
        }
        Ok(())
    }

    /// Takes another home's answer to a lookup.
    pub fn take_found(&mut self, home: u32, found: &Found) {
        for redrive in self.by_route.values_mut().filter(|it| it.lookup_id == found.id) {
            if let Some(Asking { origin, .. }) = redrive.asking.take_if(|it| it.home == home) {
                let subscriptions = subscriptions_in(found, &origin);
                redrive.known.insert((home, subscription_of(&origin)), subscriptions);
            }
        }
    }
}

impl Redrive {
    /// Notes that some letters stay, and why.
    fn keep(&mut self, count: u64, why: Error) {
        let others = || Error::new(Reason::LimitReached, "there are more causes than are listed");
        let mut refusal = Some(why.into());
        if self.kept.len() >= MAX_CAUSES && !self.kept.iter().any(|it| it.refusal == refusal) {
            refusal = Some(others().into());
        }
        match self.kept.iter_mut().find(|kept| kept.refusal == refusal) {
            Some(kept) => kept.count += count,
            None => self.kept.push(Kept { count, refusal }),
        }
    }

    /// Does a slice of the work. True when all is done.
    fn advance(&mut self, queue: &mut QueueDelivery) -> StoreResult<bool> {
        let until_bytes = queue.cx.log.uncommitted_bytes() + SLICE_BYTES;
        while queue.cx.work.left() > 0
            && self.asking.is_none()
            && queue.cx.log.uncommitted_bytes() < until_bytes
            && queue.fetch_unheld(self.rest.clone())
        {
            let (left, next) = (self.limit - self.done, queue.read_unheld(self.rest.clone())?);
            let Some((batch, run)) = next.filter(|_| left > 0) else { return Ok(true) };
            let run = run.start..run.end.min(run.start.saturating_add(left));
            let run = queue.cx.work.within_slice(run, EACH);
            let (selector, backlog) = (self.selector.as_ref(), queue.backlog());
            let chosen =
                |at| backlog.selects(selector, &batch, at).then(|| origin(&batch.open(at).0));
            let (work, runs) = (length(&run) * EACH, Vec::from_iter(runs_by(run, chosen)));
            queue.cx.work.add(work);
            for (run, chosen) in runs {
                match chosen {
                    None => {}
                    Some(None) => self.keep(length(&run), invalid("they are not dead letters")),
                    Some(Some(to)) => match self.subscriptions(queue.cx, &to) {
                        None => break,
                        Some(Err(why)) => self.keep(length(&run), why),
                        Some(Ok(selectors)) => self.revive(queue, &batch, &run, &to, &selectors),
                    },
                }
                self.rest.start = run.end;
            }
        }
        Ok(false)
    }

    /// Sends back those of some letters that one of the selectors matches.
    fn revive(
        &mut self,
        queue: &mut QueueDelivery,
        letters: &IndexedBatch,
        run: &Span,
        origin: &Origin,
        selectors: &[Option<Selector>],
    ) {
        let Some(batch) = revived(letters, run, origin) else { return };
        let matches =
            |at, it: &Option<_>| it.as_ref().is_none_or(|it| batch.matches(at, it, false, 0));
        let is_wanted = |at| selectors.iter().any(|it| matches(at, it));
        for (run, is_wanted) in runs_by(run.clone(), is_wanted) {
            if let Some(part) = IndexedBatch::new(batch.part(&run), None).filter(|_| is_wanted) {
                if !Planted::LostRedrive.is_on() {
                    outbox::enqueue(queue.cx, &part);
                }
                self.done += length(&run);
                queue.discard(letters, run, TraceStep::Redriven);
            } else {
                let message = format!("the selector of {} does not match", title(origin));
                self.keep(length(&run), Error::new(Reason::SubscriptionConflict, message));
            }
        }
    }

    /// Where letters would go back to. `None` while their topic's home is being asked.
    fn subscriptions(&mut self, cx: &mut Context, origin: &Origin) -> Option<Subscriptions> {
        let grants =
            cx.policy.access.as_ref().and_then(|it| Some(it.grants_of(self.caller.clone()?)));
        if let Some(Err(why)) = grants.map(|it| it.check_send_back(&origin.destination)) {
            return Some(Err(why));
        }
        if origin.durable.is_empty() {
            // A queue takes anything, and is made if it is not there.
            return Some(Ok(vec![None]));
        }
        let home = cx.policy.home_of(&origin.destination);
        if let Some(known) = self.known.get(&(home, subscription_of(origin))) {
            return Some(known.clone());
        }
        self.lookup_id += 1;
        let Origin { destination, durable, pattern } = origin.clone();
        let lookup =
            Lookup { id: self.lookup_id, topic: destination.to_string(), durable, pattern };
        if home == cx.policy.me {
            return Some(subscriptions_in(&look_up(cx, &lookup), origin));
        }
        if !cx.open_peers.contains(&home) || self.silent.contains(&home) {
            let (name, title) = (cx.policy.name(home), title(origin));
            let message = format!("broker {name}, the home of {title}, does not answer; try again");
            return Some(Err(Error::new(Reason::Unavailable, message)));
        }
        cx.effects.send(home, to_home(0, Request::Lookup(lookup.into())));
        let until_ms = cx.now_ms + LOOKUP_MS;
        self.asking = Some(Asking { home, origin: origin.clone(), until_ms });
        None
    }
}
