"""MQTT with paho and mosquitto's clients, at brokers and through sidecars."""

from __future__ import annotations

import re
import subprocess
import sys
import unittest

from brokers import EXAMPLES, PATIENCE, Address, Network, wait_for
from mqtt_clients import (
    PING,
    PONG,
    PUBACK,
    PUBCOMP,
    PUBREC,
    PUBREL,
    Client,
    Raw,
    RefusedError,
    packet,
    properties,
    publish,
    step,
    text,
)
from paho.mqtt.packettypes import PacketTypes

network = Network(
    destinations=[
        {"match": "topic:*.away.>", "home": "d"},
        {"match": "topic:kept.>", "keepLast": True},
        {"match": "topic:full.>", "maxBytes": 100, "whenFull": "Refuse"},
    ]
)


def setUpModule() -> None:
    network.start()


class Case(unittest.TestCase):
    def address(self, broker: str) -> Address:
        return network.address(broker)

    def setUp(self) -> None:
        self.name = f"{type(self).__name__}-{self.id().rsplit('.')[-1][5:45]}"
        self.sender = self.client("a", "")

    def client(self, broker: str = "c", name: str | None = None, expiry: int = 0) -> Client:
        return Client(self, self.name if name is None else name).connect(
            self.address(broker), expiry
        )

    def durables(self) -> int:
        return network.spanmq("queue", "ls").count(f"topic:{self.name}")


