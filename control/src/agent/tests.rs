//! An agent and the first cluster's control server, over TLS on loopback.

use std::time::Duration;

use futures::{StreamExt, stream};
use serde_json::json;
use spanmq_api::{
    internal::{
        CONTROL_PROTOCOL,
        v1::{
            Access, Hello, InviteRequest, OverseeRequest, PasswordHash, Report, SiteHello,
            SiteReport, TokenKey, control_client::ControlClient, sites_client::SitesClient,
        },
    },
    v1::{Finding, InviteSiteRequest},
};
use spanmq_tls::{CA_FILE, CERTIFICATE_FILE, Chain, Dialler, Identity, KEY_FILE};
use tokio::{net::TcpListener, time::timeout};
use tonic::{
    Code,
    transport::{Channel, Endpoint},
};

use super::*;
use crate::{
    pki::{DesiredCertificates, Source},
    plan_loop::{Given, PlanLoop},
    testing::InMemory,
};

const NETWORK: &str = "shop/demo";
const DAY: Duration = Duration::from_hours(24);

/// A control server with its planning loop and its Secrets.
struct Place {
    server: ControlServer,
    endpoint: Endpoint,
    plan_loop: PlanLoop,
    platform: InMemory,
    inventory: Inventory,
}

impl Place {
    async fn new() -> Self {
        let (listener, server) =
            (TcpListener::bind("127.0.0.1:0").await.unwrap(), ControlServer::with_tls());
        let endpoint =
            Endpoint::from_shared(format!("http://{}", listener.local_addr().unwrap())).unwrap();
        tokio::spawn(server.serve(listener));
        let (plan_loop, (platform, inventory)) =
            (PlanLoop::new(&server, NETWORK.into()), Default::default());
        Self { server, endpoint, plan_loop, platform, inventory }
    }

    fn plan(&self) -> Option<Plan> {
        self.platform.saved.borrow().clone()
    }

    fn credentials(&self, broker: &str) -> Credentials {
        let files = &self.inventory.0[&Location::Broker(broker.into())];
        Credentials::new(&files[CERTIFICATE_FILE], &files[KEY_FILE], &files[CA_FILE]).unwrap()
    }

    /// Dials this server with a broker's credentials, taking it for the first cluster's operator.
    async fn dial_as_operator(
        &self,
        broker: Credentials,
    ) -> Result<ControlClient<Channel>, tonic::transport::Error> {
        let keyring = watch::channel(broker.into()).1;
        let dialler =
            Dialler::new(self.endpoint.clone(), Some(keyring), Identity::operator(NETWORK));
        dialler.connect().await.map(ControlClient::new)
    }
}

/// The hub `a`, `east` at the site `us`, which the agent is invited as, and `till` at another.
struct World {
    first: Place,
    site: Place,
    network: Network,
    agent: Agent,
    invitation: Option<Invitation>,
    keys: Vec<TokenKey>,
    view: Option<Box<View>>,
}

impl World {
    async fn invited() -> Self {
        let (mut first, site) = (Place::new().await, Place::new().await);
        // The operator's own port stands in for a gateway, which would only pass the bytes on.
        let expose = json!({"type": "ClusterIP", "host": "127.0.0.1", "port": first.endpoint.uri().port_u16()});
        let brokers = json!([
            {"name": "a", "expose": expose},
            {"name": "east", "site": "us", "expose": {}},
            {"name": "till", "site": "shop"},
        ]);
        let network = Network::check("shop", "demo", &json!({"brokers": brokers})).unwrap();
        let passwords = [("user:billing".into(), PasswordHash::default())].into();
        first.platform.access =
            Some(Access { passwords, keys: vec![TokenKey::default()], ..Access::default() });
        let (agent, (invitation, keys, view)) =
            (Agent::new(&site.server, NETWORK.into()), Default::default());
        let mut world = Self { first, site, network, agent, invitation, keys, view };
        world.turn().await;
        let mut hub = world.first.dial_as_operator(world.first.credentials("a")).await.unwrap();
        let request = Some(InviteSiteRequest { site: "us".into(), ..Default::default() });
        let invited =
            world.beside(hub.invite(InviteRequest { network: NETWORK.into(), request })).await;
        world.invitation = Invitation::read(invited.unwrap().get_ref().invitation.as_bytes()).ok();
        world
    }

    async fn joined() -> Self {
        let mut world = Self::invited().await;
        world.until(|world| world.site.plan().is_some()).await;
        world
    }

