//! `spanmq console`: a web page on loopback, and the calls that it makes.

mod api;
mod browse;
mod guard;
mod message;
mod page;

use std::{net::Ipv4Addr, sync::Arc};

use anyhow::Context;
use axum::middleware::from_fn_with_state;
use serde_json::json;
use spanmq_operator::http;
use tokio::net::TcpListener;

use self::guard::Guard;
use crate::{
    admin,
    connect::{Connection, DEFAULT_TIMEOUT},
    failure::Failure,
    output::note,
    signals::StopSignals,
};

#[derive(clap::Args)]
pub struct Args {
    /// The port on 127.0.0.1; 0 picks a free one
    #[arg(long, value_name = "N", default_value_t = 7480)]
    port: u16,
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(Args { port, connection }: Args) -> Result<(), Failure> {
    let client = connection.client("console", DEFAULT_TIMEOUT).await?;
    let listener = (TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await)
        .with_context(|| format!("cannot listen on port {port}, so choose another --port"))?;
    let guard = Arc::new(Guard::new()?);
    let url = format!("http://{}/#{}", listener.local_addr()?, guard.key());
    let router = api::router(client, connection.label())
        .route_layer(from_fn_with_state(guard, guard::ask_for_key))
        .merge(page::router())
        .layer(axum::middleware::from_fn(guard::keep_other_sites_out));
    let mut stop = StopSignals::listen()?;
    admin::print(connection.output, &json!({"url": url}), |out| out.line(url.as_bytes())).await?;
    note(format_args!("open that link to see {}; Ctrl-C ends the console", connection.label()));
    tokio::select! {
        never = http::serve(listener, router) => match never {},
        () = stop.requested() => Ok(()),
    }
}
