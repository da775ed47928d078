//! `spanmq operator`: what the chart's pod runs.

use spanmq_operator::{Config, metrics::SharedMetrics};

use crate::{
    failure::Failure,
    metrics::{self, MetricsFlag},
    signals::StopSignals,
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    config: Config,
    #[command(flatten)]
    metrics: MetricsFlag,
}

pub async fn run(args: Args) -> Result<(), Failure> {
    let mut stop = StopSignals::listen()?;
    let shared = SharedMetrics::default();
    let (source, lease) = (shared.clone(), args.config.lease.clone());
    let read = move || Some(metrics::operator::collect(lease.clone(), source.lock().clone()));
    let _metrics = args.metrics.map(|it| args.config.widen(it)).serve(read).await?;
    Ok(spanmq_operator::run(args.config, shared, Box::pin(stop.requested())).await?)
}
