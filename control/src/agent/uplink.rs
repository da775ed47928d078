//! A site's connections to the operator of the first cluster: one to join, and then one for good.

use std::{collections::BTreeMap, error::Error, time::Duration};

use backon::{BackoffBuilder, ExponentialBuilder};
use futures::{Stream, stream};
use prost::bytes::Bytes;
use spanmq_api::internal::{
    CONTROL_PROTOCOL,
    v1::{Assignment, JoinRequest, SiteHello, SiteReport, sites_client::SitesClient},
};
use spanmq_tls::{Chain, Dialler, Distrust};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};
use tonic::{
    Code, Status,
    transport::{Channel, Endpoint},
};

use super::state::Contact;
use crate::{manifest::printable, server::ControlServer};

const CONNECT_WITHIN: Duration = Duration::from_secs(5);
const ANSWER_WITHIN: Duration = Duration::from_secs(15);
/// These notice a path that has gone, as when a NAT has forgotten its mapping.
const PING_AFTER: Duration = Duration::from_secs(2);
const PONG_WITHIN: Duration = Duration::from_secs(5);
/// Counters, and how far each store has got, go up no more often than this.
const PROGRESS_EVERY: Duration = Duration::from_millis(500);
/// The jitter adds up to as much again.
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(100))
    .with_max_delay(Duration::from_secs(2))
    .with_jitter()
    .without_max_times();
const AFTER_REFUSAL: Duration = Duration::from_secs(30);

/// How a site stands with the first cluster. Each text says why, for people.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Link {
    /// Its first try is under way.
    #[default]
    Dialling,
    Attached,
    /// It goes on alone, and keeps trying.
    Away(String),
    /// Its invitation is refused.
    Refused(String),
    /// A copy of it is attached. So is its own last run, for some seconds after a power cut.
    Copy(String),
    /// It has been removed or replaced. Its brokers must stop.
    Dismissed(String),
}

/// What has come from the operator.
#[derive(Clone, Default, PartialEq)]
pub struct Inbound {
    pub link: Link,
    pub assignment: Option<Assignment>,
}

/// What the agent has to say, beside its brokers' reports. All of it has been stored.
#[derive(Clone, PartialEq)]
pub struct Outbound {
    pub contact: Contact,
    pub requests: BTreeMap<String, Bytes>,
    /// The fingerprint of the issuer that all its certificates fit, or zero.
    pub issuer: u64,
    /// The fingerprint of each broker's files, and how many replicas are to load them.
    pub files: BTreeMap<String, (u64, u32)>,
}

#[derive(Clone)]
pub struct Uplink {
    pub server: ControlServer,
    pub network: String,
    pub inbound: watch::Sender<Inbound>,
}

impl Uplink {
    fn tell(&self, change: impl FnOnce(&mut Inbound)) {
        let before = self.inbound.borrow().clone();
        self.inbound.send_modify(change);
        if *self.inbound.borrow() != before {
            self.server.wake(&self.network);
        }
    }

    /// Ends with [`Link::Attached`] once the operator has taken the key.
    pub async fn join(self, contact: Contact, request: JoinRequest) {
        for pause in BACKOFF.build() {
            let join = async |mut client: SitesClient<Channel>| client.join(request.clone()).await;
            let link = match self.first_to_answer(&contact, join).await {
                Ok(_) => return self.tell(|it| it.link = Link::Attached),
                Err(Link::Dismissed(why)) => Link::Refused(why),
                Err(link) => link,
            };
            let pause = if let Link::Refused(_) = link { AFTER_REFUSAL } else { pause };
            self.tell(|it| it.link = link);
            sleep(pause).await;
        }
    }

    /// Keeps the stream open, until the site is dismissed.
    pub async fn attach(self, outbound: watch::Receiver<Outbound>, instance: u64) {
        let mut backoff = BACKOFF.build();
        loop {
            let link = self.attach_once(&outbound, instance).await;
            self.server.set_uplink(&self.network, None);
            if self.inbound.borrow().link == Link::Attached {
                backoff = BACKOFF.build();
            }
            // With no invitation in play, a wrong server is only a way that is blocked.
            let link = if let Link::Refused(why) = link { Link::Away(why) } else { link };
            let is_over = matches!(link, Link::Dismissed(_));
            self.tell(|it| it.link = link);
            match backoff.next().filter(|_| !is_over) {
                Some(pause) => sleep(pause).await,
                None => return,
            }
        }
    }

