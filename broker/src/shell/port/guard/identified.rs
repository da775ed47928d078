//! Lets a call through once its token has been checked, and tells the service whose it is.

use std::{
    sync::Arc,
    task::{Context, Poll},
};

use futures::{FutureExt, future::BoxFuture};
use spanmq_api::{Reason, v1::admin_server};
use tonic::{
    Status,
    body::Body,
    codegen::{
        Service,
        http::{Request, Response},
    },
};

use super::Caller;
use crate::shell::{handle::Handle, port::tokens};

const HEALTH: &str = "grpc.health.v1.Health";

/// A sidecar has no handle, and asks for no tokens.
#[derive(Clone)]
pub struct Identified<S> {
    pub(super) handle: Option<Handle>,
    pub services: S,
}

fn is_for(request: &Request<Body>, service: &str) -> bool {
    request.uri().path().split('/').nth(1) == Some(service)
}

impl<S> Service<Request<Body>> for Identified<S>
where
    S: Service<Request<Body>, Response = Response<Body>, Future: Send + 'static>,
    S: Clone + Send + 'static,
{
    type Response = Response<Body>;
    type Error = S::Error;
    type Future = BoxFuture<'static, Result<Response<Body>, S::Error>>;

    fn poll_ready(&mut self, cx: &mut Context) -> Poll<Result<(), S::Error>> {
        self.services.poll_ready(cx)
    }

    fn call(&mut self, mut request: Request<Body>) -> Self::Future {
        let Some(handle) = self.handle.clone().filter(|_| !is_for(&request, HEALTH)) else {
            return self.services.call(request).boxed();
        };
        // The one that was polled is the one that is ready.
        let unpolled = self.services.clone();
        let mut services = std::mem::replace(&mut self.services, unpolled);
        let is_admin_call = is_for(&request, admin_server::SERVICE_NAME);
        Box::pin(async move {
            match tokens::identify(&handle, request.headers(), is_admin_call).await {
                Ok(None) => {}
                Ok(Some(bearer)) => _ = request.extensions_mut().insert(bearer),
                Err(error) => {
                    if error.reason() != Reason::Unavailable {
                        let caller = request.extensions().get::<Arc<Caller>>();
                        handle.refusals.record(&error, caller.map(|it| it.address.as_str()));
                    }
                    return Ok(Status::from(error).into_http());
                }
            }
            services.call(request).await
        })
    }
}
