//! What a leaf may ask of a home. A broker checks its own clients' requests in the same way, in
//! `grants.rs`. Only the home knows a token's queue, and checks that by the account.

use spanmq_api::{
    Destination, Error, Pattern,
    checks::{consumed_name, made_up_by},
    internal::v1::{
        CommitVote, EditAction, Found, ToHome, ToRelay, Transaction, envelope::Body,
        to_home::Request, to_relay::Answer,
    },
    limits::MAX_BODY_BYTES,
    packed, unavailable,
    v1::{SessionTerms, Subscribe},
};
use spanmq_home::{access::Grants, leaf::Leaf, to_home};

use super::{
    publishing::judge_forward,
    verdict::{Sender, Verdict},
};
use crate::wills;

pub fn judge(by: Sender, ToHome { handle, request, account, .. }: &mut ToHome) -> Verdict {
    let (handle, Some(request)) = (*handle, request) else { return Verdict::Take };
    if let Request::Forward(it) = request {
        return judge_forward(by, handle, it);
    }
    let Err(error) = check(by, request, account) else {
        return terms_in(request).map_or(Verdict::Take, |terms| judge_will(by.leaf, terms));
    };
    let refusal = if by.is_ahead { unavailable(error.message()) } else { error.clone() }.into();
    let answer = match request {
        Request::Prepare(_) => {
            to_home(handle, Request::Vote(CommitVote { refusal: Some(refusal), moving: false }))
        }
        Request::Lookup(it) => {
            to_home(0, Request::Found(Found { id: it.id, moving: true, ..Found::default() }))
        }
        _ => Body::ToRelay(ToRelay { handle, answer: Some(Answer::Refusal(refusal)) }),
    };
    Verdict::Answer(error, answer.into())
}

fn check(by: Sender, request: &Request, account: &str) -> Result<(), Error> {
    let leaf = by.leaf;
    let as_account = |check: &dyn Fn(&Grants) -> Result<(), Error>| {
        leaf.grants_of(account)?.map_or(Ok(()), |grants| check(&grants))
    };
    let as_site = |destination: &str, durable| {
        let from: Pattern = destination.parse()?;
        leaf.require(leaf.may_consume(&from, durable), || format!("consume {from}"))
    };
    let name = |destination: &str| destination.parse().map(|it: Pattern| it.whole());
    match request {
        // These count only under a handle or an attempt that the sender has a part in.
        Request::Demand(_)
        | Request::Leave(_)
        | Request::Whole(_)
        | Request::Forward(_)
        | Request::Forwarded(_)
        | Request::Found(_)
        | Request::Vote(_)
        | Request::Inquire(_)
        | Request::IsCommitted(_)
        | Request::Learnt(_) => Ok(()),
        // The same goes for a stream's. A home refuses any other that has no account.
        Request::Settle(_) if account.is_empty() => Ok(()),
        Request::Settle(_) | Request::Prepare(_) => as_account(&|_| Ok(())),
        Request::Declare(it) => {
            let to = it.subscribe.as_ref().ok_or_else(|| leaf.refusal("declare nothing"))?;
            // The home makes any other the account's own.
            let is_own = !to.consumer_id.starts_with('\0') || is_made_up(by, &to.consumer_id);
            leaf.require(is_own, || "use another's consumer ID".into())?;
            as_account(&|grants| check_subscription(leaf, grants, to))
        }
        Request::Transaction(it) => check_commit(by, it, account),
        Request::Survey(it) => as_site(&it.destination, &it.durable),
        Request::Locate(it) => as_site(&it.destination, ""),
        Request::Read(it) => as_site(&it.destination, ""),
        Request::Lookup(it) => {
            let topic = it.topic.parse()?;
            leaf.require(leaf.keeps(&topic) || leaf.may_publish(&topic), || {
                format!("redrive to {topic}")
            })
        }
        Request::List(it) if it.own_durable.is_empty() => as_account(&Grants::check_manages_any),
        Request::List(it) => as_account(&|grants| {
            leaf.require(grants.owns(&it.own_durable), || "list another's subscriptions".into())
        }),
        // Such a browse reads nothing. It goes before a call that has several homes.
        Request::Browse(it) if it.cursor == u64::MAX => as_account(&|grants| {
            let of = name(&it.destination)?;
            grants.check_purge(&of, &it.durable).or_else(|_| grants.check_browse(&of, &it.durable))
        }),
        Request::Browse(it) => {
            as_account(&|g| g.check_browse(&name(&it.destination)?, &it.durable))
        }
        Request::Rewind(it) => {
            as_account(&|g| g.check_browse(&name(&it.destination)?, &it.durable))
        }
        Request::Redrive(it) => {
            as_account(&|g| g.check_redrive(&name(&it.destination)?, &it.durable))
        }
        Request::Edit(it) if it.action() == EditAction::Move => as_account(&|grants| {
            grants.check_redrive(&name(&it.destination)?, &it.durable)?;
            grants.check_move_to(&it.to.parse()?)
        }),
        Request::Edit(it) => as_account(&|g| g.check_purge(&name(&it.destination)?, &it.durable)),
        Request::Purge(it) => as_account(&|g| g.check_purge(&name(&it.destination)?, &it.durable)),
        Request::SetPaused(it) => {
            as_account(&|g| g.check_purge(&name(&it.destination)?, &it.durable))
        }
        Request::Delete(it) => {
            as_account(&|g| g.check_delete(&name(&it.destination)?, &it.durable))
        }
        Request::BackUp(_) => {
            as_account(&|g| g.check_admin().and_then(|()| g.check_consumes_all()))
        }
        Request::Restore(_) => {
            as_account(&|g| g.check_admin().and_then(|()| g.check_publishes_all()))
        }
    }
}

