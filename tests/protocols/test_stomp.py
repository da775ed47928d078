"""stomp.py on different brokers, and through a sidecar."""

from __future__ import annotations

import json
import re
import socket
import struct
import subprocess
import sys
import time
import unittest
from itertools import product
from uuid import uuid4

import grpc
from brokers import EXAMPLES, PATIENCE, Address, Network, wait_for
from spanmq.v1.broker_pb2 import HeaderValue, Message, PublishRequest
from spanmq.v1.broker_pb2_grpc import BrokerStub
from stomp_clients import VERSIONS, Bare, Client, RefusedError

network = Network(destinations=[{"match": "topic:last.>", "keepLast": True}])


def setUpModule() -> None:
    network.start()


def depth(queue: str) -> int | None:
    """How many messages a queue has, held or not. `None` if it is not there."""
    listed = json.loads(network.spanmq("queue", "ls", queue, "-o", "json"))["queues"]
    return int(listed[0]["depth"]) + int(listed[0]["inflight"]) if listed else None


def publish(address: Address, destination: str, headers: dict[str, str]) -> None:
    values = {name: HeaderValue(text=text) for name, text in headers.items()}
    message = Message(destination=destination, body=b"body", headers=values)
    with grpc.insecure_channel(str(address)) as channel:
        BrokerStub(channel).Publish(PublishRequest(message=message), timeout=PATIENCE)


class Case(unittest.TestCase):
    def address(self, broker: str) -> Address:
        return network.address(broker)

    def setUp(self) -> None:
        self.name = f"t{uuid4().hex[:12]}"
        self.queue, self.topic = f"/queue/{self.name}", f"/topic/{self.name}"
        self.sender = self.client("a")

    def client(self, broker: str = "c", version: str = "1.2", **headers: str) -> Client:
        return Client.at(self, self.address(broker), version).connect(**headers)

    def assert_left(self, *texts: str) -> None:
        """The queue has these and no others."""
        self.sender.send(self.queue, "end")
        reader = self.client()
        reader.subscribe(self.queue)
        self.assertEqual(reader.texts(len(texts) + 1), [*texts, "end"])