class AtBrokers(Case):
    def test_a_message_comes_at_the_lower_of_the_two_qos(self) -> None:
        for version, granted in (5, 0), (4, 1), (5, 2), (4, 2):
            reader, topic = Client(self, version=version).connect(self.address("c")), self.name
            self.assertEqual(reader.subscribe(f"{topic}/{version}/{granted}", granted), granted)
            for qos in 0, 1, 2:
                bodies = [str(it) for it in range(150)]
                self.sender.publish(f"{topic}/{version}/{granted}", *bodies, qos=qos)
                got = [(it.payload.decode(), it.qos) for it in (reader.receive() for _ in bodies)]
                self.assertEqual(got, [(it, min(qos, granted)) for it in bodies])

    def test_retained_messages_need_no_rule_and_may_have_several_homes(self) -> None:
        values = {f"{self.name}{it}": it or "top" for it in ("", "/a b", "/away/1", "/v1.0/")}
        values |= {f"{self.name}/many/{it}": str(it) for it in range(20)}
        for topic, value in {**values, f"{self.name}/cleared": ""}.items():
            self.sender.publish(topic, "older", value, retain=True)
            self.sender.publish(topic, "not retained")
        reader = self.client()
        reader.subscribe(f"{self.name}/#", 1)
        self.sender.publish(f"{self.name}/a b", "new")
        got = {
            it.topic: (it.payload.decode(), it.retain) for it in (reader.receive() for _ in values)
        }
        self.assertEqual(got, {topic: (value, True) for topic, value in values.items()})
        last = reader.receive()
        self.assertEqual((last.payload, last.retain), (b"new", False))

    def test_a_session_comes_back_through_another_broker(self) -> None:
        first = self.client("c", expiry=3600)
        first.subscribe(f"{self.name}/#", 2, number=7)
        first.disconnect()
        self.sender.publish(f"{self.name}/1", "expired", MessageExpiryInterval=0)
        self.sender.publish(f"{self.name}/1", "one", qos=2, MessageExpiryInterval=500)
        second = self.client("a", expiry=3600)
        self.assertEqual((first.is_present, second.is_present), (False, True))
        got = second.receive()
        self.assertEqual((got.payload, got.properties.SubscriptionIdentifier), (b"one", [7]))
        self.assertIn(got.properties.MessageExpiryInterval, range(400, 501))
        for topic, qos in ("/away/1", 1), ("", 0):
            self.sender.publish(f"{self.name}{topic}", "two", qos=qos)
            self.assertEqual(second.texts(1), ["two"])
        self.assertNotIn(f"dlq.{self.name}", network.spanmq("queue", "ls"))

        third = Client(self, self.name).connect(self.address("c"), 3600, anew=True)
        self.assertFalse(third.is_present)
        wait_for("the old subscription to go", lambda: self.durables() == 0)

    def test_a_later_connection_takes_a_client_id_over(self) -> None:
        first = Raw(self, self.address("c"), self.name)
        first.subscribe(self.name, 1)
        self.sender.publish(self.name, "held")
        self.assertEqual(first.next(), publish(self.name, "held", 1, 1))
        # Its answer shows that the session has stored all that came before.
        first.subscribe(f"{self.name}/other", 0)
        second = Raw(self, network.address("a"), self.name)
        self.assertEqual(first.next()[2], 0x8E)
        self.assertEqual(second.next(), publish(self.name, "held", 1, 1, repeat=True))

    def test_a_will_follows_any_end_but_a_disconnect(self) -> None:
        self.sender.subscribe(f"{self.name}/#", 1)
        for end in "disconnect", "drop", "takeover":
            client = Client(self, self.name)
            client.paho.will_set(f"{self.name}/away/will", end, qos=1, retain=True)
            client.connect(self.address("c"))
            if end == "takeover":
                self.client("a")
            else:
                getattr(client, end)()
                wait_for(
                    "its end", lambda: self.name not in network.spanmq("queue", "ls", "queue:>")
                )
        self.assertEqual(self.sender.texts(2), ["drop", "takeover"])
        self.sender.subscribe(f"{self.name}/away/will")
        self.assertTrue(self.sender.receive().retain)

    def test_a_group_shares_its_messages_at_each_qos(self) -> None:
        members = [self.client(broker, "") for broker in "acc"]
        for member in members:
            self.assertEqual(member.subscribe(f"$share/g/{self.name}/+", 2), 1)
        for qos in 0, 1:
            bodies = [f"{qos} {it:02}" for it in range(30)]
            for body in bodies:
                self.sender.publish(f"{self.name}/1", body, qos=qos)
            wait_for("all", lambda: sum(it.messages.qsize() for it in members) >= 30)
            shares = [it.texts(it.messages.qsize()) for it in members]
            self.assertTrue(all(shares), shares)
            self.assertEqual(sorted(it for share in shares for it in share), bodies)
        for member in members:
            self.assertEqual(self.durables(), 1)
            member.unsubscribe(f"$share/g/{self.name}/+")
        self.assertEqual(self.durables(), 0)

    def test_a_request_keeps_its_properties_and_is_answered(self) -> None:
        responder = self.client()
        responder.subscribe(self.name, 1)
        self.sender.subscribe(f"{self.name}/replies")
        sent = {
            "ResponseTopic": f"{self.name}/replies",
            "CorrelationData": b"\xff\0",
            "UserProperty": [("z", "1"), ("a", "line\n"), ("z", "2")],
            "ContentType": "text/plain",
            "PayloadFormatIndicator": 1,
        }
        self.sender.publish(self.name, "ask", qos=1, retain=False, **sent)
        got = responder.receive().properties
        self.assertEqual({name: getattr(got, name) for name in sent}, sent)
        responder.publish(got.ResponseTopic, "answer", CorrelationData=got.CorrelationData)
        self.assertEqual(self.sender.receive().properties.CorrelationData, b"\xff\0")

    def test_mosquittos_clients_and_the_example(self) -> None:
        def command(program: str, broker: str, *flags: str) -> list[str]:
            host, port = self.address(broker)
            return [program, "-h", host, "-p", str(port), *flags]

        for version in "31", "311", "5":
            both = "-V", version, "-t", f"{self.name}/{version}", "-q", "2"
            pub = command("mosquitto_pub", "a", *both, "-r", "-m", "on")
            subprocess.run(pub, check=True, timeout=PATIENCE)
            sub = command("mosquitto_sub", "c", *both, "-C", "1", "-F", "%r %q %p")
            self.assertEqual(subprocess.check_output(sub, timeout=PATIENCE), b"1 2 on\n")
        example = [sys.executable, str(EXAMPLES / "mqtt_sensor.py"), str(self.address("a"))]
        printed = subprocess.check_output(example, timeout=PATIENCE)
        self.assertEqual(printed, b"sensors/kitchen/temperature 21.5\n")


