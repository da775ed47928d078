//! What the supervisor lends to an actor while it runs.

use spanmq_api::{Destination, Error, internal::v1::Publication};
use spanmq_home::policy::Policy;

use super::{
    ClientId, Effect, Wiring, fan_out::FanOut, network::Network, sender::Store,
    supervision::Failpoints, warden::Warden,
};

pub struct Context {
    pub network: Network,
    pub fan_out: FanOut,
    pub store: Store,
    pub warden: Warden,
    /// As the Receiver last said.
    pub has_producers: bool,
    pub effects: Vec<Effect>,
    pub failpoints: Failpoints,
}

impl Context {
    pub fn now(&self) -> u64 {
        self.network.now()
    }

    pub fn wall_ms(&self) -> u64 {
        self.network.wall_ms()
    }

    pub fn wiring(&self) -> &Wiring {
        self.network.wiring()
    }

    pub fn policy(&self) -> Policy {
        self.wiring().policy().clone()
    }

    /// Sends to every live subscriber, or to none and says so if it must wait.
    pub fn try_fan_out(&mut self, destination: &Destination, publication: &Publication) -> bool {
        let may_send = self.fan_out.may_send(&mut self.network, destination);
        if may_send {
            self.fan_out.send(&mut self.network, destination, publication.clone());
        }
        may_send
    }

    pub fn close(&mut self, client: ClientId, error: Option<Error>) {
        error.iter().for_each(|error| self.note(error));
        self.effects.push(Effect::Close { client, error });
    }

    /// Starts a new incarnation, so that all that ran over a channel is declared again.
    pub fn reincarnate(&mut self) {
        self.network.reincarnate();
        self.fan_out.forget_interest();
    }
}
