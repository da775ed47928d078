//! Made-up settings and reports, for the tests.

use spanmq_api::internal::v1::{ReplicaState, Role};
use spanmq_control::observed::{Observed, ReplicaReport};

use crate::Config;

pub fn config() -> Config {
    let unused = ([127, 0, 0, 1], 0).into();
    Config {
        broker_image: "spanmq:default".into(),
        control_address: "operator:7402".into(),
        listen: unused,
        watch_namespace: None,
        lease: "operator".into(),
        pod: None,
        pod_ips: Vec::new(),
        peers: None,
        assigned_ids: false,
        webhook_service: None,
        webhook_listen: unused,
        sidecar_resources: Default::default(),
    }
}

pub trait WithGroup {
    /// Makes `broker` a group with a letter for each replica: Leading, Following, Waiting, Damaged,
    /// `l` for a learner, `d` for a follower with damage, or `-` for one that is not attached. What
    /// the broker has reported goes to its leader.
    fn with_group(self, broker: &str, roles: &str) -> Self;
}

impl WithGroup for Observed {
    fn with_group(mut self, broker: &str, roles: &str) -> Self {
        let base = self.brokers.get(broker).cloned().unwrap_or_default();
        self.detach(broker, 0);
        let roles = (0..).zip(roles.chars());
        let numbers =
            |of: &str| roles.clone().filter(|it| of.contains(it.1)).map(|it| it.0).collect();
        for (replica, letter) in roles.clone() {
            let role = match letter {
                'L' => Role::Leading,
                'F' | 'd' => Role::Following,
                'W' => Role::Waiting,
                'D' => Role::Damaged,
                'l' => Role::Learning,
                _ => continue,
            };
            let (members, in_step) = (numbers("LFWDld-"), numbers("LFd"));
            let voters = roles.clone().filter(|it| it.1 != 'l').count() as u32;
            let damage = if "Dd".contains(letter) { "a bad sum".into() } else { String::new() };
            let role = role.into();
            let state = ReplicaState { role, members, in_step, damage, voters, repairs: 0 };
            self.record(broker, ReplicaReport { replica, state, ..base.clone() });
        }
        self
    }
}
