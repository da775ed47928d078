//! Asks each home of a pattern which parts it has, and asks again after a reset or a move.

use std::collections::{BTreeMap, BTreeSet};

use spanmq_api::{
    Error,
    internal::v1::{Leave, Survey, to_home::Request},
    v1::Subscribe,
};
use spanmq_home::to_home;

use crate::relay::shared::{Caller, Shared};

#[derive(Default)]
pub struct Home {
    /// Set from its first survey until its channel closes.
    pub handle: Option<u64>,
    /// When it is to be asked, if it is.
    due_ms: Option<u64>,
    /// It has answered since it last had to be asked.
    pub has_answered: bool,
    /// It has no part of the durable subscription.
    pub lacks_part: bool,
    /// Its refusal, while its store is lost.
    pub loss: Option<Error>,
}

#[derive(Default)]
pub struct Surveys(pub BTreeMap<u32, Home>);

impl Surveys {
    pub fn set_homes(&mut self, cx: &mut Shared, homes: BTreeSet<u32>) {
        for (broker, home) in self.0.extract_if(.., |broker, _| !homes.contains(broker)) {
            if let Some(handle) = home.handle {
                cx.handles.owners.remove(&handle);
                cx.out.send(broker, to_home(handle, Request::Leave(Leave::default())));
            }
        }
        for broker in homes {
            self.0.entry(broker).or_insert(Home { due_ms: Some(0), ..Home::default() });
        }
    }

    pub fn asked_under(&mut self, broker: u32, handle: u64) -> Option<&mut Home> {
        self.0.get_mut(&broker).filter(|home| home.handle == Some(handle))
    }

    pub fn ask_again(&mut self, broker: u32, due_ms: u64) {
        if let Some(home) = self.0.get_mut(&broker) {
            (home.has_answered, home.lacks_part) = (false, false);
            home.due_ms.get_or_insert(due_ms);
        }
    }

    /// The channel to a broker has opened or closed.
    pub fn reset(&mut self, cx: &mut Shared, broker: u32) {
        if let Some(home) = self.0.get_mut(&broker) {
            home.handle.iter().for_each(|handle| _ = cx.handles.owners.remove(handle));
            *home = Home { due_ms: Some(0), ..Home::default() };
        }
    }

    /// Sends the surveys that are due, and says when the next is.
    pub fn send(&mut self, cx: &mut Shared, caller: Caller, to: &Subscribe) -> Option<u64> {
        let mut next_ms = None;
        for (broker, home) in self.0.iter_mut().filter(|it| cx.routes.open_peers.contains(it.0)) {
            if home.due_ms.take_if(|due_ms| *due_ms <= cx.now_ms).is_some() {
                let handle = *home.handle.get_or_insert_with(|| cx.new_handle(caller));
                let (destination, durable) = (to.destination.clone(), to.durable.clone());
                let survey = Request::Survey(Survey { destination, durable });
                cx.out.send(*broker, to_home(handle, survey));
            }
            next_ms = next_ms.into_iter().chain(home.due_ms).min();
        }
        next_ms
    }

    pub fn all_have_answered(&self) -> bool {
        self.0.values().all(|home| home.has_answered)
    }

    pub fn any_has_answered(&self) -> bool {
        self.0.values().any(|home| home.has_answered)
    }

    /// Whether a home that is within reach has yet to answer.
    pub fn awaits_any(&self, cx: &Shared) -> bool {
        self.0.iter().any(|(broker, home)| {
            !home.has_answered && home.loss.is_none() && cx.routes.open_peers.contains(broker)
        })
    }
}
