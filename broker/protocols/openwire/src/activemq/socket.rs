//! The socket to an ActiveMQ broker: frames of a bounded size in, and keep-alives out.

use std::{io, time::Duration};

use bytes::{Buf, Bytes, BytesMut};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
    sync::mpsc,
    time::{Instant, timeout, timeout_at},
};

use crate::codec::{Greeting, Replies};

/// After this much silence the broker lets go of what the connection holds.
pub const MAX_INACTIVITY: Duration = Duration::from_secs(30);
/// The messages of version 10 have the same fields as those of 12.
const OLDEST_VERSION: i32 = 10;
const READ_BYTES: usize = 256 << 10;
const LENGTH_BYTES: usize = 4;

pub struct Socket {
    reader: OwnedReadHalf,
    /// It holds little, since the broker sends no more until it has read our acknowledgements.
    writer: mpsc::UnboundedSender<Vec<u8>>,
    buffer: BytesMut,
    max_frame_bytes: usize,
    /// What has yet to come of a frame that was too large.
    unwanted_bytes: usize,
    /// Whether the broker has agreed to send keep-alives.
    is_watched: bool,
    silent_since: Option<Instant>,
}

impl Socket {
    /// Connects, and exchanges greetings.
    pub async fn open(address: &str, max_frame_bytes: usize) -> io::Result<Self> {
        let stream = timeout(MAX_INACTIVITY, TcpStream::connect(address)).await??;
        stream.set_nodelay(true)?;
        let ((reader, mut sink), (writer, frames)) =
            (stream.into_split(), mpsc::unbounded_channel());
        let mut ours = Replies::default();
        ours.wire_format(MAX_INACTIVITY.as_millis() as u64, isize::MAX as usize);
        sink.write_all(&ours.0).await?;
        let mut socket = Self {
            reader,
            writer,
            buffer: BytesMut::new(),
            max_frame_bytes: 0,
            unwanted_bytes: 0,
            is_watched: true,
            silent_since: None,
        };
        let theirs = socket.greeting().await?;
        let inactivity = Duration::from_millis(theirs.max_inactivity_ms).min(MAX_INACTIVITY);
        (socket.max_frame_bytes, socket.is_watched) = (max_frame_bytes, !inactivity.is_zero());
        let idle = if socket.is_watched { inactivity } else { MAX_INACTIVITY };
        tokio::spawn(write(sink, frames, idle / 3));
        Ok(socket)
    }

    async fn greeting(&mut self) -> io::Result<Greeting> {
        let foreign = |why| io::Error::other(format!("it does not speak OpenWire: {why}"));
        let (frame, _) = self.read().await.map_err(|error| foreign(error.to_string()))?;
        let greeting = Greeting::read(frame).map_err(|why| foreign(why.0.into()))?;
        if greeting.is_from_spanmq {
            return Err(io::Error::other("it is spanmq, and not ActiveMQ"));
        }
        if greeting.version < OLDEST_VERSION {
            return Err(io::Error::other("it is older than ActiveMQ 5.9"));
        }
        Ok(greeting)
    }

    /// A failure shows in the next read.
    pub fn write(&self, frame: Vec<u8>) {
        _ = self.writer.send(frame);
    }

    /// The next frame, and its full size. Only the start of one that is too large is kept.
    /// Cancelling this loses nothing.
    pub async fn read(&mut self) -> io::Result<(Bytes, usize)> {
        loop {
            if let Some(frame) = self.take() {
                return Ok(frame);
            }
            self.buffer.reserve(READ_BYTES);
            let deadline = *self.silent_since.get_or_insert_with(Instant::now) + MAX_INACTIVITY * 2;
            let reading = self.reader.read_buf(&mut self.buffer);
            let silent = |_| io::Error::other("it has gone silent");
            let bytes = match self.is_watched {
                true => timeout_at(deadline, reading).await.map_err(silent)??,
                false => reading.await?,
            };
            if bytes == 0 {
                return Err(io::Error::other("it has closed the connection"));
            }
            self.silent_since = None;
        }
    }

    fn take(&mut self) -> Option<(Bytes, usize)> {
        let skipped = self.unwanted_bytes.min(self.buffer.len());
        self.buffer.advance(skipped);
        self.unwanted_bytes -= skipped;
        let bytes = u32::from_be_bytes(*self.buffer.first_chunk()?) as usize;
        let kept = if bytes <= self.max_frame_bytes { bytes } else { bytes.min(READ_BYTES) };
        if self.buffer.len() < LENGTH_BYTES + kept {
            return None;
        }
        self.buffer.advance(LENGTH_BYTES);
        self.unwanted_bytes = bytes - kept;
        Some((self.buffer.split_to(kept).freeze(), bytes))
    }
}

/// Writes frames until the socket is dropped, and a keep-alive whenever it has been idle.
async fn write(
    mut sink: OwnedWriteHalf,
    mut frames: mpsc::UnboundedReceiver<Vec<u8>>,
    idle: Duration,
) -> io::Result<()> {
    let mut waiting = Vec::new();
    loop {
        match timeout(idle, frames.recv_many(&mut waiting, 1_024)).await {
            Ok(0) => return Ok(()),
            Ok(_) => sink.write_all(&std::mem::take(&mut waiting).concat()).await?,
            Err(_) => {
                let mut frame = Replies::default();
                frame.keep_alive();
                sink.write_all(&frame.0).await?;
            }
        }
    }
}
