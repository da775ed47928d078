//! Subscribes to a pattern, publishes three prices and prints them as they arrive.
//!
//! With `spanmq dev` running: `cargo run --example prices -- localhost:7400`

use spanmq_client::{Client, Error, Event, Message};

#[tokio::main]
async fn main() -> Result<(), Error> {
    let servers = std::env::args().nth(1).unwrap_or_else(|| "localhost:7400".into());
    let client = Client::builder(servers).name("prices example").connect().await?;
    let mut prices = client.subscribe("topic:prices.*").await?;

    let producer = client.producer().await?;
    let gold = Message::new("topic:prices.gold", "2412.50").header("currency", "EUR");
    println!("published {}", producer.publish(gold).await?);

    // `send` does not wait for the outcome; `close` waits for all, and reports any failure.
    for price in ["28.10", "28.15"] {
        producer.send(Message::new("topic:prices.silver", price)).await?;
    }
    producer.close().await?;

    for _ in 0..3 {
        match prices.receive().await? {
            Event::Message(price) => {
                println!("{} {}", price.destination(), String::from_utf8_lossy(price.body()));
            }
            other => println!("{other:?}"),
        }
    }
    prices.close().await
}
