//! What `pub` takes for a message, and what it takes for a repeat.

use base64::{Engine, prelude::BASE64_STANDARD};
use tempfile::NamedTempFile;

use crate::harness::{Network, Shape};

async fn bodies(network: &Network) -> Vec<Vec<u8>> {
    let shown = network.spanmq("a", "queue browse queue:q -o json").exit().await.json_lines();
    let body = |message: &serde_json::Value| match message["body"].as_str() {
        Some(text) => text.into(),
        None => BASE64_STANDARD.decode(message["bodyBase64"].as_str().unwrap()).unwrap(),
    };
    shown.iter().map(body).collect()
}

#[tokio::test]
async fn input_can_be_piped_again_with_lines_added_or_removed() {
    let network = Shape::single().start().await;
    let keyed = "pub queue:q --idempotency-key run";
    for (input, duplicates) in [
        ("A\nB\nC\n", &[false, false, false][..]),
        ("A\nNEW\nB\nC\n", &[true, false, true, true]),
        ("\u{feff}C\r\nB\r\nB\r\n", &[true, true, false]),
    ] {
        let said = network.spanmq("a", &format!("{keyed} -o json")).given(input).await.json_lines();
        assert_eq!(said.iter().map(|it| it["duplicate"].clone()).collect::<Vec<_>>(), duplicates);
    }
    let again = network.spanmq("a", keyed).given("B\nB").await;
    assert!(again.stderr.contains("line 2 is a duplicate"), "{again:?}");
    assert_eq!(again.text().lines().count(), 2);
    network.spanmq("a", "pub queue:q --idempotency-key other").given("A\n").await.text();
    assert_eq!(bodies(&network).await.join(&b' '), b"A B C NEW B A");
}

#[tokio::test]
async fn a_file_or_all_of_stdin_is_one_message_byte_for_byte() {
    let network = Shape::single().start().await;
    let bytes = b"\xef\xbb\xbfone\r\n\xff\x00two\n";
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    let from_file = format!("pub queue:q --file {}", file.path().display());
    network.spanmq("a", &from_file).exit().await.text();
    network.spanmq("a", "pub queue:q -").given(bytes).await.text();
    network.spanmq("a", "pub queue:q -").given("").await.text();

    network.spanmq("a", "pub queue:q").given(bytes).await.assert_failed(2, "use --file");
    for (arguments, cause) in [
        (format!("{from_file} body"), "cannot be used with"),
        (format!("{from_file}.missing"), ".missing\": No such file"),
        ("pub queue:q x -H n:=12345678901234567890".into(), "cannot hold"),
        ("request queue:q".into(), "give a BODY"),
    ] {
        network.spanmq("a", &arguments).exit().await.assert_failed(2, cause);
    }
    assert_eq!(bodies(&network).await, [&bytes[..], bytes, b""]);
}
