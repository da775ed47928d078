//! A backup's file: `SPMQBACK`, a format number, and then frames. Each frame is a kind, a length,
//! a CRC-32C and its content. Numbers have 32 bits and are little-endian.

use std::{
    fs::{File, Permissions},
    io::{self, BufReader, BufWriter, ErrorKind, Read, Seek, Write},
    os::{fd::AsRawFd, unix::fs::PermissionsExt},
    path::Path,
};

use anyhow::{Result, bail, ensure};
use bytes::Bytes;
use rustix::fs::{AtFlags, CWD, linkat};
use serde::{Deserialize, Serialize};
use spanmq_api::limits::MAX_FRAME_BYTES;

const MAGIC: &[u8; 8] = b"SPMQBACK";
const FORMAT: u32 = 1;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    QueuePart = 1,
    OutboxPart = 2,
    /// The last: a [`Summary`] as JSON.
    Summary = 3,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Summary {
    /// Random.
    pub id: String,
    pub queues: u64,
    pub messages: u64,
}

/// Each sum covers all frames so far, so one that is missing or out of place is noticed.
fn sum(before: u32, kind: u8, content: &[u8]) -> u32 {
    crc32c::crc32c_append(crc32c::crc32c_append(before, &[kind]), content)
}

/// Nothing has the backup's name until it is whole.
pub struct Writer {
    /// It has no name until it is whole, so a killed command leaves nothing.
    file: BufWriter<File>,
    sum: u32,
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

impl Writer {
    pub fn begin(path: &Path) -> io::Result<Self> {
        let mut file = BufWriter::new(tempfile::tempfile_in(folder_of(path))?);
        file.get_ref().set_permissions(Permissions::from_mode(0o600))?;
        file.write_all(MAGIC)?;
        file.write_all(&FORMAT.to_le_bytes())?;
        Ok(Self { file, sum: 0 })
    }

    pub fn push(&mut self, kind: Kind, content: &[u8]) -> io::Result<()> {
        self.sum = sum(self.sum, kind as u8, content);
        self.file.write_all(&[kind as u8])?;
        self.file
            .write_all([content.len() as u32, self.sum].map(u32::to_le_bytes).as_flattened())?;
        self.file.write_all(content)
    }

    pub fn finish(mut self, path: &Path, summary: &Summary) -> io::Result<()> {
        self.push(Kind::Summary, &serde_json::to_vec(summary)?)?;
        let (mut file, folder) = (self.file.into_inner()?, folder_of(path));
        file.sync_all()?;
        let (mut naming, open) =
            (tempfile::Builder::new(), format!("/proc/self/fd/{}", file.as_raw_fd()));
        let link = |name: &Path| Ok(linkat(CWD, &open, CWD, name, AtFlags::SYMLINK_FOLLOW)?);
        let named = match naming.prefix(".spanmq-").make_in(folder, link) {
            Ok(linked) => linked.into_temp_path(),
            // Only Linux can name an open file, and not on every file system.
            Err(_) => {
                let mut copy = naming.tempfile_in(folder)?;
                file.rewind()?;
                io::copy(&mut file, copy.as_file_mut())?;
                copy.as_file().sync_all()?;
                copy.into_temp_path()
            }
        };
        named.persist(path)?;
        File::open(folder_of(path))?.sync_all()
    }
}

pub struct Reader {
    file: BufReader<File>,
    sum: u32,
    offset: u64,
}

impl Reader {
    pub fn open(path: &Path) -> Result<Self> {
        let mut reader = Self { file: BufReader::new(File::open(path)?), sum: 0, offset: 0 };
        ensure!(reader.read(MAGIC.len()).is_ok_and(|it| it == MAGIC), "it is not a spanmq backup");
        let format = reader.number()?;
        ensure!(format <= FORMAT, "it has format {format}, and this release reads up to {FORMAT}");
        Ok(reader)
    }

    fn read(&mut self, bytes: usize) -> Result<Vec<u8>> {
        let mut read = vec![0; bytes];
        match self.file.read_exact(&mut read) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => bail!("it is cut short"),
            result => result?,
        }
        self.offset += bytes as u64;
        Ok(read)
    }

    fn number(&mut self) -> Result<u32> {
        Ok(u32::from_le_bytes(self.read(4)?[..].try_into()?))
    }

    pub fn frame(&mut self) -> Result<(Kind, Bytes)> {
        let damaged = format!("it is damaged at offset {}", self.offset);
        let (kind, bytes, expected) = (self.read(1)?[0], self.number()? as usize, self.number()?);
        ensure!(bytes <= MAX_FRAME_BYTES, damaged);
        let content = self.read(bytes)?;
        self.sum = sum(self.sum, kind, &content);
        let kinds = [Kind::QueuePart, Kind::OutboxPart, Kind::Summary];
        match kinds.into_iter().find(|it| *it as u8 == kind && self.sum == expected) {
            Some(kind) => Ok((kind, content.into())),
            None => bail!(damaged),
        }
    }
}