/// Whether it has the form of the names that the sender's relay makes up.
fn is_made_up(by: Sender, name: &str) -> bool {
    let numbers = name.strip_prefix(&made_up_by(by.broker)).and_then(|it| it.split_once('-'));
    numbers
        .is_some_and(|(a, b)| [a, b].iter().all(|it| it.len() <= 20 && it.parse::<u64>().is_ok()))
}

fn check_subscription(leaf: Leaf, grants: &Grants, to: &Subscribe) -> Result<(), Error> {
    let from = consumed_name(&to.destination, &to.durable)?.whole();
    grants.check_consume(&from)?;
    let is_own = grants.owns(&to.durable)
        && from.reply_address().is_none()
        && to.session.as_ref().is_none_or(|it| it.account == grants.account.as_str());
    leaf.require(is_own, || "use another account's subscription or session".into())
}

/// The home checks the account's grants, since it alone knows whether a commit is a repeat.
fn check_commit(by: Sender, it: &Transaction, account: &str) -> Result<(), Error> {
    let Some(grants) = by.leaf.grants_of(account)? else { return Ok(()) };
    let is_own = is_made_up(by, &it.id) || it.id == grants.account.seal(&it.given_id);
    by.leaf.require(is_own, || "use another's commit ID".into())?;
    for batch in &it.batches {
        Destination::for_publishing(&batch.destination)?;
        packed::check(&batch.packed, MAX_BODY_BYTES)?;
    }
    Ok(())
}

fn terms_in(request: &mut Request) -> Option<&mut SessionTerms> {
    match request {
        Request::Declare(it) => it.subscribe.as_mut()?.session.as_mut()?.terms.as_mut(),
        Request::Settle(it) => it.session.as_mut()?.terms.as_mut(),
        _ => None,
    }
}

/// The home checks a will's destination when it publishes it.
fn judge_will(leaf: Leaf, terms: &mut SessionTerms) -> Verdict {
    let is_bad = |will: &mut Box<_>| {
        !wills::check_form(will, MAX_BODY_BYTES)
            .is_ok_and(|(_, reply_to)| reply_to.is_none_or(|it| leaf.may_publish(&it)))
    };
    match terms.will.take_if(is_bad) {
        Some(_) => Verdict::TakeAmended(leaf.refusal("leave that will")),
        None => Verdict::Take,
    }
}
