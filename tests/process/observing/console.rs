//! Who may call the console. `tests/console` has its page, in a browser.

use crate::harness::{Shape, http};

#[tokio::test]
async fn only_its_own_page_with_the_key_can_drive_it() {
    let network = Shape::single().start().await;
    network.fill("a", "queue:q", 0..3).await;
    let mut console = network.spanmq("a", "console --port 0");
    let link = console.line().await;
    let (address, key) = link.strip_prefix("http://").unwrap().split_once("/#").unwrap();
    assert!(address.starts_with("127.0.0.1:"), "{link}");
    let (host, key) = (&*format!("host: {address}"), &*format!("authorization: Bearer {key}"));
    let purge = async |headers: &[&str]| {
        let head = [&["POST /api", "content-type: application/json"], headers].concat();
        http(address, &head, r#"{"call": "purge", "name": "queue:q"}"#).await
    };

    for (headers, status) in [
        (&[host][..], 401),
        (&[host, "authorization: Bearer guess"], 401),
        (&[key, "host: shop.example"], 403),
        (&[key, "host: localhost.shop.example:80"], 403),
        (&[key, host, "origin: http://shop.example"], 403),
        (&[key, host, "origin: http://127.0.0.1:1"], 403),
        (&[key, host, "origin: null"], 403),
    ] {
        assert_eq!(purge(headers).await.0, status, "{headers:?}");
    }
    assert_eq!(http(address, &["GET /api", host, key], "").await.0, 405);
    assert_eq!(network.size("queue:q").await, (3, 0));

    let (_, page) = http(address, &["GET /", host], "").await;
    assert!(page.contains("default-src 'none'") && page.contains("frame-ancestors 'none'"));
    let (status, answer) = purge(&[key, host, &format!("origin: http://{address}")]).await;
    assert!(status == 200 && answer.ends_with(r#"{"purged":3}"#), "{answer}");
    console.terminate();
    assert_eq!(console.exit().await.code, Some(0));
}
