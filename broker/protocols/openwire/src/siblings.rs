//! Tells the connections of one program of each other's temporary destinations.
//!
//! A client sends only to those that it has been told of, and a program may hand one from a
//! connection to another. Any other learns of it from a message's `JMSReplyTo`.

use std::{collections::BTreeMap, sync::Arc};

use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use spanmq_api::budget::new_user;
use spanmq_front::session::{Promise, Protocol};
use tokio::sync::mpsc;

use super::codec::JmsDestination;

/// An account, and how the IDs of a Java process's connections begin.
type Program = (Option<Arc<str>>, String);

pub struct News {
    pub about: JmsDestination,
    pub is_gone: bool,
    /// A part of its maker's promise, which so waits until the others know.
    _waiting: Box<dyn Send>,
}

struct Member {
    news: mpsc::UnboundedSender<News>,
    own: HashSet<JmsDestination>,
}

/// Those at one port.
#[derive(Clone, Default)]
pub struct Programs(Arc<Mutex<HashMap<Program, BTreeMap<u64, Member>>>>);

/// A connection's place among those of its program.
pub struct Sibling {
    programs: Programs,
    program: Program,
    number: u64,
}

impl Programs {
    pub fn join(
        &self,
        account: Option<Arc<str>>,
        connection: &str,
        news: mpsc::UnboundedSender<News>,
    ) -> Sibling {
        // An ID ends in the number of its connection factory, and its own.
        let process = connection.rsplit_once('-').map_or(connection, |(process, _)| process);
        let (program, number, mut all) = ((account, process.to_owned()), new_user(), self.0.lock());
        let members = all.entry(program.clone()).or_default();
        members.insert(number, Member { news, own: HashSet::default() });
        Sibling { programs: self.clone(), program, number }
    }
}

impl Sibling {
    /// Gives how many of its own it has now.
    pub fn tell(
        &self,
        about: &JmsDestination,
        is_gone: bool,
        promise: &Promise<impl Protocol>,
    ) -> usize {
        let mut all = self.programs.0.lock();
        let Some(members) = all.get_mut(&self.program) else { return 0 };
        for (_, other) in members.iter().filter(|(number, _)| **number != self.number) {
            let _ = other.news.send(News {
                about: about.clone(),
                is_gone,
                _waiting: Box::new(promise.harmless_part()),
            });
        }
        let Some(Member { own, .. }) = members.get_mut(&self.number) else { return 0 };
        let _ = if is_gone { own.remove(about) } else { own.insert(about.clone()) };
        own.len()
    }

    pub fn own(&self) -> Vec<JmsDestination> {
        self.of(|number| number == self.number)
    }

    pub fn others(&self) -> Vec<JmsDestination> {
        self.of(|number| number != self.number)
    }

    fn of(&self, is_chosen: impl Fn(u64) -> bool) -> Vec<JmsDestination> {
        let all = self.programs.0.lock();
        let members = all.get(&self.program).into_iter().flatten();
        members.filter(|it| is_chosen(*it.0)).flat_map(|it| it.1.own.iter().cloned()).collect()
    }
}

impl Drop for Sibling {
    fn drop(&mut self) {
        let mut all = self.programs.0.lock();
        if all
            .get_mut(&self.program)
            .is_some_and(|it| it.remove(&self.number).is_some() && it.is_empty())
        {
            all.remove(&self.program);
        }
    }
}
