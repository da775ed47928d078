"""AMQP 1.0 frame by frame: exact bytes, windows, and bad input."""

from __future__ import annotations

import re
import struct
import unittest
from uuid import uuid4

from amqp_clients import (
    ACCEPTED,
    ATTACH,
    BEGIN,
    DETACH,
    DISPOSITION,
    END,
    FLOW,
    HEADER,
    OPEN,
    SASL_HEADER,
    SOURCE,
    TARGET,
    TRANSFER,
    Client,
    Value,
    Wire,
    described,
    encoded,
    frame,
)
from brokers import Network, wait_for
from proton import Data, Described, symbol, ulong

network = Network(brokers=[{"name": "b"}], links=[])


def setUpModule() -> None:
    network.start()


def section(code: int, value: Value) -> bytes:
    return encoded(Described(ulong(code), value))


def performative(code: int, *fields: object, channel: int = 0) -> bytes:
    return frame(encoded(described(code, *fields)), channel)


def without_header(message: bytes) -> bytes:
    return message[Data().decode(message) :]


def nested(depth: int) -> object:
    return [nested(depth - 1)] if depth else None


class Case(unittest.TestCase):
    def setUp(self) -> None:
        self.queue = f"q{uuid4().hex}"

    def wire(self) -> Wire:
        return Wire(self, network.address("b"))

    def client(self) -> Client:
        return Client(self, network.address("b"))


class Frames(Case):
    def test_a_message_leaves_with_the_bytes_that_it_came_with(self) -> None:
        head = (
            section(0x72, {symbol("x-opt-mine"): [1, 2.5]})
            + encoded(described(0x73, uuid4(), b"user", "elsewhere", "s", "no name, *", ulong(1)))
            + section(0x74, {"z": ulong(2**64 - 1), "a": uuid4(), "m": {"not": "simple"}})
        )
        bodies = [
            section(0x75, b"one") + section(0x75, b"") + section(0x75, b"two"),
            b"\0\xa3\x11amqp:amqp-value:*\xb1\0\0\0\2hi",
            section(0x76, [1]) + section(0x76, ["2"]),
            section(0x77, {"a": nested(20)}),
            section(0x77, None),
            b"",
        ]
        wire = self.wire().open()
        wire.sender(self.queue)
        wire.receiver(self.queue)
        messages = [head + body + section(0x78, {symbol("sum"): b"1"}) for body in bodies]
        for message in messages:
            self.assertEqual(wire.send(section(0x71, {symbol("hop"): 1}) + message), "")
        wire.write(FLOW, 0, 1_000, 0, 1_000, 1, 0, 10)
        self.assertEqual([without_header(wire.read()[2]) for _ in messages], messages)

    def test_a_sessions_window_holds_frames_back_and_a_drain_waits_for_them(self) -> None:
        self.client().send(self.queue, bytes(2_000), inferred=True)
        wire = self.wire().open("wire", None, 512, window=0)
        wire.receiver(self.queue)
        wire.write(FLOW, 0, 0, 0, 1_000, 1, 0, 5, None, True)
        message, count, has_more = b"", 0, True
        while has_more:
            wire.write(FLOW, count, 1, 0, 1_000)
            code, fields, payload = wire.read()
            self.assertEqual(code, TRANSFER)
            message, count, has_more = message + payload, count + 1, fields[5]
            if has_more:
                wire.write(FLOW, count, 0, 0, 1_000, None, None, None, None, None, True)
                code, fields, _ = wire.read()
                self.assertEqual((code, fields[2], fields[4]), (FLOW, count, None))
        self.assertTrue(message.endswith(bytes(2_000)) and count == 5, count)
        self.assertEqual(wire.until(FLOW)[4:7], [1, 5, 0])

    def test_credit_that_is_taken_back_leaves_the_messages_to_others(self) -> None:
        client, wire = self.client(), self.wire().open(window=0)
        client.send(self.queue, *"123")
        wire.receiver(self.queue)
        wire.write(FLOW, 0, 0, 0, 1_000, 1, 0, 5)
        other = client.reader(self.queue)
        held = f"queue:{self.queue}", "-o", "json"
        wait_for(
            "a hold",
            lambda: '"inflight":3' in network.spanmq("queue", "ls", *held, at="b").replace(" ", ""),
        )
        wire.write(FLOW, 0, 0, 0, 1_000, 1, 0, 0)
        got = [(it.body, it.delivery_count) for it in (other.take() for _ in range(3))]
        self.assertEqual(got, [("1", 0), ("2", 0), ("3", 0)])

    def test_what_a_client_did_counts_though_it_hangs_up_at_once(self) -> None:
        client, wire = self.client(), self.wire().open()
        client.send(self.queue, *"12")
        wire.sender(f"{self.queue}.out")
        wire.receiver(self.queue)
        wire.write(FLOW, 0, 1_000, 0, 1_000, 1, 0, 2)
        wire.until(TRANSFER), wire.until(TRANSFER)
        wire.write(TRANSFER, 0, 0, b"", 0, True, True, payload=b"\0\x53")
        wire.write(TRANSFER, 0, None, None, None, None, None, None, None, None, True)
        wire.write(TRANSFER, 0, 1, b"", 0, True, payload=section(0x77, "last"))
        wire.write(DISPOSITION, True, 0, None, True, described(ACCEPTED))
        wire.file.close()
        wire.socket.close()
        self.assertEqual(client.reader(self.queue).bodies(1), ["2"])
        self.assertEqual(client.reader(f"{self.queue}.out").bodies(1), ["last"])

    def test_a_handle_and_a_channel_can_be_used_again_at_once(self) -> None:
        wire, ends = self.wire().open(), (described(SOURCE, self.queue), described(TARGET))
        attach = performative(ATTACH, "r", 0, True, None, None, *ends)
        again = performative(END) + performative(BEGIN, None, 0, 1, 1)
        wire.socket.sendall(attach + performative(DETACH, 0, True) + attach + again + attach)
        answers = [ATTACH, DETACH, ATTACH, END, BEGIN, ATTACH]
        self.assertEqual([wire.read()[0] for _ in answers], answers)

    def test_a_client_with_an_idle_timeout_gets_empty_frames(self) -> None:
        wire = self.wire().open("wire", None, None, None, 100)
        self.assertEqual([wire.read()[0] for _ in range(2)], [0, 0])

    def test_only_such_a_client_must_not_be_silent(self) -> None:
        for own, asked in (None, None), (100_000, 30_000):
            wire = self.wire()
            wire.socket.sendall(HEADER)
            wire.write(OPEN, "wire", None, None, None, own)
            self.assertEqual(wire.file.read(8), HEADER)
            self.assertEqual(wire.until(OPEN)[4], asked)


