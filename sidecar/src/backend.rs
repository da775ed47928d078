//! The [`Backend`] of a sidecar: it owns the parts, and gives each stream and call those it needs.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use futures::{StreamExt, future::BoxFuture, stream};
use spanmq_api::{
    Error, Reason,
    checks::check_length,
    limits::MAX_BODY_BYTES,
    live::is_live,
    v1::{ConsumeRequest, ConsumeResponse, ProduceRequest, ProduceResponse, Subscribe},
};
use spanmq_front::{Backend, Call, Caller, Messages, Reply, first_request};

use crate::{
    calls::{self, ProducerPool, UnaryCall},
    consume::{MergedStream, live, stored},
    held::HeldByConsumers,
    produce,
    responses::Responses,
    shutdown::{Shutdown, stopping},
    upstream::Upstream,
};

pub struct SidecarBackend {
    upstream: Upstream,
    pub shutdown: Shutdown,
    merged: MergedStream,
    pub pool: ProducerPool,
    held: HeldByConsumers,
    /// What all Produce streams hold.
    unconfirmed_bytes: AtomicUsize,
}

impl SidecarBackend {
    pub fn start(upstream: Upstream, meter: &Meter) -> Arc<Self> {
        let (merged, shutdown) = (MergedStream::start(&upstream), Shutdown::new());
        let (pool, held, unconfirmed_bytes) = Default::default();
        let backend = Arc::new(Self { upstream, shutdown, merged, pool, held, unconfirmed_bytes });
        meter.0.get_or_init(|| backend.clone());
        backend
    }

    async fn consume(
        &self,
        mut requests: Messages<ConsumeRequest>,
        responses: &mut Responses<ConsumeResponse>,
    ) -> Result<(), Error> {
        let Self { upstream, shutdown, merged, held, .. } = self;
        let first = shutdown.stopping.run_until_cancelled(first_request(&mut requests)).await;
        let (subscribe, rest) = first.ok_or_else(stopping)??;
        if subscribe.merged {
            let message = "this is a sidecar, and a sidecar's upstream must be a broker";
            return Err(Error::new(Reason::Unsupported, message));
        }
        let pattern = subscribe.destination.parse()?;
        check_length("name", &subscribe.name)?;
        let subscribe = Subscribe { pod: upstream.pod.to_string(), ..subscribe };
        let (requests, stop) =
            (stream::iter([Ok(rest)]).chain(requests).boxed(), &shutdown.releasing);
        match is_live(&pattern, &subscribe) {
            true => live::serve(merged, stop, subscribe, requests, responses).await,
            false => stored::serve(upstream, held, stop, subscribe, requests, responses).await,
        }
    }
}

impl Backend for SidecarBackend {
    fn open_producer(
        self: Arc<Self>,
        _: Caller,
        requests: Messages<ProduceRequest>,
    ) -> Result<Messages<ProduceResponse>, Error> {
        let (mut responses, stream) = Responses::new(self.shutdown.permit(&self.shutdown.streams)?);
        tokio::spawn(async move {
            let (total, stop) = (&self.unconfirmed_bytes, &self.shutdown.stopping);
            let end = produce::serve(&self.upstream, total, stop, requests, &mut responses).await;
            responses.finish(end).await;
        });
        Ok(stream.boxed())
    }

    fn open_consumer(
        self: Arc<Self>,
        _: Caller,
        requests: Messages<ConsumeRequest>,
    ) -> Result<Messages<ConsumeResponse>, Error> {
        let (mut responses, stream) = Responses::new(self.shutdown.permit(&self.shutdown.streams)?);
        tokio::spawn(async move {
            let end = self.consume(requests, &mut responses).await;
            responses.finish(end).await;
        });
        Ok(stream.boxed())
    }

    fn call(&self, caller: Caller, call: Call) -> BoxFuture<'_, Result<Reply, Error>> {
        Box::pin(async move {
            let unary = UnaryCall::begin(&self.upstream, &self.shutdown, caller.deadline)?;
            match call {
                Call::Publish(request) => {
                    calls::publish(&unary, &self.pool, request).await.map(Reply::Publish)
                }
                Call::Receive(request) => calls::receive(unary, request).await.map(Reply::Receive),
                Call::Ack(_) | Call::Nack(_) | Call::Extend(_) | Call::Commit(_) => {
                    unary.settle(&self.held, call).await
                }
                _ => unary.administer(call).await,
            }
        })
    }

    /// Upstream knows the network's limit, and names it in its refusal.
    fn max_body_bytes(&self) -> usize {
        MAX_BODY_BYTES
    }
}

/// Lets a metrics server read a running sidecar. Give a clone to `Sidecar::run`.
#[derive(Clone, Default)]
pub struct Meter(Arc<OnceLock<Arc<SidecarBackend>>>);

/// One sidecar, now.
#[derive(Debug, Default)]
pub struct Readings {
    pub streams: usize,
    /// Unary ones that wait for their answer.
    pub calls: usize,
    pub unconfirmed_bytes: usize,
    /// Its last attempt on upstream failed.
    pub is_cut_off: bool,
}

impl Meter {
    /// `None` until the sidecar has started.
    pub fn read(&self) -> Option<Readings> {
        self.0.get().map(|backend| Readings {
            streams: backend.shutdown.streams.len(),
            calls: backend.shutdown.calls.len(),
            unconfirmed_bytes: backend.unconfirmed_bytes.load(Relaxed),
            is_cut_off: backend.upstream.connection.last_failure().is_some(),
        })
    }
}
