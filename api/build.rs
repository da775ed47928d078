//! Compiles the `.proto` files with protox, so that no `protoc` is needed.

use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;

const PUBLIC: [&str; 2] = ["spanmq/v1/broker.proto", "spanmq/v1/admin.proto"];
const INTERNAL: [&str; 5] = [
    "spanmq/internal/v1/control.proto",
    "spanmq/internal/v1/site.proto",
    "spanmq/internal/v1/bridge.proto",
    "spanmq/internal/v1/record.proto",
    "spanmq/internal/v1/replica.proto",
];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out.join("spanmq.v1.bin"), protox::compile(PUBLIC, ["proto"])?.encode_to_vec())?;

    let all = protox::compile(PUBLIC.iter().chain(&INTERNAL), ["proto"])?;
    let has_grpc = env::var_os("CARGO_FEATURE_GRPC").is_some();
    tonic_prost_build::configure()
        .build_client(has_grpc)
        .build_server(has_grpc)
        .bytes(".")
        .btree_map(".")
        .boxed("Options.metadata")
        .boxed("Subscribe.session")
        .boxed("SessionTerms.will")
        .boxed("Settle.session")
        .boxed("Subscribed.session")
        .boxed("QueueCreated.session")
        .boxed("Transaction.client")
        .boxed("ToHome.request.declare")
        .boxed("ToHome.request.edit")
        .boxed("ToHome.request.forward")
        .boxed("ToHome.request.lookup")
        .boxed("ToHome.request.restore")
        .boxed("ToHome.request.locate")
        .boxed("ToHome.request.read")
        .boxed("ToHome.request.rewind")
        .boxed("Envelope.body.answer")
        .boxed("Envelope.body.transfer")
        .boxed("Envelope.body.home_news")
        .boxed("Marked.roster")
        .boxed("Record.change.ownership")
        .boxed("Record.change.restated")
        .boxed("Record.change.session")
        .boxed("Record.change.archive_page")
        .boxed("Record.change.archive_run")
        .compile_fds(all)?;
    Ok(())
}
