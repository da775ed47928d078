//! What a link's source asks for, as subscriptions here.

use spanmq_api::{
    Error, Reason,
    checks::{check_label, invalid},
    v1::{Keeper, Subscribe},
};
use spanmq_front::jms::{
    JmsKind, lacks,
    subscribing::{Wanted, durable_name, subscriptions},
};

use crate::{
    addresses,
    codec::{Attach, Filter, SettleMode, Terminus},
    consumers::Terms,
};

/// A subscription that has a name.
pub struct Named {
    pub name: String,
    pub is_shared: bool,
    /// Otherwise it goes with its last consumer.
    pub is_durable: bool,
}

pub struct Source {
    pub address: String,
    pub kind: Option<JmsKind>,
    pub selector: String,
    pub terms: Terms,
    pub named: Option<Named>,
    /// Its client collects messages before it settles any.
    pub settles_together: bool,
}

/// The name of a link's subscription. What follows a `|` only tells a shared one's links apart.
pub fn subscription_name(
    container: Option<&str>,
    link: &str,
    is_shared: bool,
) -> Result<String, Error> {
    let name = if is_shared { link.split('|').next().unwrap_or_default() } else { link };
    match container {
        _ if name.is_empty() => {
            Err(invalid("a durable or shared subscription needs its link's name"))
        }
        Some(container) => durable_name(container, name),
        None => check_label("subscription's name", name).map(|()| name.into()),
    }
}

impl Source {
    pub fn read(container: &str, attach: &Attach, source: &Terminus) -> Result<Self, Error> {
        let address = source.address.ok_or_else(|| invalid("a link's source needs an address"))?;
        let kind = addresses::kind_by_capability(source.capabilities);
        let is_topic =
            matches!(addresses::checked(address, kind)?.kind, JmsKind::Topic | JmsKind::TempTopic);
        let is_browser = source.is_copying && !is_topic;
        let mut terms = Terms {
            is_browser,
            is_no_local: false,
            is_presettled: attach.settle_mode == SettleMode::Settled,
            default_outcome: source.default_outcome,
        };
        let mut selectors = Vec::new();
        for filter in source.filters() {
            match filter {
                Filter::Selector(text) => {
                    selectors.extend(Some(text).filter(|it| !it.trim().is_empty()))
                }
                Filter::NoLocal => terms.is_no_local = true,
                Filter::Unknown(key) => return Err(lacks(&format!("filter such as {key:.80?}"))),
            }
        }
        if selectors.len() > 1 {
            return Err(Error::new(Reason::InvalidSelector, "a link has one selector"));
        }
        let is_shared = is_topic && source.capabilities.has_symbol("shared");
        if terms.is_no_local && is_shared {
            return Err(lacks("no-local on a shared subscription"));
        }
        let is_global = is_shared && source.capabilities.has_symbol("global");
        let named = (is_shared || is_topic && source.is_durable).then(|| {
            let mut name =
                subscription_name((!is_global).then_some(container), attach.name, is_shared)?;
            // JMS lets these have the names of durable ones.
            name.extend((!source.is_durable).then_some("|volatile"));
            Ok::<_, Error>(Named { name, is_shared, is_durable: source.is_durable })
        });
        let settles_together = source.capabilities.has_symbol("settles-together");
        let (address, selector) = (address.into(), selectors.concat());
        Ok(Self { address, kind, selector, terms, named: named.transpose()?, settles_together })
    }

    pub fn legs(&self, is_jms: bool) -> Result<Vec<Subscribe>, Error> {
        let id = fastrand::u128(..);
        let wanted = Wanted {
            destination: &addresses::destination(&self.address, self.kind),
            selector: &self.selector,
            durable: self.named.as_ref().map(|it| &*it.name),
            consumer_id: format!("amqp:{id:032x}"),
            without_sender: None,
            is_browser: self.terms.is_browser,
            is_exclusive: false,
            is_retroactive: false,
            priority: 0,
        };
        let (mut legs, is_virtual) =
            subscriptions(&wanted).map(|it| (it.legs, it.shown_as.is_some()))?;
        if self.terms.is_no_local
            && (is_virtual || legs.iter().any(|it| it.destination.starts_with("queue:")))
        {
            return Err(lacks("no-local on a queue for AMQP"));
        }
        if let Some(named) = self.named.as_ref().filter(|it| it.is_shared) {
            for leg in &mut legs {
                if leg.durable.is_empty() {
                    leg.share.clone_from(&named.name);
                } else if !named.is_durable {
                    leg.keeper = Some(Keeper { id: id as u64, generation: 1, keep_ms: 0 });
                }
            }
        }
        // A JMS program may acknowledge many at once, and its client does not say so.
        let is_together = self.settles_together || is_jms || self.terms.is_presettled;
        legs.iter_mut().for_each(|leg| leg.settles_together = is_together);
        Ok(legs)
    }
}
