//! The response side of a local stream.

use std::{collections::VecDeque, time::Duration};

use prost::Message;
use spanmq_api::Error;
use tokio::{
    sync::mpsc,
    time::{Instant, sleep_until},
};
use tokio_stream::wrappers::ReceiverStream;

use crate::shutdown::Permit;

/// Past this, a stream takes on nothing that would add a response.
const FULL_BYTES: usize = 256 << 10;
const RESPONSE_OVERHEAD_BYTES: usize = 384;
/// How long the last requests of a client that has gone are given to get upstream.
const LINGER: Duration = Duration::from_secs(5);

/// The responses that a stream's connection has not taken yet.
pub struct Responses<T> {
    sender: mpsc::Sender<Result<Box<T>, Error>>,
    waiting: VecDeque<T>,
    waiting_bytes: usize,
    gone_at: Option<Instant>,
    permit: Permit,
}

/// The client has gone, and has lingered for long enough.
pub struct Gone;

fn cost(response: &impl Message) -> usize {
    response.encoded_len() + RESPONSE_OVERHEAD_BYTES
}

impl<T: Message> Responses<T> {
    pub fn new(permit: Permit) -> (Self, ReceiverStream<Result<Box<T>, Error>>) {
        let (sender, receiver) = mpsc::channel(1);
        let waiting = VecDeque::new();
        (Self { sender, waiting, waiting_bytes: 0, gone_at: None, permit }, receiver.into())
    }

    pub fn push(&mut self, response: T) {
        if self.is_gone() {
            return;
        }
        match self.sender.try_reserve() {
            Ok(room) if self.waiting.is_empty() => room.send(Ok(response.into())),
            _ => {
                self.waiting_bytes += cost(&response);
                self.waiting.push_back(response);
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.waiting_bytes > FULL_BYTES
    }

    pub fn is_gone(&self) -> bool {
        self.gone_at.is_some()
    }

    /// Takes back chosen responses that the connection has not been given.
    pub fn take_back(&mut self, chosen: impl Fn(&T) -> bool) -> Vec<T> {
        let (taken, kept): (Vec<_>, Vec<_>) = self.waiting.drain(..).partition(chosen);
        self.waiting_bytes = kept.iter().map(cost).sum();
        self.waiting = kept.into();
        taken
    }

    /// Returns when a response has been passed on, or the client is first seen to have gone.
    /// Cancelling this loses nothing.
    pub async fn pass_on(&mut self) -> Result<(), Gone> {
        if let Some(gone_at) = self.gone_at {
            sleep_until(gone_at + LINGER).await;
            return Err(Gone);
        }
        if self.waiting.is_empty() {
            self.sender.closed().await;
        } else if let Ok(room) = self.sender.reserve().await
            && let Some(response) = self.waiting.pop_front()
        {
            self.waiting_bytes -= cost(&response);
            room.send(Ok(response.into()));
            return Ok(());
        }
        (self.waiting, self.waiting_bytes) = Default::default();
        self.gone_at = Some(Instant::now());
        Ok(())
    }

    /// Ends the stream, after what is waiting. A stop does not wait for a client to read that.
    pub async fn finish(mut self, end: Result<(), Error>) {
        drop(self.permit.work.take());
        for response in self.waiting.into_iter().map(Box::new).map(Ok).chain(end.err().map(Err)) {
            if self.sender.send(response).await.is_err() {
                return;
            }
        }
    }
}
