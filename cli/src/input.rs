//! Where `pub` and `request` get their bodies: an argument, a file, or the lines of stdin.

use std::{
    ffi::OsString,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    pin::Pin,
};

use encoding_rs::{Decoder, DecoderResult, UTF_8};
use spanmq_api::{Error, Reason, limits::MAX_BODY_BYTES};
use tokio::{
    fs::File,
    io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader, stdin},
};

use crate::failure::Failure;

const READ_BYTES: usize = 64 << 10;
const BYTE_ORDER_MARK: char = '\u{feff}';

#[derive(clap::Args)]
#[group(id = "source", multiple = false)]
pub struct Source {
    /// The body, or - for all of stdin as one message
    #[arg(allow_negative_numbers = true)]
    body: Option<OsString>,
    /// Send this file, byte for byte, as one message
    #[arg(long, value_name = "FILE")]
    file: Option<PathBuf>,
}

impl Source {
    /// `None` if neither a body nor a file was given.
    pub async fn read(&self) -> Result<Option<Vec<u8>>, Failure> {
        let path = match (&self.body, &self.file) {
            (Some(body), _) if body != "-" => return Ok(Some(body.as_bytes().into())),
            (Some(dash), _) => Path::new(dash),
            (None, Some(path)) => path,
            (None, None) => return Ok(None),
        };
        let is_stdin = path == "-";
        let unreadable = |error| match is_stdin {
            true => Failure::failed(format!("cannot read stdin: {error}")),
            false => Failure::usage(format!("cannot read {path:?}: {error}")),
        };
        let input: Pin<Box<dyn AsyncRead>> = match is_stdin {
            true => Box::pin(stdin()),
            false => Box::pin(File::open(path).await.map_err(unreadable)?),
        };
        let mut body = Vec::new();
        input.take(MAX_BODY_BYTES as u64 + 1).read_to_end(&mut body).await.map_err(unreadable)?;
        if body.len() > MAX_BODY_BYTES { Err(too_large()) } else { Ok(Some(body)) }
    }
}

fn too_large() -> Failure {
    let message = format!("the body is over {MAX_BODY_BYTES} bytes, which no network allows");
    Error::new(Reason::BodyTooLarge, message).into()
}

/// Lines of text as editors save them: UTF-8, or UTF-16 after a byte-order mark.
pub struct Lines<R> {
    input: BufReader<R>,
    decoder: Decoder,
    text: String,
    /// Where the next line starts in `text`.
    start: usize,
    /// `text` has no line end from `start` up to here.
    searched: usize,
    has_ended: bool,
    /// How many lines have been given out.
    count: usize,
}

impl<R: AsyncRead + Unpin> Lines<R> {
    pub fn new(input: R) -> Self {
        Self {
            input: BufReader::with_capacity(READ_BYTES, input),
            decoder: UTF_8.new_decoder(),
            text: String::new(),
            start: 0,
            searched: 0,
            has_ended: false,
            count: 0,
        }
    }

    /// The next line, without its end.
    pub async fn next(&mut self) -> Result<Option<&str>, Failure> {
        let end = loop {
            match self.text[self.searched..].find('\n') {
                Some(at) => break self.searched + at + 1,
                None if !self.has_ended => self.read().await?,
                None if self.start == self.text.len() => return Ok(None),
                None => break self.text.len(),
            }
        };
        let line = &self.text[self.start..end];
        if self.count == 0 && !line.ends_with('\n') && line.trim_end_matches('\r').contains('\r') {
            return Err(Failure::usage(
                "the lines of stdin end in \\r alone; convert them with tr '\\r' '\\n', or use - to \
                 publish it all as one message",
            ));
        }
        (self.start, self.searched, self.count) = (end, end, self.count + 1);
        let line = line.strip_suffix('\n').unwrap_or(line);
        // Files that were concatenated have a byte-order mark each.
        Ok(Some(line.strip_suffix('\r').unwrap_or(line).trim_start_matches(BYTE_ORDER_MARK)))
    }

    /// All that one read brings is checked before any of it is given out, so that the first
    /// lines of a file that is not text are not published either.
    async fn read(&mut self) -> Result<(), Failure> {
        self.text.drain(..self.start);
        (self.start, self.searched) = (0, self.text.len());
        if self.text.len() > MAX_BODY_BYTES + "\r".len() {
            return Err(too_large());
        }
        let bytes = (self.input.fill_buf().await)
            .map_err(|error| Failure::failed(format!("cannot read stdin: {error}")))?;
        self.has_ended = bytes.is_empty();
        let most = self.decoder.max_utf8_buffer_length_without_replacement(bytes.len());
        let mut new = String::with_capacity(most.unwrap_or_default());
        let (result, read) =
            self.decoder.decode_to_string_without_replacement(bytes, &mut new, self.has_ended);
        self.input.consume(read);
        let is_malformed = matches!(result, DecoderResult::Malformed(..));
        let Some(at) = new.find('\0').or(is_malformed.then_some(new.len())) else {
            self.text.push_str(&new);
            return Ok(());
        };
        Err(Failure::usage(format!(
            "line {} of stdin is not UTF-8 text, and nothing from line {} on was published; to \
             publish bytes as they are, in one message, use --file FILE, or - for stdin",
            self.count + 1 + new[..at].matches('\n').count(),
            self.count + 1,
        )))
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncWriteExt;

    use super::*;

    /// The lines, and then the error if there is one. Each read brings at most `piece` bytes.
    async fn lines(input: &[u8], piece: usize) -> Vec<String> {
        let (mut writer, reader) = tokio::io::duplex(piece);
        let write = async move { _ = writer.write_all(input).await };
        let read = async move {
            let (mut lines, mut all) = (Lines::new(reader), Vec::new());
            loop {
                match lines.next().await {
                    Ok(Some(line)) => all.push(line.to_owned()),
                    Ok(None) => return all,
                    Err(failure) => return [all, vec![failure.into_parts().0.unwrap()]].concat(),
                }
            }
        };
        tokio::join!(write, read).1
    }

    #[tokio::test]
    async fn marks_and_line_ends_are_no_part_of_a_body() {
        let text = "\u{feff}é\r\n\n\u{feff}a\rb \r\nlast";
        let utf_16: Vec<_> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for input in [text.as_bytes(), &utf_16] {
            for piece in [1, 2, 3, 100] {
                assert_eq!(lines(input, piece).await, ["é", "", "a\rb ", "last"]);
            }
        }
        assert!(lines("\u{feff}".as_bytes(), 1).await.is_empty());
    }

    #[tokio::test]
    async fn what_is_not_text_is_refused_with_its_line() {
        for input in [&b"a\nb\xff\nc\n"[..], b"a\nb\0\n", b"a\n\xc3"] {
            let [first, error] = lines(input, 2).await.try_into().unwrap();
            assert_eq!(first, "a");
            assert!(error.starts_with("line 2 of stdin") && error.contains("--file"), "{error}");
        }
        let [error] = lines(b"one\rtwo\r", 100).await.try_into().unwrap();
        assert!(error.contains("end in \\r alone"), "{error}");
        let [error] = lines(b"%PDF-1.7\n%\xe2\xe3\n", 100).await.try_into().unwrap();
        assert!(error.contains("line 2 of") && error.contains("nothing from line 1 on"), "{error}");
    }
}
