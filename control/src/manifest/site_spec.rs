//! A site's part of the manifest: what it takes to run its own brokers, and no more.

use serde_json::{Map, Value};

use super::Network;

/// Not `image`, since a site is upgraded by itself.
const SHARED: [&str; 2] = ["template", "limits"];

impl Network {
    /// A `spec` in which the site's brokers name no site. `None` if it has none.
    pub fn spec_for(&self, site: &str) -> Option<Value> {
        let own = self.given()["brokers"].as_array()?.iter().filter(|it| it["site"] == site);
        let mut brokers: Vec<_> = own.cloned().collect();
        brokers.iter_mut().filter_map(Value::as_object_mut).for_each(|it| _ = it.remove("site"));
        let shared = |key: &str| Some((key.to_owned(), self.given().get(key)?.clone()));
        let mut spec: Map<_, _> = SHARED.into_iter().filter_map(shared).collect();
        spec.insert("access".into(), self.access().spec_for(site));
        spec.insert("brokers".into(), Some(brokers).filter(|it| !it.is_empty())?.into());
        Some(spec.into())
    }
}
