//! What every gRPC call passes before a service sees it, and before it is decoded: the limits, and
//! the check of its token.

mod gzip;
mod limits;
mod requests;
mod scan;
mod schema;
#[cfg(test)]
mod tests;

use std::{convert::Infallible, sync::Arc};

use spanmq_api::{Error, Reason, limits::ALTERNATIVES_HEADER};
use tonic::{
    Status,
    body::Body,
    codegen::{
        Service,
        http::{HeaderMap, Request, Response, header::AUTHORIZATION},
    },
    service::Routes,
};
use tonic_health::pb::health_server;

use self::{limits::PortLimits, requests::Requests, schema::Method};
use super::deadline;
use crate::{
    backend::{Backend, Caller},
    port::ConnectionInfo,
};

/// Stands in front of the services, and gives each call that it lets in its [`Caller`].
#[derive(Clone)]
pub struct Guard {
    backend: Arc<dyn Backend>,
    limits: Arc<PortLimits>,
    services: Routes,
}

/// The token of an `authorization: Bearer` header.
pub fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}

impl Guard {
    pub fn new(backend: Arc<dyn Backend>, services: Routes) -> Self {
        let source = backend.clone();
        Self { backend, limits: PortLimits::new(move || source.max_body_bytes()), services }
    }

    /// Passes a call to its service, or refuses it.
    pub async fn answer(mut self, request: Request<Body>) -> Result<Response<Body>, Infallible> {
        let connection: Arc<ConnectionInfo> =
            request.extensions().get().cloned().unwrap_or_default();
        Ok(self.admit(request, &connection).await.unwrap_or_else(|error| {
            if matches!(error.reason(), Reason::Unauthenticated | Reason::PermissionDenied) {
                self.backend.record_refusal(&error, &connection.address);
            }
            let mut response = Status::from(error).into_http();
            gzip::advertise(response.headers_mut());
            response
        }))
    }

    async fn admit(
        &mut self,
        request: Request<Body>,
        connection: &Arc<ConnectionInfo>,
    ) -> Result<Response<Body>, Error> {
        if let Some(refusal) = connection.refusal.get() {
            return Err(refusal.clone());
        }
        let (mut head, body) = request.into_parts();
        let (method, service) = (Method::at(head.uri.path()), head.uri.path().split('/').nth(1));
        let permit = self.limits.permit(connection, method)?;
        let is_gzip = gzip::take_encoding(&mut head.headers)?;
        if service != Some(health_server::SERVICE_NAME) {
            let caller = Caller {
                address: connection.address.clone(),
                deadline: deadline::of(&head.headers),
                bearer: self.backend.identify(bearer_token(&head.headers), method.needs).await?,
                dialled: head.uri.authority().cloned(),
                has_alternatives: head.headers.contains_key(ALTERNATIVES_HEADER),
                hang_up: connection.hang_up.clone(),
            };
            head.extensions.insert(caller);
        }
        let requests = Requests::new(body, method, connection.clone(), self.limits.clone());
        let body = Body::new(if is_gzip { requests.inflated() } else { requests });
        // `Routes` is always ready.
        let Ok(mut response) = self.services.call(Request::from_parts(head, body)).await;
        if is_gzip {
            gzip::advertise(response.headers_mut());
        }
        Ok(response.map(|body| permit.attach_to(body)))
    }
}
