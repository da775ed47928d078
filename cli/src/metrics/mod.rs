//! Metrics for Prometheus. Each part of spanmq gives its readings, and they get their names here.

pub mod broker;
pub mod memory;
pub mod operator;
mod set;
pub mod sidecar;

use std::{
    convert::Infallible,
    future::ready,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Context;
use axum::{
    Router,
    body::Bytes,
    http::{HeaderMap, StatusCode, header::CONTENT_TYPE},
    routing::get,
};
use futures::future::BoxFuture;
use spanmq_operator::http;
use tokio::{net::TcpListener, sync::Mutex};
use tokio_util::task::AbortOnDropHandle;

use self::set::MetricSet;

const FRESH_FOR: Duration = Duration::from_secs(1);
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Boxed, so that the server is compiled once for all commands.
type Callback<A, R> = Arc<dyn Fn(A) -> BoxFuture<'static, R> + Send + Sync>;

#[derive(clap::Args)]
pub struct MetricsFlag {
    /// Serve /metrics for Prometheus here, without TLS
    #[arg(long, env = "SPANMQ_METRICS_LISTEN", value_name = "IP:PORT")]
    metrics_listen: Option<SocketAddr>,
}

impl MetricsFlag {
    pub fn map(self, change: impl FnOnce(SocketAddr) -> SocketAddr) -> Self {
        Self { metrics_listen: self.metrics_listen.map(change) }
    }

    /// Serves until the result is dropped. `read` gives `None` while there is nothing to read yet.
    pub async fn serve(
        &self,
        read: impl Fn() -> Option<MetricSet> + Send + Sync + 'static,
    ) -> anyhow::Result<Option<AbortOnDropHandle<Infallible>>> {
        self.serve_guarded(
            Arc::new(|_| Box::pin(ready(false))),
            Arc::new(move |_| Box::pin(ready(read()))),
        )
        .await
    }

    /// As [`serve`](Self::serve). `read` is told what `authorize` has said of the scrape's headers.
    pub async fn serve_guarded(
        &self,
        authorize: Callback<HeaderMap, bool>,
        read: Callback<bool, Option<MetricSet>>,
    ) -> anyhow::Result<Option<AbortOnDropHandle<Infallible>>> {
        let Some(address) = self.metrics_listen else { return Ok(None) };
        let listener = TcpListener::bind(address).await.with_context(|| {
            format!("cannot listen on {address}, so choose another --metrics-listen")
        })?;
        tracing::info!(listen = %listener.local_addr()?, "serving metrics");
        let last = Arc::<[Mutex<Option<(Instant, Bytes)>>; 2]>::default();
        let scrape = move |headers: HeaderMap| async move {
            let is_authorized = authorize(headers).await;
            // The port is open to all, and a reading takes time from the messages.
            let mut last = last[usize::from(is_authorized)].lock().await;
            if last.as_ref().is_none_or(|(read_at, _)| read_at.elapsed() >= FRESH_FOR) {
                let text = read(is_authorized).await.and_then(MetricSet::encode);
                *last = text.map(|text| (Instant::now(), text.into()));
            }
            let text = last.as_ref().ok_or(StatusCode::SERVICE_UNAVAILABLE)?.1.clone();
            Ok::<_, StatusCode>(([(CONTENT_TYPE, OPEN_METRICS)], text))
        };
        let router = Router::new().route("/metrics", get(scrape));
        Ok(Some(AbortOnDropHandle::new(tokio::spawn(http::serve(listener, router)))))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use spanmq_broker::Readings;

    use super::*;

    fn offered() -> BTreeSet<String> {
        let (volume, leading) = (Some((1, 2)), Some(Default::default()));
        let mut sidecar = sidecar::collect("u".into(), Default::default());
        memory::add(&mut sidecar, &spanmq_api::budget::Budget::default().usage());
        let sets = [
            broker::collect(
                "n".into(),
                "b".into(),
                Readings { volume, leading, ..Readings::default() },
            )
            .shown_to(true),
            sidecar,
            operator::collect("o".into(), Default::default()),
        ];
        let text = sets.map(|set| set.encode().unwrap()).concat();
        let families = text.lines().filter_map(|line| line.strip_prefix("# TYPE "));
        families.map(|it| it.replace(" gauge", "").replace(" counter", "_total")).collect()
    }

    fn named_in(text: &str) -> BTreeSet<String> {
        let words = text.split(|c: char| !c.is_ascii_lowercase() && c != '_');
        words.filter(|word| word.starts_with("spanmq_")).map(String::from).collect()
    }

    #[test]
    fn the_manual_has_every_metric_and_the_chart_uses_no_other() {
        assert_eq!(named_in(include_str!("../../../docs/monitoring.md")), offered());
        for user in [
            include_str!("../../../charts/spanmq/files/alerts.yaml"),
            include_str!("../../../charts/spanmq/files/dashboard.json"),
            include_str!("../../../examples/keda.yaml"),
        ] {
            let used = named_in(user);
            assert!(!used.is_empty() && used.is_subset(&offered()), "{:?}", &used - &offered());
        }
    }
}
