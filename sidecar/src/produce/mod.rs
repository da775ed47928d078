//! A local Produce stream. Messages without numbers get them here, and batches that have them pass
//! as they are. Either way a failover costs a resend, and no message is stored twice.

mod event;
mod numbered;
mod plain;

use futures::{TryStreamExt, future::OptionFuture};
use spanmq_api::{
    Error,
    budget::{Holder, Reserved},
    checks::{check_client, check_label, check_length, invalid},
    v1::{OpenProducer, ProduceRequest, ProduceResponse},
};
use spanmq_front::Messages;
use tokio_util::sync::CancellationToken;

pub use self::plain::check;
use self::{event::ProduceEvent, numbered::Numbered, plain::Plain};
use crate::{responses::Responses, shutdown::stopping, upstream::Upstream};

/// A stream is not read while this much of it is unconfirmed.
const WINDOW_BYTES: usize = 16 << 20;
/// While memory is short.
const SMALL_WINDOW_BYTES: usize = 64 << 10;

struct Producer<'a> {
    upstream: &'a Upstream,
    /// Set by the first request.
    labels: Option<OpenProducer>,
    plain: Option<Plain>,
    numbered: Option<Numbered>,
}

/// Runs until the stream ends.
pub async fn serve(
    upstream: &Upstream,
    stop: &CancellationToken,
    mut requests: Messages<Reserved<ProduceRequest>>,
    responses: &mut Responses<ProduceResponse>,
) -> Result<(), Error> {
    let mut producer = Producer { upstream, labels: None, plain: None, numbered: None };
    let budget = &upstream.budget;
    // All that is unconfirmed counts toward the destination of the latest request.
    let mut unconfirmed = budget.charge(Holder::Publishing, None, 0);
    // Once set, no request is read, and the stream ends when nothing is owed.
    let mut ending: Option<Result<(), Error>> = None;
    loop {
        let Producer { plain, numbered, .. } = &mut producer;
        // A client that has gone may be back on another stream, which a reconnect would displace.
        numbered.take_if(|_| responses.is_gone());
        let bytes =
            plain.as_ref().map_or(0, Plain::bytes) + numbered.as_ref().map_or(0, Numbered::bytes);
        if let Some(end) = ending.take_if(|_| bytes == 0) {
            return end;
        }
        unconfirmed.resize(bytes);
        let has_room = bytes < SMALL_WINDOW_BYTES
            || bytes < WINDOW_BYTES && !budget.is_pressed(Holder::Publishing);
        let is_reading = has_room && !responses.is_full() && ending.is_none();
        let event = tokio::select! {
            request = requests.try_next(), if is_reading => {
                let take = |Reserved { value, memory }| {
                    unconfirmed = memory;
                    producer.take(value)
                };
                let has_ended = request.and_then(|it| it.map_or(Ok(true), take));
                ending = (has_ended != Ok(false)).then(|| has_ended.map(drop));
                continue;
            }
            Some(event) = OptionFuture::from(plain.as_mut().map(Plain::next)) => event?,
            Some(event) = OptionFuture::from(numbered.as_mut().map(Numbered::next)) => event?,
            passed = responses.pass_on() => match passed {
                Ok(()) => continue,
                Err(_) => return Ok(()),
            },
            // What a client sent before it left is still read, since that comes to an end.
            () = stop.cancelled(), if ending.is_none() && !responses.is_gone() => {
                ProduceEvent::Refuse(stopping())
            }
        };
        match event {
            ProduceEvent::Respond(response) if response.quit.is_some() => {
                responses.push(response);
                return Ok(());
            }
            ProduceEvent::Respond(response) => responses.push(response),
            ProduceEvent::Refuse(error) => ending = Some(Err(error)),
            ProduceEvent::Progress => {}
        }
    }
}

impl Producer<'_> {
    /// True if the client has quit.
    fn take(&mut self, request: ProduceRequest) -> Result<bool, Error> {
        let ProduceRequest { open, messages, batches, quit, .. } = request;
        let (upstream, pod) = (self.upstream, || self.upstream.pod.to_string());
        match open {
            Some(_) if self.labels.is_some() => {
                return Err(invalid("`open` can only be in a stream's first request"));
            }
            Some(open) => {
                check_label("producer_id", &open.producer_id)?;
                check_length("name", &open.name)?;
                check_client(&open.protocol, &open.client_id)?;
                check_label("pinned_to", &open.pinned_to)?;
                let open = self.labels.insert(OpenProducer { pod: pod(), ..open }).clone();
                match open.producer_id.is_empty() {
                    true => self.plain = Some(Plain::open(upstream, open, true)),
                    false => self.numbered = Some(Numbered::open(upstream, open)),
                }
            }
            None => {}
        }
        let labels =
            self.labels.get_or_insert_with(|| OpenProducer { pod: pod(), ..Default::default() });
        if !messages.is_empty() {
            self.plain
                .get_or_insert_with(|| Plain::open(upstream, labels.clone(), false))
                .take(messages);
        }
        if !batches.is_empty() {
            let unnamed = || invalid("`batches` need an `open` with a producer_id");
            self.numbered.as_mut().ok_or_else(unnamed)?.take(batches)?;
        }
        Ok(quit.is_some())
    }
}