    async fn turn(&mut self) {
        let now = SystemTime::now();
        let Place { server, plan_loop, platform, inventory, .. } = &mut self.first;
        let plan = platform.pass(plan_loop, &self.network).await.unwrap();
        let desired = DesiredCertificates {
            network: NETWORK,
            brokers: &pki::holders([&plan]),
            extra_names: &[],
            source: Source::Own,
            request: "",
            step_time: DAY,
        };
        let update = inventory.update(desired, Some(&plan), &server.observe(NETWORK), now);
        inventory.0.extend(update.unwrap().writes);
        while let Some(files) = server.take_inventory(NETWORK, inventory, now).unwrap() {
            inventory.0.insert(Location::Sites, files);
        }

        let (Some(invitation), saved) = (&self.invitation, self.site.plan()) else { return };
        let view = loop {
            match self
                .agent
                .update(&self.site.inventory, Some(invitation), saved.as_ref(), now)
                .unwrap()
            {
                Step::Write(writes) => self.site.inventory.0.extend(writes),
                Step::Done(view) => break view,
            }
        };
        let (plan, saved, keys) = (view.plan.as_ref(), saved.as_ref(), self.keys.clone());
        let given = Given { site: "us", plan, saved, keys, ..Given::default() };
        let Ok(_) = self.site.plan_loop.follow(given, &mut self.site.platform).await;
        self.view = Some(view);
    }

    async fn until(&mut self, holds: impl Fn(&Self) -> bool) {
        loop {
            self.turn().await;
            if holds(self) {
                return;
            }
            let changed = futures::future::select(
                Box::pin(self.first.server.changed()),
                Box::pin(self.site.server.changed()),
            );
            assert!(
                timeout(Duration::from_secs(60), changed).await.is_ok(),
                "nothing more happens"
            );
        }
    }

    /// Takes turns until `future` is done.
    async fn beside<T>(&mut self, future: impl Future<Output = T>) -> T {
        tokio::select! {
            done = future => done,
            () = self.until(|_| false) => unreachable!(),
        }
    }

    fn state(&self) -> State {
        State::read(self.site.inventory.0.get(&Location::Agent)).unwrap().unwrap()
    }

    /// Stops the agent, as a restart does.
    async fn stop_agent(&mut self) {
        (self.agent, self.invitation) = (Agent::new(&self.site.server, NETWORK.into()), None);
        self.until(|world| !world.first.server.observe(NETWORK).sites["us"].is_attached).await;
    }

    async fn dial_with(&self, key: &PemPair) -> SitesClient<Channel> {
        let (ca, key) =
            (self.state().member.unwrap().ca.0, Chain::new(&key.certificate, &key.key).unwrap());
        let dialler = Dialler::to_registrar(self.first.endpoint.clone(), NETWORK.into(), ca, key);
        SitesClient::new(dialler.connect().await.unwrap())
    }
}

#[tokio::test]
async fn a_site_gets_its_own_part_and_fills_in_its_own_keys_under_one_epoch() {
    let mut world = World::joined().await;
    let (plan, view) = (world.site.plan().unwrap(), world.view.as_ref().unwrap());
    let access = plan.access.as_ref().unwrap();
    assert!(access.passwords.is_empty() && access.keys.is_empty());
    assert_eq!(Vec::from_iter(view.network.as_ref().unwrap().broker_names()), ["east"]);

    world.keys = vec![TokenKey { id: "ours".into(), ..TokenKey::default() }];
    world.turn().await;
    let next = world.site.plan().unwrap();
    assert!(next.is_after(&plan) && next.access.as_ref().unwrap().keys == world.keys);
    world.turn().await;
    assert_eq!((world.site.plan().as_ref(), next.epoch), (Some(&next), plan.epoch));
}

#[tokio::test]
async fn a_certificate_that_is_due_or_has_run_out_is_renewed_with_a_new_key() {
    let mut world = World::joined().await;
    let (authority, invitation) =
        (world.first.inventory.authority().unwrap().unwrap(), world.invitation.clone());
    let identity = world.site.credentials("east").identity().clone();
    for (age_days, is_renewed) in [(90, false), (100, true), (400, true)] {
        world.stop_agent().await;
        let old = authority
            .issue(&pki::names_of(&identity, []), SystemTime::now() - DAY * age_days)
            .unwrap();
        let mut state = world.state();
        state.certificates.insert("east".into(), old.clone());
        world.site.inventory.0.extend(state.files());
        world.invitation.clone_from(&invitation);
        world
            .until(|world| {
                world.view.as_ref().unwrap().plan.is_some() && world.agent.new_keys.is_empty()
            })
            .await;
        let files = &world.site.inventory.0[&Location::Broker("east".into())];
        assert_eq!(files[KEY_FILE] != old.key, is_renewed, "after {age_days} days");
        assert!(pki::expiry(&files[CERTIFICATE_FILE]).unwrap() > SystemTime::now() + DAY * 270);
    }
}

