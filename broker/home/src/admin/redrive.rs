//! Sends dead letters back. One that has nowhere to go stays, and the answer says why.

use std::collections::BTreeMap;

use spanmq_api::{
    Destination, Error, Reason, Selector,
    checks::{invalid, parse_selector, stored_selector},
    internal::v1::{Found, Lookup, ToHome, envelope::Body, to_home::Request, to_relay::Answer},
    v1::{Kept, RedriveQueueRequest},
    without_owner,
};
use spanmq_store::{Room, StoreError};

use crate::{
    Fault, Home, Route, WORK_PER_FLUSH,
    access::Account,
    delivery::dead_letters::{Origin, origin, revived},
    offsets::{Span, length},
    parcel::{Parcel, runs_by},
    planted::Planted,
    trace_step::TraceStep,
};

const MAX_REDRIVES: usize = 64;
/// How long a redrive waits for another home to say which subscriptions it has.
const LOOKUP_MS: u64 = 3_000;
/// Further causes are counted together.
const MAX_CAUSES: usize = 100;

/// The selectors of the subscriptions that a letter would reach, or why it would reach none.
type Subscriptions = Result<Vec<Option<Selector>>, Error>;

/// Goes on a little at each flush.
pub struct Redrive {
    queue: u32,
    /// What was there at the start, so that a message that dies again does not go round.
    rest: Span,
    selector: Option<Selector>,
    /// A letter stays if this account may not publish to where it came from.
    caller: Option<Account>,
    limit: u64,
    done: u64,
    kept: Vec<Kept>,
    /// What other homes have said, by [`subscription_of`].
    known: BTreeMap<(String, String), Subscriptions>,
    asking: Option<Asking>,
    /// Homes that have failed to answer, and are not waited for again.
    silent: Vec<u32>,
}

struct Asking {
    id: u64,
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

impl Redrive {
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
}

impl Home {
    pub(crate) fn begin_redrive(
        &mut self,
        route: Route,
        request: &RedriveQueueRequest,
        account: &str,
    ) -> Result<(), Fault> {
        let queue = self.existing(&request.destination, &request.durable)?;
        if self.redrives.len() >= MAX_REDRIVES {
            return Err(self.unavailable("is busy with other redrives").into());
        }
        let redrive = Redrive {
            queue,
            rest: 0..self.queue(queue).backlog.live.end(),
            selector: parse_selector(&request.selector)?,
            caller: self.grants_of(account)?.map(|grants| grants.account),
            limit: if request.max_messages == 0 { u64::MAX } else { request.max_messages },
            done: 0,
            kept: Vec::new(),
            known: BTreeMap::new(),
            asking: None,
            silent: Vec::new(),
        };
        self.redrives.insert(route, redrive);
        Ok(())
    }

    pub(crate) fn can_redrive(&self) -> bool {
        self.redrives.values().any(|it| it.asking.is_none()) && self.log.room(0) != Room::Busy
    }

    pub(crate) fn go_on_redriving(&mut self) -> Result<(), StoreError> {
        for (route, mut redrive) in std::mem::take(&mut self.redrives) {
            if let Some(asking) = redrive.asking.take_if(|it| it.until_ms <= self.now_ms) {
                redrive.silent.push(asking.home);
            }
            let queue = self.state.queues.get(&redrive.queue);
            if self.log.room(0) == Room::Full {
                let message = format!("{}; {} were redriven", self.disk_full(), redrive.done);
                self.refuse(route, Error::new(Reason::DiskFull, message));
            } else if queue.is_some_and(|it| it.desk.custody.is_some()) {
                let message = format!("the queue has moved; {} were redriven", redrive.done);
                self.refuse(route, Error::new(Reason::OutcomeUnknown, message));
            } else if queue.is_none() || self.redrive_some(&mut redrive)? {
                redrive.kept.into_iter().for_each(|kept| self.answer(route, Answer::Kept(kept)));
                self.answer(route, Answer::Affected(redrive.done));
            } else {
                self.redrives.insert(route, redrive);
            }
        }
        Ok(())
    }

