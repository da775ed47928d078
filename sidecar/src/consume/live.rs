//! A local live subscriber: a member of the merged stream, with the buffer and the credit that a
//! broker would keep for it. So it falls behind, holds producers back and is shed on its own.

use std::time::Duration;

use futures::{StreamExt, future::OptionFuture};
use spanmq_api::{
    Error, Pattern, Selector,
    budget::Budget,
    checks::invalid,
    live::{Credit, LiveBatch, LiveBuffer, SeenReplies},
    v1::{ConsumeRequest, ConsumeResponse, GapReason, Subscribe},
};
use spanmq_client::internal::unique_id;
use spanmq_front::Messages;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use super::merge::{MemberEvent, MergedStream};
use crate::{responses::Responses, shutdown::stopping};

struct Subscriber<'a> {
    responses: &'a mut Responses<ConsumeResponse>,
    buffer: LiveBuffer,
    credit: Credit,
    has_subscribed: bool,
    /// Set for a reply address, whose replies may come again after a failover.
    seen: Option<SeenReplies>,
    /// The buffer counts milliseconds from here.
    started: Instant,
}

/// Runs until the subscription ends, or until `stop`.
pub async fn serve(
    merged: &MergedStream,
    budget: &Budget,
    stop: &CancellationToken,
    subscribe: Subscribe,
    mut requests: Messages<ConsumeRequest>,
    responses: &mut Responses<ConsumeResponse>,
) -> Result<(), Error> {
    // Only what has been checked goes onto the stream that others share.
    subscribe.selector.parse::<Selector>()?;
    let (buffer, credit) = (LiveBuffer::new(budget), Credit::new(&subscribe, &unique_id()));
    let Subscribe { destination, selector, exclusive, name, pod, ignores_repeats, .. } = subscribe;
    let is_requester = destination.parse::<Pattern>().is_ok_and(|it| it.reply_address().is_some());
    let seen = is_requester.then(SeenReplies::default);
    let mut member = merged.join(Subscribe {
        destination,
        selector,
        exclusive,
        name,
        pod,
        ignores_repeats,
        sticky_keys: subscribe.sticky_keys,
        share: subscribe.share,
        protocol: subscribe.protocol,
        client_id: subscribe.client_id,
        ..Default::default()
    });
    let mut subscriber = Subscriber {
        responses,
        buffer,
        credit,
        has_subscribed: false,
        seen,
        started: Instant::now(),
    };
    let (mut is_reading, mut is_over) = (true, false);
    while !is_over && !subscriber.responses.is_gone() {
        subscriber.flush();
        member.set_behind(subscriber.buffer.should_pause(member.is_behind));
        let (stale_at, has_room) = (subscriber.stale_at(), !subscriber.responses.is_full());
        tokio::select! {
            event = member.events.recv() => {
                is_over = subscriber.handle(event.ok_or_else(stopping)?)?;
                // All of it, so that the channel stays empty and the buffer's bound counts.
                while !is_over && let Ok(event) = member.events.try_recv() {
                    is_over = subscriber.handle(event)?;
                }
            }
            request = requests.next(), if is_reading && has_room => match request {
                Some(request) => is_over = subscriber.take(request?)?,
                None => is_reading = false,
            },
            _ = subscriber.responses.pass_on() => {}
            Some(()) = OptionFuture::from(stale_at.map(sleep_until)) => {
                subscriber.buffer.shed_if_stale(subscriber.now());
            }
            () = stop.cancelled() => return Err(stopping()),
        }
    }
    Ok(())
}

impl Subscriber<'_> {
    fn now(&self) -> u64 {
        self.started.elapsed().as_millis() as u64
    }

    fn stale_at(&self) -> Option<Instant> {
        self.started.checked_add(Duration::from_millis(self.buffer.stale_at()?))
    }

    fn flush(&mut self) {
        while self.has_subscribed
            && self.responses.is_empty()
            && let Some(response) = self.buffer.respond(&mut self.credit, &mut ())
        {
            self.responses.push(response);
        }
    }

    fn push(&mut self, arrived: LiveBatch) {
        let now = self.now();
        let Some(seen) = &mut self.seen else { return self.buffer.push(arrived, now) };
        for (is_new, publication) in seen.sift(&arrived.publication, now) {
            if is_new {
                self.buffer.push(LiveBatch { publication, ..arrived.clone() }, now);
            }
        }
    }

    /// True if the subscription has ended.
    fn handle(&mut self, event: MemberEvent) -> Result<bool, Error> {
        match event {
            MemberEvent::Batch(arrived) => self.push(arrived),
            MemberEvent::Gap(gap) => self.buffer.push_gap(gap.reason(), &gap.detail),
            MemberEvent::Subscribed(_, cause) if self.has_subscribed => {
                let cause = cause.map(|cause| format!(": {cause}")).unwrap_or_default();
                let detail = format!("the sidecar subscribed again after losing its broker{cause}");
                self.buffer.push_gap(GapReason::Reconnected, &detail);
            }
            MemberEvent::Subscribed(subscribed, _) => {
                self.has_subscribed = true;
                self.responses
                    .push(ConsumeResponse { subscribed: Some(subscribed), ..Default::default() });
            }
            MemberEvent::Quit(quit) => {
                self.flush();
                self.responses.push(ConsumeResponse { quit: Some(quit), ..Default::default() });
                return Ok(true);
            }
            MemberEvent::Refused(error) => return Err(error),
        }
        Ok(false)
    }

    /// True if the client has quit.
    fn take(&mut self, request: ConsumeRequest) -> Result<bool, Error> {
        if request.subscribe.is_some() || !request.members.is_empty() {
            return Err(invalid("only the first request may subscribe"));
        }
        if let Some(settle) = request.settle
            && let Some(settled) = self.credit.settle(&mut (), settle)?
        {
            self.responses.push(ConsumeResponse { settled: Some(settled), ..Default::default() });
        }
        if let Some(pull) = request.pull {
            self.credit.pull(pull)?;
        }
        Ok(request.quit.is_some())
    }
}
