//! What client commands write: data to stdout, and all else to stderr.

pub mod delivery;
pub mod progress;

use std::{
    borrow::Cow,
    fmt::Display,
    io::{self, IsTerminal, Write},
};

use bytes::{BufMut, BytesMut};
use comfy_table::{Table, presets};
use serde::Serialize;
use tokio::io::AsyncWriteExt;

const BUFFER_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
}

/// Buffered lines. A reader that stalls does not stall the runtime, which has pings to answer.
pub struct Stdout {
    buffer: BytesMut,
    sink: tokio::io::Stdout,
    is_terminal: bool,
}

impl Stdout {
    pub fn new() -> Self {
        let is_terminal = io::stdout().is_terminal();
        Self { buffer: BytesMut::new(), sink: tokio::io::stdout(), is_terminal }
    }

    /// Adds a line: as it is for a pipe or a file, and made harmless for a terminal.
    pub fn line(&mut self, line: &[u8]) {
        if self.is_terminal {
            self.buffer.put_slice(escaped(&String::from_utf8_lossy(line)).as_bytes());
        } else {
            self.buffer.put_slice(line);
        }
        self.buffer.put_u8(b'\n');
    }

    pub fn json(&mut self, value: &impl Serialize) -> io::Result<()> {
        self.line(&serde_json::to_vec(value)?);
        Ok(())
    }

    /// Adds columns that line up. The first row is their headings.
    pub fn table(&mut self, rows: impl IntoIterator<Item = Vec<String>>) {
        let mut table = Table::new();
        table.load_style(presets::NOTHING);
        for row in rows {
            table.add_row(row.iter().map(|cell| escaped(cell)));
        }
        for column in table.column_iter_mut() {
            column.set_padding((0, 2));
        }
        table.lines().for_each(|line| self.line(line.trim_end().as_bytes()));
    }

    /// Has a terminal start again from the top, and leaves a line in a pipe.
    pub fn next_page(&mut self) {
        self.buffer.put_slice(if self.is_terminal { b"\x1b[H\x1b[2J" } else { b"\n" });
    }

    pub fn is_full(&self) -> bool {
        self.buffer.len() >= BUFFER_BYTES
    }

    /// Can be cancelled and called again.
    pub async fn flush(&mut self) -> io::Result<()> {
        self.sink.write_all_buf(&mut self.buffer).await?;
        self.sink.flush().await
    }
}

/// Writes a line to stderr.
pub fn note(line: impl Display) {
    let _ = io::stderr().write_all(format!("{}\n", escaped(&line.to_string())).as_bytes());
}

/// As [`note`], for what may have several lines.
pub fn notes(lines: &str) {
    lines.split('\n').for_each(note);
}

/// Control characters become `\u001b` and the like, which is also how JSON spells them.
fn escaped(text: &str) -> Cow<'_, str> {
    if !text.contains(char::is_control) {
        return text.into();
    }
    let mut safe = String::new();
    for c in text.chars() {
        match c.is_control() {
            true => safe.push_str(&format!("\\u{:04x}", u32::from(c))),
            false => safe.push(c),
        }
    }
    safe.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_terminal_gets_control_characters_escaped() {
        let written = |is_terminal| {
            let mut stdout = Stdout { is_terminal, ..Stdout::new() };
            stdout.line(b"\x1b[2J\xc2\x9b\xff");
            stdout.buffer
        };
        assert_eq!(written(true), "\\u001b[2J\\u009b\u{fffd}\n");
        assert_eq!(written(false), b"\x1b[2J\xc2\x9b\xff\n"[..]);
    }
}
