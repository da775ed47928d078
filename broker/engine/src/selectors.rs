//! Reads the selectors of live subscribers. Most have none, and share the one that stands for that.

use std::sync::LazyLock;

use spanmq_api::{Error, Selector};

pub fn parse(text: &str) -> Result<Selector, Error> {
    static EMPTY: LazyLock<Result<Selector, Error>> = LazyLock::new(|| "".parse());
    if text.is_empty() { EMPTY.clone() } else { text.parse() }
}
