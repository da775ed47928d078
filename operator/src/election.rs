//! Elects the leading operator by a Lease, in the way of Kubernetes' own controllers.
//!
//! Each side times the Lease by its own monotonic clock: the leader from before its last renewal,
//! and the others from when they saw that. So the leader has stopped before another takes over.

use std::time::Duration;

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::MicroTime, jiff::Timestamp};
use kube::{Api, Client, api::DynamicObject};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tracing::warn;

use crate::api::{self, Kind};

const LEASE: Duration = Duration::from_secs(10);
/// A leader that has not renewed for this long stops. The rest is for its writes that are under way.
const RENEW_WITHIN: Duration = Duration::from_secs(8);
const RENEW_EVERY: Duration = Duration::from_secs(2);
const LOOK_EVERY: Duration = Duration::from_secs(1);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Election {
    api: Api<DynamicObject>,
    lease: String,
    identity: String,
    /// The Lease's spec as it was last seen, and since when it has been so.
    seen: (Value, Instant),
    /// When the last renewal that worked was begun.
    renewed_at: Instant,
}

impl Election {
    pub fn new(client: &Client, lease: &str, identity: String) -> Self {
        let (api, now) = (Kind::Lease.api(client, client.default_namespace()), Instant::now());
        Self { api, lease: lease.into(), identity, seen: (Value::Null, now), renewed_at: now }
    }

    /// Waits until this operator leads.
    pub async fn win(&mut self) {
        while self.try_to_hold().await != Some(true) {
            sleep(LOOK_EVERY).await;
        }
    }

    /// Renews the Lease until that fails, and says why. The caller must then stop acting at once.
    pub async fn keep(&mut self) -> &'static str {
        let mut pause = RENEW_EVERY;
        loop {
            let deadline = self.renewed_at + RENEW_WITHIN;
            let renew = async {
                sleep(pause).await;
                self.try_to_hold().await
            };
            pause = match timeout_at(deadline, renew).await {
                Ok(Some(true)) => RENEW_EVERY,
                Ok(None) => LOOK_EVERY / 2,
                Ok(Some(false)) => return "another operator has taken the lease",
                Err(_) => return "it could not renew its lease in time",
            };
        }
    }

    /// Lets a successor take over without waiting for the Lease to expire.
    pub async fn resign(&self) {
        let release = async {
            let lease = self.api.get(&self.lease).await?;
            if lease.data["spec"]["holderIdentity"] == *self.identity {
                self.write(&lease, json!({"holderIdentity": null})).await?;
            }
            kube::Result::Ok(())
        };
        if !matches!(timeout(REQUEST_TIMEOUT, release).await, Ok(Ok::<_, kube::Error>(()))) {
            warn!("cannot give up the lease {}, so it must expire", self.lease);
        }
    }

    /// Whether this operator holds the Lease now. `None` if that could not be learnt.
    async fn try_to_hold(&mut self) -> Option<bool> {
        let began = Instant::now();
        match timeout(REQUEST_TIMEOUT, self.take_or_renew()).await {
            Ok(Ok(holds)) => {
                self.renewed_at = began;
                return Some(holds);
            }
            Ok(Err(error)) if api::is_conflict(&error) => {}
            Ok(Err(error)) => warn!("cannot use the lease {}: {error}", self.lease),
            Err(_) => warn!("cannot use the lease {}: the API server does not answer", self.lease),
        }
        None
    }

    async fn take_or_renew(&mut self) -> kube::Result<bool> {
        let now = MicroTime(Timestamp::now());
        let mut spec = json!({"holderIdentity": self.identity, "leaseDurationSeconds": LEASE.as_secs(), "renewTime": now});
        let Some(lease) = api::if_found(self.api.get(&self.lease).await)? else {
            spec["acquireTime"] = json!(now);
            let lease = DynamicObject::new(&self.lease, &Kind::Lease.resource())
                .data(json!({"spec": spec}));
            return self.api.create(&api::post_params(), &lease).await.map(|_| true);
        };
        let held = &lease.data["spec"];
        if *held != self.seen.0 {
            self.seen = (held.clone(), Instant::now());
        }
        let holder = held["holderIdentity"].as_str().unwrap_or_default();
        if holder != self.identity {
            let term = held["leaseDurationSeconds"].as_u64().map_or(LEASE, Duration::from_secs);
            if !holder.is_empty() && self.seen.1.elapsed() < term {
                return Ok(false);
            }
            spec["acquireTime"] = json!(now);
            spec["leaseTransitions"] = (held["leaseTransitions"].as_u64().unwrap_or(0) + 1).into();
        }
        self.write(&lease, spec).await.map(|()| true)
    }

    /// Fails with a conflict unless the Lease is still as it was read.
    async fn write(&self, read: &DynamicObject, spec: Value) -> kube::Result<()> {
        let patch =
            json!({"metadata": {"resourceVersion": read.metadata.resource_version}, "spec": spec});
        api::merge(&self.api, &self.lease, patch).await.map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fake::FakeApi;

    async fn leader_and_rival() -> (FakeApi, FakeApi, [Election; 2]) {
        let (api, view) = FakeApi::default().with_second_way_in();
        let mut first = Election::new(&view.client(), "op", "pod-1".into());
        first.win().await;
        let second = Election::new(&api.client(), "op", "pod-2".into());
        (api, view, [first, second])
    }

    #[tokio::test(start_paused = true)]
    async fn a_leader_that_loses_the_api_server_stops_before_another_leads() {
        let (api, leaders_view, [mut first, mut second]) = leader_and_rival().await;
        let cut = async {
            sleep(LEASE * 3).await;
            assert_eq!(api.get("leases/op")["spec"]["holderIdentity"], "pod-1");
            leaders_view.fall_silent();
        };
        let stops = async { (first.keep().await, Instant::now()) };
        let leads = async {
            second.win().await;
            Instant::now()
        };
        let ((), (why, stopped_at), led_at) = tokio::join!(cut, stops, leads);
        assert_eq!(why, "it could not renew its lease in time");
        assert!(stopped_at + (LEASE - RENEW_WITHIN) <= led_at);
        assert_eq!(api.get("leases/op")["spec"]["holderIdentity"], "pod-2");
    }

    #[tokio::test(start_paused = true)]
    async fn a_lease_that_is_given_up_is_taken_at_once_and_only_its_holder_can_do_that() {
        let (_, _, [mut first, mut second]) = leader_and_rival().await;
        second.resign().await;
        assert_eq!(second.try_to_hold().await, Some(false));
        first.resign().await;
        assert_eq!(second.try_to_hold().await, Some(true));
        assert_eq!(first.keep().await, "another operator has taken the lease");
    }
}
