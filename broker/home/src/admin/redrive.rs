//! Sends dead letters back. One that has nowhere to go stays, and the answer says why.

use std::collections::BTreeMap;

use spanmq_api::{
    Destination, Error, Reason, Selector,
    checks::{invalid, parse_selector, stored_selector},
    internal::v1::{Found, Lookup, to_home::Request},
    v1::RedriveQueueRequest,
    without_owner,
};
use spanmq_store::StoreResult;

use super::progress::Progress;
use crate::{
    access::Account,
    batch::IndexedBatch,
    context::Context,
    dead_letters::{Origin, origin, revived},
    delivery::QueueDelivery,
    leaf::Leaf,
    offsets::{Span, length, runs_by},
    outbox,
    placement::serves,
    planted::Planted,
    request::to_home,
    trace_step::TraceStep,
    work::CLOSE_LOOK,
};

/// How long a redrive waits for another home to say which subscriptions it has.
const LOOKUP_MS: u64 = 3_000;
/// The work of sending one letter back.
const EACH: u64 = 3 * CLOSE_LOOK;

/// The selectors of the subscriptions that a letter would reach, or why it would reach none.
type Subscriptions = Result<Vec<Option<Selector>>, Error>;

#[derive(Default)]
pub struct Redrive {
    selector: Option<Selector>,
    /// A letter stays if this account may neither publish to nor manage where it came from.
    caller: Option<Account>,
    limit: u64,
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

impl Redrive {
    /// `number` is that of no other redrive.
    pub fn new(
        cx: &Context,
        request: &RedriveQueueRequest,
        account: &str,
        number: u64,
    ) -> Result<Self, Error> {
        Ok(Self {
            selector: parse_selector(&request.selector)?,
            caller: cx.grants_of(account)?.map(|grants| grants.account),
            limit: if request.max_messages == 0 { u64::MAX } else { request.max_messages },
            lookup_id: number << 32,
            ..Self::default()
        })
    }

    pub fn is_asking(&self) -> bool {
        self.asking.is_some()
    }

    /// Takes another home's answer to a lookup, if that is this redrive's.
    pub fn take_found(&mut self, home: u32, found: &Found) {
        let is_own = self.lookup_id == found.id;
        if let Some(Asking { origin, .. }) = self.asking.take_if(|it| is_own && it.home == home) {
            self.known.insert((home, subscription_of(&origin)), subscriptions_in(found, &origin));
        }
    }

    /// Does a slice of the work. True when all is done.
    pub fn advance(
        &mut self,
        queue: &mut QueueDelivery,
        progress: &mut Progress,
    ) -> StoreResult<bool> {
        if let Some(asking) = self.asking.take_if(|it| it.until_ms <= queue.cx.now_ms) {
            self.silent.push(asking.home);
        }
        while progress.has_time(queue)
            && self.asking.is_none()
            && queue.fetch_unheld(progress.rest.clone())
        {
            let (left, next) =
                (self.limit - progress.done, queue.read_unheld(progress.rest.clone())?);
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
                    Some(None) => progress.keep(length(&run), invalid("they are not dead letters")),
                    Some(Some(to)) => match self.subscriptions(queue.cx, &to) {
                        None => break,
                        Some(Err(why)) => progress.keep(length(&run), why),
                        Some(Ok(selectors)) => {
                            Self::revive(queue, progress, (&batch, &run), &to, &selectors)
                        }
                    },
                }
                progress.rest.start = run.end;
            }
        }
        Ok(false)
    }

    /// Sends back those of some letters that one of the selectors matches.
    fn revive(
        queue: &mut QueueDelivery,
        progress: &mut Progress,
        (letters, run): (&IndexedBatch, &Span),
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
                progress.done += length(&run);
                queue.discard(letters, run, TraceStep::Redriven);
            } else {
                let message = format!("the selector of {} does not match", title(origin));
                progress.keep(length(&run), Error::new(Reason::SubscriptionConflict, message));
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
        let leaf = Leaf::of(&cx.policy, cx.policy.me);
        if let Some(Err(why)) = leaf.map(|it| it.check_forwards(&origin.destination)) {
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
