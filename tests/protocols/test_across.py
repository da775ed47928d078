"""From each of the five protocols to each, on different brokers, with a reply."""

from __future__ import annotations

import unittest
from contextlib import ExitStack
from itertools import product

from brokers import Address, Network
from peers import Amqp, Grpc, Letter, Mqtt, OpenWire, Peer, Stomp

PROTOCOLS: tuple[type[Peer], ...] = (Grpc, OpenWire, Amqp, Stomp, Mqtt)
BODIES: tuple[str | bytes, ...] = ("naïve 😀\nsecond line", bytes(range(256)))
# What a careless frame would take for the start of another header.
COLOUR = "grün: \\n, blue"

network = Network()


def setUpModule() -> None:
    network.start()


class Across(unittest.TestCase):
    def peers(self, role: str, address: Address) -> dict[str, Peer]:
        stack = ExitStack()
        self.addCleanup(stack.close)
        topics = {f"{role}.{kind.__name__}": kind for kind in PROTOCOLS}
        return {topic: kind(stack, address, topic) for topic, kind in topics.items()}

    def test_a_body_a_header_and_a_correlation_id_go_there_and_back(self) -> None:
        askers = self.peers("asker", network.address("a"))
        repliers = self.peers("replier", network.sidecar("c"))
        for (name, asker), (topic, replier), body in product(
            askers.items(), repliers.items(), BODIES
        ):
            with self.subTest(asker=name, replier=topic, body=body[:5]):
                request = Letter(body, COLOUR, f"{name} to {topic}")
                asker.send(topic, request)
                self.assertEqual(replier.receive(), request)
                reply = request._replace(body=body[::-1], colour="red")
                replier.send(None, reply)
                self.assertEqual(asker.receive(), reply)
