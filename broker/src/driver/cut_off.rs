//! While this broker has lost the rest of the network, picks the clients to send elsewhere.

use std::collections::BTreeMap;

use spanmq_api::{Kind, Lease, Pattern, Token};
use spanmq_engine::{BrokerId, ClientId, Input, Supervisor, Wiring, relay::Call};

use crate::inbox::Mobility;

/// How long a broker that cannot ask the operator must be alone. It first tries its spare links.
const ALONE_MS: u64 = 3_000;
const SWEEP_EVERY_MS: u64 = 1_000;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Verdict {
    #[default]
    Connected,
    /// By its own view. Every other broker may be as badly off, as when a lone hub is dead.
    Suspected,
    /// The operator knows of a better one, and has taken this one out of the network's Service.
    Confirmed,
}

#[derive(Default)]
pub struct CutOff {
    verdict: Verdict,
    alone_since: Option<u64>,
    sweep_at: u64,
    /// The clients that could go elsewhere, each with the home that it needs, if that is known.
    movable: BTreeMap<ClientId, (Mobility, Option<BrokerId>)>,
}

impl CutOff {
    /// Notes a new client. False if it is to be turned away.
    pub fn admit(
        &mut self,
        engine: &Supervisor,
        client: ClientId,
        mobility: Mobility,
        first: &Input,
    ) -> bool {
        if matches!(mobility, Mobility::Pinned) {
            return true;
        }
        let Some(home) = home_needed(engine.wiring(), first) else { return true };
        let stays = !self.verdict.sends_away(engine, &mobility, home);
        self.movable.extend(stays.then_some((client, (mobility, home))));
        stays
    }

    pub fn remove(&mut self, client: ClientId) {
        self.movable.remove(&client);
    }

    /// Judges again, and gives the clients that are to go now. Only the brokers of this one's site
    /// count, since its clients can go to no others.
    pub fn review(
        &mut self,
        engine: &Supervisor,
        unreachable: &[BrokerId],
        hears_operator: bool,
        now: u64,
    ) -> Vec<ClientId> {
        let wiring = engine.wiring();
        let near = || wiring.plan().brokers_at(wiring.my_site());
        let unreachable = near().filter(|it| unreachable.contains(&it.id)).count();
        let is_alone =
            2 * unreachable >= near().count() && !engine.reaches(wiring.plan().default_home);
        self.alone_since = is_alone.then(|| self.alone_since.unwrap_or(now));
        let verdict = match self.alone_since {
            // Its producers are pinned to it, and it is there to work alone.
            _ if unreachable == 0 || wiring.stores_and_forwards() => Verdict::Connected,
            _ if hears_operator && wiring.is_cut_off() => Verdict::Confirmed,
            Some(since) if !hears_operator && now >= since + ALONE_MS => Verdict::Suspected,
            _ => Verdict::Connected,
        };
        if std::mem::replace(&mut self.verdict, verdict) != verdict {
            match verdict {
                Verdict::Connected => tracing::info!("the broker serves all clients again"),
                _ => tracing::warn!(
                    "the broker is cut off, and sends away the clients that can use another"
                ),
            }
        }
        if verdict == Verdict::Connected || now < self.sweep_at {
            return Vec::new();
        }
        self.sweep_at = now + SWEEP_EVERY_MS;
        let leaves = |client: &ClientId, (mobility, home): &mut (Mobility, Option<BrokerId>)| {
            verdict.sends_away(engine, mobility, home.or_else(|| engine.home_of_producer(*client)))
        };
        self.movable.extract_if(.., leaves).map(|(client, _)| client).collect()
    }
}

impl Verdict {
    /// Whether a client is to go. If so, this closes a connection that it would otherwise use again.
    fn sends_away(self, engine: &Supervisor, mobility: &Mobility, home: Option<BrokerId>) -> bool {
        if self == Self::Connected || home.is_some_and(|home| engine.reaches(home)) {
            return false;
        }
        match mobility {
            Mobility::ViaService(hang_up) if self == Self::Confirmed => {
                hang_up.notify_one();
                true
            }
            other => matches!(other, Mobility::HasAlternatives),
        }
    }
}

/// `None` for an admin's call, which is of use anywhere. Otherwise the home, unless the client is a
/// live subscriber, which needs every broker, or a producer, which has yet to name a destination.
fn home_needed(wiring: &Wiring, first: &Input) -> Option<Option<BrokerId>> {
    let of_source = |destination: &str, durable: &str| {
        let pattern = destination.parse::<Pattern>().ok();
        let stored = pattern.filter(|it| it.kind() == Kind::Queue || !durable.is_empty());
        wiring.policy().only_home_of(&stored?)
    };
    let of_tokens =
        |tokens: &[String]| Some(Lease(tokens.first()?.parse::<Token>().ok()?.lease).home());
    match first {
        Input::ProducerConnected { .. } => Some(None),
        Input::ConsumerConnected { subscribe: it, .. } => {
            Some(of_source(&it.destination, &it.durable))
        }
        Input::Call { call, .. } => match &**call {
            Call::Receive(it) => Some(of_source(&it.destination, &it.durable)),
            Call::Ack(it) => Some(of_tokens(&it.tokens)),
            Call::Nack(it) => Some(of_tokens(&it.tokens)),
            Call::Extend(it) => Some(of_tokens(&it.tokens)),
            Call::Commit(it) => Some(of_tokens(&it.tokens)),
            _ => None,
        },
        _ => None,
    }
}
