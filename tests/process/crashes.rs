//! A million messages, while the brokers on their way are killed in turn.

use spanmq_client::{Client, Event, Message, Subscription};

use crate::harness::{Network, PATIENCE, Shape, event};

const COUNT: u32 = 1_000_000;
/// The home, a transit broker, and the brokers that the client moves between.
const VICTIMS: [&str; 6] = ["c", "b", "a", "c", "b", "d"];

/// Kills in mid-stream, and lets the stream run on while the victim comes back.
async fn disturb(network: &Network, number: u32) {
    let stretch = COUNT / VICTIMS.len() as u32;
    let Some(victim) = VICTIMS.get((number / stretch) as usize) else { return };
    if number % stretch == stretch / 3 {
        network.kill(victim);
    } else if number % stretch == stretch - 1 {
        network.ready().await;
    }
}

#[tokio::test]
async fn a_million_messages_arrive_complete_once_and_in_order() {
    let network = Shape::hub_and_spoke().with("defaultHome", "c".into()).start().await;
    let servers = format!("{},{}", network.address("a"), network.address("d"));
    let connect = || Client::builder(&servers).timeout(2 * PATIENCE).connect();

    let producer = connect().await.unwrap().producer().await.unwrap();
    for number in 0..COUNT {
        producer.send(Message::new("queue:q", &number.to_le_bytes())).await.unwrap();
        disturb(&network, number).await;
    }
    producer.close().await.unwrap();
    assert_eq!(network.size("queue:q").await, (COUNT.into(), 0));

    let subscription = Subscription::new("queue:q").prefetch(4096);
    let mut consumer = connect().await.unwrap().subscribe(subscription).await.unwrap();
    let mut next = 0;
    while next < COUNT || network.size("queue:q").await != (0, 0) {
        let event = match consumer.buffered() {
            Some(event) => event,
            None if next < COUNT => event(&mut consumer).await,
            None => continue,
        };
        let Event::Message(delivery) = event else { panic!("a queue has no gaps: {event:?}") };
        delivery.ack();
        let number = u32::from_le_bytes(delivery.body().try_into().unwrap());
        if number == next {
            disturb(&network, next).await;
            next += 1;
        } else {
            assert!(number < next, "{number} came before {next}");
            assert!(delivery.is_redelivered(), "{number} came again, unmarked");
        }
    }
}
