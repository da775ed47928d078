//! Unary calls: each becomes a question for the engine, or a call that it relays to a home.

use std::{sync::Arc, time::Duration};

use spanmq_api::{
    Error, Pattern, Reason,
    budget::Reserved,
    checks::check_label,
    internal::v1::{Edit, EditAction, InviteRequest, OverseeRequest, Overview, SetPaused},
    unavailable, v1,
};
use spanmq_engine::{
    self as engine, Input, Question,
    doctor::{self, Case},
    relay,
};
use spanmq_front::{Call, Caller, Reply, Route, deliveries};
use tokio::time::{Instant, sleep, timeout};

use super::session::Session;
use crate::{
    auth::Authenticator,
    clock::Clock,
    control::OperatorClient,
    inbox::EngineHandle,
    status::{NO_PLAN, SharedStatus},
};

/// Keeps a response of small messages under what generated stubs read.
const MAX_RECEIVED: u32 = 1_000;
/// How long the operator has to put an accepted loss into a plan.
const FORGET_WITHIN: Duration = Duration::from_secs(20);
const FORGET_POLL: Duration = Duration::from_millis(100);
const OVERVIEW_WITHIN: Duration = Duration::from_secs(2);
/// A topology can do without the operator, so it waits less, unless that is in another site.
const PLACES_WITHIN: Duration = Duration::from_millis(500);

/// Serves the client port from this process's engine.
pub struct EngineBackend {
    pub engine: EngineHandle,
    pub auth: Arc<Authenticator>,
    pub status: SharedStatus,
    pub operator: OperatorClient,
    pub clock: Clock,
    /// The name of the Service that leads to any broker.
    pub network_service: String,
}

/// An empty one stands for every destination.
fn filter(destination: &str) -> Result<Option<Pattern>, Error> {
    (!destination.is_empty()).then(|| destination.parse()).transpose()
}

fn mismatched() -> Error {
    unavailable("the broker answered another question")
}

impl EngineBackend {
    pub(super) fn session(&self, caller: Caller) -> Session {
        Session::new(&self.engine, &self.auth, caller, &self.network_service)
    }

    pub(super) async fn answer(
        &self,
        caller: Caller,
        call: Reserved<Call>,
    ) -> Result<Reply, Error> {
        let Reserved { value: call, memory: _memory } = call;
        let question = match call {
            Call::Stats(it) => Question::Stats(filter(&it.destination)?),
            Call::Topology(_) => {
                let is_far = self.status.plan().is_some_and(|it| !it.my_site().is_empty());
                let within = if is_far { OVERVIEW_WITHIN } else { PLACES_WITHIN };
                Question::Topology(self.overview(within).await)
            }
            Call::Trace(it) => spanmq_engine::trace::check(&it).map(|()| Question::Trace(it))?,
            Call::ListClients(it) => Question::Clients(it.page_token),
            Call::QuitClient(it) => check_label("id", &it.id).map(|()| Question::Quit(it.id))?,
            Call::ForgetBroker(it) => return self.forget(&caller, &it.broker).await,
            Call::InviteSite(it) => return self.invite(&caller, it).await.map(Reply::InviteSite),
            Call::Diagnose(it) => {
                let filter = filter(&it.destination)?;
                let wiring = self.status.plan().ok_or_else(|| unavailable(NO_PLAN))?;
                let mut case = Case { filter, overview: self.overview(OVERVIEW_WITHIN).await };
                if !self.auth.is_admin(caller.bearer.as_ref()) {
                    case.hide_names();
                }
                let is_refusing = matches!(*self.status.route.borrow(), Route::Refuse(_));
                if is_refusing && !wiring.replicas().is_empty() {
                    return Ok(Reply::Diagnose(doctor::verdict_without_leader(&wiring, &case)));
                }
                Question::Diagnose(case)
            }
            call => return self.call_home(caller, call).await,
        };
        match self.ask(caller, question).await? {
            engine::Reply::Stats(it) => Ok(Reply::Stats(it)),
            engine::Reply::Topology(it) => Ok(Reply::Topology(it)),
            engine::Reply::Trace(it) => Ok(Reply::Trace(it)),
            engine::Reply::Diagnosis(it) => Ok(Reply::Diagnose(it)),
            engine::Reply::Clients(it) => Ok(Reply::ListClients(it)),
            engine::Reply::Quit(it) => it.map(|()| Reply::QuitClient(v1::QuitClientResponse {})),
            _ => Err(mismatched()),
        }
    }

