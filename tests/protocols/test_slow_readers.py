"""A client that reads nothing while it handles a message. This mostly waits, so it runs apart."""

from __future__ import annotations

import random
import socket
import threading
import unittest

import stomp  # type: ignore[import-untyped]
from brokers import Address, Network, wait_for
from stomp_clients import Bare, Client, RefusedError

network = Network(brokers=[{"name": "b", "replicas": 3}], links=[])
small = Network(
    brokers=[{"name": "b"}], links=[], template={"resources": {"limits": {"memory": "128Mi"}}}
)


def setUpModule() -> None:
    network.start()
    small.start()


class SlowReaders(unittest.TestCase):
    def test_it_stays_connected_at_the_leader_and_at_another_replica(self) -> None:
        # A starved machine can bring an election, which rightly ends these connections.
        for term in range(3):
            try:
                self.read_slowly(f"/queue/slow{term}")
                return
            except RefusedError as error:
                self.assertIn("the broker is changing its leader", str(error))
        self.fail("no leader has lasted")

    def read_slowly(self, queues: str) -> None:
        broker = wait_for(
            "a leader", lambda: it if (it := network.broker("b"))["leader"] is not None else None
        )
        addresses = [Address.of(broker["addresses"][broker["leader"] - it]) for it in (0, 1)]
        goes_on, blocker = threading.Event(), stomp.ConnectionListener()
        self.addCleanup(goes_on.set)
        blocker.on_message = lambda _: goes_on.wait()
        readers = [Client.at(self, it).connect() for it in addresses]
        for number, reader in enumerate(readers):
            reader.subscribe(f"{queues}.{number}", "client")
            reader.connection.set_listener("blocker", blocker)
        # More than the sockets on the way hold.
        body, count = b"x" * (1 << 20), 24
        sender = Client.at(self, addresses[0]).connect()
        sender.send(f"{queues}.0,{queues}.1", *[body] * count)
        # One that never speaks is dropped after as long as any other may stall.
        self.assertEqual(Bare(self, addresses[0], b"").rest(), [])
        goes_on.set()
        for reader in readers:
            self.assertEqual(
                [len(reader.receive().body) for _ in range(count)], [len(body)] * count
            )

    def test_more_of_them_than_memory_has_room_for_hold_back_no_other_queue(self) -> None:
        address, count, each = small.address("b"), 16, 3
        body = bytes(random.Random(1).choices(range(1, 256), k=2_900_000))
        sender = Client.at(self, address).connect()
        sender.send("/queue/large", *[body] * count * each)
        subscribe = (
            "SUBSCRIBE\nid:0\ndestination:/queue/large\nack:client\n"
            f"activemq.prefetchSize:{each}\n\n\0"
        )
        stalled = [Bare(self, address, Bare.CONNECT + subscribe.encode()) for _ in range(count)]
        for client in stalled:
            self.assertTrue(client.frame().startswith(b"CONNECTED"))
        for client in stalled:
            self.assertTrue(client.unread or client.socket.recv(1, socket.MSG_PEEK))
        sender.subscribe("/queue/other")
        sender.send("/queue/other", body)
        self.assertEqual(sender.receive().body, body)
        # None has been dropped to make room.
        for client in stalled:
            self.assertEqual([client.frame().endswith(body) for _ in range(each)], [True] * each)
