//! A CA or a token, from a file or a value that may be replaced while a client runs.

use std::{
    fmt,
    fs::File,
    io::{self, Read},
    path::PathBuf,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::sync::watch;

use crate::{Error, Reason};

pub(crate) const REREAD_AFTER: Duration = Duration::from_millis(500);
const MAX_FILE_BYTES: u64 = 1 << 20;

/// Text that may be replaced while a client runs.
#[derive(Clone)]
pub enum Source {
    /// Read again as it is needed.
    File(PathBuf),
    /// The latest value. With no sender it is a constant.
    Watched(watch::Receiver<String>),
}

impl Source {
    pub(crate) fn fixed(text: String) -> Self {
        Self::Watched(watch::channel(text).1)
    }

    fn read(&self) -> io::Result<String> {
        match self {
            Self::File(path) => io::read_to_string(File::open(path)?.take(MAX_FILE_BYTES)),
            Self::Watched(text) => Ok(text.borrow().clone()),
        }
    }
}

/// Never shows the text, which may be a token.
impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::File(path) => write!(f, "in {}", path.display()),
            Self::Watched(_) => f.write_str("that was given"),
        }
    }
}

/// The last good value of a source, so that a file which is being replaced does no harm.
#[derive(Debug)]
pub(crate) struct Reloaded<T> {
    source: Source,
    parse: fn(&str) -> Result<T, &'static str>,
    /// With when the source was last read.
    pub last: Mutex<(Instant, T)>,
}

impl<T: Clone> Reloaded<T> {
    pub fn new(
        what: &str,
        source: Source,
        parse: fn(&str) -> Result<T, &'static str>,
    ) -> Result<Self, Error> {
        let bad = |why: &dyn fmt::Display| invalid(format!("cannot use {what} {source:?}: {why}"));
        let value = parse(&source.read().map_err(|it| bad(&it))?).map_err(|it| bad(&it))?;
        Ok(Self { source, parse, last: Mutex::new((Instant::now(), value)) })
    }

    pub fn may_change(&self) -> bool {
        match &self.source {
            Source::File(_) => true,
            Source::Watched(text) => text.has_changed().is_ok(),
        }
    }

    pub fn get(&self) -> T {
        let (read_at, value) = &mut *self.last.lock();
        if read_at.elapsed() >= REREAD_AFTER {
            *read_at = Instant::now();
            if let Ok(Ok(new)) = self.source.read().map(|text| (self.parse)(&text)) {
                *value = new;
            }
        }
        value.clone()
    }
}

pub(crate) fn invalid(message: String) -> Error {
    Error::new(Reason::InvalidCredentials, message)
}