class BadInput(Case):
    # It sorts first, since the log takes only so many warnings at a time.
    def test_0_9_1_is_answered_with_our_version_and_the_log_explains(self) -> None:
        wire = self.wire()
        wire.socket.sendall(b"AMQP\0\0\x09\1")
        self.assertEqual(wire.file.read(), HEADER)
        wait_for("the warning", lambda: re.search("0-9-1.*RabbitMQ.*AMQP 1.0", network.log()))

    def test_a_bad_frame_closes_the_connection_with_a_condition(self) -> None:
        ends = described(SOURCE), described(TARGET, self.queue)

        def attach(handle: int, name: str = "s", channel: int = 0) -> bytes:
            return performative(ATTACH, name, handle, False, None, None, *ends, channel=channel)

        second = performative(BEGIN, None, 0, 1, 1, channel=1)
        too_many = b"".join(map(attach, range(10_000))) + second + attach(0, channel=1)
        for bad, error in [
            (
                struct.pack(">I", 2**32 - 1),
                "framing-error.*4294967295 bytes and the limit is 262144",
            ),
            (struct.pack(">I", 0), "framing-error"),
            (frame(b"\0\x53\x13\xd0\xff\xff\xff\xff"), "decode-error.*cut short"),
            (performative(FLOW, 0, 1, 0, 1, nested(40)), "decode-error.*nest more than 32"),
            (performative(FLOW, 0, "wide"), "decode-error.*should be a number"),
            (performative(BEGIN, None, 0, 1, 1, channel=4_096), "framing-error.*4096 sessions"),
            (performative(END, channel=1), "illegal-state"),
            (performative(OPEN, "twice"), "illegal-state"),
            (performative(TRANSFER, 7, 0), "unattached-handle"),
            (attach(0) * 2, "handle-in-use"),
            (attach(0, "n" * 20_000), "resource-limit-exceeded.*16384"),
            (too_many, "resource-limit-exceeded.*10000 links"),
        ]:
            with self.subTest(error):
                wire = self.wire().open()
                wire.socket.sendall(bad)
                self.assertRegex(wire.farewell(), f"^amqp:.*{error}")

    def test_a_stranger_has_small_frames_and_must_open_first(self) -> None:
        for bad, error in [
            (struct.pack(">I", 20_000), "the limit is 16384"),
            (performative(BEGIN, None, 0, 1, 1), "not open"),
            (performative(OPEN, "c", None, 511), "max-frame-size"),
            (performative(OPEN, "two\nlines"), "control character"),
        ]:
            wire = self.wire()
            wire.socket.sendall(HEADER + bad)
            self.assertEqual((wire.file.read(8), wire.read()[0]), (HEADER, OPEN))
            self.assertIn(error, wire.farewell())

    def test_sasl_refuses_what_it_has_not_offered(self) -> None:
        for mechanism, response, code in (
            ("EXTERNAL", b"", 1),
            ("PLAIN", b"x", 1),
            ("PLAIN", b"\0a\0b", 0),
        ):
            wire, init = self.wire(), described(0x41, symbol(mechanism), response)
            wire.socket.sendall(SASL_HEADER + frame(encoded(init), kind=1))
            self.assertEqual((wire.file.read(8), wire.until(0x44)[0]), (SASL_HEADER, code))

    def test_a_bad_message_is_rejected_and_its_link_goes_on(self) -> None:
        wire = self.wire().open()
        wire.sender(self.queue)
        for message, error in [
            (b"\xa1\1x", "decode-error.*unknown kind"),
            (b"\0\x53\x77\xa1\1\xff", "decode-error.*not Unicode"),
            (section(0x77, nested(40)), "decode-error.*nest"),
            (section(0x77, 1) * 2, "decode-error.*two bodies"),
            (section(0x74, {"a": "x" * 70_000}), "message-size-exceeded HEADERS_TOO_LARGE"),
            (section(0x72, {symbol("x-opt-delivery-cron"): "* * * * *"}), "not-implemented"),
        ]:
            self.assertRegex(wire.send(message), error)
        self.assertEqual(wire.send(section(0x77, "fine")), "")
