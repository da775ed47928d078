//! Runs `BrokerNetwork`s on Kubernetes. Not for applications: any release may change it.
//!
//! [`run`] starts the operator. `reconcile` takes each network through the planning loop of
//! `spanmq-control`, and keeps its `certificates`, `children` and `status`. In a second cluster,
//! `site` gets the plan from the first. `webhook` injects sidecars.
//! [`forward`] lets the command line reach a network through a kubeconfig.

mod api;
mod certificates;
mod children;
mod config;
mod controller;
pub mod crd;
mod destinations;
mod election;
#[cfg(test)]
mod fake;
pub mod forward;
pub mod http;
mod local;
pub mod metrics;
mod metrics_token;
mod names;
mod nodes;
mod owner;
mod passwords;
mod peers;
mod plan_store;
mod pod_options;
mod pods;
mod reconcile;
mod run;
mod site;
mod status;
#[cfg(test)]
mod testing;
mod token_issuer;
mod webhook;

pub use self::{config::Config, run::run};
