"""AMQP 1.0 with TLS, passwords, rules and quotas, and at the replicas of a broker."""

from __future__ import annotations

import unittest

from amqp_clients import Client, RefusedError
from brokers import Guarded, wait_for
from proton import ConnectionException, SSLDomain
from proton.utils import ConnectionClosed, LinkDetached

network = Guarded()


def setUpModule() -> None:
    network.start()


class Access(unittest.TestCase):
    def client(self, user: str, password: str = Guarded.PASSWORD, replica: int = 0) -> Client:
        domain = SSLDomain(SSLDomain.MODE_CLIENT)
        domain.set_trusted_ca_db(network.ca())
        domain.set_peer_authentication(SSLDomain.VERIFY_PEER)
        login = {"user": user, "password": password, "allowed_mechs": "PLAIN"} if user else {}
        return Client(self, f"amqps://{network.replicas()[replica]}", ssl_domain=domain, **login)

    def test_a_user_is_held_to_its_rule_at_each_replica(self) -> None:
        for replica in range(3):
            till = self.client("till", replica=replica)
            reader = till.reader("orders.eu.>")
            till.send("orders.eu.north", "fine")
            self.assertEqual(reader.bodies(1), ["fine"])
            till.close()
        till = self.client("till")
        with self.assertRaisesRegex(RefusedError, "unauthorized-access.*user:till publish"):
            till.send("payroll", "refused")
        with self.assertRaisesRegex(LinkDetached, "unauthorized-access.*user:till consume"):
            till.reader("payroll").hold()

    def test_a_wrong_password_or_none_is_refused_and_none_is_logged(self) -> None:
        with self.assertRaisesRegex(ConnectionException, "Authentication failed"):
            self.client("till", "sesame?")
        with self.assertRaisesRegex(ConnectionClosed, "UNAUTHENTICATED.*no password"):
            self.client("")
        self.assertNotIn("sesame", network.log())

    def test_a_plaintext_client_learns_that_it_needs_tls(self) -> None:
        with self.assertRaisesRegex(ConnectionClosed, "this port needs TLS"):
            Client(self, network.replicas()[0], sasl_enabled=False)

    def test_quotas(self) -> None:
        self.client("once")
        with self.assertRaisesRegex(ConnectionClosed, "limits.connections is 1"):
            self.client("once")
        small = self.client("small")
        with self.assertRaisesRegex(RefusedError, "resource-limit-exceeded.*limits.storedBytes"):
            wait_for("a refusal", lambda: small.send("orders.large", "x" * 1_000))
