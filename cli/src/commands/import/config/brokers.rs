//! What a `<broker>` says of itself and of its peers.

use super::{
    uri::{self, Address, Peer},
    xml::{Element, File, Place},
};

const KINDS: [&str; 3] = ["broker", "brokerService", "xBeanBrokerService"];

pub struct Broker<'a> {
    pub place: Place<'a>,
    /// Its `brokerName`, which is `localhost` by default.
    pub name: String,
    pub listens_at: Vec<Address>,
    /// The multicast groups in which it announces itself.
    pub groups: Vec<String>,
    pub connectors: Vec<Connector<'a>>,
    /// The limit of its store, as a quantity.
    pub storage: Option<String>,
    pub is_replicated: bool,
}

pub struct Connector<'a> {
    pub place: Place<'a>,
    pub is_duplex: bool,
    pub peers: Vec<Peer>,
}

/// The brokers of a file, of which there is at least one. Spring's `<beans>` may nest.
pub fn find<'a>(file: &'a File<'a>) -> Result<Vec<Element<'a>>, String> {
    let root = file.root().open();
    let parents = [root].into_iter().chain(root.all(&["beans"]));
    let candidates = [root].into_iter().chain(parents.flat_map(Element::children));
    let found =
        Vec::from_iter(candidates.filter(|it| KINDS.contains(&&*it.kind())).map(Element::open));
    if found.is_empty() {
        return Err(format!("{} has no <broker> of ActiveMQ Classic", file.path.display()));
    }
    Ok(found)
}

impl<'a> Broker<'a> {
    pub fn read(element: Element<'a>) -> Self {
        let name = element.get("brokerName");
        let (mut listens_at, mut groups) = (Vec::new(), Vec::new());
        for connector in element.all(&["transportConnectors", "transportConnector"]) {
            connector.get("name");
            if let Some(uri) = connector.get("uri") {
                connector.place().note(
                    "transportConnector is not carried over: port 7400 has OpenWire, AMQP, STOMP and MQTT",
                );
                listens_at.extend(Address::parse(&uri.text));
            }
            for peer in connector.get("discoveryUri").iter().flat_map(|it| uri::peers(&it.text)) {
                if let Some(Peer::Group(group)) = peer {
                    groups.push(group);
                }
            }
        }
        let connectors = ["networkConnector", "discoveryNetworkConnector"]
            .into_iter()
            .flat_map(|kind| element.all(&["networkConnectors", kind]));
        let usage = element.all(&["systemUsage", "systemUsage", "storeUsage", "storeUsage"]);
        let mut stores =
            element.all(&["persistenceAdapter"]).into_iter().flat_map(Element::children);
        Self {
            place: name.as_ref().map_or(element.place(), |it| it.place),
            name: name.map_or("localhost".into(), |it| it.text),
            listens_at,
            groups,
            connectors: connectors.filter_map(Connector::read).collect(),
            storage: usage.first().and_then(|it| it.get("limit")?.size()),
            is_replicated: stores.any(|store| store.kind() == "replicatedLevelDB"),
        }
    }

    pub fn has_default_name(&self) -> bool {
        self.name == "localhost"
    }

    /// What its file or its folder is called, if that says more than "activemq".
    pub fn file_name(&self) -> Option<&str> {
        let path = self.place.file.path;
        let folders = path.ancestors().skip(1).filter_map(|folder| folder.file_name());
        let mut names = path.file_stem().into_iter().chain(folders).filter_map(|it| it.to_str());
        names.find(|name| !["activemq", "conf"].contains(name))
    }
}

impl<'a> Connector<'a> {
    fn read(element: Element<'a>) -> Option<Self> {
        element.get("name");
        let (is_duplex, uri) = (element.flag("duplex") == Some(true), element.get("uri")?);
        let peers = uri::peers(&uri.text);
        if peers.iter().any(Option::is_none) {
            uri.leave("not all of it is a static, failover, masterslave or multicast list of hosts and ports");
        }
        if uri.text.contains('?') && !uri.text.starts_with("multicast:") {
            uri.place.note("the options in uri are not carried over");
        }
        Some(Self {
            place: element.place(),
            is_duplex,
            peers: peers.into_iter().flatten().collect(),
        })
    }
}
