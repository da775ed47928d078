//! What a home does so that its restart loses no live subscriber a message in silence.

use spanmq_api::{
    Destination,
    internal::v1::{Informed, record::Change},
};

use super::{
    Home, Output,
    offsets::Span,
    parcel::{Parcel, runs_by},
};
use crate::{core::REPLY_KEEP_MS, store::Log};

#[derive(Default)]
pub struct Live {
    pub started_at_ms: u64,
    /// Topics with new fan-outs that the output has not heard of.
    expected: Vec<Destination>,
    /// How many records must commit for the last `Informed` to count.
    informed_at: u64,
}

impl Live {
    pub fn expect(&mut self, topic: &Destination) {
        if self.expected.last() != Some(topic) {
            self.expected.push(topic.clone());
        }
    }
}

impl<L: Log> Home<L> {
    /// The brokers that know every topic that this one fans out to.
    pub fn informed(&self) -> &[u32] {
        &self.state.informed
    }

    /// The same, once that has committed.
    pub fn committed_informed(&self) -> Option<&[u32]> {
        (self.log.committed() >= self.live.informed_at).then_some(self.informed())
    }

    /// The topics that have a fan-out or a confirm still to come.
    pub fn pending_topics(&self) -> impl Iterator<Item = &Destination> {
        self.effects.busy_topics()
    }

    /// Must run between a topic message's record and the end of its group, which a checkpoint
    /// ends too. A crash after the commit loses the fan-out, and a resend is only confirmed.
    pub(super) fn log_informed(&mut self, out: &mut impl Output) {
        self.live.expected.drain(..).for_each(|topic| out.expect_fan_out(&topic));
        if let Some(brokers) = out.informed().filter(|brokers| *brokers != self.informed()) {
            self.record(Change::Informed(Informed { brokers: brokers.to_vec() }));
            self.live.informed_at = self.log.appended();
        }
    }

    /// Fans out resent replies again, since the last life may have logged them and got no
    /// further. The requester's broker drops those that it has had.
    pub(super) fn repeat_replies(&mut self, parcel: &Parcel, span: Span) {
        if parcel.destination.reply_address().is_none()
            || self.now_ms >= self.live.started_at_ms + REPLY_KEEP_MS
            || !self.serves(&parcel.destination)
        {
            return;
        }
        // One with an idempotency key may never have been meant to go out.
        let is_plain = |offset| !parcel.facts(offset).idempotent;
        for (run, _) in runs_by(span, is_plain).filter(|(_, is_plain)| *is_plain) {
            self.fan_out(parcel, run, |due_ms| due_ms == 0);
        }
    }
}
