//! Ends a stream whose token has run out. Deliveries stop at once, settlements are taken for a
//! while, and it then leaves its home as after a quit, so that no message is charged a failure.

use spanmq_api::{
    Error,
    internal::v1::Parting,
    limits::EXPIRY_GRACE_MS,
    v1::{Action, DeliveryBatch, Quit, Settle},
};

use super::{Client, Output, Relay, Timer, consumer::Consumer, streams::PATIENCE_MS};

impl Consumer {
    pub fn is_winding_down(&self) -> bool {
        self.ending.is_some() && self.quit.is_none()
    }

    /// For deliveries that were on their way when it was stopped.
    pub fn turn_back(&mut self, batches: &[DeliveryBatch], out: &mut impl Output) {
        let ranges = batches.iter().filter_map(|batch| batch.tokens).collect();
        let release = Settle { action: Action::Release.into(), ranges, ..Settle::default() };
        self.settle(release, false, out);
    }
}

impl Relay {
    /// The stream will end with `error`.
    pub fn wind_down(&mut self, stream: u64, error: Error, now_ms: u64, out: &mut impl Output) {
        let client = Client::Stream(stream);
        if let Some(consumer) = self.consumers.get_mut(&client).filter(|it| it.quit.is_none()) {
            consumer.stop(error, out);
            self.timers.set(Timer::GiveUp(client), now_ms + EXPIRY_GRACE_MS);
            self.leave_if_settled(client, now_ms, out);
        }
    }

    pub(super) fn is_winding_down(&self, client: Client) -> bool {
        self.consumers.get(&client).is_some_and(Consumer::is_winding_down)
    }

    pub(super) fn leave_if_settled(&mut self, client: Client, now_ms: u64, out: &mut impl Output) {
        if self.consumers.get(&client).is_some_and(|it| it.is_winding_down() && it.held.is_empty())
        {
            self.leave(client, now_ms, out);
        }
    }

    /// Quits. The stream ends with the home's answer, which follows those to its settlements.
    pub(super) fn leave(&mut self, client: Client, now_ms: u64, out: &mut impl Output) {
        if let Some(consumer) = self.consumers.get_mut(&client) {
            consumer.quit = Some(Quit::default());
            consumer.leave(Parting::Quit, out);
            self.timers.set(Timer::GiveUp(client), now_ms + PATIENCE_MS);
        }
    }
}
