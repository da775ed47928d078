//! One client as the engine knows it, for the length of a stream or a call.

use std::{sync::Arc, time::Duration};

use spanmq_api::{Error, unavailable};
use spanmq_engine::{ClientId, Input, Reply, relay::Call};
use spanmq_front::{Bearer, Caller};
use spanmq_home::access::Account;
use tokio::{sync::oneshot, time::sleep};

use crate::{
    auth::{Authenticator, EXPIRED, GRACE, StreamToken},
    inbox::{Command, EngineHandle, Mobility, Responder, cut_short},
};

/// Dropping it tells the engine that the client has gone. A stream's reader shares it with the
/// responses, so that the engine hears of the end after all the requests.
pub struct Session {
    pub client: ClientId,
    pub caller: Caller,
    mobility: Mobility,
    pub engine: EngineHandle,
    auth: Arc<Authenticator>,
}

impl Session {
    pub fn new(
        engine: &EngineHandle,
        auth: &Arc<Authenticator>,
        caller: Caller,
        network_service: &str,
    ) -> Self {
        let client = engine.new_client();
        if let Some(account) = caller.bearer.as_ref().and_then(|it| Account::new(&it.account)) {
            engine.notify(Command::Input(Input::Identified { client, account }));
        }
        let host = caller.dialled.as_ref().and_then(|it| it.host().split('.').next());
        let mobility = match host == Some(network_service) {
            true => Mobility::ViaService(caller.hang_up.clone()),
            false if caller.has_alternatives => Mobility::HasAlternatives,
            false => Mobility::Pinned,
        };
        Self { client, caller, mobility, engine: engine.clone(), auth: auth.clone() }
    }

    /// The command that brings its first input.
    pub fn open(&self, responder: Responder, input: Input, unsafe_to_repeat: bool) -> Command {
        let (client, mobility) = (self.client, self.mobility.clone());
        Command::Open { client, responder, input, unsafe_to_repeat, mobility }
    }

    pub fn notify(&self, input: Input) {
        self.engine.notify(Command::Input(input));
    }

    /// `None` in a network that asks for no tokens.
    pub fn token(&self) -> Option<StreamToken> {
        Some(StreamToken::new(self.auth.clone(), self.caller.bearer.clone()?))
    }

    /// A request can come long after the headers that were checked.
    pub fn check_token(&self) -> Result<(), Error> {
        let has_expired = self.caller.bearer.as_ref().is_some_and(Bearer::has_expired);
        if has_expired { Err(unavailable(EXPIRED)) } else { Ok(()) }
    }

    /// Makes a unary call. A receive ends when its token expires, and others soon after.
    pub async fn call(self, input: Input, unsafe_to_repeat: bool) -> Result<Reply, Error> {
        self.check_token()?;
        let receives =
            matches!(&input, Input::Call { call, .. } if matches!(**call, Call::Receive(_)));
        let (sender, reply) = oneshot::channel();
        self.engine.send(self.open(Responder::Call(sender), input, unsafe_to_repeat)).await;
        let reply = self.wait_for(reply, if receives { Duration::ZERO } else { GRACE }).await;
        reply.unwrap_or_else(|| Err(cut_short("the broker is stopping", unsafe_to_repeat)))
    }

    /// Waits for the engine's answer, and has the call end so long after its token has.
    pub async fn wait_for<T>(&self, mut reply: oneshot::Receiver<T>, grace: Duration) -> Option<T> {
        let overdue = async {
            self.caller.bearer.as_ref()?.expired().await;
            sleep(grace).await;
            Some(())
        };
        let reply = tokio::select! {
            biased;
            reply = &mut reply => reply,
            // The driver decides between the two, so that no delivery is taken and then dropped.
            Some(()) = overdue => {
                self.engine.notify(Command::Dismiss { client: self.client, why: EXPIRED });
                reply.await
            }
        };
        reply.ok()
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.notify(Input::Disconnected { client: self.client });
    }
}
