"""AMQP 1.0 with Proton, at brokers and through sidecars."""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
import time
import unittest
from uuid import uuid4

import stomp_clients
from amqp_clients import Client, Reader, RefusedError, Value, With
from brokers import EXAMPLES, PATIENCE, Address, Network, wait_for
from proton import (
    UNDESCRIBED,
    Array,
    Data,
    Delivery,
    Described,
    Link,
    Message,
    Terminus,
    int32,
    symbol,
    timestamp,
)
from proton.reactor import (
    AtMostOnce,
    Copy,
    DurableSubscription,
    Filter,
    Selector,
)
from proton.utils import ConnectionClosed, LinkDetached

network = Network()
NO_LOCAL = Filter({symbol("no-local"): Described(symbol("apache.org:no-local-filter:list"), [])})
NO_SOURCE = With(lambda link: setattr(link.source, "type", Terminus.UNSPECIFIED))
SOLE = {"desired_capabilities": [symbol("sole-connection-for-container")]}


def setUpModule() -> None:
    network.start()


def capable(*names: str) -> With:
    undescribed: Value = UNDESCRIBED
    symbols = Array(undescribed, Data.SYMBOL, *map(symbol, names))
    return With(lambda link: link.source.capabilities.put_object(symbols))


def run_java(program: str, *arguments: str) -> None:
    """One of tests/jms, on ActiveMQ's own client."""
    specs = "geronimo-jms_1.1_spec", "geronimo-j2ee-management-1.1-spec"
    jars = "activemq-client", *specs, "hawtbuf", "slf4j-api", "slf4j-nop"
    path = ":".join(f"{os.environ.get('JARS', '/usr/share/java')}/{it}.jar" for it in jars)
    source = EXAMPLES.parent / f"tests/jms/{program}.java"
    command = ["java", "-XX:TieredStopAtLevel=1", "-cp", path, str(source), *arguments]
    subprocess.run(command, check=True, timeout=PATIENCE)


class Case(unittest.TestCase):
    def address(self, broker: str) -> Address:
        return network.address(broker)

    def client(self, broker: str = "c", container: str = "", **options: object) -> Client:
        return Client(self, self.address(broker), container, **options)

    def setUp(self) -> None:
        self.queue = f"q{uuid4().hex}"
        self.topic = f"topic://{self.queue}"
        self.sender = self.client("a")

    def listed(self) -> str:
        return network.spanmq("queue", "ls")


