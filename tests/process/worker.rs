//! The worker that anybody would write with a generated stub: it takes a delivery, works, settles
//! it and takes the next. Each test runs at a broker and through a sidecar.

use std::{collections::VecDeque, time::Duration};

use serde_json::{Value, json};
use spanmq_api::{
    Error, Reason,
    v1::{
        AckRequest, Action, ConsumeRequest, ConsumeResponse, Delivery, ExtendRequest, Message,
        NackRequest, Options, PublishRequest, ReceiveRequest, Settle, Subscribe,
        broker_client::BrokerClient, header_value,
    },
};
use tokio::time::sleep;
use tonic::transport::Channel;

use crate::harness::{Network, Shape, Sidecar, eventually, in_time, numbers, raw};

const Q: &str = "queue:q";

/// A network whose queues are at `b`, and the way to its broker `c`.
struct Setting {
    network: Network,
    channel: Channel,
    _sidecar: Option<Sidecar>,
}

async fn both_ways(shape: impl Fn() -> Shape, test: impl AsyncFn(&Setting)) {
    let run = async |has_sidecar: bool| {
        let network = shape().start().await;
        let (channel, _sidecar) = match has_sidecar {
            false => (raw::channel(&network, "c").await, None),
            true => {
                let sidecar = Sidecar::of(&network, "c").await;
                (sidecar.channel().await, Some(sidecar))
            }
        };
        test(&Setting { network, channel, _sidecar }).await;
    };
    tokio::join!(run(false), run(true));
}

fn with_rule(mut rule: Value) -> impl Fn() -> Shape {
    rule["match"] = Q.into();
    move || Shape::chain().rules(json!([rule]))
}

fn body(delivery: &Delivery) -> String {
    String::from_utf8_lossy(&delivery.body).into()
}

fn dead_reason(letter: &Delivery) -> Option<header_value::Value> {
    letter.headers["spanmq-dead-reason"].value.clone()
}

impl Setting {
    fn stub(&self) -> BrokerClient<Channel> {
        BrokerClient::new(self.channel.clone())
    }

    async fn publish(&self, key: &str, bodies: impl IntoIterator<Item = impl Into<Vec<u8>>>) {
        for body in bodies {
            let options = Some(Options { key: key.into(), ..Default::default() });
            let message = Some(Message { options, ..raw::message(Q, body) });
            self.stub().publish(PublishRequest { message }).await.unwrap();
        }
    }

    async fn worker(&self, subscribe: Subscribe) -> Worker {
        let call = raw::subscribe(&self.channel, Subscribe { destination: Q.into(), ..subscribe });
        Worker { call: call.await.unwrap(), buffer: VecDeque::new() }
    }

    async fn receive(&self, request: ReceiveRequest) -> Vec<Delivery> {
        let response = in_time("a delivery", async { self.stub().receive(request).await });
        response.await.unwrap().into_inner().deliveries
    }
}

fn from(destination: &str) -> ReceiveRequest {
    ReceiveRequest { destination: destination.into(), max_messages: 99, ..Default::default() }
}

struct Worker {
    call: raw::Call<ConsumeRequest, ConsumeResponse>,
    buffer: VecDeque<Delivery>,
}

impl Worker {
    async fn next(&mut self) -> Delivery {
        while self.buffer.is_empty() {
            self.buffer.extend(self.call.next().await.deliveries);
        }
        self.buffer.pop_front().unwrap()
    }

    /// Returns once the home has taken it.
    async fn settle(&mut self, action: Action, delivery: &Delivery) {
        let (action, tokens) = (action.into(), vec![delivery.token.clone()]);
        let settle = Some(Settle { id: 1, action, tokens, ..Default::default() });
        self.call.send(ConsumeRequest { settle, ..Default::default() });
        loop {
            let response = self.call.next().await;
            self.buffer.extend(response.deliveries);
            if let Some(settled) = response.settled {
                return assert_eq!(settled.stale, 0, "{} was taken back", body(delivery));
            }
        }
    }

    async fn succeed(&mut self) -> String {
        let delivery = self.next().await;
        self.settle(Action::Ack, &delivery).await;
        body(&delivery)
    }
}

#[tokio::test]
async fn a_key_succeeds_in_order_though_one_fails_and_the_home_restarts_in_its_backoff() {
    both_ways(with_rule(json!({"redelivery": {"delay": "6s"}})), async |it| {
        it.publish("k", numbers(0..5)).await;
        let mut worker = it.worker(Subscribe::default()).await;
        let mut done = vec![worker.succeed().await];
        let failing = worker.next().await;
        worker.settle(Action::Nack, &failing).await;
        it.network.crash("b").await;
        while done.len() < 5 {
            done.push(worker.succeed().await);
        }
        assert_eq!(done, numbers(0..5));
    })
    .await;
}

#[tokio::test]
async fn a_message_that_crashes_every_worker_is_the_only_dead_letter() {
    both_ways(with_rule(json!({"maxDeliveries": 2})), async |it| {
        it.publish("", ["poison".into()].into_iter().chain(numbers(0..40))).await;
        let (mut done, mut crashes) = (Vec::new(), 0);
        let mut worker = it.worker(Subscribe::default()).await;
        while done.len() < 40 || crashes < 3 {
            let delivery = worker.next().await;
            if body(&delivery) == "poison" {
                crashes += 1;
                drop(worker);
                worker = it.worker(Subscribe::default()).await;
            } else {
                assert_eq!(delivery.delivery_count, 1, "{} was charged", body(&delivery));
                worker.settle(Action::Ack, &delivery).await;
                done.push(body(&delivery));
            }
        }
        let letters = it.receive(from("queue:dlq.q")).await;
        assert_eq!(letters.iter().map(body).collect::<Vec<_>>(), ["poison"]);
        done.sort_by_key(|number| number.parse::<u32>().unwrap());
        assert_eq!((done, it.network.size(Q).await), (numbers(0..40), (0, 0)));
    })
    .await;
}