    async fn call_home(&self, caller: Caller, call: Call) -> Result<Reply, Error> {
        let unsafe_to_repeat = call.is_unsafe_to_repeat();
        // Several calls get no more from a home than a count of messages, or that it is done.
        let counted: fn(u64, Vec<v1::Kept>) -> Reply = match call {
            Call::Ack(_) => |_, _| Reply::Ack(v1::AckResponse {}),
            Call::Nack(_) => |_, _| Reply::Nack(v1::NackResponse {}),
            Call::Extend(_) => |_, _| Reply::Extend(v1::ExtendResponse {}),
            Call::PurgeQueue(_) => |purged, _| Reply::PurgeQueue(v1::PurgeQueueResponse { purged }),
            Call::DeleteQueue(_) => {
                |purged, _| Reply::DeleteQueue(v1::DeleteQueueResponse { purged })
            }
            Call::RemoveMessages(_) => {
                |removed, kept| Reply::RemoveMessages(v1::RemoveMessagesResponse { removed, kept })
            }
            Call::MoveMessages(_) => {
                |moved, kept| Reply::MoveMessages(v1::MoveMessagesResponse { moved, kept })
            }
            Call::ReleaseMessages(_) => |released, kept| {
                Reply::ReleaseMessages(v1::ReleaseMessagesResponse { released, kept })
            },
            Call::PauseQueue(_) => |_, _| Reply::PauseQueue(v1::PauseQueueResponse {}),
            Call::ResumeQueue(_) => |_, _| Reply::ResumeQueue(v1::ResumeQueueResponse {}),
            _ => |restored, _| Reply::Restore(v1::RestoreResponse { restored }),
        };
        let call = Box::new(match call {
            Call::Receive(mut it) => {
                it.max_messages = it.max_messages.min(MAX_RECEIVED);
                relay::Call::Receive(it)
            }
            Call::Ack(it) => relay::Call::Ack(it),
            Call::Nack(it) => relay::Call::Nack(it),
            Call::Extend(it) => relay::Call::Extend(it),
            Call::Commit(it) => relay::Call::Commit(it),
            Call::ListQueues(it) => relay::Call::ListQueues(it),
            Call::BrowseQueue(it) => relay::Call::BrowseQueue(it),
            Call::PurgeQueue(it) => relay::Call::PurgeQueue(it),
            Call::RedriveQueue(it) => relay::Call::RedriveQueue(it),
            Call::RemoveMessages(v1::RemoveMessagesRequest {
                destination,
                durable,
                id,
                selector,
            }) => {
                let (action, to) = (EditAction::Remove.into(), String::new());
                relay::Call::Edit(Edit { action, destination, durable, id, selector, to })
            }
            Call::MoveMessages(v1::MoveMessagesRequest {
                destination,
                durable,
                id,
                selector,
                to,
            }) => {
                let action = EditAction::Move.into();
                relay::Call::Edit(Edit { action, destination, durable, id, selector, to })
            }
            Call::ReleaseMessages(v1::ReleaseMessagesRequest { destination, durable, id }) => {
                let action = EditAction::Release.into();
                relay::Call::Edit(Edit { action, destination, durable, id, ..Edit::default() })
            }
            Call::PauseQueue(v1::PauseQueueRequest { destination, durable }) => {
                relay::Call::SetPaused(SetPaused { destination, durable, is_paused: true })
            }
            Call::ResumeQueue(v1::ResumeQueueRequest { destination, durable }) => {
                relay::Call::SetPaused(SetPaused { destination, durable, is_paused: false })
            }
            Call::DeleteQueue(it) => relay::Call::DeleteQueue(it),
            Call::BackUp(it) => relay::Call::BackUp(it),
            Call::Restore(it) => relay::Call::Restore(it),
            Call::RewindSubscription(it) => relay::Call::RewindSubscription(it),
            _ => return Err(mismatched()),
        });
        let left = caller.deadline.map(|it| it.saturating_duration_since(Instant::now()));
        let deadline = left.map_or(u64::MAX, |left| self.clock.now() + left.as_millis() as u64);
        let session = self.session(caller);
        let input = Input::Call { client: session.client, call, deadline };
        let reply = session.call(input, unsafe_to_repeat);
        let engine::Reply::Home(reply) = reply.await? else { return Err(mismatched()) };
        Ok(match reply {
            relay::Reply::Settled => counted(0, Vec::new()),
            relay::Reply::Affected(messages) => counted(messages, Vec::new()),
            relay::Reply::Edited { count, kept } => counted(count, kept),
            relay::Reply::Received(batches) => {
                Reply::Receive(v1::ReceiveResponse { deliveries: deliveries(batches) })
            }
            relay::Reply::Browsed { batches, states, cursor } => {
                let messages = deliveries(batches);
                Reply::BrowseQueue(v1::BrowseQueueResponse { messages, cursor, states })
            }
            relay::Reply::Committed(it) => Reply::Commit(it),
            relay::Reply::Redriven(it) => Reply::RedriveQueue(it),
            relay::Reply::Listed(it) => Reply::ListQueues(it),
            relay::Reply::BackedUp(it) => Reply::BackUp(it),
            relay::Reply::Rewound(it) => Reply::RewindSubscription(it),
        })
    }

