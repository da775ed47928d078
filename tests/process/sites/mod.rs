//! Machines that join a network from outside its first cluster.

mod accounts;
mod alone;
mod joining;
mod planning;

use serde_json::{Value, json};

/// The hub `a`, and at the site `shop` the broker `till`, which stores and forwards.
fn hub_and_shop() -> Value {
    let till = json!({"name": "till", "site": "shop", "storeAndForward": {"enabled": true}});
    json!({"brokers": [{"name": "a"}, till]})
}
