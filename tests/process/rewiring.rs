//! A silent link or broker is routed around, and the cheaper tree comes back.

use std::time::Duration;

use serde_json::{Value, json};
use spanmq_client::{Client, Consumer, Message};
use tokio::{sync::watch, time::sleep};

use crate::harness::{
    Cabled, Frozen, Shape, eventually, in_time, message, message_after_restart, spanmq, text,
};

const CHEAPEST: &str = "a-b Up, b-c Up, c-a Standby";

/// A new leader, or a broker that is long away, causes gap notices even where nothing is lost.
enum Gaps {
    None,
    Allowed,
}

/// Messages from `c` reach their home `a` by way of `b`, unless the dear link takes over.
fn triangle() -> Shape {
    let links = json!([
        {"from": "a", "to": "b"},
        {"from": "b", "to": "c"},
        {"from": "c", "to": "a", "cost": 10},
    ]);
    Shape::linked("a-b b-c").with("links", links).with("defaultHome", "a".into())
}

async fn links(server: &str) -> String {
    let exit = spanmq(server, "topology -o json").exit().await;
    // It exits with 1 while a broker does not answer, and prints what it could learn.
    let topology: Value = serde_json::from_str(&exit.stdout).unwrap_or_else(|_| panic!("{exit:?}"));
    let describe = |link: &Value| {
        let [from, to, state] = ["from", "to", "state"].map(|key| link[key].as_str().unwrap());
        format!("{from}-{to} {state}")
    };
    let mut links: Vec<_> = topology["bridges"].as_array().unwrap().iter().map(describe).collect();
    links.sort();
    links.join(", ")
}

/// Waits until messages that were published after this call have arrived everywhere.
async fn flows(arrived: &watch::Receiver<u32>) {
    let later = *arrived.borrow() + 50;
    in_time("traffic", arrived.clone().wait_for(|count| *count > later)).await.unwrap();
}

/// Publishes to a queue and a topic all through `faults`, whatever is confirmed, and checks that
/// each consumer gets each message once and in order.
async fn under_traffic(
    client: Client,
    gaps: Gaps,
    faults: impl AsyncFnOnce(&watch::Receiver<u32>),
) {
    const DESTINATIONS: [&str; 2] = ["queue:q", "topic:t"];
    let mut consumers: Vec<Consumer> = Vec::new();
    for destination in DESTINATIONS {
        consumers.push(client.subscribe(destination).await.unwrap());
    }
    let producer = client.producer().await.unwrap();
    let send = async |body: &str| {
        for destination in DESTINATIONS {
            producer.send(Message::new(destination, body)).await.unwrap();
        }
    };
    let ((counter, arrived), is_over) = (watch::channel(0), watch::Sender::new(false));
    let produce = async {
        for number in (0u32..).take_while(|_| !*is_over.borrow()) {
            send(&number.to_string()).await;
            sleep(Duration::from_millis(10)).await;
        }
        send("end").await;
        producer.flush().await.unwrap();
    };
    let consume = async {
        for number in 0u32.. {
            let mut bodies = Vec::new();
            for consumer in &mut consumers {
                let delivery = match gaps {
                    Gaps::None => message(consumer).await,
                    Gaps::Allowed => message_after_restart(consumer).await,
                };
                delivery.ack();
                bodies.push(text(delivery));
            }
            if bodies == ["end"; 2] {
                break;
            }
            assert_eq!(bodies, [number; 2].map(|it| it.to_string()));
            counter.send_replace(number);
        }
    };
    let disturb = async {
        flows(&arrived).await;
        faults(&arrived).await;
        flows(&arrived).await;
        is_over.send_replace(true);
    };
    tokio::join!(produce, consume, disturb);
}

async fn silence_a_link(network: Cabled, gaps: Gaps) {
    let server = network.servers("c");
    under_traffic(network.client("c").await, gaps, async |arrived| {
        eventually(CHEAPEST.into(), async || links(&server).await).await;
        network.silence_links_to("c");
        eventually("a-b Up, b-c Down, c-a Up".into(), async || links(&server).await).await;
        flows(arrived).await;
        network.mend();
        eventually(CHEAPEST.into(), async || links(&server).await).await;
    })
    .await;
}

#[tokio::test]
async fn a_silent_link_is_replaced_and_what_was_in_flight_is_resent() {
    silence_a_link(Cabled::start(triangle()).await, Gaps::None).await;
}

#[tokio::test]
async fn a_silent_link_is_replaced_with_no_operator() {
    let network = Cabled::start(triangle()).await;
    network.lose_operator();
    silence_a_link(network, Gaps::None).await;
}

#[tokio::test]
async fn a_silent_link_from_a_replicated_broker_is_replaced() {
    silence_a_link(
        Cabled::start(triangle().replicas("a", 3).replicas("b", 3)).await,
        Gaps::Allowed,
    )
    .await;
}

async fn stop_the_broker_in_transit(shape: Shape) {
    let network = shape.start().await;
    let server = network.address("c");
    under_traffic(network.client("c").await, Gaps::Allowed, async |arrived| {
        let frozen: Vec<_> = network.pids("b").into_iter().flatten().map(Frozen::new).collect();
        eventually("a-b Down, b-c Down, c-a Up".into(), async || links(&server).await).await;
        flows(arrived).await;
        drop(frozen);
        eventually(CHEAPEST.into(), async || links(&server).await).await;
    })
    .await;
}

#[tokio::test]
async fn a_stopped_broker_in_transit_is_gone_round() {
    stop_the_broker_in_transit(triangle()).await;
}

#[tokio::test]
async fn a_broker_whose_replicas_are_all_stopped_is_gone_round() {
    stop_the_broker_in_transit(triangle().replicas("b", 3)).await;
}