class AtBrokers(Case):
    def test_each_version_sends_takes_and_acknowledges(self) -> None:
        for version in VERSIONS:
            client = self.client("c", version)
            self.assertEqual(client.greeting["version"], version)
            client.subscribe(self.queue, "client")
            client.send(self.queue, version)
            got = client.receive()
            self.assertEqual((got.body.decode(), got.headers["persistent"]), (version, "true"))
            client.settle(got)
            client.disconnect()
        self.assert_left()

    def test_bodies_and_headers_arrive_as_they_were_sent(self) -> None:
        reader = self.client()
        reader.subscribe(self.queue)
        headers = {
            "note": " grün:\\c\r\nack:1\n\n ",
            "content-type": "application/json",
            "correlation-id": "17",
            "reply-to": "/topic/my replies",
            "type": "order",
            "priority": "7",
            "expires": str(int(time.time() * 1000) + 600_000),
            "timestamp": "1700000000000",
            "JMSXGroupID": "eu",
            "persistent": "false",
        }
        binary = bytes(range(256)) * 2_000
        self.sender.send(self.queue, "naïve 😀" * 50_000, "", headers=headers)
        self.sender.send(self.queue, binary, headers={"content-length": len(binary)})
        text, empty, last = (reader.receive() for _ in range(3))
        self.assertEqual({name: text.headers[name] for name in headers}, headers)
        self.assertNotIn("content-length", text.headers)
        self.assertTrue((text.body.decode(), empty.body) == ("naïve 😀" * 50_000, b""))
        self.assertTrue(last.body == binary)

    def test_auto_acknowledges_what_has_been_written(self) -> None:
        self.sender.send(self.queue, "1", "2")
        reader = self.client()
        reader.subscribe(self.queue)
        self.assertEqual(reader.texts(2), ["1", "2"])
        wait_for("the acknowledgements", lambda: depth(f"queue:{self.name}") == 0)

    def test_client_acknowledges_the_earlier_ones_too_and_client_individual_does_not(self) -> None:
        self.sender.send(self.queue, *"12345")
        for mode, texts in ("client", "12345"), ("client-individual", "345"):
            reader = self.client()
            reader.subscribe(self.queue, mode)
            got = [reader.receive() for _ in texts]
            self.assertEqual("".join(it.body.decode() for it in got), texts)
            self.assertEqual("redelivered" in got[0].headers, mode != "client")
            reader.settle(got[1])
            reader.disconnect()
        self.assert_left("3", "5")

    def test_a_prefetch_leaves_the_rest_for_others(self) -> None:
        self.sender.send(self.queue, *"123")
        slow, other = self.client(), self.client()
        slow.subscribe(self.queue, "client", {"activemq.prefetchSize": 1})
        first = slow.receive()
        other.subscribe(self.queue)
        self.assertEqual(other.texts(2), ["2", "3"])
        other.disconnect()
        self.sender.send(self.queue, "4")
        slow.settle(first)
        self.assertEqual(slow.texts(1), ["4"])

    def test_more_messages_come_than_the_prefetch_in_each_mode_and_kind(self) -> None:
        texts, readers = [str(it) for it in range(12)], []
        for mode, kind in product(("auto", "client"), ("queue", "topic", "durable")):
            name = f"{self.name}.{mode}.{kind}"
            to = f"/{'queue' if kind == 'queue' else 'topic'}/{name}"
            durable = {"activemq.subscriptionName": "s"} if kind == "durable" else {}
            readers.append((mode, reader := self.client(client_id=name)))
            reader.subscribe(to, mode, {"activemq.prefetchSize": 2, **durable})
            for text in texts:
                self.sender.connection.send(to, text)
        for (mode, reader), text in product(readers, texts):
            got = reader.receive()
            self.assertEqual(got.body.decode(), text)
            if mode == "client":
                reader.connection.ack(got.headers["ack"])

    def test_a_nack_makes_a_dead_letter_unless_it_requeues(self) -> None:
        self.sender.send(self.queue, "bad")
        reader = self.client()
        reader.subscribe(self.queue, "client-individual")
        reader.subscribe(f"/queue/dlq.{self.name}")
        reader.settle(reader.receive(), "NACK", requeue="true")
        again = reader.receive()
        self.assertEqual(again.headers["destination"], self.queue)
        reader.settle(again, "NACK")
        dead = reader.receive().headers
        self.assertEqual(
            (dead["original-destination"], dead["spanmq-dead-reason"]), (self.queue, "rejected")
        )

    def test_a_transaction_takes_effect_whole_or_not_at_all(self) -> None:
        self.sender.send(self.queue, *"123")
        worker, reader = self.client(), self.client()
        worker.subscribe(self.queue, "client-individual", {"activemq.prefetchSize": 1})
        reader.subscribe(self.topic)
        worker.call("BEGIN", {"transaction": "t"})
        got = []
        # More than its prefetch.
        for _ in range(3):
            got.append(worker.receive())
            worker.settle(got[-1], transaction="t")
        worker.send(self.topic, "undone", headers={"transaction": "t"})
        worker.call("ABORT", {"transaction": "t"})

        worker.call("BEGIN", {"transaction": "t"})
        worker.settle(got[0], transaction="t")
        worker.settle(got[1], "NACK", transaction="t")
        worker.send(self.topic, "done", headers={"transaction": "t"})
        self.sender.send(self.topic, "before")
        worker.call("COMMIT", {"transaction": "t"})
        self.assertEqual(reader.texts(2), ["before", "done"])

        worker.call("BEGIN", {"transaction": "left open"})
        worker.settle(got[2], transaction="left open")
        worker.send(self.queue, "never", headers={"transaction": "left open"})
        worker.disconnect()
        self.assert_left("3")
        wait_for("the dead letter", lambda: depth(f"queue:dlq.{self.name}") == 1)

    def test_a_receipt_for_an_ack_says_that_it_counted(self) -> None:
        self.sender.send(self.queue, "1")
        reader = self.client()
        reader.subscribe(self.queue, "client", {"activemq.exclusive": "true"})
        got = reader.receive()
        network.spanmq("queue", "pause", f"queue:{self.name}")
        network.spanmq("queue", "release", f"queue:{self.name}")
        with self.assertRaisesRegex(RefusedError, "^STALE_TOKEN"):
            reader.settle(got)

    def test_a_reply_comes_to_a_temporary_destination_that_is_the_asker_s_own(self) -> None:
        replier = self.client()
        replier.subscribe(self.queue)
        for replies in "/temp-queue/replies", "/temp-topic/replies":
            replier.subscribe(replies)
            self.sender.subscribe(replies)
            self.sender.send(self.queue, "ask", headers={"reply-to": replies})
            remote = replier.receive().headers["reply-to"]
            replier.send(remote, "answer")
            got = self.sender.receive()
            self.assertEqual((got.body, got.headers["destination"]), (b"answer", replies))

    def test_a_temporary_queue_stores_and_goes_with_its_connection(self) -> None:
        reader = self.client()
        reader.subscribe(self.queue)
        self.sender.send(self.queue, "ask", headers={"reply-to": "/temp-queue/a"})
        remote = reader.receive().headers["reply-to"]
        reader.send(remote, "answer")
        queue = remote.replace("/remote-temp-queue/", "queue:/temp.")
        self.assertEqual(depth(queue), 1)
        self.sender.disconnect()
        wait_for("its end", lambda: depth(queue) is None)

    def test_a_durable_subscription_keeps_messages_until_it_is_deleted(self) -> None:
        durable, client_id = {"activemq.subscriptionName": "audit"}, f"host:{self.name}"
        first = self.client("c", client_id=client_id)
        first.subscribe(self.topic, "auto", durable)
        with self.assertRaisesRegex(RefusedError, f'"{client_id}" is in use'):
            self.client("a", client_id=client_id)
        first.disconnect()
        self.sender.send(self.topic, "kept")
        second = self.client("a", client_id=client_id)
        second.subscribe(self.topic, "auto", durable)
        self.assertEqual(second.texts(1), ["kept"])
        second.call("UNSUBSCRIBE", {"id": self.topic, **durable})
        self.assertIsNone(depth(f"topic:{self.name}"))

    def test_frames_take_effect_in_their_order_with_no_receipt(self) -> None:
        to = f"destination:{self.topic}\n".encode()
        frames = [b"SUBSCRIBE\nid:0\n" + to + b"\n", b"SEND\n" + to + b"\nfirst"]
        frames += [b"BEGIN\ntransaction:t\n\n", b"SEND\ntransaction:t\n" + to + b"\nsecond"]
        frames += [b"COMMIT\ntransaction:t\n\n", b"SEND\r\n" + to + b"\r\nthird", b""]
        bare = Bare(self, self.address("c"), Bare.CONNECT + b"\0\n".join(frames))
        bodies = [bare.frame().split(b"\n\n")[1] for _ in range(4)]
        self.assertEqual(bodies, [b"", b"first", b"second", b"third"])

    def test_clients_trace_and_doctor_name_the_client(self) -> None:
        sender, reader = (self.client("c", client_id=f"{it}-{self.name}") for it in ("from", "to"))
        reader.subscribe(self.queue, "client")
        sender.send(self.queue, "held")
        got = reader.receive()

        def shows(pattern: str, *command: str) -> None:
            wait_for(pattern, lambda: re.search(pattern, network.spanmq(*command), re.DOTALL))

        shows(f"producer +c +STOMP +from-{self.name} ", "clients")
        shows(f"consumer +c +STOMP +to-{self.name} ", "clients")
        shows(f'by STOMP client "to-{self.name}"', "doctor", f"queue:{self.name}")
        shows('by STOMP client "from-.*STOMP client "to-', "trace", got.headers["message-id"])


