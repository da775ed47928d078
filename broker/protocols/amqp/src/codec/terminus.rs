//! The two ends of a link: its source and its target.

use super::{
    descriptors::{COORDINATOR, NO_LOCAL_FILTER, SELECTOR_FILTER, SOURCE, TARGET},
    encode::{Described, Encode, List, Map, Symbol},
    outcome::Outcome,
    value::{Malformed, Result, Value},
};

const OUTCOMES: [&str; 4] =
    ["amqp:accepted:list", "amqp:rejected:list", "amqp:released:list", "amqp:modified:list"];
const TRANSACTIONS: [&str; 3] =
    ["amqp:local-transactions", "amqp:multi-txns-per-ssn", "amqp:multi-ssns-per-txn"];

#[derive(Clone, Copy, Debug, Default)]
pub struct Terminus<'a> {
    pub is_coordinator: bool,
    pub address: Option<&'a str>,
    /// It is to outlast its link.
    pub is_durable: bool,
    pub is_dynamic: bool,
    /// Its distribution mode leaves the messages where they are.
    pub is_copying: bool,
    pub filters: Value<'a>,
    pub default_outcome: Option<Outcome>,
    pub capabilities: Value<'a>,
}

pub enum Filter<'a> {
    Selector(&'a str),
    NoLocal,
    /// With its key.
    Unknown(&'a str),
}

impl<'a> Terminus<'a> {
    pub fn read(value: Value<'a>) -> Result<Option<Self>> {
        let (descriptor, list) = match value.described() {
            None if value.is_null() => return Ok(None),
            Some((COORDINATOR, _)) => {
                return Ok(Some(Self { is_coordinator: true, ..Self::default() }));
            }
            Some(described @ (SOURCE | TARGET, _)) => described,
            _ => return Err(Malformed("a link's source or target is of an unknown kind")),
        };
        let [address, durable, expiry, _, dynamic, _, seventh, filters, outcome, _, capabilities] =
            list.fields()?;
        let common = Self {
            address: address.text()?,
            is_durable: durable.integer::<u32>()? > Some(0) || expiry.text()? == Some("never"),
            is_dynamic: dynamic.flag()?,
            ..Self::default()
        };
        Ok(Some(match descriptor {
            TARGET => Self { capabilities: seventh, ..common },
            _ => Self {
                is_copying: seventh.text()? == Some("copy"),
                filters: filters.entries().map(|_| filters)?,
                default_outcome: Outcome::read(outcome)?,
                capabilities,
                ..common
            },
        }))
    }

    /// A filter is known by its descriptor, or else by its customary key.
    pub fn filters(&self) -> impl Iterator<Item = Filter<'a>> {
        let entries = self.filters.entries().into_iter().flatten();
        entries.filter(|(_, filter)| !filter.is_null()).map(|(key, filter)| {
            let (descriptor, value) = filter.described().unwrap_or((0, filter));
            match (descriptor, key.text().ok().flatten().unwrap_or_default(), value.text()) {
                (SELECTOR_FILTER, _, Ok(text)) | (0, "jms-selector" | "selector", Ok(text)) => {
                    Filter::Selector(text.unwrap_or_default())
                }
                (NO_LOCAL_FILTER, ..) | (0, "no-local", _) => Filter::NoLocal,
                (_, key, _) => Filter::Unknown(key),
            }
        })
    }

    pub fn as_source(&self) -> Vec<u8> {
        let (durable, expiry) = if self.is_durable { (2_u32, "never") } else { (0, "link-detach") };
        let fields: [&dyn Encode; _] = [
            &self.address,
            &durable,
            &Symbol(expiry),
            &(),
            &self.is_dynamic,
            &(),
            &self.is_copying.then_some(Symbol("copy")),
            &self.filters,
            &self.default_outcome,
            &OUTCOMES,
            &self.capabilities,
        ];
        encoded(SOURCE, &fields)
    }

    pub fn as_target(&self) -> Vec<u8> {
        let Self { address, is_dynamic, capabilities, .. } = self;
        match self.is_coordinator {
            true => encoded(COORDINATOR, &[&TRANSACTIONS]),
            false => encoded(TARGET, &[address, &(), &(), &(), is_dynamic, &(), capabilities]),
        }
    }
}

/// The encoded filters of a source that has this selector. Empty if it is.
pub fn filters_of(selector: &str) -> Vec<u8> {
    let mut to = Vec::new();
    if !selector.is_empty() {
        Map(&[&Symbol("jms-selector"), &Described(SELECTOR_FILTER, selector)]).encode(&mut to);
    }
    to
}

fn encoded(descriptor: u64, fields: &[&dyn Encode]) -> Vec<u8> {
    let mut to = Vec::new();
    Described(descriptor, List(fields)).encode(&mut to);
    to
}
