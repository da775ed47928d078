//! Opens TCP connections to a name that may lead to several servers, of which some may be dead.

use std::{io, time::Duration};

use futures::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use hyper_util::rt::TokioIo;
use tokio::{
    net::{TcpStream, lookup_host},
    time::sleep,
};
use tokio_util::sync::CancellationToken;
use tonic::transport::Uri;

/// How long an attempt has to itself, as in Happy Eyeballs (RFC 8305).
const HEAD_START: Duration = Duration::from_millis(250);
const MAX_ATTEMPTS: usize = 12;

/// Runs a connection's tasks until the token is cancelled, which breaks every stream on it.
#[derive(Clone)]
pub struct Until(pub CancellationToken);

impl hyper::rt::Executor<BoxFuture<'static, ()>> for Until {
    fn execute(&self, task: BoxFuture<'static, ()>) {
        tokio::spawn(self.0.clone().run_until_cancelled_owned(task));
    }
}

/// For tonic, which adds TLS and the time limit.
pub fn connect(uri: Uri) -> BoxFuture<'static, io::Result<TokioIo<TcpStream>>> {
    let dial = async move {
        let authority = uri.authority().map_or("", |it| it.as_str());
        let addresses: Vec<_> = lookup_host(authority).await?.collect();
        let socket = first_to_answer(&addresses, |address| TcpStream::connect(*address)).await?;
        socket.set_nodelay(true)?;
        Ok(TokioIo::new(socket))
    };
    dial.boxed()
}

/// Starts another attempt whenever the last is silent, also at the same address: a Kubernetes
/// Service picks a pod for each, and goes on picking a dead one for a while. It fails once there
/// have been as many refusals as addresses.
async fn first_to_answer<A, T, F>(addresses: &[A], attempt: impl Fn(&A) -> F) -> io::Result<T>
where
    F: Future<Output = io::Result<T>>,
{
    let mut turns = addresses.iter().cycle().take(MAX_ATTEMPTS.max(addresses.len()));
    let (mut attempts, mut failures) = (FuturesUnordered::new(), 0);
    loop {
        attempts.extend(turns.next().map(&attempt));
        tokio::select! {
            ended = attempts.next() => match ended {
                Some(Err(_)) if failures + 1 < addresses.len() => failures += 1,
                ended => return ended.unwrap_or_else(|| Err(io::Error::other("the name has no address"))),
            },
            () = sleep(HEAD_START) => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    /// Each attempt takes the next of `fates`: `s` is silence, `r` a refusal, and `a` an answer.
    async fn dial(addresses: &[u8], fates: &str) -> Option<(u8, usize)> {
        let made = Cell::new(0);
        let attempt = |address: &u8| {
            let (address, number) = (*address, made.replace(made.get() + 1));
            async move {
                match fates.as_bytes()[number] {
                    b'a' => Ok((address, number)),
                    b'r' => Err(io::ErrorKind::ConnectionRefused.into()),
                    _ => std::future::pending().await,
                }
            }
        };
        first_to_answer(addresses, attempt).await.ok()
    }

    #[tokio::test]
    async fn a_silent_attempt_is_joined_by_another_and_a_refusal_is_final() {
        assert_eq!(dial(&[1], "ssa").await, Some((1, 2)));
        assert_eq!(dial(&[1], "sr").await, None);
        assert_eq!(dial(&[1, 2], "ra").await, Some((2, 1)));
        assert_eq!(dial(&[1, 2], "rr").await, None);
        assert_eq!(dial(&[], "").await, None);
    }
}
