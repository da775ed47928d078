//! Once the planner is dead for good, learns from the brokers themselves how the network stands.

use std::time::{Duration, Instant};

use spanmq_api::v1::{BridgeState, TopologyRequest, TopologyResponse};
use spanmq_client::{Client, internal::ask};
use tokio::{sync::watch, time::sleep};
use tokio_util::task::AbortOnDropHandle;

const ASK_EVERY: Duration = Duration::from_millis(200);

pub struct Witness {
    /// The last answer, and when it was asked for.
    latest: watch::Receiver<(Instant, TopologyResponse)>,
    _asking: AbortOnDropHandle<()>,
}

impl Witness {
    pub fn start(client: Client) -> Self {
        let (answers, latest) = watch::channel((Instant::now(), TopologyResponse::default()));
        let asking = tokio::spawn(async move {
            loop {
                let asked_at = Instant::now();
                if let Ok(answer) =
                    ask(&client, async |mut admin| admin.topology(TopologyRequest {}).await).await
                {
                    answers.send_replace((asked_at, answer));
                }
                sleep(ASK_EVERY).await;
            }
        });
        Self { latest, _asking: AbortOnDropHandle::new(asking) }
    }

    pub fn leader(&self, broker: &str) -> Option<u32> {
        self.latest.borrow().1.brokers.iter().find(|it| it.name == broker)?.leader
    }

    /// Why the network has not been seen whole after `since`.
    pub fn unsettled(&self, since: Instant) -> Option<String> {
        let (asked_at, topology) = &*self.latest.borrow();
        let mut members = topology.brokers.iter().flat_map(|broker| &broker.members);
        let is_whole = *asked_at > since
            && topology.epoch > 0
            && members.all(|member| member.in_step == Some(true))
            && topology.bridges.iter().all(|bridge| bridge.state() != BridgeState::Down);
        (!is_whole).then(|| format!("with no planner, the network has not settled: {topology:?}"))
    }
}
