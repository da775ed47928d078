//! What every call on the client port passes before a service sees it, and before it is decoded.

mod gzip;
mod identified;
mod requests;
mod scan;
mod schema;
#[cfg(test)]
mod tests;

use std::{
    pin::Pin,
    sync::{Arc, OnceLock},
    task::{Context, Poll},
    time::Instant,
};

use bytes::Bytes;
use futures::{FutureExt, TryFutureExt, future::BoxFuture};
use http_body::{Frame, SizeHint};
use spanmq_api::{Error, Reason, limits::MAX_STREAMS};
use tonic::{
    Status,
    body::Body,
    codegen::{
        Service,
        http::{Request, Response},
    },
};

use self::{identified::Identified, requests::Requests, schema::Method};
use super::quota::{Quota, Share};
use crate::shell::handle::{Handle, unavailable};

/// Over all connections.
const MAX_BROKER_STREAMS: usize = 250_000;
/// On one connection. Each may have an answer of megabytes for a few bytes of request.
const MAX_ADMIN_CALLS: usize = 100;

/// One connection, as its calls see it.
#[derive(Default)]
pub struct Caller {
    pub address: String,
    refusal: OnceLock<Error>,
    streams: Quota,
    admin_calls: Quota,
    arriving_bytes: Quota,
}

impl Caller {
    pub fn new(address: String) -> Self {
        Self { address, ..Self::default() }
    }

    pub fn refuse(&self, why: Error) {
        let _ = self.refusal.set(why);
    }
}

/// When a call's headers arrived. Its deadline counts from here.
#[derive(Clone, Copy)]
pub struct Began(pub Instant);

/// The layer. Clones share their counts.
#[derive(Clone)]
pub struct Guard(Arc<Port>, Option<Handle>);

struct Port {
    max_body_bytes: Box<dyn Fn() -> usize + Send + Sync>,
    streams: Quota,
    arriving_bytes: Quota,
}

impl Guard {
    /// `max_body_bytes` gives the network's limit as it is now.
    pub fn new(max_body_bytes: impl Fn() -> usize + Send + Sync + 'static) -> Self {
        let (streams, arriving_bytes) = Default::default();
        Self(
            Arc::new(Port { max_body_bytes: Box::new(max_body_bytes), streams, arriving_bytes }),
            None,
        )
    }

    /// Asks for tokens whenever this broker's plan has an access part.
    pub(in crate::shell) fn of_broker(self, handle: Handle) -> Self {
        Self(self.0, Some(handle))
    }

    fn seat(&self, caller: &Caller, method: &Method) -> Result<Seat, Error> {
        if let Some(why) = caller.refusal.get() {
            if let (Some(handle), Reason::Unauthenticated) = (&self.1, why.reason()) {
                handle.refusals.record(why, Some(&caller.address));
            }
            return Err(why.clone());
        }
        let on_connection = caller.streams.take(1, MAX_STREAMS as usize).ok_or_else(|| {
            let message = format!("this connection has its limit of {MAX_STREAMS} streams");
            Error::new(Reason::LimitReached, message)
        })?;
        let on_broker = self.0.streams.take(1, MAX_BROKER_STREAMS).ok_or_else(|| {
            unavailable(&format!("the broker has its limit of {MAX_BROKER_STREAMS} streams"))
        })?;
        let admin_call = method.is_admin.then(|| {
            caller.admin_calls.take(1, MAX_ADMIN_CALLS).map(Arc::new).ok_or_else(|| {
                unavailable(&format!(
                    "this connection has its limit of {MAX_ADMIN_CALLS} Admin calls whose \
                     answers it has not read"
                ))
            })
        });
        Ok(Seat { _streams: [on_connection, on_broker], admin_call: admin_call.transpose()? })
    }
}

impl<S> tower_layer::Layer<S> for Guard {
    type Service = Guarded<Identified<S>>;

    fn layer(&self, services: S) -> Self::Service {
        let services = Identified { handle: self.1.clone(), services };
        Guarded { guard: self.clone(), services }
    }
}

#[derive(Clone)]
pub struct Guarded<S> {
    guard: Guard,
    services: S,
}

impl<S> Service<Request<Body>> for Guarded<S>
where
    S: Service<Request<Body>, Response = Response<Body>, Future: Send + 'static>,
{
    type Response = Response<Body>;
    type Error = S::Error;
    type Future = BoxFuture<'static, Result<Response<Body>, S::Error>>;

    fn poll_ready(&mut self, cx: &mut Context) -> Poll<Result<(), S::Error>> {
        self.services.poll_ready(cx)
    }

    fn call(&mut self, mut request: Request<Body>) -> Self::Future {
        let caller = request.extensions().get::<Arc<Caller>>().cloned().unwrap_or_default();
        let method = Method::at(request.uri().path());
        let admitted = (self.guard.seat(&caller, method))
            .and_then(|seat| Ok((seat, gzip::take_encoding(request.headers_mut())?)));
        let (seat, is_gzip) = match admitted {
            Ok(admitted) => admitted,
            Err(error) => {
                let mut response = Status::from(error).into_http();
                gzip::advertise(response.headers_mut());
                return async { Ok(response) }.boxed();
            }
        };
        request.extensions_mut().insert(Began(Instant::now()));
        let request = request.map(|body| {
            let requests = Requests::new(body, method, caller, self.guard.0.clone());
            Body::new(if is_gzip { requests.inflated() } else { requests })
        });
        let hold = move |mut response: Response<Body>| {
            if is_gzip {
                gzip::advertise(response.headers_mut());
            }
            response.map(|body| Body::new(Seated { body, seat }))
        };
        self.services.call(request).map_ok(hold).boxed()
    }
}

/// What a call counts toward, for as long as it lives.
struct Seat {
    _streams: [Share; 2],
    admin_call: Option<Arc<Share>>,
}

/// A call's responses.
struct Seated {
    body: Body,
    seat: Seat,
}

/// HTTP/2 keeps a response after its call has ended, until the client has room for it.
struct Unread {
    bytes: Bytes,
    _call: Arc<Share>,
}

impl AsRef<[u8]> for Unread {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl http_body::Body for Seated {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let frame = Pin::new(&mut self.body).poll_frame(cx);
        let Some(call) = &self.seat.admin_call else { return frame };
        let hold = |bytes| Bytes::from_owner(Unread { bytes, _call: call.clone() });
        frame.map_ok(|frame| frame.map_data(hold))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