class ThroughSidecars(AtBrokers):
    def address(self, broker: str) -> Address:
        return network.sidecar(broker)

    def test_a_restart_of_the_home_is_hidden_and_a_message_is_persistent(self) -> None:
        reader = self.client()
        reader.subscribe(self.queue, "client", {"activemq.prefetchSize": 1})
        self.sender.send(self.queue, "held", "waiting")
        held = reader.receive()
        network.kill("b")
        self.sender.send(self.queue, "later")
        reader.connection.ack(held.headers["ack"])
        texts: list[bytes] = []
        while b"later" not in texts:
            texts.append((got := reader.receive()).body)
            reader.connection.ack(got.headers["ack"])
        self.assertEqual([it for it in texts if it != b"held"], [b"waiting", b"later"])


class Features(Case):
    def test_a_selector_reads_text_as_a_number(self) -> None:
        reader = self.client()
        reader.subscribe(self.queue, "auto", {"selector": "total > 100 AND region = 'eu'"})
        for total in 99, 101:
            self.sender.send(self.queue, str(total), headers={"total": total, "region": "eu"})
        self.assertEqual(reader.texts(1), ["101"])

    def test_a_browser_takes_nothing_and_ends(self) -> None:
        self.sender.send(self.queue, *"123")
        self.sender.subscribe(self.queue, "auto", {"browser": "true", "activemq.prefetchSize": 2})
        self.assertEqual(self.sender.texts(3), ["1", "2", "3"])
        self.assertEqual(self.sender.receive().headers["browser"], "end")
        self.assert_left(*"123")

    def test_priority_delay_and_expiry(self) -> None:
        self.sender.send(self.queue, "expired", headers={"expires": 1})
        self.sender.send(self.queue, "far off", headers={"AMQ_SCHEDULED_DELAY": 600_000})
        self.sender.send(self.queue, "usual")
        self.sender.send(self.queue, "urgent", headers={"priority": 9})
        wait_for("the expiry", lambda: depth(f"queue:dlq.{self.name}") == 1)
        self.assert_left("urgent", "usual")

    def test_an_exclusive_subscription_gets_all(self) -> None:
        first, second = self.client(), self.client("d")
        for reader in first, second:
            reader.subscribe(self.queue, "auto", {"activemq.exclusive": "true"})
        self.sender.send(self.queue, *"1234")
        self.assertEqual(first.texts(4), [*"1234"])

    def test_no_local_leaves_out_the_connection_s_own(self) -> None:
        reader = self.client()
        reader.subscribe(self.topic, "auto", {"activemq.noLocal": "true"})
        reader.send(self.topic, "own")
        self.sender.send(self.topic, "other")
        self.assertEqual(reader.texts(1), ["other"])

    def test_wildcards_composites_and_virtual_topics(self) -> None:
        reader, virtual = self.client(), f"/queue/Consumer.A.VirtualTopic.{self.name}"
        for destination in f"{self.topic}.>", self.queue, virtual:
            reader.subscribe(destination)
        self.sender.send(f"{self.topic}.a.b,{self.queue},/topic/VirtualTopic.{self.name}", "all")
        got = {reader.receive().headers["destination"] for _ in range(3)}
        self.assertEqual(got, {f"{self.topic}.a.b", self.queue, virtual})

    def test_heart_beats_go_both_ways_and_a_silent_client_loses_what_it_holds(self) -> None:
        beating = Client.at(self, self.address("c"), heartbeats=(0, 200))
        beating.connection.heart_beat_receive_scale = 1_000
        self.assertEqual(beating.connect().greeting["heart-beat"], "200,0")
        self.assertTrue(all(beating.heart_beats.acquire(timeout=PATIENCE) for _ in range(3)))

        self.sender.send(self.queue, "held")
        frames = "CONNECT\naccept-version:1.1\nheart-beat:100,0\n\n\0"
        frames += f"SUBSCRIBE\nid:0\nack:client\ndestination:{self.queue}\n\n\0"
        self.assertIn(
            b"silent for too long", Bare(self, self.address("c"), frames.encode()).rest()[-1]
        )
        self.sender.subscribe(self.queue)
        self.assertEqual(self.sender.texts(1), ["held"])

    def test_what_a_client_has_sent_counts_though_it_resets_its_connection(self) -> None:
        # These wait behind the commit, whose receipt is the first write to fail.
        frames = "BEGIN\ntransaction:t\n\n\0"
        frames += f"SEND\ntransaction:t\ndestination:{self.queue}\n\n\0"
        frames += "COMMIT\ntransaction:t\nreceipt:r\n\n\0"
        frames += f"SEND\ndestination:{self.queue}\n\n{'x' * 1_000}\0" * 30
        bare = Bare(self, self.address("c"), Bare.CONNECT)
        bare.frame()
        bare.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        bare.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        bare.socket.sendall(frames.encode())
        bare.socket.close()
        wait_for("every message", lambda: depth(f"queue:{self.name}") == 31)

    def test_a_client_that_vanishes_frees_its_messages_and_its_id(self) -> None:
        first = self.client(client_id=self.name)
        first.subscribe(self.queue, "client")
        self.sender.send(self.queue, "held")
        first.receive()
        first.vanish()
        self.assertTrue(first.closed.wait(PATIENCE))
        self.sender.subscribe(self.queue)
        self.assertEqual(self.sender.receive().headers["redelivered"], "true")
        self.client("d", client_id=self.name)

    def test_a_client_gets_its_id_back_when_it_connects_again_at_once(self) -> None:
        for broker in "acd" * 10:
            bare = Bare(
                self, self.address(broker), f"CONNECT\nclient-id:{self.name}\n\n\0".encode()
            )
            self.assertRegex(bare.frame(), b"^CONNECTED")
            bare.socket.close()

    def test_a_retroactive_subscription_starts_with_what_is_retained(self) -> None:
        self.sender.send("/topic/last.gold", "old", "latest")
        self.sender.subscribe("/topic/last.*", "auto", {"activemq.retroactive": "true"})
        self.assertEqual(self.sender.texts(1), ["latest"])

    def test_more_temporary_queues_than_are_kept(self) -> None:
        for number in range(300):
            self.sender.connection.send(f"/temp-queue/{number}", str(number))
        for number in 0, 299:
            self.sender.subscribe(f"/temp-queue/{number}")
            self.assertEqual(self.sender.texts(1), [str(number)])

    def test_the_example(self) -> None:
        command = [sys.executable, str(EXAMPLES / "stomp_orders.py"), str(self.address("c"))]
        printed = subprocess.check_output(command, text=True, timeout=PATIENCE)
        self.assertEqual((printed, depth("queue:orders.eu")), ("/queue/orders.eu order 17\n", 0))