#[tokio::test]
async fn a_site_is_believed_only_about_its_own_brokers_and_cannot_raise_the_epoch() {
    let mut world = World::joined().await;
    world.stop_agent().await;
    let plan = world.first.plan().unwrap();
    let report = |broker: &str| {
        let plan = Some(Plan { epoch: 1 << 40, ..plan.clone() });
        let hello = Some(Hello { broker: broker.into(), plan, ..Hello::default() });
        Report { hello, epoch: 1 << 40, forgotten: vec![1], ..Report::default() }
    };
    let (names, key) = (["a", "east", "till"], NewKey::generate().unwrap());
    let finding = |name: &str| Finding {
        broker: name.into(),
        problem: "\u{1b}[2J".into(),
        ..Finding::default()
    };
    let lies = SiteReport {
        hello: Some(SiteHello { protocol: CONTROL_PROTOCOL, ..SiteHello::default() }),
        replicas: names.map(report).into(),
        requests: names.map(|name| (name.into(), key.public().into())).into(),
        addresses: names.map(|name| (name.into(), "127.0.0.1:1".into())).into(),
        findings: names.map(finding).into(),
        ..SiteReport::default()
    };
    let mut client = world.dial_with(&world.state().member.unwrap().key).await;
    let mut assignments =
        client.attach(stream::iter([lies]).chain(stream::pending())).await.unwrap().into_inner();
    let assignment = assignments.message().await.unwrap().unwrap();
    assert_eq!(Vec::from_iter(assignment.certificates.keys()), ["east"]);

    world.turn().await;
    let observed = world.first.server.observe(NETWORK);
    assert_eq!(Vec::from_iter(observed.replicas.keys()), ["east"]);
    assert!(observed.brokers["east"].forgotten.is_empty() && observed.addresses.is_empty());
    let findings =
        Vec::from_iter(observed.sites["us"].findings.iter().map(|it| (&*it.broker, &*it.problem)));
    assert_eq!(findings, [("east", "\\u{1b}[2J")]);
    assert_eq!(world.first.plan().unwrap().epoch, plan.epoch);
}

#[tokio::test]
async fn a_sites_certificates_and_a_strangers_key_get_nothing_from_the_operator() {
    let world = World::joined().await;
    let mut client = world.first.dial_as_operator(world.site.credentials("east")).await.unwrap();
    let hello = Hello {
        protocol: CONTROL_PROTOCOL,
        network: NETWORK.into(),
        broker: "east".into(),
        ..Hello::default()
    };
    let attached =
        client.attach(stream::iter([Report { hello: Some(hello), ..Report::default() }])).await;
    let invited = client.invite(InviteRequest { network: NETWORK.into(), request: None }).await;
    assert_eq!(
        [attached.unwrap_err().code(), invited.unwrap_err().code()],
        [Code::PermissionDenied; 2]
    );
    assert!(
        world.site.dial_as_operator(world.first.credentials("a")).await.is_err(),
        "an agent passes for the planner"
    );

    let mut stranger = world.dial_with(&pki::self_signed().unwrap()).await;
    let first = SiteReport { hello: Some(SiteHello::default()), ..SiteReport::default() };
    let attached = stranger.attach(stream::iter([first])).await;
    let overview = stranger.oversee(OverseeRequest::default()).await;
    assert_eq!(
        [attached.unwrap_err().code(), overview.unwrap_err().code()],
        [Code::Unauthenticated; 2]
    );
}

#[tokio::test]
async fn a_site_with_a_later_plan_than_the_networks_does_not_use_its_invitation_up() {
    let mut world = World::invited().await;
    world.site.platform.saved.send_replace(Some(Plan { epoch: 99, ..world.first.plan().unwrap() }));
    let is_refused =
        |view: &View| matches!(&view.joining, Some(Link::Refused(why)) if why.contains("epoch 99"));
    world.until(|world| is_refused(world.view.as_ref().unwrap())).await;
    assert!(world.first.server.observe(NETWORK).sites["us"].invited_until.is_some());
}

#[tokio::test]
async fn an_invitation_for_another_network_or_site_is_named() {
    let mut world = World::joined().await;
    let good = world.invitation.clone().unwrap();
    let network = Invitation { network: "shop/other".into(), ..good.clone() };
    for (other, words) in [
        (network, "for another network"),
        (Invitation { site: "eu".into(), ..good }, "for site eu"),
    ] {
        let step = world.agent.update(&world.site.inventory, Some(&other), None, SystemTime::now());
        assert!(step.is_err_and(|why| why.contains(words)));
    }
}

#[test]
fn format_1_is_read_and_a_newer_or_a_damaged_one_refused() {
    let read = |text: &str| State::read(Some(&[("site.json".into(), text.into())].into()));
    let digest = "AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQE=";
    let sample = format!(
        r#"{{"format":1,"network":"shop/demo","site":"us","applicant":null,"dismissal":null,"spec":{{}},"cas":"C",
        "member":{{"invitation":"{digest}","ca":"{digest}","gateways":["h:1"],"key":{{"certificate":"A","key":"B"}}}},
        "certificates":{{"east":{{"certificate":"D","key":"E"}}}}}}"#
    );
    let state = read(&sample).unwrap().unwrap();
    assert_eq!((state.member.unwrap().ca.0, &*state.certificates["east"].key), ([1; 32], "E"));
    assert!(read(r#"{"format":2}"#).unwrap_err().contains("later release"));
    assert!(read(&sample[..90]).unwrap_err().contains("damaged"));
}