class AtBrokers(Case):
    def test_more_messages_than_one_credit_come_in_order(self) -> None:
        sender, count = self.sender.create_sender(self.queue), 1_500
        sent: Value = [sender.link.send(Message(body=it, durable=True)) for it in range(count)]
        self.sender.await_outcome(sent[-1])
        self.assertEqual({it.remote_state for it in sent}, {Delivery.ACCEPTED})
        client = self.client(sasl_enabled=False)
        self.assertEqual(client.reader(self.queue, credit=100).bodies(count), list(range(count)))
        client.close()
        self.assertEqual(self.client().reader(self.queue).drain(), [])

    def test_credit_is_kept_to_and_a_drain_is_answered(self) -> None:
        self.sender.send(self.queue, *"12345")
        first, second = (self.client().reader(self.queue) for _ in range(2))
        self.assertEqual(first.drain(2), ["1", "2"])
        self.assertEqual(second.drain(), ["3", "4", "5"])
        self.assertEqual(first.drain(), [])
        self.sender.send(self.queue, "6")
        self.assertEqual(second.bodies(1), ["6"])

    def test_each_outcome(self) -> None:
        self.sender.send(self.queue, "x", properties={"own": 1}, ttl=3_600)
        reader = self.client().reader(self.queue)
        counts = [
            reader.take(Delivery.RELEASED).delivery_count,
            reader.take(Delivery.MODIFIED).delivery_count,
            reader.take(Delivery.MODIFIED, failed=True).delivery_count,
            reader.take(Delivery.REJECTED).delivery_count,
        ]
        self.assertEqual((counts, reader.drain()), ([0, 0, 0, 1], []))
        dead = self.sender.reader(f"dlq.{self.queue}").take()
        self.assertEqual((dead.properties["spanmq-dead-reason"], dead.ttl), ("rejected", 0))
        self.sender.send(self.queue, dead.body, properties=dead.properties)
        again = reader.take(Delivery.MODIFIED, undeliverable=True)
        self.assertEqual((again.properties, reader.drain()), ({"own": 1}, []))

    def test_what_is_unsettled_comes_again_marked(self) -> None:
        self.sender.send(self.queue, *"12")
        client = self.client()
        reader = client.reader(self.queue)
        reader.take(), reader.hold()
        client.close()
        again = self.client().reader(self.queue).take()
        self.assertEqual((again.body, again.delivery_count), ("2", 1))

    def test_a_large_message_takes_many_frames_each_way(self) -> None:
        body = bytes(range(256)) * 4_000
        self.sender.send(self.queue, body, inferred=True)
        reader = self.client(max_frame_size=1_000).reader(self.queue)
        self.assertEqual(reader.bodies(1), [body])
        with self.assertRaisesRegex(RefusedError, "message-size-exceeded BODY_TOO_LARGE"):
            self.sender.send(self.queue, body * 4)
        self.sender.send(self.queue, "after")
        self.assertEqual(reader.bodies(1), ["after"])

    def test_a_reply_comes_to_a_dynamic_node_which_goes_with_its_link(self) -> None:
        replies, server = self.sender.reader(None, dynamic=True), self.client()
        node = replies.link.remote_source.address
        self.sender.send(self.queue, "ask", reply_to=node, id=(id := uuid4()))
        request = server.reader(self.queue).take()
        server.send(request.reply_to, "answer", "unread", correlation_id=request.id)
        self.assertEqual(replies.take().correlation_id, id)
        self.assertIn(name := node.removeprefix("temp-queue://"), self.listed())
        replies.close()
        wait_for("its deletion", lambda: name not in self.listed())

    def test_a_durable_subscription_is_kept_by_a_detach_and_deleted_by_a_close(self) -> None:
        def attach(*options: Value, address: str | None = self.topic) -> Reader:
            return self.client(container=self.queue).reader(address, *options, name="s")

        attach(DurableSubscription(), Selector("n > 1")).detach()
        for n in 1, 2:
            self.sender.send(self.topic, n, properties={"n": n})
        found = attach(NO_SOURCE, address=None)
        self.assertEqual((found.link.remote_source.address, found.bodies(1)), (self.topic, [2]))
        self.sender.send(self.topic, "not durable", properties={"n": 3}, durable=False)
        self.assertEqual(found.bodies(1), ["not durable"])
        found.close()
        with self.assertRaisesRegex(LinkDetached, "amqp:not-found"):
            attach(NO_SOURCE, address=None).hold()

    def test_a_transaction_sends_and_accepts_as_one(self) -> None:
        self.sender.send(self.queue, "in")
        client, out = self.client(), self.sender.reader(f"{self.queue}.out")
        reader = client.reader(self.queue)
        for fails, settles_first, count in (True, True, 0), (True, False, 1), (False, False, 1):
            transaction, (message, delivery) = client.begin(settles_first), reader.hold()
            self.assertEqual(message.delivery_count, count)
            transaction.accept(delivery)
            result = Message(address=f"{self.queue}.out", body="out", durable=True)
            client.await_outcome(transaction.send(client.relay.link, result))
            self.assertEqual(out.drain(), [])
            outcome = client.discharge(transaction, fails)
            self.assertEqual(outcome, "aborted" if fails else "committed")
        self.assertTrue(delivery.settled)
        client.close()
        self.assertEqual((out.drain(), self.sender.reader(self.queue).drain()), (["out"], []))

    def test_a_key_waits_for_its_failed_message(self) -> None:
        self.sender.send(self.queue, *"12", group_id="k")
        reader = self.client().reader(self.queue, credit=10)
        reader.take(Delivery.MODIFIED, failed=True)
        self.assertEqual(reader.bodies(2), ["1", "2"])

    def test_a_transaction_collects_several_of_a_key(self) -> None:
        self.sender.send(self.queue, *"1234", group_id="k")
        client = self.client()
        reader, got = client.reader(self.queue, credit=10), []
        for _ in range(2):
            held = reader.hold()
            transaction = client.begin()
            transaction.accept(held[1])
            transaction.accept((second := reader.hold())[1])
            self.assertEqual(client.discharge(transaction), "committed")
            got += [(it.body, it.delivery_count) for it, _ in (held, second)]
        self.assertEqual(got, [(it, 0) for it in "1234"])
        client.close()
        self.assertEqual(self.sender.reader(self.queue).drain(), [])

    def test_clients_trace_and_doctor_name_the_client(self) -> None:
        sender, client = (self.client("c", f"{it}-{self.queue}") for it in ("from", "to"))
        sender.send(self.queue, "held", id=f"id-{self.queue}")
        reader = client.reader(self.queue)
        reader.hold()

        def shows(pattern: str, *command: str) -> None:
            wait_for(pattern, lambda: re.search(pattern, network.spanmq(*command), re.DOTALL))

        shows(f"producer +c +AMQP +from-{self.queue} ", "clients")
        shows(f"consumer +c +AMQP +to-{self.queue} ", "clients")
        shows(f'by AMQP client "to-{self.queue}"', "doctor", f"queue:{self.queue}")
        shows('by AMQP client "from-.*AMQP client "to-', "trace", f"id-{self.queue}")


