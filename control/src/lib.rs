//! The control plane, apart from where brokers run. Not for applications: any release may change
//! it.
//!
//! [`manifest`] reads and checks a `BrokerNetwork`, and [`planner`] turns it into a plan.
//! [`server`] sends plans to the brokers and keeps their reports, which are [`observed`].
//! [`plan_loop`] joins these, for the Kubernetes operator and for `spanmq dev`. [`pki`] is the
//! network's CA, and [`passwords`] hashes its users' passwords. [`sites`] says who may join from
//! elsewhere, and an [`agent`] runs there.

pub mod agent;
pub mod manifest;
pub mod observed;
mod overview;
pub mod passwords;
pub mod pki;
pub mod plan;
pub mod plan_loop;
pub mod planner;
pub mod saved_plan;
pub mod server;
pub mod service_names;
pub mod sites;
pub mod stores;
#[cfg(feature = "testing")]
pub mod testing;
pub mod tokens;
