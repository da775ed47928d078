//! The state as a [`Checkpoint`], and back.

use bytes::Bytes;
use prost::Message;
use spanmq_api::{Lease, internal::v1::Checkpoint};

use super::{
    Backlog, Queue, Retention, State,
    draft::{Draft, Encode, PAGE_ENTRIES},
    id_map::IdMap,
    last_values::LastValues,
    roster::Roster,
};
use crate::offsets::{Offsets, check_number};

/// The field of a [`Checkpoint`] that has the queues.
const QUEUES_TAG: u32 = 6;

fn encoder(queues: &IdMap<Box<Queue>>) -> impl Encode<u32> {
    |first, end: Option<u32>, page: &mut Vec<u8>| {
        let mut own = queues.range(first..).take_while(|(id, _)| end.is_none_or(|end| **id < end));
        for (_, queue) in own.by_ref().take(PAGE_ENTRIES) {
            prost::encoding::message::encode(QUEUES_TAG, &queue.save(Offsets::save_short), page);
        }
        own.next().map(|(id, _)| *id)
    }
}

impl State {
    /// Begins a checkpoint, unless one has begun.
    pub fn begin_draft(&mut self) {
        self.draft.get_or_insert_default();
        self.streams.begin_draft();
        self.stores.last_values.begin_draft();
    }

    pub fn has_draft(&self) -> bool {
        self.draft.is_some()
    }

    /// Encodes a page of it. False once it is time to finish.
    pub fn draft_page(&mut self) -> bool {
        self.streams.draft_page()
            || self.stores.last_values.draft_page()
            || self.draft.as_mut().is_some_and(|draft| draft.step(encoder(&self.queues)))
    }

    /// An encoded [`Checkpoint`], and how many pages it still had to encode.
    pub fn finish_draft(&mut self) -> (Vec<u8>, u64) {
        let repeats = Checkpoint {
            series: self.series.save(0).collect(),
            idempotency_keys: self.idempotency_keys.save(),
            commits: self.commits.save(),
            archive: self.archive.values().copied().collect(),
            ..self.head()
        };
        let mut saved = repeats.encode_to_vec();
        // The last values may be by far the most. They go last, so that no growth copies them.
        let pages = self.streams.finish_draft(&mut saved)
            + self.draft.take().unwrap_or_default().finish(encoder(&self.queues), &mut saved)
            + self.stores.last_values.finish_draft(&mut saved);
        (saved, pages)
    }

    /// A copy of all but the index of last values, and what is remembered in order to know a repeat.
    pub fn copy_queues(&self) -> Result<Self, String> {
        let mut saved = self.head().encode_to_vec();
        self.streams.save(&mut saved);
        Draft::default().finish(encoder(&self.queues), &mut saved);
        Self::restore(saved.into())
    }

    fn head(&self) -> Checkpoint {
        let accounts = self.streams.owners().all().iter();
        Checkpoint {
            boot: self.boot,
            uptime_ms: self.uptime_ms,
            next_offset: self.next_offset,
            last_queue: self.last_queue,
            ownership: self.ownership.change.is_some().then(|| self.ownership.clone()),
            aliases: self.aliases.values().copied().collect(),
            informed: self.informed.clone(),
            prepared: self.in_doubt.prepared.values().cloned().collect(),
            decisions: self.in_doubt.decisions.values().cloned().collect(),
            accounts: accounts.map(|(account, _)| account.clone()).collect(),
            ..Checkpoint::default()
        }
    }

    pub fn restore(saved: Bytes) -> Result<Self, String> {
        let saved = Checkpoint::decode(saved).map_err(|why| why.to_string())?;
        let mut state = Self {
            boot: check_number(saved.boot)?,
            uptime_ms: check_number(saved.uptime_ms)?,
            next_offset: check_number(saved.next_offset)?,
            last_queue: saved.last_queue.min(Lease::MAX_QUEUE),
            ownership: saved.ownership.unwrap_or_default(),
            informed: saved.informed,
            aliases: saved.aliases.into_iter().map(|alias| (alias.origin, alias)).collect(),
            ..Self::default()
        };
        for run in saved.archive {
            state.archive.insert(check_number(run.number)?, run);
        }
        state.stores.last_values = LastValues::restore(&saved.last_values);
        state.streams.restore_accounts(&saved.accounts);
        for stream in saved.streams {
            if stream.next_offset > state.next_offset.max(1) {
                return Err(format!("stream {} is ahead of all streams", stream.stream));
            }
            state.streams.restore(stream)?;
        }
        for mut saved in saved.queues {
            let created = saved.created.take().unwrap_or_default();
            let mut queue = Queue::new(created).map_err(|error| error.to_string())?;
            queue.change_waits(std::mem::take(&mut saved.waits));
            let (marked_below, exclusive) =
                (saved.marked_below, std::mem::take(&mut saved.exclusive));
            let retention = saved.retention.take().unwrap_or_default();
            queue.roster = saved.roster.take().and_then(Roster::restore);
            queue.rewinding = saved.rewinding.take().map(Box::new);
            let backlog = Backlog::restore(saved)?;
            if let Some(own) = &mut queue.retention {
                **own = Retention::restore(retention, &backlog.live)?;
            }
            let backlog = backlog.into();
            state.insert(Queue { marked_below, exclusive, backlog, ..queue })?;
        }
        saved.prepared.into_iter().try_for_each(|prepared| state.in_doubt.prepare(prepared))?;
        saved.decisions.into_iter().for_each(|decision| state.in_doubt.decide(decision));
        saved.series.into_iter().for_each(|taken| state.series.insert(taken));
        saved.idempotency_keys.into_iter().for_each(|keys| state.idempotency_keys.insert(keys));
        saved.commits.into_iter().for_each(|commits| state.commits.insert(commits));
        Ok(state)
    }
}
