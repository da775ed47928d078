//! What is wrong with a manifest, and in which field.

use std::fmt;

use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_path_to_error::Segment;

/// Messages quote the manifest, and go into conditions and events, which have limits.
const MAX_MESSAGE_BYTES: usize = 600;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    Key(String),
    Index(usize),
}

/// The way from the top of a manifest to one field.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Path(pub Vec<Step>);

impl Path {
    pub fn top(key: &str) -> Self {
        Self::default().key(key)
    }

    pub fn key(&self, key: &str) -> Self {
        self.then(Step::Key(key.into()))
    }

    pub fn index(&self, index: usize) -> Self {
        self.then(Step::Index(index))
    }

    fn then(&self, step: Step) -> Self {
        Self(self.0.iter().cloned().chain([step]).collect())
    }

    pub fn problem(self, message: impl Into<String>) -> Problem {
        Problem { path: self, message: message.into() }
    }

    /// Reads the value at this path as a `T`, or names the field below it that does not fit.
    pub fn parse<T: DeserializeOwned>(&self, value: &Value) -> Result<T, Problem> {
        serde_path_to_error::deserialize(value).map_err(|error| {
            let path = error.path().iter().fold(self.clone(), |path, segment| match segment {
                Segment::Seq { index } => path.index(*index),
                Segment::Map { key } => path.key(key),
                Segment::Enum { .. } | Segment::Unknown => path,
            });
            let message = error.inner().to_string().replace("expected u32", "expected a count");
            path.problem(message)
        })
    }
}

/// One reason why a manifest is refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub struct Problem {
    pub(super) path: Path,
    message: String,
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let steps = self.path.0.iter().map(|step| match step {
            Step::Key(key) => format!(".{key}"),
            Step::Index(index) => format!("[{index}]"),
        });
        if let Some(path) = steps.collect::<String>().strip_prefix('.') {
            write!(f, "{}: ", printable(path))?;
        }
        f.write_str(&printable(&self.message))
    }
}

/// `text` on one line of bounded length, with nothing that a terminal would obey.
pub fn printable(text: &str) -> String {
    let kept = &text[..text.floor_char_boundary(MAX_MESSAGE_BYTES)];
    let mut shown = String::new();
    for c in kept.chars() {
        match c {
            '"' | '\'' | '\\' => shown.push(c),
            _ => shown.extend(c.escape_debug()),
        }
    }
    if kept.len() < text.len() {
        shown.push_str("...");
    }
    shown
}
