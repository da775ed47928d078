//! Making a call of the `Admin` service.

use spanmq_api::v1::admin_client::AdminClient;
use tonic::{Request, Response, Status};

use crate::{Error, connection::Connection, credentials::Channel, grpc::admin};

pub type Admin = AdminClient<Channel>;

/// The broker gives up a little before the client does, and can then say which home is away.
pub fn timed<R>(connection: &Connection, request: R) -> Request<R> {
    let mut request = Request::new(request);
    request.set_timeout(connection.timeout.mul_f64(0.9));
    request
}

/// For calls that are safe to repeat.
pub async fn ask<R: Clone, T, F>(
    connection: &Connection,
    request: R,
    call: impl Fn(Admin, Request<R>) -> F,
) -> Result<T, Error>
where
    F: Future<Output = Result<Response<T>, Status>>,
{
    connection.call(|channel| call(admin(channel), timed(connection, request.clone()))).await
}