class BadInput(Case):
    def test_a_header_cannot_break_out_of_a_frame_of_any_version(self) -> None:
        forged = "a\n\n\0ERROR\nmessage:forged\r\n"
        readers = []
        for version in VERSIONS:
            frames = f"CONNECT\naccept-version:{version}\n\n\0"
            frames += f"SUBSCRIBE\nid:0\nreceipt:r\ndestination:{self.topic}\n\n\0"
            readers.append(Bare(self, self.address("c"), frames.encode()))
            self.assertEqual([readers[-1].frame()[:7] for _ in range(2)], [b"CONNECT", b"RECEIPT"])
        # Only another protocol can send these.
        headers = {"note": forged, forged: "b", "content-length": "1", "subscription": "9"}
        publish(self.address("a"), f"topic:{self.name}", headers)
        for reader in readers:
            head, body = reader.frame().split(b"\n\n")
            names = [line.split(b":")[0] for line in head.splitlines()]
            self.assertEqual(body, b"body")
            self.assertEqual([names.count(it) for it in (b"message", b"note")], [0, 1])
            self.assertEqual(
                [names.count(it) for it in (b"content-length", b"subscription")], [1, 1]
            )

    def test_each_fault_gets_an_error_with_its_reason_and_ends_the_connection(self) -> None:
        send, subscribe = (
            f"SEND\ndestination:{self.queue}\n",
            f"SUBSCRIBE\nid:0\ndestination:{self.queue}\n",
        )
        faults = {
            "SHOUT\n\n\0": 'INVALID_REQUEST: "SHOUT" is no command',
            "SEND\n\n\0": "SEND needs the header destination",
            "SEND\ndestination:/exchange/a\n\n\0": "INVALID_NAME",
            "SEND\ndestination:/queue/a.*\n\n\0": "INVALID_NAME",
            f"SEND\ndestination:{'a,' * 64}a\n\n\0": "at most 64 can be joined",
            f"{send}no colon\n\n\0": "is not NAME:VALUE",
            f"{send}a:\\t\n\n\0": "escapes nothing",
            f"{send}content-length:-1\n\n\0": "content-length is no number",
            f"{send}content-length:1\n\nab\0": "no NUL follows",
            f"{send}content-length:{1 << 40}\n\n": "BODY_TOO_LARGE",
            f"{send}\n{'x' * (4 << 20)}": "BODY_TOO_LARGE",
            f"{send}a:{'x' * (1 << 17)}\n\n\0": "HEADERS_TOO_LARGE",
            send + "a:b\n" * 10_001: "at most 10000 headers",
            f"{send}persistent:yes\n\n\0": "must be true or false",
            f"{send}AMQ_SCHEDULED_CRON:0 * * * *\n\n\0": "UNSUPPORTED",
            f"{send}transaction:t\n\n\0": 'the transaction "t" is not open',
            f"{subscribe}ack:never\n\n\0": "must be auto, client or client-individual",
            f"{subscribe}selector:a >\n\n\0": "INVALID_SELECTOR",
            f"{subscribe}activemq.subscriptionName:a\n\n\0": "needs the header client-id",
            f"{subscribe}\n\0" * 2: "is open already",
            "UNSUBSCRIBE\nid:0\n\n\0": "NOT_FOUND",
            "ACK\nid:17\n\n\0": "INVALID_TOKEN",
            "CONNECT\n\n\0": "CONNECT has come twice",
        }
        first = {
            "CONNECT\naccept-version:2.0\n\n\0": "spanmq has 1.0, 1.1 and 1.2",
            f"{send}\n\0": "the first frame must be CONNECT",
            f"CONNECT\nlogin:{'x' * 20_000}\n\n\0": "the first STOMP frame is refused",
        }
        cases = {**{Bare.CONNECT.decode() + k: v for k, v in faults.items()}, **first}
        clients = [(Bare(self, self.address("c"), k.encode()), v) for k, v in cases.items()]
        for client, words in clients:
            with self.subTest(words):
                head, _, body = client.rest()[-1].decode().partition("\n\n")
                self.assertRegex(head, "^ERROR\nmessage:[A-Z_]+")
                self.assertIn(words, body)
        self.assert_left()

    def test_an_error_follows_the_earlier_receipts_and_names_its_own(self) -> None:
        frames = f"SEND\nreceipt:1\ndestination:{self.queue}\n\ngood\0SEND\nreceipt:2\n\n\0"
        frames += f"SEND\nreceipt:3\ndestination:{self.queue}\n\nlate\0"
        _, receipt, error = Bare(self, self.address("c"), Bare.CONNECT + frames.encode()).rest()
        self.assertEqual(receipt, b"RECEIPT\nreceipt-id:1\n\n")
        self.assertIn(b"\nreceipt-id:2\n", error)
        self.assert_left("good")
