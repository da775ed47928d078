//! What is wrong with a manifest, and in which field.

use std::fmt;

use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;
use serde_path_to_error::Segment;

/// Messages quote the manifest, and go into conditions and events, which have limits.
const MAX_MESSAGE_BYTES: usize = 600;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PathSegment {
    Key(String),
    Index(usize),
}

/// The way from the top of a manifest to one field.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Path(pub Vec<PathSegment>);

impl Path {
    pub fn top(key: &str) -> Self {
        Self::default().key(key)
    }

    pub fn key(&self, key: &str) -> Self {
        self.then(PathSegment::Key(key.into()))
    }

    pub fn index(&self, index: usize) -> Self {
        self.then(PathSegment::Index(index))
    }

    fn then(&self, segment: PathSegment) -> Self {
        Self(self.0.iter().cloned().chain([segment]).collect())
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

    pub fn check_count(&self, count: usize, limit: usize) -> Result<(), Problem> {
        if count > limit {
            return Err(self
                .clone()
                .problem(format!("there are {count} and the limit is {limit}")));
        }
        Ok(())
    }

    /// Checks that `value` is a Kubernetes `T` with no unknown field. Those types skip unknown
    /// fields, so one shows by being absent when the `T` is written back.
    pub fn check_fields<T: DeserializeOwned + Serialize>(
        &self,
        value: &Value,
    ) -> Result<(), Problem> {
        let kept = serde_json::to_value(self.parse::<T>(value)?).unwrap_or_default();
        self.find_lost_field(value, &kept)
    }

    fn find_lost_field(&self, given: &Value, kept: &Value) -> Result<(), Problem> {
        match given {
            Value::Object(fields) => {
                fields.iter().try_for_each(|(key, value)| match kept.get(key) {
                    Some(kept) => self.key(key).find_lost_field(value, kept),
                    None if value.is_null() => Ok(()),
                    None => Err(self.key(key).problem(format!("unknown field `{key}`"))),
                })
            }
            Value::Array(items) => (items.iter().enumerate()).try_for_each(|(index, item)| {
                self.index(index).find_lost_field(item, &kept[index])
            }),
            _ => Ok(()),
        }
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
        let segments = self.path.0.iter().map(|segment| match segment {
            PathSegment::Key(key) => format!(".{key}"),
            PathSegment::Index(index) => format!("[{index}]"),
        });
        if let Some(path) = segments.collect::<String>().strip_prefix('.') {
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
