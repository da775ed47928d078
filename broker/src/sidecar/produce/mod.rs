//! A local Produce stream. Messages without numbers get them here, and batches that have them pass
//! as they are. Either way a failover costs a resend, and no message is stored twice.

mod numbered;
mod plain;

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use spanmq_api::{
    Error,
    checks::{check_label, check_length, invalid},
    v1::{OpenProducer, ProduceRequest, ProduceResponse},
};
use tonic::Streaming;

pub use self::plain::check;
use self::{numbered::Numbered, plain::Plain};
use super::{Shared, or_never, replies::Replies, stopping};
use crate::shell::unreadable;

/// A stream is not read while this much of it is unconfirmed.
const WINDOW_BYTES: usize = 16 << 20;
/// Past this over all streams, each is held to the small window.
const BUDGET_BYTES: usize = 32 << 20;
const SMALL_WINDOW_BYTES: usize = 64 << 10;

/// What either half of a stream has to say.
enum Step {
    Respond(ProduceResponse),
    /// The stream ends with this, after the outcomes of all that came before.
    Refuse(Error),
    /// There may be room for more.
    Progress,
}

/// One stream's share of what the sidecar holds unconfirmed.
struct Share<'a> {
    total: &'a AtomicUsize,
    bytes: usize,
}

impl Share<'_> {
    /// Says whether there is room for more.
    fn set(&mut self, bytes: usize) -> bool {
        let before = std::mem::replace(&mut self.bytes, bytes);
        let change = bytes.wrapping_sub(before);
        let total = self.total.fetch_add(change, Relaxed).wrapping_add(change);
        bytes < if total > BUDGET_BYTES { SMALL_WINDOW_BYTES } else { WINDOW_BYTES }
    }
}

impl Drop for Share<'_> {
    fn drop(&mut self) {
        self.set(0);
    }
}

struct Producer<'a> {
    shared: &'a Shared,
    /// Set by the first request.
    labels: Option<OpenProducer>,
    plain: Option<Plain>,
    numbered: Option<Numbered>,
}

pub(super) async fn serve(
    shared: &Shared,
    mut requests: Streaming<ProduceRequest>,
    replies: &mut Replies<ProduceResponse>,
) -> Result<(), Error> {
    let mut producer = Producer { shared, labels: None, plain: None, numbered: None };
    let mut share = Share { total: &shared.unconfirmed, bytes: 0 };
    // Once set, no request is read, and the stream ends when nothing is owed.
    let mut ending: Option<Result<(), Error>> = None;
    loop {
        let Producer { plain, numbered, .. } = &mut producer;
        // It may be back already on another stream, which this one's reconnects would displace.
        numbered.take_if(|_| replies.is_gone());
        let bytes =
            plain.as_ref().map_or(0, Plain::bytes) + numbered.as_ref().map_or(0, Numbered::bytes);
        if let Some(end) = ending.take_if(|_| bytes == 0) {
            return end;
        }
        let is_reading = share.set(bytes) && !replies.is_full() && ending.is_none();
        let step = tokio::select! {
            request = requests.message(), if is_reading => {
                let has_ended = match request {
                    Ok(Some(request)) => producer.take(request),
                    Ok(None) => Ok(true),
                    Err(status) => Err(unreadable(&status)),
                };
                ending = (has_ended != Ok(false)).then(|| has_ended.map(drop));
                continue;
            }
            step = or_never(plain.as_mut().map(Plain::next)) => step?,
            step = or_never(numbered.as_mut().map(Numbered::next)) => step?,
            passed = replies.pass_on() => match passed {
                Ok(()) => continue,
                Err(_) => return Ok(()),
            },
            // What a client sent before it left is still read, since that comes to an end.
            () = shared.stopping.cancelled(), if ending.is_none() && !replies.is_gone() => {
                Step::Refuse(stopping())
            }
        };
        match step {
            Step::Respond(response) if response.quit.is_some() => {
                replies.push(response);
                return Ok(());
            }
            Step::Respond(response) => replies.push(response),
            Step::Refuse(error) => ending = Some(Err(error)),
            Step::Progress => {}
        }
    }
}

impl Producer<'_> {
    /// True if the client has quit.
    fn take(&mut self, request: ProduceRequest) -> Result<bool, Error> {
        let ProduceRequest { open, messages, batches, quit, .. } = request;
        let (upstream, pod) = (&self.shared.upstream, || self.shared.pod.clone());
        match open {
            Some(_) if self.labels.is_some() => {
                return Err(invalid("`open` can only be in a stream's first request"));
            }
            Some(open) => {
                check_label("producer_id", &open.producer_id)?;
                check_length("name", &open.name)?;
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
