//! Moving destinations between homes. The log, not the plan, says which a home may serve.
//!
//! While a move is being prepared, each source copies to its targets and serves on. Once it can no
//! longer be called off, the source logs that, stops, and sends the rest and then its release. The
//! target serves when it has logged the release, and the source then drops its copy.

mod arrival;
mod closing;
mod custody;
mod departure;
mod news;
mod records;
mod survey;

use std::collections::{BTreeMap, BTreeSet};

use spanmq_api::{
    Destination, Pattern,
    internal::v1::{Handover, OutboxMark, Ownership, QueueRole, record::Change},
};
use spanmq_store::StoreError;

use self::departure::Departure;
use super::{Fault, Home, Output, Timer, offsets::EVERYTHING};

/// How often a move looks at what it waits for, where nothing would wake it.
const LOOK_MS: u64 = 50;

#[derive(Default)]
pub struct Moves {
    /// The log has been brought in line with the policy.
    pub has_followed: bool,
    /// By their targets.
    departures: BTreeMap<u32, Departure>,
    /// The session of each source that is being listened to.
    sessions: BTreeMap<u32, u64>,
    last_session: u64,
    /// Brokers that are owed the news.
    untold: BTreeSet<u32>,
    /// How many records must commit for the ownership to have.
    logged: u64,
    /// Set once the outbox takes no more from producers: how far it had got then.
    seal: Option<Vec<OutboxMark>>,
    /// As the broker last said. Until it has, a leaving one may have producers.
    pub has_no_producers: bool,
}

impl Moves {
    pub fn opened(&mut self, peer: u32) {
        self.untold.insert(peer);
    }

    pub fn closed(&mut self, peer: u32) {
        self.untold.remove(&peer);
        self.sessions.remove(&peer);
        self.departures.entry(peer).and_modify(|departure| departure.break_off(String::new(), 0));
    }

    /// Sees each change before it is logged.
    pub fn note(&mut self, change: &Change) {
        self.departures.values_mut().for_each(|departure| departure.note(change));
    }

    pub fn stored_for(&mut self, target: u32, bytes: usize) {
        self.departures.entry(target).and_modify(|departure| departure.stored(bytes));
    }
}

impl Home {
    fn is_pending(&self, source: u32, target: u32) -> bool {
        self.state.ownership.pending.contains(&Handover { source, target })
    }

    fn awaits_any(&self) -> bool {
        self.state.ownership.pending.iter().any(|handover| handover.target == self.policy.me)
    }

    pub(super) fn serves(&self, destination: &Destination) -> bool {
        let (homes, me) = (&self.policy.homes, self.policy.me);
        homes.to.home_of(destination) == me
            && !(self.awaits_any() && self.is_pending(homes.from.home_of(destination), me))
    }

    pub(super) fn check_serves(&self, pattern: &Pattern) -> Result<(), Fault> {
        let (homes, me) = (&self.policy.homes, self.policy.me);
        let has_come = || homes.from.home_of_all(pattern).is_ok_and(|it| !self.is_pending(it, me));
        let serves = homes.to.home_of_all(pattern) == Ok(me) && (!self.awaits_any() || has_come());
        serves.then_some(()).ok_or(Fault::Moving)
    }

    pub(super) fn is_served(&self, id: u32) -> bool {
        self.state.queues.get(&id).is_some_and(|it| it.is_named() && it.desk.custody.is_none())
    }

    /// The offset at which the outbox for this destination must stop for now.
    pub(super) fn fence(&self, destination: &Destination) -> Option<u64> {
        let fences = &self.state.ownership.fences;
        let first = fences.partition_point(|it| it.destination.as_str() < destination.as_str());
        let own = fences[first..].iter().take_while(|it| it.destination == destination.as_str());
        own.map(|fence| fence.offset).min()
    }

    /// Logs a change of the ownership, if it is one, and says whether it is.
    fn own(&mut self, change: impl FnOnce(&mut Ownership)) -> bool {
        let mut ownership = self.state.ownership.clone();
        change(&mut ownership);
        let is_new = ownership != self.state.ownership;
        if is_new {
            self.record(Change::Ownership(ownership.into()));
            self.moves.logged = self.log.appended();
            self.moves.untold.extend(&self.open_peers);
            self.stir_outboxes();
        }
        is_new
    }

