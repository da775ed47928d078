//! What a broker answers in its home's place while its store is lost.

use spanmq_api::{
    Error, Reason,
    internal::v1::{
        CommitVote, Forwarded, Loss, ToHome, ToRelay, Transferred, envelope::Body,
        to_home::Request, to_relay::Answer,
    },
};
use spanmq_home::{refuse_whole, to_home};

use crate::plan::Wiring;

/// Whether the plan remembers more than the store with this ID holds.
pub fn is_lost(wiring: &Wiring, store_id: u64) -> bool {
    wiring.known_store().is_some_and(|known| known.id != store_id || known.loss() != Loss::None)
}

pub fn problem(name: &str) -> String {
    let what = "came back with an empty or an older store";
    format!("broker {name} {what}, and serves none of its queues and topics")
}

pub fn error(name: &str) -> Error {
    let message = format!("{} until `spanmq forget {name}` accepts the loss", problem(name));
    Error::new(Reason::StoreLost, message)
}

/// The answer to something that was sent to the home, if it needs one.
pub fn refuse(name: &str, body: Body) -> Option<Body> {
    let refusal = error(name).into();
    match body {
        Body::Append(append) => refuse_whole(&append, error(name)),
        Body::Transfer(transfer) => Some(Body::Transferred(Transferred {
            session: transfer.session,
            obstacle: Some(format!("the store of broker {name} is lost")),
            ..Transferred::default()
        })),
        Body::ToHome(ToHome { handle, request: Some(request), .. }) => match request {
            Request::Demand(_) | Request::Forwarded(_) | Request::Whole(_) => None,
            Request::Prepare(_) => Some(to_home(
                handle,
                Request::Vote(CommitVote { refusal: Some(refusal), moving: false }),
            )),
            // An outbox has confirmed its messages, so it keeps them and asks again.
            Request::Forward(_) => {
                let later = Forwarded { retry: true, ..Forwarded::default() };
                Some(to_home(handle, Request::Forwarded(later)))
            }
            _ => Some(Body::ToRelay(ToRelay { handle, answer: Some(Answer::Refusal(refusal)) })),
        },
        _ => None,
    }
}
