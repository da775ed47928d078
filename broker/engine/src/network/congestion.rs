//! Holds deliveries back at their source while a broker has no memory for more. What is on its way
//! by then is bounded by the lanes' windows.

use spanmq_api::{
    budget::{Budget, Holder},
    internal::v1::{Lane, envelope::Body},
};

use super::Network;
use crate::plan::BrokerId;

impl Network {
    pub fn budget(&self) -> &Budget {
        &self.budget
    }

    pub fn set_budget(&mut self, budget: Budget) {
        (self.memory, self.budget) = (budget.charge(Holder::Bridges, None, 0), budget);
    }

    /// Whether a broker, which may be this one, is to be sent no deliveries now.
    pub fn is_congested(&self, broker: BrokerId) -> bool {
        match self.channels.get(&broker) {
            Some(channel) => channel.is_congested && self.is_reachable(broker),
            None => self.budget.room(Holder::Deliveries) == 0,
        }
    }

    pub fn set_congested(&mut self, broker: BrokerId, is_congested: bool) {
        self.channels.entry(broker).and_modify(|channel| channel.is_congested = is_congested);
        self.room_returned |= !is_congested;
    }

    /// Tells a broker whose channel has just opened.
    pub fn tell_congestion(&mut self, broker: BrokerId) {
        if self.has_told_congestion {
            self.send(broker, Lane::Control, Body::Congested(true));
        }
    }

    /// Tells the others when this broker fills, and when a quarter of the room is back.
    pub fn review_congestion(&mut self) {
        let room = self.budget.room(Holder::Deliveries);
        let is_congested = match self.has_told_congestion {
            true => room < self.budget.allowance(Holder::Deliveries) / 4,
            false => room == 0,
        };
        if std::mem::replace(&mut self.has_told_congestion, is_congested) != is_congested {
            let peers: Vec<_> = self.channels.keys().copied().collect();
            self.multicast(&peers, Lane::Control, Body::Congested(is_congested), None);
        }
    }
}
