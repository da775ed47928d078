//! Removes, moves or releases the messages of a queue that an ID or a selector chooses.
//!
//! A move logs a message's removal and its copy in the outbox together, and the outbox takes it to
//! its new queue exactly once.

use spanmq_api::{
    Destination, Error, Reason, Selector,
    checks::{check_edit, parse_selector},
    internal::v1::{self, EditAction},
    packed::bare_id,
    parse_message_id,
};
use spanmq_store::StoreResult;

use super::progress::Progress;
use crate::{
    batch::IndexedBatch,
    dead_letters::readdressed,
    delivery::QueueDelivery,
    messages,
    offsets::{Span, length, runs_by},
    outbox,
    state::{Backlog, MAX_RUN},
    trace_step::TraceStep,
    work::{CLOSE_LOOK, STEP},
};

/// The work of changing one message.
const EACH: u64 = 2 * CLOSE_LOOK;

pub struct Edit {
    action: Action,
    choice: Choice,
    /// The ID that was asked for, until a message has it.
    unknown_id: Option<String>,
}

enum Action {
    Remove,
    Move(Destination),
    Release,
}

enum Choice {
    /// A series, and a number in it.
    Id(u64, u64),
    SenderId(String),
    Selector(Selector),
    Held,
}

impl Choice {
    fn has(&self, backlog: &Backlog, batch: &IndexedBatch, offset: u64) -> bool {
        match self {
            Self::Id(series, number) => batch.ids(&(offset..offset + 1)).contains(*series, *number),
            Self::SenderId(id) => {
                let metadata = batch.open(offset).0.options.and_then(|it| it.metadata);
                metadata.is_some_and(|it| !it.id.is_empty() && bare_id(&it.id) == id)
            }
            Self::Selector(selector) => backlog.selects(Some(selector), batch, offset),
            Self::Held => true,
        }
    }
}

impl Edit {
    pub fn new(request: &v1::Edit) -> Result<Self, Error> {
        let action = match check_edit(request)? {
            Some(to) => Action::Move(to),
            None if request.action() == EditAction::Remove => Action::Remove,
            None => Action::Release,
        };
        let unknown_id = Some(request.id.clone()).filter(|id| !id.is_empty());
        let choice = match (&unknown_id, parse_message_id(&request.id)) {
            (None, _) => parse_selector(&request.selector)?.map_or(Choice::Held, Choice::Selector),
            (Some(_), Ok((series, number))) => Choice::Id(series, number),
            (Some(id), Err(_)) => Choice::SenderId(bare_id(id).into()),
        };
        Ok(Self { action, choice, unknown_id })
    }

    pub fn verb(&self) -> &'static str {
        match self.action {
            Action::Remove => "removed",
            Action::Move(_) => "moved",
            Action::Release => "released",
        }
    }

    /// Only a move does. A removal is a way to make room.
    pub fn needs_room(&self) -> bool {
        matches!(self.action, Action::Move(_))
    }

    pub fn unknown_id(&self) -> Option<&str> {
        self.unknown_id.as_deref()
    }

    /// Does a slice of the work. True when all is done.
    pub fn advance(&mut self, queue: &mut QueueDelivery, at: &mut Progress) -> StoreResult<bool> {
        if let Choice::Held = self.choice {
            return release_all(queue, at);
        }
        while at.has_time(queue) {
            let Some(run) = queue.backlog().live.first_run(at.rest.clone(), MAX_RUN) else {
                return Ok(true);
            };
            if !messages::fetch(queue.cx, queue.id, run.start) {
                break;
            }
            let each = if let Choice::Id(..) = self.choice { 1 } else { CLOSE_LOOK };
            let run = queue.cx.work.within_slice(run, each);
            let (batch, run) = messages::read(queue.cx, queue.id, run)?;
            queue.cx.work.add(STEP + length(&run) * each);
            at.rest.start = run.end;
            let backlog = &*queue.backlog();
            let runs = Vec::from_iter(runs_by(run, |at| self.choice.has(backlog, &batch, at)));
            for (run, _) in runs.into_iter().filter(|(_, is_chosen)| *is_chosen) {
                self.unknown_id = None;
                queue.cx.work.add(length(&run) * EACH);
                for run in unprepared(queue, run, at) {
                    self.change(queue, &batch, run, at)?;
                }
            }
        }
        Ok(false)
    }

    fn change(
        &self,
        queue: &mut QueueDelivery,
        batch: &IndexedBatch,
        run: Span,
        progress: &mut Progress,
    ) -> StoreResult {
        match &self.action {
            Action::Release => progress.done += queue.release(run)?,
            Action::Remove => progress.done += queue.take_out(batch, run, TraceStep::Removed)?,
            Action::Move(to) => {
                let policy = &queue.cx.policy;
                let max_bytes =
                    policy.settings(&to.with_partition(0, policy.partitions(to))).max_bytes;
                for (run, fits) in runs_by(run, |at| u64::from(batch.info(at).bytes) <= max_bytes) {
                    if let Some(copies) = fits.then(|| readdressed(batch, &run, to)).flatten() {
                        outbox::enqueue(queue.cx, &copies);
                        progress.done += queue.take_out(batch, run, TraceStep::MovedToQueue)?;
                    } else {
                        let why = format!("they can never fit in {to}: maxBytes is {max_bytes}");
                        progress.keep(length(&run), Error::new(Reason::DestinationFull, why));
                    }
                }
            }
        }
        Ok(())
    }
}

/// This reads no message.
fn release_all(queue: &mut QueueDelivery, progress: &mut Progress) -> StoreResult<bool> {
    while progress.has_time(queue) {
        let Some(run) = queue.state.holds.offsets().first_run(progress.rest.clone(), MAX_RUN)
        else {
            queue.void_earlier_tokens(0..progress.rest.end);
            return Ok(true);
        };
        let run = queue.cx.work.within_slice(run, EACH);
        queue.cx.work.add(length(&run) * EACH);
        progress.rest.start = run.end;
        for run in unprepared(queue, run, progress) {
            progress.done += queue.release(run)?;
        }
    }
    Ok(false)
}

/// The parts of a span that no commit across homes has prepared. The others are noted as kept.
fn unprepared(queue: &QueueDelivery, span: Span, progress: &mut Progress) -> Vec<Span> {
    let Some(prepared) = queue.cx.state.in_doubt.offsets(queue.id) else { return vec![span] };
    for run in prepared.runs(span.clone()) {
        let why = "they are in a commit that has not ended; see `spanmq doctor` if that lasts";
        progress.keep(length(&run), Error::new(Reason::QueueInUse, why));
    }
    prepared.gaps(span).filter(|run| !run.is_empty()).collect()
}
