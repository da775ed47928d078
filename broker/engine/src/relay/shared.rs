//! What a relay's consumers and calls share: the handles that homes know them by, and the timers.

use std::collections::BTreeMap;

use spanmq_api::{
    checks::made_up_by,
    internal::v1::{ToHome, envelope::Body, to_home::Request},
};
use spanmq_home::deadlines::Deadlines;

use super::{io::Output, routes::Routes};

/// How soon a home that is not serving a destination yet is asked again.
pub const MOVING_MS: u64 = 25;
/// The same for one that is unavailable.
pub const REDECLARE_MS: u64 = 200;

/// Whom the relay speaks for. No stream has the number of a unary call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Caller {
    Stream(u64),
    Call(u64),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    Redeclare(Caller),
    Reroute(u64),
    GiveUp(Caller),
}

/// Each call, and each declaration of a consumer, has a new handle. So answers to an earlier
/// declaration fall away.
#[derive(Default)]
pub struct Handles {
    pub owners: BTreeMap<u64, Caller>,
    pub last: u64,
    /// Keeps the names that this relay makes up apart from those of its earlier runs.
    pub incarnation: u64,
}

/// What the relay lends to its consumers and its calls while they run.
pub struct Shared<'a> {
    pub routes: &'a Routes,
    pub handles: &'a mut Handles,
    pub timers: &'a mut Deadlines<Timer>,
    pub out: &'a mut dyn Output,
    pub now_ms: u64,
}

impl Shared<'_> {
    pub fn new_handle(&mut self, caller: Caller) -> u64 {
        self.handles.last += 1;
        self.handles.owners.insert(self.handles.last, caller);
        self.handles.last
    }

    /// Sends a request that is meant only for one home's part of what it names.
    pub fn send_for_part(&mut self, home: u32, handle: u64, request: Request, account: &str) {
        let (request, for_part) = (Some(request), Some(self.routes.policy.generation()));
        self.out.send(
            home,
            Body::ToHome(ToHome { handle, request, account: account.into(), for_part }),
        );
    }

    /// A number that rises with the wall clock, and that tells consumers of one moment apart.
    pub fn seniority(&mut self) -> u64 {
        self.handles.last += 1;
        self.out.wall_ms() << 22
            | u64::from(self.routes.policy.me & 0x3ff) << 12
            | self.handles.last & 0xfff
    }

    /// A name that no client can give, and that no other relay makes.
    pub fn made_up_name(&mut self) -> String {
        let Handles { last, incarnation, .. } = self.handles;
        *last += 1;
        format!("{}{incarnation}-{last}", made_up_by(self.routes.policy.me))
    }
}
