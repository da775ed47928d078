//! The [`Backend`] of a sidecar: it owns the parts, and gives each stream and call those it needs.

use std::sync::{Arc, OnceLock};

use futures::{FutureExt, StreamExt, TryStreamExt, future::BoxFuture, stream};
use spanmq_api::{
    Error, Reason,
    budget::{Holder, Reserved},
    checks::{check_client, check_length},
    limits::MAX_BODY_BYTES,
    live::is_live,
    v1::{ConsumeRequest, ConsumeResponse, ProduceRequest, ProduceResponse, Subscribe},
};
use spanmq_front::{Backend, Call, Caller, Deliveries, Messages, Outgoing, Reply, first_request};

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
    origins: Vec<String>,
}

impl SidecarBackend {
    pub fn start(upstream: Upstream, origins: Vec<String>, meter: &Meter) -> Arc<Self> {
        let (merged, shutdown) = (MergedStream::start(&upstream), Shutdown::new());
        let (pool, held) = Default::default();
        let backend = Arc::new(Self { upstream, shutdown, merged, pool, held, origins });
        meter.0.get_or_init(|| backend.clone());
        backend
    }

    async fn consume(
        &self,
        mut requests: Messages<Reserved<ConsumeRequest>>,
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
        check_client(&subscribe.protocol, &subscribe.client_id)?;
        let subscribe = Subscribe { pod: upstream.pod.to_string(), ..subscribe };
        let (requests, stop) = (
            stream::iter([Ok(rest)]).chain(requests).map_ok(|it| it.value).boxed(),
            &shutdown.releasing,
        );
        let _memory = upstream.admit()?;
        // A reader has a cursor of its own, and so a stream of its own.
        if is_live(&pattern, &subscribe) && subscribe.start.is_none() {
            return live::serve(merged, &upstream.budget, stop, subscribe, requests, responses)
                .boxed()
                .await;
        }
        stored::serve(upstream, held, stop, subscribe, requests, responses).boxed().await
    }
}

impl Backend for SidecarBackend {
    fn open_producer(
        self: Arc<Self>,
        _: Caller,
        requests: Messages<Reserved<ProduceRequest>>,
    ) -> Result<Messages<ProduceResponse>, Error> {
        let (mut responses, stream) = Responses::new(self.shutdown.permit(&self.shutdown.streams)?);
        let memory = self.upstream.admit()?;
        tokio::spawn(async move {
            let (upstream, stop, _held) = (&self.upstream, &self.shutdown.stopping, memory);
            let end = produce::serve(upstream, stop, requests, &mut responses).await;
            responses.finish(end).await;
        });
        Ok(stream.map_ok(|response| *response).boxed())
    }

    fn open_consumer(
        self: Arc<Self>,
        _: Caller,
        requests: Messages<Reserved<ConsumeRequest>>,
    ) -> Result<Deliveries, Error> {
        let (mut responses, stream) = Responses::new(self.shutdown.permit(&self.shutdown.streams)?);
        tokio::spawn(async move {
            let end = self.consume(requests, &mut responses).await;
            responses.finish(end).await;
        });
        // Its deliveries were counted as they came from upstream.
        let responses = stream.map_ok(|response| Outgoing { response, cost: 0, memory: None });
        Ok(Deliveries { responses: responses.boxed(), on_written: Box::new(drop) })
    }

    fn call(&self, caller: Caller, call: Reserved<Call>) -> BoxFuture<'_, Result<Reply, Error>> {
        Box::pin(async move {
            let Reserved { value: call, memory: _request } = call;
            let has_stream = matches!(call, Call::Publish(_) | Call::Receive(_));
            let _stream = has_stream.then(|| self.upstream.admit()).transpose()?;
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

    fn lists_origin(&self, origin: &str) -> bool {
        self.origins.iter().any(|it| it == origin)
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
            unconfirmed_bytes: backend.upstream.budget.held(Holder::Publishing),
            is_cut_off: backend.upstream.connection.last_failure().is_some(),
        })
    }
}
