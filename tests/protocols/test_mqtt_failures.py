"""What an MQTT client has at a home survives its own broker, and that home."""

from __future__ import annotations

import unittest

from brokers import Network
from mqtt_clients import PUBCOMP, PUBREC, PUBREL, Client, Raw, publish, step

network = Network()


def setUpModule() -> None:
    network.start()


class Failures(unittest.TestCase):
    def test_a_will_and_qos_2_survive_the_clients_broker(self) -> None:
        watcher, doomed = Client(self).connect(network.address("a")), Client(self, "doomed")
        watcher.subscribe("wills/doomed", 1)
        doomed.paho.will_set("wills/doomed", "gone", qos=1)
        doomed.connect(network.address("c"))
        writer, reader = (Raw(self, network.address("c"), it) for it in ("writer", "reader"))
        reader.subscribe("once", 2)
        for number, body in (1, "received"), (2, "sent"):
            self.assertEqual(writer.ask(publish("once", body, 2, number)), step(PUBREC, number))
            self.assertEqual(reader.next(), publish("once", body, 2, number))
        self.assertEqual(reader.ask(step(PUBREC, 1)), step(PUBREL, 1))
        # This one may be anywhere on its way.
        writer.send(publish("once", "cut short", 2, 3))
        network.kill("c")

        writer, reader = (Raw(self, network.address("d"), it) for it in ("writer", "reader"))
        for number, body in (2, "sent"), (3, "cut short"), (4, "last"):
            again = publish("once", body, 2, number, repeat=number < 4)
            self.assertEqual(writer.ask(again), step(PUBREC, number))
        self.assertEqual(reader.next(), step(PUBREL, 1))
        reader.send(step(PUBCOMP, 1))
        self.assertEqual(reader.next(), publish("once", "sent", 2, 2, repeat=True))
        self.assertEqual([reader.next()[11:] for _ in "12"], [b"cut short", b"last"])
        self.assertEqual(watcher.texts(1), ["gone"])

    def test_sessions_and_retained_messages_survive_their_home(self) -> None:
        away = Client(self, "away").connect(network.address("b"), expiry=3600)
        away.subscribe("news", 2)
        away.disconnect()
        sheltered = Client(self, "sheltered")
        sheltered.paho.will_set("news", "no will is due", qos=2)
        sheltered.connect(network.sidecar("b"), expiry=3600).subscribe("news", 2)
        sheltered.publish("news", "before", qos=2, retain=True)
        network.kill("b")

        sheltered.publish("news", "after", qos=2)
        back = Client(self, "away").connect(network.address("a"), expiry=3600)
        self.assertEqual([it.texts(2) for it in (back, sheltered)], [["before", "after"]] * 2)
        back.subscribe("+")
        self.assertEqual(back.texts(1), ["before"])
