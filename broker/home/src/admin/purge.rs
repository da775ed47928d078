//! Purging a queue, and the bound that keeps a purge to what a listing has shown.

use spanmq_api::{Error, Reason, checks::invalid, counted, v1::PurgeQueueRequest};
use spanmq_store::StoreResult;

use super::progress::Progress;
use crate::{
    context::Context,
    delivery::{Delivery, QueueDelivery},
    offsets::length,
    placement::origin_of,
    queues,
    request::RequestResult,
    state::Queue,
    trace_step::TraceStep,
    work::CLOSE_LOOK,
};

/// One queue at one home, as it was listed.
struct Bound {
    /// As in its tokens, so that the bound still holds after a move.
    origin: u64,
    /// Later messages have this offset, or a higher one.
    end: u64,
    depth: u64,
}

impl Bound {
    fn parse(text: &str) -> Option<Self> {
        let mut numbers = text.splitn(3, '-').map(|it| u64::from_str_radix(it, 16).ok());
        Some(Self { origin: numbers.next()??, end: numbers.next()??, depth: numbers.next()?? })
    }

    fn is_for(&self, cx: &Context, id: u32) -> bool {
        self.origin == origin_of(cx, id)
            || cx.state.aliases.get(&self.origin).is_some_and(|alias| alias.queue == id)
    }
}

pub fn bound_of(cx: &Context, queue: &Queue, depth: u64) -> String {
    let (origin, end) = (origin_of(cx, queue.id()), cx.state.streams.end(queue.stream()));
    format!("{origin:x}-{end:x}-{depth:x}")
}

/// What is left to do of a purge after [`begin`].
pub enum Begun {
    Done(u64),
    /// Later messages stay, so it must read those that go: this many at most, below this offset.
    Scan {
        queue: u32,
        end: u64,
        limit: u64,
    },
}

pub fn begin(
    cx: &mut Context,
    delivery: &mut Delivery,
    it: &PurgeQueueRequest,
) -> RequestResult<Begun> {
    let id = queues::existing(cx, &it.destination, &it.durable)?;
    if it.bound.is_empty() {
        return Ok(Begun::Done(delivery.queue(cx, id).purge()));
    }
    let bounds: Option<Vec<_>> = it.bound.split(' ').map(Bound::parse).collect();
    let bounds = bounds.ok_or_else(|| invalid("the bound is not from a listing of queues"))?;
    // What has no bound was made after the listing, and so were its messages.
    let Some(&Bound { end, depth, .. }) = bounds.iter().find(|it| it.is_for(cx, id)) else {
        return Ok(Begun::Done(0));
    };
    let mut queue = delivery.queue(cx, id);
    let waiting = queue.unheld_below(end);
    if waiting > depth {
        let (waiting, name) = (counted(waiting, "message"), &queue.cx.queue(id).pattern);
        let message = format!(
            "consumers have given messages back, so this would purge {waiting} from {name}, and \
             not the {depth} that were listed; list it again"
        );
        return Err(Error::new(Reason::QueueInUse, message).into());
    }
    Ok(match queue.backlog().live.end() <= end {
        true => Begun::Done(queue.purge()),
        false => Begun::Scan { queue: id, end, limit: depth },
    })
}

/// Does a slice of a [`Begun::Scan`]. True when all is done.
pub fn advance(
    queue: &mut QueueDelivery,
    progress: &mut Progress,
    limit: u64,
) -> StoreResult<bool> {
    while progress.has_time(queue) && queue.fetch_unheld(progress.rest.clone()) {
        let (left, next) = (limit - progress.done, queue.read_unheld(progress.rest.clone())?);
        let Some((batch, run)) = next.filter(|_| left > 0) else { return Ok(true) };
        let run = run.start..run.end.min(run.start.saturating_add(left));
        queue.cx.work.add(CLOSE_LOOK + length(&run));
        (progress.rest.start, progress.done) = (run.end, progress.done + length(&run));
        queue.discard(&batch, run, TraceStep::Purged);
    }
    Ok(false)
}