    pub(super) fn follow_plan(&mut self) -> Result<(), StoreError> {
        if std::mem::replace(&mut self.moves.has_followed, true) {
            return Ok(());
        }
        let logged = self.state.ownership.change.clone().unwrap_or_default();
        self.policy.learn(&logged);
        let (me, planned) = (self.policy.me, self.policy.homes.said.clone());
        if planned.generation > logged.generation {
            let mine = planned.handovers.iter().filter(|it| it.source == me || it.target == me);
            let pending: Vec<_> = mine.copied().collect();
            let is_source = pending.iter().any(|handover| handover.source == me);
            let behind = if is_source { self.outbox_ends() } else { Vec::new() };
            let (change, fences) = (Some(planned), Vec::new());
            self.own(|ownership| *ownership = Ownership { change, pending, behind, fences });
        } else if planned.generation > 0 {
            // The move is over, or has gone on without a broker that was forgotten.
            let stands = |handover: &Handover| planned.handovers.contains(handover);
            self.own(|ownership| {
                ownership.pending.retain(stands);
                ownership.fences.retain(|it| stands(&Handover { source: it.broker, target: me }));
                if !planned.handovers.iter().any(|handover| handover.source == me) {
                    ownership.behind.clear();
                }
                ownership.change = Some(planned.clone());
            });
        }
        if !self.policy.is_closing {
            self.moves.seal = None;
        }
        self.discard_unwanted_arrivals();
        self.stir_outboxes();
        self.reassign()
    }

    /// Stops the queues that this home may not serve, and starts those that it may.
    fn reassign(&mut self) -> Result<(), StoreError> {
        // A relay is to know the new home before it hears that its consumer must go there.
        self.tell_news();
        for id in self.state.queues.keys().copied().collect::<Vec<_>>() {
            self.note_bound_for(id);
            let queue = &self.state.queues[&id];
            let may_serve = match queue.role() {
                _ if queue.created.displaced => {
                    self.stirred.insert(id);
                    continue;
                }
                _ if queue.is_arriving() => continue,
                QueueRole::Outbox => continue,
                QueueRole::Queue | QueueRole::Durable => self.check_serves(&queue.pattern).is_ok(),
                // Delayed messages can go out from anywhere, until they are handed over.
                QueueRole::Schedule => {
                    let home = self.policy.home_of_all(&queue.pattern);
                    !home.is_ok_and(|home| self.is_pending(self.policy.me, home))
                }
            };
            match (may_serve, self.is_served(id)) {
                (false, true) => self.stop_serving(id)?,
                (true, false) => self.start_serving(id)?,
                _ => {}
            }
        }
        self.plan_departures();
        Ok(())
    }

    pub(super) fn note_bound_for(&mut self, id: u32) {
        let (queue, me) = (&self.state.queues[&id], self.policy.me);
        let homes = self.policy.next.as_ref().unwrap_or(&self.policy.homes);
        let moves = queue.is_named() && queue.role() != QueueRole::Outbox;
        let home = homes.to.home_of_all(&queue.pattern).ok().filter(|home| moves && *home != me);
        self.queue(id).desk.bound_for = home;
    }

    /// Where each outbox that holds messages ends, in the order of their names.
    fn outbox_ends(&self) -> Vec<OutboxMark> {
        let outboxes = self.state.with_role(QueueRole::Outbox).map(|(_, outbox)| outbox);
        (outboxes.filter(|outbox| !outbox.backlog.live.is_empty()))
            .map(|outbox| OutboxMark {
                destination: outbox.created.pattern.clone(),
                offset: outbox.backlog.live.end(),
                broker: 0,
            })
            .collect()
    }

    /// Whether the outbox still holds something below the mark.
    fn is_behind(&self, mark: &OutboxMark) -> bool {
        let outbox = mark.destination.parse().ok().and_then(|to| self.outbox_for(&to));
        outbox.and_then(|it| it.backlog.live.first(EVERYTHING)).is_some_and(|it| it < mark.offset)
    }

    fn let_outboxes_go(&mut self) {
        // A forgotten broker's destinations get a home only by the next move, which waits for this.
        let is_homeless = |to| self.policy.forgotten.contains(&self.policy.home_of(&to));
        let waits =
            |it: &&OutboxMark| self.is_behind(it) && !it.destination.parse().is_ok_and(is_homeless);
        let behind = &self.state.ownership.behind;
        let left: Vec<_> = behind.iter().filter(waits).cloned().collect();
        // Many go by halves, so that thousands of them do not make as many records.
        if left.len() < behind.len().div_ceil(2).max(behind.len().min(16)) {
            self.own(|ownership| ownership.behind = left);
        }
    }

    /// How long to wait between looks at every queue, so that they take a small share of the time.
    pub fn scan_pause_ms(&self) -> u64 {
        LOOK_MS + self.state.queues.len() as u64 / 100
    }

    pub(super) fn go_on_moving(&mut self, out: &mut dyn Output) -> Result<(), StoreError> {
        self.let_outboxes_go();
        self.go_on_closing();
        self.tell_news();
        for target in self.moves.departures.keys().copied().collect::<Vec<_>>() {
            self.go_on_departing(target, out)?;
        }
        if !self.moves.departures.is_empty() {
            self.timers.advance(Timer::Moving, self.now_ms + LOOK_MS);
        }
        Ok(())
    }
}