    async fn ask(&self, caller: Caller, question: Question) -> Result<engine::Reply, Error> {
        let session = self.session(caller);
        let input = Input::Ask { client: session.client, question };
        session.call(input, false).await
    }

    async fn overview(&self, within: Duration) -> Option<Overview> {
        let (mut operator, network) =
            (self.operator.get()?, self.status.plan()?.plan().network.clone());
        let answer = timeout(within, operator.oversee(OverseeRequest { network })).await;
        Some(answer.ok()?.ok()?.into_inner())
    }

    /// An invitation gives a site's accounts to whoever has it, so `admin` is not enough.
    async fn invite(
        &self,
        caller: &Caller,
        request: v1::InviteSiteRequest,
    ) -> Result<v1::InviteSiteResponse, Error> {
        let wiring = self.status.plan().ok_or_else(|| unavailable(NO_PLAN))?;
        let (plan, account) = (wiring.plan(), caller.bearer.as_ref().map(|it| &*it.account));
        if let Some(access) = plan.access.as_ref().filter(|it| account != Some(&it.administrator)) {
            let message = format!(
                "only {} may invite a site: use --network in the first cluster",
                access.administrator
            );
            return Err(Error::new(Reason::PermissionDenied, message));
        }
        let away =
            || unavailable("the broker does not reach the operator, which makes invitations");
        let request = InviteRequest { network: plan.network.clone(), request: Some(request) };
        Ok(self.operator.get().ok_or_else(away)?.invite(request).await?.into_inner())
    }

    /// Says whether the broker's store is still lost.
    async fn accept_loss(&self, caller: &Caller, broker: &str) -> Result<bool, Error> {
        match self.ask(caller.clone(), Question::Forget(broker.into())).await? {
            engine::Reply::Forget(is_lost) => is_lost,
            _ => Err(mismatched()),
        }
    }

    async fn forget(&self, caller: &Caller, broker: &str) -> Result<Reply, Error> {
        check_label("broker", broker)?;
        if !self.accept_loss(caller, broker).await? {
            let message = format!("broker {broker} has lost nothing that the network knows of");
            return Err(Error::new(Reason::NothingLost, message));
        }
        let served = timeout(FORGET_WITHIN, async {
            // One that was leaving is gone from the plan soon after.
            let is_gone = |error: Error| error.reason() == Reason::NotFound;
            while !self.accept_loss(caller, broker).await.map_or_else(is_gone, |is_lost| !is_lost) {
                sleep(FORGET_POLL).await;
            }
        });
        served.await.map_err(|_| {
            let message = format!(
                "the loss of broker {broker} is accepted, and takes effect once the operator has \
                 recorded it: check that the operator is running"
            );
            Error::new(Reason::TimedOut, message)
        })?;
        Ok(Reply::ForgetBroker(v1::ForgetBrokerResponse {}))
    }
}