class ThroughSidecars(AtBrokers):
    def address(self, broker: str) -> Address:
        return network.sidecar(broker)


class Features(Case):
    def test_a_delayed_will_waits_for_its_client_and_a_session_expires(self) -> None:
        self.sender.subscribe(self.name, 1)
        for body, delay in ("called off", 3600), ("gone", 1):
            client = Client(self, self.name)
            waits = properties(PacketTypes.WILLMESSAGE, WillDelayInterval=delay)
            client.paho.will_set(self.name, body, qos=1, properties=waits)
            client.connect(self.address("c"), expiry=3600).drop()
        self.assertEqual(self.sender.texts(1), ["gone"])
        back = self.client(expiry=3600)
        self.assertTrue(back.is_present)
        back.disconnect(SessionExpiryInterval=1)
        wait_for("its end", lambda: self.name not in network.spanmq("queue", "ls", "queue:>"))
        self.assertFalse(self.client().is_present)

    def test_a_subscription_goes_with_its_session_or_when_it_is_ended(self) -> None:
        for expiry, end in (0, Client.drop), (9, lambda it: it.unsubscribe(self.name)):
            client = self.client(expiry=expiry)
            client.subscribe(self.name, 1)
            self.assertEqual(self.durables(), 1)
            end(client)
            wait_for("it to go", lambda: self.durables() == 0)
        client.subscribe(self.name, 1)
        client.disconnect(SessionExpiryInterval=0)
        wait_for("it to go", lambda: self.durables() == 0)

    def test_the_options_of_a_subscription(self) -> None:
        client = self.client()
        client.publish(self.name, "old", retain=True)
        client.subscribe(self.name, 1, noLocal=True, retainAsPublished=True, retainHandling=2)
        client.publish(self.name, "own")
        self.sender.publish(self.name, "other", retain=True)
        got = client.receive()
        self.assertEqual((got.payload, got.retain), (b"other", True))

    def test_a_wildcard_leaves_out_topics_with_a_dollar(self) -> None:
        client = self.client()
        client.subscribe(f"+/{self.name}", 1)
        for first in "$a", "a":
            self.sender.publish(f"{first}/{self.name}", first)
        self.assertEqual(client.texts(1), ["a"])

    def test_a_rules_last_value_counts_as_retained_and_a_queue_can_be_reached(self) -> None:
        network.spanmq("pub", f"topic:kept.{self.name}", "last")
        self.sender.subscribe(f"kept/{self.name}")
        self.assertTrue(self.sender.receive().retain)
        self.sender.publish(f"$spanmq/queue:{self.name}", "work")
        self.assertIn("work", network.spanmq("queue", "browse", f"queue:{self.name}"))

    def test_a_client_gets_no_more_than_its_receive_maximum_and_loses_nothing(self) -> None:
        reader = Raw(self, self.address("c"), self.name, more=b"\x21\0\1")
        reader.subscribe(self.name, 1)
        bodies = [str(it) * 300_000 for it in range(10)]
        self.sender.publish(self.name, *bodies)
        for number, body in enumerate(bodies, 1):
            self.assertTrue(reader.next() == publish(self.name, body, 1, number), number)
            self.assertEqual(reader.ask(PING), PONG)
            reader.send(step(PUBACK, number))

    def test_a_refused_message_is_not_confirmed(self) -> None:
        Raw(self, self.address("c"), self.name).subscribe("full/1", 1)
        with self.assertRaisesRegex(RefusedError, "Quota exceeded: DESTINATION_FULL"):
            self.sender.publish("full/1", "x" * 200)
        with self.assertRaisesRegex(RefusedError, "Packet identifier not found: NOT_FOUND"):
            self.sender.publish("full/1", "x" * 200, qos=2)
        with self.assertRaisesRegex(RefusedError, "Topic name invalid: INVALID_NAME"):
            self.sender.publish("x" * 300, "")
        with self.assertRaisesRegex(RefusedError, "Topic filter invalid: INVALID_PATTERN"):
            self.sender.subscribe("$share/g")
        with self.assertRaisesRegex(RefusedError, "MQTT cannot read a queue"):
            self.sender.subscribe("$spanmq/queue:orders")
        old = Client(self, version=4).connect(self.address("a"))
        with self.assertRaises(RefusedError):
            old.publish("full/1", "x" * 200)
        wait_for("the cause", lambda: re.search("WARN.*topic:full.1", network.log()))

    def test_qos_0_keeps_its_order_with_and_without_retain(self) -> None:
        reader, texts = Client(self).connect(self.address("c")), [str(it) for it in range(9)]
        # A topic's first transient message is the slowest.
        for topic in (f"{self.name}/{it}" for it in range(8)):
            reader.subscribe(topic)
            packets = [publish(topic, it, 0, 0) for it in texts]
            packets[3::3] = [b"\x31" + it[1:] for it in packets[3::3]]
            Raw(self, self.address("a"), topic).send(*packets)
            self.assertEqual(reader.texts(len(texts)), texts)

    def test_bad_input_gets_a_reason_code(self) -> None:
        many = [text(str(it)) + b"\0" for it in range(1_001)]
        for sent, code in (
            (b"\x30\xff\xff\xff\x7f", 0x95),
            (b"\x30\xff\xff\xff\xff", 0x81),
            (publish("a/+", "", 0, 0), 0x82),
            (packet(0x30, text("a"), b"\3\x23\0\x0b"), 0x94),
            (packet(0x82, b"\0\1\0", *many), 0x97),
        ):
            self.assertEqual(
                Raw(self, self.address("c"), self.name).ask(sent), bytes([0xE0, 1, code])
            )
        wait_for(
            "a log line", lambda: "an MQTT packet is refused: it has 268435460" in network.log()
        )
        self.assertEqual(Raw(self, self.address("c"), self.name, keep_alive=1).next()[2], 0x8D)

    def test_clients_trace_and_doctor_name_the_client(self) -> None:
        reader = Raw(self, self.address("c"), f"to-{self.name}")
        reader.subscribe(self.name, 1)
        self.client("c", f"from-{self.name}").publish(self.name, "held")
        reader.next()

        def shows(pattern: str, *command: str) -> re.Match[str]:
            return wait_for(
                pattern, lambda: re.search(pattern, network.spanmq(*command), re.DOTALL)
            )

        shows(f"producer +c +MQTT +from-{self.name} ", "clients")
        shows(f"consumer +c +MQTT +to-{self.name} ", "clients")
        shows(f'by MQTT client "to-{self.name}"', "doctor", f"topic:{self.name}")
        durable = shows(rf"mqtt:to-{self.name}:\w+", "queue", "ls")[0]
        browse = "queue", "browse", f"topic:{self.name}", "--durable", durable, "--long"
        shows('by MQTT client "from-.*MQTT client "to-', "trace", shows(r"\w{16}-\d+", *browse)[0])