    /// True when it is done.
    fn redrive_some(&mut self, redrive: &mut Redrive) -> Result<bool, StoreError> {
        let caller = self.policy.access.as_ref().zip(redrive.caller.clone());
        let grants = caller.map(|(access, account)| access.grants_of(account));
        let mut work = 0;
        while work < WORK_PER_FLUSH && redrive.asking.is_none() && self.log.room(0) == Room::Enough
        {
            let left = redrive.limit - redrive.done;
            let next = self.read_unheld(redrive.queue, redrive.rest.clone())?;
            let Some((parcel, run)) = next.filter(|_| left > 0) else { return Ok(true) };
            let run = run.start..run.end.min(run.start.saturating_add(left));
            let (selector, backlog) =
                (redrive.selector.as_ref(), &self.queue(redrive.queue).backlog);
            let chosen = |offset| {
                parcel
                    .selected_in(backlog, offset, selector)
                    .then(|| origin(&parcel.open(offset).0))
            };
            work += length(&run);
            for (run, chosen) in runs_by(run, chosen).collect::<Vec<_>>() {
                match chosen {
                    None => {}
                    Some(None) => redrive.keep(length(&run), invalid("they are not dead letters")),
                    Some(Some(origin)) => {
                        let checked =
                            grants.as_ref().map(|it| it.check_publish(&origin.destination));
                        if let Some(Err(why)) = checked {
                            redrive.keep(length(&run), why);
                        } else if !self.revive(redrive, &parcel, run.clone(), origin) {
                            break;
                        }
                    }
                }
                redrive.rest.start = run.end;
            }
        }
        Ok(false)
    }

    /// False if another home must be heard first.
    fn revive(
        &mut self,
        redrive: &mut Redrive,
        parcel: &Parcel,
        run: Span,
        origin: Origin,
    ) -> bool {
        let selectors = match self.subscriptions_for(redrive, &origin) {
            None => return false,
            Some(Ok(selectors)) => selectors,
            Some(Err(why)) => {
                redrive.keep(length(&run), why);
                return true;
            }
        };
        let Some(messages) = revived(parcel, &run, &origin) else { return true };
        let is_wanted = |at| selectors.iter().any(|it| messages.selected(at, it.as_ref()));
        for (run, is_wanted) in runs_by(run, is_wanted) {
            if let Some(part) = Parcel::new(messages.part(&run), None).filter(|_| is_wanted) {
                if !Planted::LostRedrive.is_on() {
                    self.post(&part);
                }
                redrive.done += length(&run);
                self.discard(redrive.queue, parcel, run, Some(TraceStep::Redriven));
            } else {
                let message = format!("the selector of {} does not match", title(&origin));
                redrive.keep(length(&run), Error::new(Reason::SubscriptionConflict, message));
            }
        }
        true
    }

    /// `None` while the topic's home is being asked.
    fn subscriptions_for(
        &mut self,
        redrive: &mut Redrive,
        origin: &Origin,
    ) -> Option<Subscriptions> {
        if origin.durable.is_empty() {
            // A queue takes anything, and is made if it is not there.
            return Some(Ok(vec![None]));
        }
        if let Some(known) = redrive.known.get(&subscription_of(origin)) {
            return Some(known.clone());
        }
        self.consumers.clock += 1;
        let Origin { destination, durable, pattern } = origin.clone();
        let (id, home) = (self.consumers.clock, self.policy.home_of(&destination));
        let lookup = Lookup { id, topic: destination.to_string(), durable, pattern };
        if home == self.policy.me {
            return Some(subscriptions_in(&self.look_up(&lookup), origin));
        }
        if !self.open_peers.contains(&home) || redrive.silent.contains(&home) {
            let (name, title) = (self.policy.name(home), title(origin));
            let message = format!("broker {name}, the home of {title}, does not answer; try again");
            return Some(Err(Error::new(Reason::Unavailable, message)));
        }
        self.tell_home(home, Request::Lookup(lookup.into()));
        let until_ms = self.now_ms + LOOKUP_MS;
        redrive.asking = Some(Asking { id, home, origin: origin.clone(), until_ms });
        None
    }

    pub(crate) fn tell_home(&mut self, home: u32, request: Request) {
        self.effects
            .send(home, Body::ToHome(ToHome { request: Some(request), ..ToHome::default() }));
    }

    pub(crate) fn look_up(&mut self, lookup: &Lookup) -> Found {
        let topic = lookup.topic.parse::<Destination>().ok().filter(|topic| self.serves(topic));
        let all =
            topic.iter().flat_map(|topic| self.state.subscriptions(topic)).collect::<Vec<_>>();
        let queues = all.iter().map(|id| &self.state.queues[id]);
        let called = queues.filter(|queue| queue.is_called(&lookup.durable, &lookup.pattern));
        let subscriptions = called.map(|queue| queue.created.clone()).collect();
        Found { id: lookup.id, subscriptions, moving: topic.is_none() }
    }

    pub(crate) fn found(&mut self, home: u32, found: &Found) {
        for redrive in self.redrives.values_mut() {
            if let Some(Asking { origin, .. }) =
                redrive.asking.take_if(|it| (it.home, it.id) == (home, found.id))
            {
                redrive.known.insert(subscription_of(&origin), subscriptions_in(found, &origin));
            }
        }
    }
}
