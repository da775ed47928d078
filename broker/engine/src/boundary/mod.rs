//! What a broker takes from a leaf: a site that is trusted only with its own accounts and homes.
//!
//! The broker at the other end of a leaf's bridge checks each packet's source. An envelope is whole
//! only at its target, which checks it against the plan. Parts that keep state for a leaf check
//! that again when the plan changes: the fan-out its interests, and a home its consumers.
//!
//! An honest leaf can be refused too, while its plan is another. So a refusal never leaves it
//! waiting, and one whose plan is newer is only asked to try again.

mod as_home;
mod inquiries;
mod live;
mod packets;
mod publishing;
mod requests;
mod verdict;

use std::collections::BTreeMap;

use spanmq_api::internal::v1::{HomeNews, Lane, Skipped, envelope::Body};
use spanmq_home::leaf::Leaf;

use self::verdict::{Sender, Verdict, audit};
pub use self::{inquiries::limit_answer, packets::admit_packet};
use crate::{
    context::Context,
    network::{Event, Network},
    plan::BrokerId,
    receiver::Receiver,
};

#[derive(Default)]
pub struct Boundary {
    /// Each leaf's latest news, while that is of a change of homes which only leaves have told of.
    early_news: BTreeMap<BrokerId, Box<HomeNews>>,
}

fn generation_of(news: &HomeNews) -> u64 {
    news.change.as_ref().map_or(0, |change| change.generation)
}

impl Boundary {
    /// Whether an event is to be acted on. It may be changed to what the leaf may say.
    #[inline]
    pub fn admit(&mut self, cx: &mut Context, receiver: &Receiver, event: &mut Event) -> bool {
        match event {
            Event::Received(from, body) if cx.wiring().policy().has_sites() => {
                self.admit_body(cx, receiver, *from, body)
            }
            Event::Closed(broker) => {
                self.early_news.remove(broker);
                true
            }
            _ => true,
        }
    }

    fn admit_body(
        &mut self,
        cx: &mut Context,
        receiver: &Receiver,
        from: BrokerId,
        body: &mut Body,
    ) -> bool {
        let policy = cx.wiring().policy();
        let Some(leaf) = Leaf::other(policy, from) else {
            // What was on its way from a leaf that has left the plan.
            return policy.contains(from);
        };
        if policy.shuts_out(from, policy.me) {
            return false;
        }
        if let Body::HomeNews(news) = body {
            self.early_news.remove(&from);
            if generation_of(news) > policy.generation() {
                self.early_news.insert(from, news.clone());
                return false;
            }
        }
        let sender = Sender { leaf, broker: from, is_ahead: cx.network.is_ahead(from) };
        let (error, is_admitted) = match judge(sender, receiver, body) {
            Verdict::Take => return true,
            Verdict::TakeAmended(error) => (error, true),
            Verdict::Drop(error) => (error, false),
            Verdict::Answer(error, answer) => {
                cx.network.send(from, Lane::Homes, *answer);
                (error, false)
            }
            Verdict::Reset(error) => {
                cx.network.reset(from);
                (error, false)
            }
        };
        audit(cx, from, &error);
        is_admitted
    }

    /// Takes the news that the plan has caught up with.
    pub fn replan(&mut self, network: &mut Network) {
        let generation = network.wiring().policy().generation();
        for (from, news) in self.early_news.extract_if(.., |_, it| generation_of(it) <= generation)
        {
            network.receive_again(from, Body::HomeNews(news));
        }
    }
}

fn judge(by: Sender, receiver: &Receiver, body: &mut Body) -> Verdict {
    let published = match body {
        Body::Publication(it) => live::check_publication(by, Some(it)),
        Body::SharedTurn(it) => live::check_publication(by, it.publication.as_ref()),
        Body::KeptReply(it) => live::check_publication(by, it.publication.as_ref()),
        Body::ReplyToKeep(it) => return live::check_publication(by, Some(it)).into(),
        Body::InterestUpdate(it) => return live::judge_interests(by, it),
        Body::Append(it) => return publishing::judge_append(by, it),
        Body::ToHome(it) => return requests::judge(by, it),
        Body::Query(it) => return inquiries::check_query(by, it).into(),
        Body::Answer(it) => {
            // The doctor would find that all others lag.
            it.epoch = it.epoch.min(by.leaf.policy.epoch);
            return Verdict::Take;
        }
        Body::Appended(it) => return as_home::check_confirm(by, receiver, it).into(),
        Body::ToRelay(it) => return as_home::judge_answer(by, it),
        Body::Transfer(it) => return as_home::judge_transfer(by, it),
        Body::HomeNews(it) => return as_home::judge_news(by, it),
        // These are filed under their sender, and change only what is kept for that.
        Body::InterestTaken(_)
        | Body::Skipped(_)
        | Body::TopicsUpdate(_)
        | Body::TopicsTaken(_)
        | Body::Congested(_)
        | Body::Withdraw(_)
        | Body::Transferred(_) => return Verdict::Take,
        // It takes a reply's ID, which only those know who have had the reply.
        Body::RepliesDelivered(_) => return Verdict::Take,
    };
    let Err(error) = published else { return Verdict::Take };
    // The leaf's producer may have been confirmed, so subscribers get a gap.
    *body = Body::Skipped(Skipped {});
    Verdict::TakeAmended(error)
}