class ExactlyOnce(Case):
    def test_each_step_of_qos_2_may_be_the_last_on_its_connection(self) -> None:
        def both(broker: str) -> list[Raw]:
            return [Raw(self, self.address(broker), f"{it}-{self.name}") for it in ("from", "to")]

        writer, reader = both("a")
        reader.subscribe(self.name, 2)
        self.assertEqual(writer.ask(publish(self.name, "one", 2, 9)), step(PUBREC, 9))
        self.assertEqual(reader.next(), publish(self.name, "one", 2, 1))
        writer, reader = both("c")
        self.assertEqual(writer.ask(publish(self.name, "one", 2, 9, repeat=True)), step(PUBREC, 9))
        self.assertEqual(reader.next(), publish(self.name, "one", 2, 1, repeat=True))
        self.assertEqual(reader.ask(step(PUBREC, 1)), step(PUBREL, 1))
        writer, reader = both("a")
        self.assertEqual(reader.next(), step(PUBREL, 1))
        reader.send(step(PUBCOMP, 1))
        self.assertEqual(writer.ask(step(PUBREL, 9)), step(PUBCOMP, 9))
        # Once it has been released, an ID stands for a new message.
        self.assertEqual(writer.ask(publish(self.name, "one", 2, 9)), step(PUBREC, 9))
        self.assertEqual(reader.next(), publish(self.name, "one", 2, 2))
