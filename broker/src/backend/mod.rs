//! The [`Backend`] of a broker: it turns streams and calls into inputs for the engine.

mod calls;
mod consume;
mod produce;
mod session;

use std::sync::Arc;

use futures::{TryFutureExt, future::BoxFuture};
use spanmq_api::{
    Error,
    budget::Reserved,
    limits::DEFAULT_MAX_BODY_BYTES,
    v1::{ConsumeRequest, ProduceRequest, ProduceResponse},
};
use spanmq_front::{Backend, Bearer, Call, Caller, Deliveries, Login, Messages, Reply, Standing};

pub use self::calls::EngineBackend;

impl Backend for EngineBackend {
    fn open_producer(
        self: Arc<Self>,
        caller: Caller,
        requests: Messages<Reserved<ProduceRequest>>,
    ) -> Result<Messages<ProduceResponse>, Error> {
        Ok(produce::open(self.session(caller), requests))
    }

    fn open_consumer(
        self: Arc<Self>,
        caller: Caller,
        requests: Messages<Reserved<ConsumeRequest>>,
    ) -> Result<Deliveries, Error> {
        Ok(consume::open(self.session(caller), requests))
    }

    fn call(&self, caller: Caller, call: Reserved<Call>) -> BoxFuture<'_, Result<Reply, Error>> {
        // The future of all other calls is large, and would be copied for each message.
        match call {
            Reserved { value: Call::Publish(value), memory } => {
                let published = produce::publish(self.session(caller), Reserved { value, memory });
                Box::pin(published.map_ok(Reply::Publish))
            }
            call => Box::pin(self.answer(caller, call)),
        }
    }

    fn max_body_bytes(&self) -> usize {
        self.status.plan().map_or(DEFAULT_MAX_BODY_BYTES, |it| it.max_body_bytes())
    }

    fn lists_origin(&self, origin: &str) -> bool {
        self.status.plan().is_some_and(|it| it.plan().origins.iter().any(|it| it == origin))
    }

    fn identify<'a>(
        &'a self,
        token: Option<&'a str>,
        needs: Standing,
    ) -> BoxFuture<'a, Result<Option<Bearer>, Error>> {
        Box::pin(self.auth.identify(token, needs))
    }

    fn identify_local(&self, needs: Standing) -> Result<Option<Bearer>, Error> {
        self.auth.identify_local(needs)
    }

    fn log_in<'a>(&'a self, login: &'a Login) -> BoxFuture<'a, Result<Option<Bearer>, Error>> {
        Box::pin(self.auth.log_in(login))
    }

    fn record_refusal(&self, error: &Error, address: &str) {
        self.auth.refusals.record(error, Some(address));
    }
}
