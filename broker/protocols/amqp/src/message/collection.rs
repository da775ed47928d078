//! Bodies that are maps or lists of simple values, to and from other protocols.

use bytes::Bytes;
use spanmq_front::jms::Collection;

use super::{headers::header_of, opaque::ENCODED_BODY, sections::Sections};
use crate::codec::{
    Described, Encode, ListOf, Value,
    descriptors::{SEQUENCE, VALUE},
    extend_map,
};

/// A `ReadCollection`, for other protocols.
pub fn read_collection(content_type: &str, body: &Bytes) -> Option<Collection> {
    let sections = Sections::read(Some(body).filter(|_| content_type == ENCODED_BODY)?).ok()?;
    let values = Value::all(sections.body).map(|it| it.described().unwrap_or_default().1);
    let simple = |value: Value| value.scalar().map(header_of);
    if let Ok(entries) = values.clone().next().filter(|it| !it.is_null())?.entries() {
        let fits = entries.clone().nth(Collection::MAX_ITEMS).is_none() && values.count() == 1;
        let entries =
            entries.map(|(name, value)| Some((name.text().ok()??.into(), simple(value)?)));
        return fits.then(|| entries.collect::<Option<_>>())?.map(Collection::Map);
    }
    let items = values.clone().flat_map(|it| it.list().into_iter().flatten());
    let fits = values.clone().all(|it| it.list().is_ok())
        && items.clone().nth(Collection::MAX_ITEMS).is_none();
    fits.then(|| items.map(simple).collect::<Option<_>>())?.map(Collection::List)
}

/// As the JMS mapping has them.
pub fn write_collection(collection: &Collection, to: &mut Vec<u8>) {
    match collection {
        Collection::Map(entries) => {
            let entries = entries.iter().map(|(name, value)| (name.as_str(), value));
            extend_map(VALUE, std::iter::empty(), entries, to);
        }
        Collection::List(items) => Described(SEQUENCE, ListOf(items.iter())).encode(to),
    }
}
