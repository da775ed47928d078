//! A broker that is started on a folder that it must not use.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use crate::harness::{Exit, Shape, closed_port, spanmq};

/// Starts broker `a` by itself. It reaches no operator.
async fn run_broker(data: &Path) -> Exit {
    let (_socket, control) = closed_port();
    let arguments = format!(
        "broker --name a --network default/test --control {control} --listen 127.0.0.1:0 \
         --peer-listen 127.0.0.1:0 --data {}",
        data.join("a").display()
    );
    spanmq("", &arguments).exit().await
}

fn log_files(data: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let paths = fs::read_dir(data.join("a/log")).unwrap().map(|entry| entry.unwrap().path());
    paths.map(|path| (path.clone(), fs::read(path).unwrap())).collect()
}

#[tokio::test]
async fn a_folder_that_is_taken_damaged_or_newer_is_refused_and_left_alone() {
    let mut network = Shape::single().start().await;
    network.spanmq("a", "pub queue:q needle").exit().await.text();
    network.fill("a", "queue:q", 0..100).await;
    run_broker(&network.data()).await.assert_failed(1, "another broker is using this folder");
    assert_eq!(network.size("queue:q").await, (101, 0));

    let data = network.stop().await;
    let sound = log_files(&data);
    let refusal = async |file: &Path, bytes: Vec<u8>| {
        fs::write(file, bytes).unwrap();
        let before = log_files(&data);
        let exit = run_broker(&data).await;
        assert!(log_files(&data) == before, "it wrote to a log that it refused");
        fs::write(file, &sound[file]).unwrap();
        exit
    };

    let find = |bytes: &[u8]| bytes.windows(6).position(|window| window == b"needle");
    let (segment, at) = sound.iter().find_map(|(path, it)| Some((path, find(it)?))).unwrap();
    let mut flipped = sound[segment].clone();
    flipped[at] ^= 1;
    let (exit, place) =
        (refusal(segment, flipped).await, format!("{} at offset ", segment.display()));
    exit.assert_failed(1, &place);
    let offset = exit.stderr.split(&place).nth(1).unwrap().split(':').next().unwrap();
    assert!((at.saturating_sub(200)..at).contains(&offset.parse().unwrap()), "{at}: {exit:?}");

    // The header of format 3, with its checksum.
    let index = data.join("a/log/index");
    let newer = [&b"spanmq\r\n\x03\0\0\0\x81\x7b\x1c\x9e"[..], &sound[&index][16..]].concat();
    refusal(&index, newer).await.assert_failed(1, "index has format 3");
}