class ThroughSidecars(AtBrokers):
    def address(self, broker: str) -> Address:
        return network.sidecar(broker)


class Features(Case):
    def test_a_selector_and_a_browser(self) -> None:
        for total in 99, 101, 102:
            self.sender.send(self.queue, total, properties={"total": total}, subject="order")
        client, selector = self.client(), Selector("total > 100 AND JMSType = 'order'")
        browser = client.reader(self.queue, Copy(), name="browser")
        self.assertEqual((browser.drain(2), browser.drain()), ([99, 101], [102]))
        self.assertEqual(client.reader(self.queue, selector).drain(), [101, 102])

    def test_a_link_that_settles_together_gets_several_of_a_key(self) -> None:
        self.sender.send(self.queue, *"12", group_id="k")
        reader = self.client().reader(self.queue, capable("settles-together"))
        self.assertEqual([reader.hold()[0].body for _ in range(2)], ["1", "2"])

    def test_no_local_leaves_out_the_connections_own(self) -> None:
        client = self.client()
        reader = client.reader(self.queue, capable("topic"), NO_LOCAL)
        client.send(self.topic, "own", "own")
        self.sender.send(self.topic, "other's")
        self.assertEqual(reader.bodies(1), ["other's"])

    def test_a_live_message_that_is_given_back_comes_again_in_order(self) -> None:
        reader = self.client().reader(self.topic)
        self.sender.send(self.topic, *"123")
        for _, delivery in reversed([reader.hold(), reader.hold()]):
            delivery.local.failed = True
            delivery.update(Delivery.MODIFIED)
            delivery.settle()
        reader.wait(lambda: reader.link.transport.pending() == 0)
        again = [(it.body, it.delivery_count) for it in (reader.take() for _ in range(3))]
        self.assertEqual(again, [("1", 1), ("2", 1), ("3", 0)])

    def test_a_shared_subscription_gives_each_message_to_one(self) -> None:
        for durability in [DurableSubscription()], []:
            options = capable("shared", "global"), *durability
            readers = [
                self.client(at).reader(self.topic, *options, name=f"{self.queue}|{at}")
                for at in "cd"
            ]
            for is_durable in True, False:
                self.sender.send(self.topic, *range(10), durable=is_durable)
            got: list[int] = []

            def has_all(readers: list[Reader] = readers, got: list[int] = got) -> bool:
                got.extend(body for it in readers for body in it.drain(3))
                return len(got) >= 20

            wait_for("all of them", has_all)
            has_all()
            self.assertEqual(sorted(got), sorted([*range(10)] * 2))
            for reader in readers:
                reader.detach()
        wait_for("only the durable one", lambda: self.listed().count(f"topic:{self.queue}") == 1)

    def test_a_later_link_takes_a_durable_subscription_over(self) -> None:
        first, second = (self.client(at, self.queue) for at in "cd")
        earlier = first.reader(self.topic, DurableSubscription(), name="s")
        self.sender.send(self.topic, "x")
        earlier.hold()
        later = second.reader(self.topic, DurableSubscription(), name="s")
        with self.assertRaisesRegex(ConnectionClosed, "amqp:link:stolen"):
            first.wait(lambda: False)
        self.assertEqual(later.bodies(1), ["x"])

    def test_a_container_that_asks_to_be_alone_is(self) -> None:
        first = self.client("c", self.queue, **SOLE)
        with self.assertRaisesRegex(ConnectionClosed, "amqp:invalid-field.*in use"):
            self.client("d", self.queue, **SOLE)
        first.close()
        self.client("d", self.queue, **SOLE)

    def test_delays_priorities_and_expiry(self) -> None:
        due = timestamp(int(time.time() * 1_000) + 500)
        self.sender.send(self.queue, "never", annotations={symbol("x-opt-delivery-delay"): 10**9})
        self.sender.send(self.queue, "late", annotations={symbol("x-opt-delivery-time"): due})
        self.sender.send(self.queue, "expired", expiry_time=1)
        self.assertEqual(self.sender.reader(f"dlq.{self.queue}").take().expiry_time, 0)
        self.sender.send(self.queue, "urgent", priority=200)
        reader = self.client().reader(self.queue)
        self.assertEqual((reader.take().priority, reader.bodies(1)), (200, ["late"]))
        self.assertGreaterEqual(time.time() * 1_000, due)
        self.assertEqual(reader.drain(), [])

    def test_the_settle_modes(self) -> None:
        self.sender.create_sender(self.queue, options=AtMostOnce()).send(Message(body="1"))
        self.sender.send(self.queue, "2")
        client = self.client()
        self.assertTrue(client.reader(self.queue, AtMostOnce()).hold()[1].settled)
        second = With(lambda link: setattr(link, "rcv_settle_mode", Link.RCV_SECOND))
        reader = client.reader(self.queue, second, name="second")
        message, delivery = reader.hold()
        delivery.update(Delivery.ACCEPTED)
        client.await_outcome(delivery)
        client.close()
        self.assertEqual((message.body, self.sender.reader(self.queue).drain()), ("2", []))

    def test_a_refused_send_fails_its_commit(self) -> None:
        transaction = self.sender.begin()
        for address in self.queue, "no.*":
            transaction.send(self.sender.relay.link, Message(address=address, durable=True))
        outcome = self.sender.discharge(transaction)
        self.assertRegex(outcome, "^amqp:transaction:rollback INVALID_NAME")
        self.assertEqual(self.sender.reader(self.queue).drain(), [])

    def test_an_address_of_another_broker_makes_no_queue(self) -> None:
        for address in "/queues/orders", "/topic/prices", "topic:prices":
            with self.assertRaisesRegex(RefusedError, "INVALID_NAME.*or topic://NAME"):
                self.sender.send(address, "lost")

    def test_the_copies_for_a_composite_must_fit_the_memory_budget(self) -> None:
        composite = ",".join(f"{self.queue}.{it}" for it in range(64))
        with self.assertRaisesRegex(RefusedError, "BODY_TOO_LARGE: 64 copies"):
            self.sender.send(composite, bytes(2 << 20))

    def test_a_message_for_a_queue_is_persistent_without_asking(self) -> None:
        self.sender.send(self.queue, "first", "second", durable=False)
        other = stomp_clients.Client.at(self, network.address("c")).connect()
        other.subscribe(self.queue, "client", {"activemq.prefetchSize": 1})
        self.assertEqual(other.receive().headers["persistent"], "true")
        self.assertFalse(self.client().reader(self.queue).take().durable)

    def test_a_refusal_ends_only_its_link(self) -> None:
        unknown = Filter({symbol("f"): Described(symbol("example:filter"), "x")})
        for option, error in [
            (Selector("a ="), "amqp:invalid-field.*INVALID_SELECTOR"),
            (unknown, "amqp:not-implemented.*filter"),
            (NO_LOCAL, "amqp:not-implemented.*no-local"),
        ]:
            with self.assertRaisesRegex(LinkDetached, error):
                self.sender.reader(self.queue, option, name=error).hold()
        with self.assertRaisesRegex(LinkDetached, "RESERVED_HEADER"):
            hasty = self.sender.create_sender(self.queue, options=AtMostOnce())
            hasty.send(Message(properties={"spanmq-x": 1}))
            self.sender.wait(lambda: False)
        self.sender.send(self.queue, "still open")

    def test_a_message_crosses_to_grpc_and_back(self) -> None:
        to, fields = f"queue:{self.queue}", {"reply_to": "topic://my replies", "correlation_id": 7}
        self.sender.send(self.queue, "é", properties={"n": 1}, group_id="k", **fields)
        got = json.loads(network.spanmq("sub", to, "--count", "1", "-o", "json"))
        common = {"body": "é", "headers": {"n": 1}, "key": "k", "replyTo": "topic:my%20replies"}
        self.assertEqual(got, {**got, **common, "correlationId": "ID:AMQP_ULONG:7"})
        flags = "--header", "colour=red", "--correlation-id", "ID:AMQP_ULONG:7", "--key", "k"
        network.spanmq("pub", to, "é", "--text", "--reply-to", "topic:my%20replies", *flags)
        back = self.sender.reader(self.queue).take()
        self.assertEqual((back.body, back.properties, back.group_id), ("é", {"colour": "red"}, "k"))
        self.assertEqual({name: getattr(back, name) for name in fields}, fields)

    def test_a_map_and_a_list_cross_to_openwire_and_back(self) -> None:
        values = ["é", 1, int32(2), 2.5, True, None]
        bodies = [{f"at {at}": it for at, it in enumerate(values)}, [*values, "😀"]]
        self.sender.send(self.queue, *bodies, reply_to=f"{self.queue}.back")
        run_java("Mirror", str(self.address("c")), self.queue)
        self.assertEqual(repr(self.sender.reader(f"{self.queue}.back").bodies(2)), repr(bodies))

    def test_the_example(self) -> None:
        command = [sys.executable, str(EXAMPLES / "amqp_orders.py"), str(self.address("a"))]
        printed = subprocess.check_output(command, text=True, timeout=PATIENCE)
        self.assertEqual(printed, "invoiced a teapot\n")
