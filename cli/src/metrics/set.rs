//! The samples of one scrape.

use std::fmt;

use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, text},
    metrics::MetricType,
    registry::Registry,
};

pub type Labels = Vec<(&'static str, String)>;

#[derive(Debug)]
pub struct MetricSet {
    /// The labels of every sample.
    common: Labels,
    families: Vec<Family>,
}

#[derive(Debug)]
pub struct Family {
    name: &'static str,
    help: &'static str,
    kind: MetricType,
    samples: Vec<(Labels, f64)>,
}

pub trait Number {
    fn value(self) -> f64;
}

macro_rules! numbers {
    ($($kind:ty),*) => {$(
        impl Number for $kind {
            fn value(self) -> f64 {
                self as f64
            }
        }
    )*};
}

numbers!(f64, u64, usize);

impl Number for bool {
    fn value(self) -> f64 {
        self.into()
    }
}

impl MetricSet {
    pub fn new(component: &str, common: Labels) -> Self {
        let mut set = Self { common, families: Vec::new() };
        let labels =
            vec![("component", component.into()), ("version", env!("CARGO_PKG_VERSION").into())];
        set.gauge("build_info", "Always 1.").each([(labels, true)]);
        set
    }

    pub fn gauge(&mut self, name: &'static str, help: &'static str) -> &mut Family {
        self.families.push_mut(Family { name, help, kind: MetricType::Gauge, samples: Vec::new() })
    }

    /// The name of a counter's samples ends in `_total`.
    pub fn counter(&mut self, name: &'static str, help: &'static str) -> &mut Family {
        let family = self.gauge(name, help);
        family.kind = MetricType::Counter;
        family
    }

    /// Leaves out all that names a queue, unless the scrape is authorized, and says which it is.
    pub fn shown_to(mut self, is_authorized: bool) -> Self {
        let names_queue = |labels: &Labels| labels.iter().any(|(name, _)| *name == "queue");
        for family in &mut self.families {
            family.samples.retain(|(labels, _)| is_authorized || !names_queue(labels));
        }
        self.gauge("scrape_authorized", "1 if this scrape may see queues.").is(is_authorized);
        self
    }

    pub fn encode(self) -> Option<String> {
        let (mut registry, mut text) = (Registry::with_prefix("spanmq"), String::new());
        registry.register_collector(Box::new(self));
        text::encode(&mut text, &registry).ok().map(|()| text)
    }
}

impl Family {
    pub fn is(&mut self, number: impl Number) {
        self.each([(Labels::new(), number)]);
    }

    pub fn each(&mut self, samples: impl IntoIterator<Item = (Labels, impl Number)>) {
        self.samples.extend(samples.into_iter().map(|(labels, number)| (labels, number.value())));
    }
}

impl Collector for MetricSet {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for Family { name, help, kind, samples } in &self.families {
            let mut family = encoder.encode_descriptor(name, help, None, *kind)?;
            for (labels, value) in samples {
                let labels = [&self.common[..], labels].concat();
                let mut sample = family.encode_family(&labels)?;
                match kind {
                    MetricType::Counter => sample.encode_counter::<Labels, _, f64>(value, None)?,
                    _ => sample.encode_gauge(value)?,
                }
            }
        }
        Ok(())
    }
}
