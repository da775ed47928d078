"""MQTT with TLS, passwords, rules and quotas, and at the replicas of a broker."""

from __future__ import annotations

import unittest

from brokers import Guarded, wait_for
from mqtt_clients import Client, RefusedError

network = Guarded("topic:orders.>")


def setUpModule() -> None:
    network.start()


class Access(unittest.TestCase):
    def client(self, user: str, name: str = "", password: str = Guarded.PASSWORD) -> Client:
        client = Client(self, name)
        client.paho.tls_set(network.ca())
        client.paho.username_pw_set(user, password)
        return client

    def test_the_rules_cover_publishing_subscribing_and_wills(self) -> None:
        first, second, third = network.replicas()
        with self.assertRaisesRegex(RefusedError, "Bad user name or password"):
            self.client("till", password="guess").connect(first)
        till, other = self.client("till"), self.client("till")
        till.connect(second).subscribe("orders/eu/#", 1)
        with self.assertRaisesRegex(RefusedError, "Not authorized.*consume all of topic:>"):
            till.subscribe("#", 1)
        with self.assertRaisesRegex(RefusedError, "Not authorized.*publish to topic:prices"):
            till.publish("prices", "1", retain=True)
        other.paho.will_set("prices", "gone")
        with self.assertRaisesRegex(RefusedError, "Not authorized.*publish to topic:prices"):
            other.connect(third)
        other = self.client("till")
        other.paho.will_set("orders/eu", "gone")
        other.connect(third).drop()
        self.assertEqual(till.texts(1), ["gone"])

    def test_a_client_id_belongs_to_its_account(self) -> None:
        address = network.replicas()[0]
        till = self.client("till", "same").connect(address, expiry=60)
        self.assertFalse(self.client("small", "same").connect(address, expiry=60).is_present)
        till.subscribe("orders/mine", 1)

    def test_quotas(self) -> None:
        address = network.replicas()[0]
        self.client("once").connect(address)
        with self.assertRaisesRegex(RefusedError, "Quota exceeded.*limits.connections is 1"):
            self.client("once").connect(address)
        small, numbers = self.client("small").connect(address), iter(range(100))
        with self.assertRaisesRegex(RefusedError, "Quota exceeded.*limits.storedBytes"):
            wait_for("it", lambda: small.publish(f"orders/{next(numbers)}", "x" * 600, retain=True))
