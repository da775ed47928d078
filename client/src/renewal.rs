//! Hands each newer token to the open streams, which would otherwise end with the old one.

use std::{
    sync::{Arc, Once, Weak},
    task::Poll,
    time::Duration,
};

use futures::{
    Stream, StreamExt,
    stream::{self, BoxStream},
};
use tokio::{sync::watch, time::sleep};
use tokio_stream::wrappers::WatchStream;
use tonic::codegen::http::HeaderValue;

use crate::source::Reloaded;

/// Kubernetes replaces a token minutes before it expires.
const LOOK_EVERY: Duration = Duration::from_secs(1);

/// A client's token. One task looks for its changes, however many streams there are.
#[derive(Debug)]
pub(crate) struct AccessToken {
    pub header: Reloaded<HeaderValue>,
    changes: watch::Sender<HeaderValue>,
    watcher: Once,
}

impl AccessToken {
    pub fn new(header: Reloaded<HeaderValue>) -> Self {
        Self { changes: watch::Sender::new(header.get()), header, watcher: Once::new() }
    }

    /// Each token from now on.
    fn renewals(self: &Arc<Self>) -> WatchStream<HeaderValue> {
        self.watcher.call_once(|| drop(tokio::spawn(look_for_changes(Arc::downgrade(self)))));
        WatchStream::from_changes(self.changes.subscribe())
    }
}

async fn look_for_changes(token: Weak<AccessToken>) {
    loop {
        sleep(LOOK_EVERY).await;
        let Some(token) = token.upgrade() else { return };
        let header = token.header.get();
        token.changes.send_if_modified(|last| std::mem::replace(last, header.clone()) != header);
    }
}

/// The requests, and after the first of them one from `renewal` for each newer token. Call this
/// before the call is made, so that no token falls between its header and its renewals.
pub(crate) fn interleave<Q>(
    token: Option<&Arc<AccessToken>>,
    mut requests: BoxStream<'static, Q>,
    renewal: fn(String) -> Q,
) -> impl Stream<Item = Q> + use<Q> {
    let mut renewals = token.filter(|it| it.header.may_change()).map(AccessToken::renewals);
    let mut has_begun = false;
    stream::poll_fn(move |cx| {
        while let Some(renewals) = renewals.as_mut().filter(|_| has_begun)
            && let Poll::Ready(Some(header)) = renewals.poll_next_unpin(cx)
        {
            if let Some(token) = header.to_str().ok().and_then(|it| it.strip_prefix("Bearer ")) {
                return Poll::Ready(Some(renewal(token.to_owned())));
            }
        }
        let request = requests.poll_next_unpin(cx);
        has_begun |= request.is_ready();
        request
    })
}
