//! What a home does so that its restart loses no live subscriber a message in silence.

use spanmq_api::{
    Destination,
    internal::v1::{Informed, Transaction, record::Change, to_relay::Answer},
    limits::REPLY_KEEP_MS,
};

use super::{
    Fault, Home, Output,
    offsets::Span,
    parcel::{Parcel, runs_by},
};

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

impl Home {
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
    pub(super) fn log_informed(&mut self, out: &mut dyn Output) {
        self.live.expected.drain(..).for_each(|topic| out.expect_fan_out(&topic));
        if let Some(brokers) = out.informed().filter(|brokers| *brokers != self.informed()) {
            self.record(Change::Informed(Informed { brokers: brokers.to_vec() }));
            self.live.informed_at = self.log.appended();
        }
    }

    fn has_just_started(&self) -> bool {
        self.now_ms < self.live.started_at_ms + REPLY_KEEP_MS
    }

    /// Commits. The repeat of a commit that succeeded resends its replies.
    pub(super) fn commit_and_reply(
        &mut self,
        transaction: Transaction,
        account: &str,
    ) -> Result<Answer, Fault> {
        let batches = if self.has_just_started() { &transaction.batches[..] } else { &[] };
        let replies = batches.iter().filter_map(|batch| {
            let to: Destination = batch.destination.parse().ok()?;
            to.reply_address().is_some().then(|| (to.clone(), batch.clone()))
        });
        let (replies, appended) = (replies.collect::<Vec<_>>(), self.log.appended());
        let answer = self.commit(transaction, account)?;
        let is_repeat = self.log.appended() == appended && !matches!(answer, Answer::Refusal(_));
        for (to, mut batch) in replies.into_iter().filter(|_| is_repeat) {
            match self.grants_of(account) {
                Ok(None) => {}
                Ok(Some(grants)) if grants.check_publish(&to).is_ok() => {
                    batch.packed = grants.screen(&to, &mut batch.packed).packed;
                }
                _ => continue,
            }
            if let Some(parcel) = Parcel::from_batch(batch, 0, String::new()) {
                self.repeat_replies(&parcel, parcel.span());
            }
        }
        Ok(answer)
    }

    /// Fans out resent replies again, since the last life may have logged them and got no
    /// further. The requester's broker drops those that it has had.
    pub(super) fn repeat_replies(&mut self, parcel: &Parcel, span: Span) {
        if parcel.destination.reply_address().is_none()
            || !self.has_just_started()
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