#[tokio::test]
async fn jobs_that_together_outlast_the_timeout_run_once_each() {
    both_ways(with_rule(json!({"ackTimeout": "4s"})), async |it| {
        it.publish("", numbers(0..20)).await;
        let mut worker = it.worker(Subscribe::default()).await;
        for number in numbers(0..20) {
            let job = worker.next().await;
            assert_eq!((body(&job), job.redelivered), (number, false));
            // The work.
            sleep(Duration::from_millis(300)).await;
            worker.settle(Action::Ack, &job).await;
        }
        assert_eq!(it.network.size(Q).await, (0, 0));
    })
    .await;
}

#[tokio::test]
async fn the_same_exclusive_consumer_is_active_after_a_restart_a_move_and_a_failover() {
    let shape = |home: &str| {
        let shape = Shape::linked("a-b b-c d-b").replicas("d", 3);
        shape.with("defaultHome", home.into())
    };
    both_ways(
        || shape("b"),
        async |it| {
            let exclusive =
                Subscribe { destination: Q.into(), exclusive: true, ..Default::default() };
            let mut active = it.worker(exclusive.clone()).await;
            // Its broker comes first in every list.
            let _standby = raw::subscribe(&raw::channel(&it.network, "a").await, exclusive).await;
            let mut check = async |round: &str| {
                it.network.fill("a", Q, 0..1).await;
                assert_eq!(active.succeed().await, "0", "{round}");
            };
            it.network.crash("b").await;
            check("restart").await;
            it.network.reshape(shape("d")).await;
            check("move").await;
            it.network.kill_replica("d", it.network.leader("d").await);
            check("failover").await;
        },
    )
    .await;
}

#[tokio::test]
async fn a_key_goes_on_after_the_hold_time_of_a_caller_that_died() {
    both_ways(Shape::chain, async |it| {
        it.publish("k", numbers(0..2)).await;
        let short = Duration::from_millis(200).try_into().ok();
        let lost = it.receive(ReceiveRequest { hold: short, ..from(Q) }).await;
        let again = it.receive(from(Q)).await;
        let seen: Vec<_> = again.iter().map(|it| (body(it), it.delivery_count)).collect();
        assert_eq!(seen, [("0".to_owned(), 2)]);

        let extend = async |delivery: &Delivery, hold| {
            let request = ExtendRequest { tokens: vec![delivery.token.clone()], hold };
            it.stub().extend(request).await.map(drop).map_err(|it| Error::from(it).reason())
        };
        assert_eq!(extend(&lost[0], None).await, Err(Reason::StaleToken));
        assert_eq!(extend(&again[0], short).await, Ok(()));
        let third = it.receive(from(Q)).await.remove(0);
        it.stub().ack(AckRequest { tokens: vec![third.token], resent: false }).await.unwrap();
        assert_eq!((third.delivery_count, body(&it.receive(from(Q)).await[0])), (3, "1".into()));
    })
    .await;
}

#[tokio::test]
async fn a_rejected_message_is_a_dead_letter_at_once() {
    both_ways(Shape::chain, async |it| {
        it.publish("k", numbers(0..3)).await;
        let tokens = vec![it.receive(from(Q)).await.remove(0).token];
        it.stub().nack(NackRequest { tokens, reject: true, ..Default::default() }).await.unwrap();
        let mut worker = it.worker(Subscribe::default()).await;
        let second = worker.next().await;
        worker.settle(Action::Reject, &second).await;
        assert_eq!(worker.succeed().await, "2");

        eventually((2, 0), async || it.network.size("queue:dlq.q").await).await;
        let letters = it.receive(ReceiveRequest { key_window: 2, ..from("queue:dlq.q") }).await;
        let rejected = Some(header_value::Value::Text("rejected".into()));
        assert_eq!(
            letters.iter().map(dead_reason).collect::<Vec<_>>(),
            [rejected.clone(), rejected]
        );
    })
    .await;
}

#[tokio::test]
async fn a_body_too_large_for_a_default_stub_waits_for_one_that_can_read_it() {
    let shape = || Shape::chain().with("limits", json!({"maxBodyBytes": "8Mi"}));
    both_ways(shape, async |it| {
        it.publish("", [vec![7; 5 << 20], b"small".into(), b"small".into()]).await;
        let received = it.receive(ReceiveRequest { max_messages: 1, ..from(Q) }).await;
        let mut worker = it.worker(Subscribe::default()).await;
        assert_eq!([body(&received[0]), worker.succeed().await], ["small", "small"]);
        let found = it.network.spanmq("a", "doctor queue:q -o json").exit().await.stdout;
        assert!(found.contains("TOO_LARGE") && found.contains("max_response_bytes"), "{found}");

        let mut stub = it.stub().max_decoding_message_size(8 << 20);
        let large = stub.receive(ReceiveRequest { max_response_bytes: 8 << 20, ..from(Q) }).await;
        assert_eq!(large.unwrap().into_inner().deliveries[0].body.len(), 5 << 20);
    })
    .await;
}