    /// Returns why the stream has ended, or did not begin.
    async fn attach_once(&self, outbound: &watch::Receiver<Outbound>, instance: u64) -> Link {
        let version = env!("CARGO_PKG_VERSION").into();
        let hello = SiteHello { protocol: CONTROL_PROTOCOL, version, instance };
        let attach = async |mut client: SitesClient<Channel>| {
            let reports = self.clone().reports(outbound.clone(), hello.clone());
            Ok((client.attach(reports).await?.into_inner(), client))
        };
        let contact = outbound.borrow().contact.clone();
        let (mut assignments, client) = match self.first_to_answer(&contact, attach).await {
            Ok(attached) => attached,
            Err(link) => return link,
        };
        self.server.set_uplink(&self.network, Some(client));
        self.tell(|it| it.link = Link::Attached);
        loop {
            match assignments.message().await {
                Ok(Some(assignment)) => self.tell(|it| it.assignment = Some(assignment)),
                Ok(None) => return Link::Away("the operator has closed the connection".into()),
                Err(status) => return verdict(&status),
            }
        }
    }

    /// Makes a call through each gateway in turn, until one leads to the operator.
    async fn first_to_answer<T, F: Future<Output = Result<T, Status>>>(
        &self,
        contact: &Contact,
        call: impl Fn(SitesClient<Channel>) -> F,
    ) -> Result<T, Link> {
        let (mut causes, mut are_all_wrong) = (Vec::new(), true);
        for gateway in &contact.gateways {
            let cause = match self.dial(contact, gateway).await {
                Ok(client) => match timeout(ANSWER_WITHIN, call(client)).await {
                    Ok(Ok(answer)) => return Ok(answer),
                    Ok(Err(status)) => match verdict(&status) {
                        Link::Away(cause) => (cause, false),
                        link => return Err(link),
                    },
                    Err(_) => ("the operator did not answer".into(), false),
                },
                Err(error) => cause_of(&*error),
            };
            are_all_wrong &= cause.1;
            causes.push(format!("{}: {}", printable(gateway), cause.0));
        }
        let causes = causes.join("; ");
        Err(if are_all_wrong { Link::Refused(causes) } else { Link::Away(causes) })
    }

    async fn dial(
        &self,
        contact: &Contact,
        gateway: &str,
    ) -> Result<SitesClient<Channel>, Box<dyn Error + Send + Sync>> {
        let endpoint = Endpoint::from_shared(format!("http://{gateway}"))?
            .connect_timeout(CONNECT_WITHIN)
            .http2_keep_alive_interval(PING_AFTER)
            .keep_alive_timeout(PONG_WITHIN);
        let key = Chain::new(&contact.key.certificate, &contact.key.key)
            .ok_or("the site's key is damaged")?;
        let dialler = Dialler::to_registrar(endpoint, self.network.clone(), contact.ca.0, key);
        Ok(SitesClient::new(dialler.connect().await?))
    }

    /// A report at once when there is news, and at a slow pace while only counters move.
    fn reports(
        self,
        outbound: watch::Receiver<Outbound>,
        hello: SiteHello,
    ) -> impl Stream<Item = SiteReport> {
        let start = (self, outbound, Some(hello), SiteReport::default());
        stream::unfold(start, |(uplink, mut outbound, hello, last)| async move {
            loop {
                let (relayed, news) = uplink.server.to_relay(&uplink.network).unzip();
                let report = complete(relayed.unwrap_or_default(), &outbound.borrow_and_update());
                if hello.is_some() || report != last {
                    return Some((
                        SiteReport { hello, ..report.clone() },
                        (uplink, outbound, None, report),
                    ));
                }
                tokio::select! {
                    Some(Ok(())) = async { Some(news?.changed().await) } => {}
                    changed = outbound.changed() => changed.ok()?,
                    () = sleep(PROGRESS_EVERY) => {}
                }
            }
        })
    }
}

fn complete(relayed: SiteReport, outbound: &Outbound) -> SiteReport {
    let has_loaded = |(broker, (fingerprint, count)): (&String, &(u64, u32))| {
        let own = relayed
            .replicas
            .iter()
            .filter(|it| it.hello.as_ref().is_some_and(|it| it.broker == *broker));
        own.filter(|it| it.credentials == *fingerprint).count() >= *count as usize
    };
    SiteReport {
        loaded: if outbound.files.iter().all(has_loaded) { outbound.issuer } else { 0 },
        ca_sha256: outbound.contact.ca.0.to_vec().into(),
        requests: outbound.requests.clone(),
        ..relayed
    }
}

fn verdict(status: &Status) -> Link {
    let why = printable(&status.source().map_or(status.message().into(), |it| cause_of(it).0));
    match status.code() {
        Code::PermissionDenied => Link::Dismissed(why),
        Code::AlreadyExists => Link::Copy(why),
        _ => Link::Away(why),
    }
}

/// The innermost cause, and whether it is that the server is the wrong one.
fn cause_of(error: &(dyn Error + 'static)) -> (String, bool) {
    match error.source() {
        Some(source) => cause_of(source),
        // A gateway can only hang up, since TLS does not end there.
        None if error.to_string().contains("eof") => {
            ("it does not reach the operator".into(), false)
        }
        None => (error.to_string(), error.is::<Distrust>()),
    }
}
