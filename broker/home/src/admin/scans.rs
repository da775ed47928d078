//! Redrives, edits and bounded purges go through a queue a slice at a time, and so stall nothing.

use std::collections::{BTreeMap, BTreeSet};

use spanmq_api::{
    Error, Pattern, Reason,
    checks::check_edit,
    internal::v1::{self, Done, Found, to_relay::Answer},
    v1::{PurgeQueueRequest, RedriveQueueRequest},
};
use spanmq_store::{Room, StoreResult};

use super::{
    edit::Edit,
    progress::Progress,
    purge::{self, Begun},
    redrive::Redrive,
};
use crate::{
    context::Context,
    delivery::Delivery,
    leaf::Leaf,
    queues,
    request::{RequestResult, Route},
};

const MAX_SCANS: usize = 64;
/// After logging this much, scans wait for the log to commit it.
const UNCOMMITTED_BYTES: u64 = 1 << 20;

/// The scans that are under way. Each goes on a little at each flush.
#[derive(Default)]
pub struct Scans {
    by_route: BTreeMap<Route, Scan>,
    begun: u64,
    turns: usize,
    /// They go on at this time, once this many records have committed.
    resume: (u64, u64),
    /// What they have logged since they last waited for the log.
    logged_bytes: u64,
}

struct Scan {
    queue: u32,
    /// The queue's pattern and that pattern's homes, at the start.
    place: (Pattern, BTreeSet<u32>),
    progress: Progress,
    job: Job,
}

enum Job {
    Redrive(Redrive),
    Edit(Edit),
    Purge { limit: u64 },
}

impl Scans {
    pub fn redrive(
        &mut self,
        cx: &mut Context,
        route: Route,
        request: &RedriveQueueRequest,
        account: &str,
    ) -> RequestResult<()> {
        let queue = queues::existing(cx, &request.destination, &request.durable)?;
        let redrive = Redrive::new(cx, request, account, self.begun + 1)?;
        self.begin(cx, route, (queue, u64::MAX), Job::Redrive(redrive))
    }

    pub fn edit(&mut self, cx: &mut Context, route: Route, it: &v1::Edit) -> RequestResult<()> {
        let queue = queues::existing(cx, &it.destination, &it.durable)?;
        if let Some((leaf, to)) = Leaf::of(&cx.policy, cx.policy.me).zip(check_edit(it)?) {
            leaf.check_forwards(&to)?;
        }
        self.begin(cx, route, (queue, u64::MAX), Job::Edit(Edit::new(it)?))
    }

    pub fn purge(
        &mut self,
        cx: &mut Context,
        delivery: &mut Delivery,
        route: Route,
        request: &PurgeQueueRequest,
    ) -> RequestResult<()> {
        match purge::begin(cx, delivery, request)? {
            Begun::Done(purged) => cx.answer(route, Answer::Affected(purged)),
            Begun::Scan { queue, end, limit } => {
                self.begin(cx, route, (queue, end), Job::Purge { limit })?
            }
        }
        Ok(())
    }

    /// Begins a job on a queue's messages below an offset.
    fn begin(
        &mut self,
        cx: &Context,
        route: Route,
        (id, end): (u32, u64),
        job: Job,
    ) -> RequestResult<()> {
        if self.by_route.len() >= MAX_SCANS {
            return Err(cx.unavailable("is busy with other redrives, removals and moves").into());
        }
        self.begun += 1;
        let queue = &cx.state.queues[&id];
        let place = (queue.pattern.clone(), cx.policy.homes_of(&queue.pattern));
        let progress =
            Progress { rest: 0..end.min(queue.backlog.live.end()), ..Progress::default() };
        self.by_route.insert(route, Scan { queue: id, place, progress, job });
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
        let is_ready = |it: &Scan| {
            !matches!(&it.job, Job::Redrive(it) if it.is_asking())
                && !cx.work.waiting_for_disk.contains(&it.queue)
        };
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
        // Another goes first each time, so that a long scan holds up no short one.
        let mut all = Vec::from_iter(std::mem::take(&mut self.by_route));
        self.turns += 1;
        let first = self.turns % all.len();
        all.rotate_left(first);
        for (route, mut scan) in all {
            if !scan.advance(cx, delivery, route)? {
                self.by_route.insert(route, scan);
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

    /// Takes another home's answer to a redrive's lookup.
    pub fn take_found(&mut self, home: u32, found: &Found) {
        for scan in self.by_route.values_mut() {
            if let Job::Redrive(redrive) = &mut scan.job {
                redrive.take_found(home, found);
            }
        }
    }
}

impl Scan {
    /// Does a slice of the work. True once the call has been answered.
    fn advance(
        &mut self,
        cx: &mut Context,
        delivery: &mut Delivery,
        to: Route,
    ) -> StoreResult<bool> {
        let Self { queue: id, place: (pattern, homes), progress, job } = self;
        let (verb, needs_room) = match job {
            Job::Redrive(_) => ("redriven", true),
            Job::Edit(edit) => (edit.verb(), edit.needs_room()),
            Job::Purge { .. } => ("purged", false),
        };
        let queue = cx.state.queues.get(id);
        if queue.is_some_and(|it| it.is_stopped()) || cx.policy.homes_of(pattern) != *homes {
            let message = || format!("the queue has moved; {} were {verb}", progress.done);
            match progress.done {
                0 => cx.answer(to, Answer::Moving(Done {})),
                _ => cx.refuse(to, Error::new(Reason::OutcomeUnknown, message())),
            }
            return Ok(true);
        }
        if needs_room && cx.log.room(0) == Room::Full {
            let message = format!("{}; {} were {verb}", cx.disk_full(), progress.done);
            cx.refuse(to, Error::new(Reason::DiskFull, message));
            return Ok(true);
        }
        if queue.is_some() {
            progress.began_at_bytes = cx.log.uncommitted_bytes();
            let queue = &mut delivery.queue(cx, *id);
            let is_done = match job {
                Job::Redrive(redrive) => redrive.advance(queue, progress)?,
                Job::Edit(edit) => edit.advance(queue, progress)?,
                Job::Purge { limit } => purge::advance(queue, progress, *limit)?,
            };
            if !is_done {
                return Ok(false);
            }
        }
        if let Job::Edit(edit) = job
            && let Some(id) = edit.unknown_id()
        {
            let message = format!("{pattern} has no message with the ID {id:?}");
            cx.refuse(to, Error::new(Reason::NotFound, message));
        } else {
            progress.kept.drain(..).for_each(|kept| cx.answer(to, Answer::Kept(kept)));
            cx.answer(to, Answer::Affected(progress.done));
        }
        Ok(true)
    }
}
