//! Health and reflection, which tonic's own services answer.

use std::sync::LazyLock;

use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt, future::ready};
use http_body::Frame;
use http_body_util::{BodyStream, StreamBody};
use spanmq_api::{
    budget::Reserved,
    framing::{Framed, Pieces},
    v1,
};
use tonic::{
    Code, Status,
    body::Body,
    codegen::{
        Service,
        http::{Request, request::Parts},
    },
    service::Routes,
};
use tonic_health::server::HealthReporter;

use super::responses::Encoded;
use crate::backend::Messages;

pub fn health() -> (HealthReporter, Routes) {
    let (reporter, health) = tonic_health::server::health_reporter();
    (reporter, Routes::new(health).prepare())
}

/// It takes time and memory that most processes can do without.
static REFLECTION: LazyLock<Routes> = LazyLock::new(|| {
    let builder = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(v1::DESCRIPTORS)
            // With it a tool such as grpcurl can print an error's reason.
            .register_encoded_file_descriptor_set(tonic_types::pb::FILE_DESCRIPTOR_SET)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    Routes::new(builder().build_v1().expect("the build made the descriptors"))
        .add_service(builder().build_v1alpha().expect("the build made the descriptors"))
        .prepare()
});

/// Gives a call's responses. A path that is no method is `UNIMPLEMENTED`.
pub async fn call(
    health: Routes,
    mut head: Parts,
    requests: Messages<Reserved<Bytes>>,
) -> Result<impl Stream<Item = Result<Encoded, Status>> + Unpin, Status> {
    let is_reflection = head.uri.path().starts_with("/grpc.reflection.");
    let mut services = if is_reflection { REFLECTION.clone() } else { health };
    // The requests have been inflated.
    head.headers.remove("grpc-encoding");
    let frames = requests.map_err(Status::from).map_ok(|Reserved { value, .. }| {
        Frame::data(Bytes::from([&[0][..], &(value.len() as u32).to_be_bytes(), &value].concat()))
    });
    // `Routes` is always ready.
    let Ok(response) =
        services.call(Request::from_parts(head, Body::new(StreamBody::new(frames)))).await;
    if let Some(status) = Status::from_header_map(response.headers()) {
        return Err(status);
    }
    let responses = BodyStream::new(response.into_body()).try_filter_map(|frame| {
        let mut pieces = Pieces::default();
        ready(match frame.into_data().map(|bytes| pieces.push(bytes)) {
            Ok(()) => Ok(Some(Framed::of_pieces(pieces).into())),
            Err(end) => {
                let status = end.trailers_ref().and_then(Status::from_header_map);
                status.filter(|it| it.code() != Code::Ok).map_or(Ok(None), Err)
            }
        })
    });
    Ok(responses.boxed())
}
