//! Counts streams and `Admin` calls, on each connection and on the whole port.

use std::sync::Arc;

use bytes::Bytes;
use http_body_util::BodyExt;
use spanmq_api::{Error, Reason, limits::MAX_STREAMS, unavailable};
use tonic::body::Body;

use super::schema::Method;
use crate::backend::Standing;
use crate::port::{
    ConnectionInfo,
    quota::{Quota, Share},
};

/// Over all connections.
pub const MAX_BROKER_STREAMS: usize = 250_000;
/// On one connection. Each may have an answer of megabytes for a few bytes of request.
const MAX_ADMIN_CALLS: usize = 100;

/// What all the connections of a port hold together.
pub struct PortLimits {
    /// Gives the network's limit as it is now.
    pub max_body_bytes: Box<dyn Fn() -> usize + Send + Sync>,
    streams: Quota,
    pub arriving_bytes: Quota,
}

impl PortLimits {
    pub fn new(max_body_bytes: impl Fn() -> usize + Send + Sync + 'static) -> Arc<Self> {
        let (streams, arriving_bytes) = Default::default();
        Arc::new(Self { max_body_bytes: Box::new(max_body_bytes), streams, arriving_bytes })
    }

    pub fn permit(
        &self,
        connection: &ConnectionInfo,
        method: &Method,
    ) -> Result<CallPermit, Error> {
        let on_connection = connection.streams.take(1, MAX_STREAMS as usize).ok_or_else(|| {
            let message = format!("this connection has its limit of {MAX_STREAMS} streams");
            Error::new(Reason::LimitReached, message)
        })?;
        let on_port = self.streams.take(1, MAX_BROKER_STREAMS).ok_or_else(|| {
            unavailable(format!("the broker has its limit of {MAX_BROKER_STREAMS} streams"))
        })?;
        let admin_call = (method.needs != Standing::Admitted).then(|| {
            connection.admin_calls.take(1, MAX_ADMIN_CALLS).map(Arc::new).ok_or_else(|| {
                unavailable(format!(
                    "this connection has its limit of {MAX_ADMIN_CALLS} Admin calls whose \
                     answers it has not read"
                ))
            })
        });
        Ok(CallPermit { _streams: [on_connection, on_port], admin_call: admin_call.transpose()? })
    }
}

/// What a call counts toward, for as long as it lives.
pub struct CallPermit {
    _streams: [Share; 2],
    admin_call: Option<Arc<Share>>,
}

impl CallPermit {
    /// Keeps the permit for as long as these responses live.
    pub fn attach_to(self, body: Body) -> Body {
        Body::new(body.map_frame(move |frame| {
            let permit = &self;
            let Some(call) = &permit.admin_call else { return frame };
            frame.map_data(|bytes| Bytes::from_owner(Unread { bytes, _call: call.clone() }))
        }))
    }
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
