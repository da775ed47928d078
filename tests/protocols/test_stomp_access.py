"""STOMP with TLS, passwords, rules and quotas, and at the replicas of a broker."""

from __future__ import annotations

import ssl
import unittest
from socket import create_connection

import stomp  # type: ignore[import-untyped]
import websocket
from brokers import PATIENCE, Guarded, wait_for
from stomp_clients import Client, RefusedError

network = Guarded()


def setUpModule() -> None:
    network.start()


class Access(unittest.TestCase):
    def client(self, user: str, password: str = Guarded.PASSWORD, replica: int = 0) -> Client:
        address = network.replicas()[replica]
        connection = stomp.Connection12([address], auto_decode=False)
        connection.set_ssl([address], ca_certs=network.ca(), ssl_version=ssl.PROTOCOL_TLS_CLIENT)
        return Client(self, connection).connect(login=user, passcode=password)

    def test_a_user_is_held_to_its_rule_at_each_replica(self) -> None:
        for replica in range(3):
            till = self.client("till", replica=replica)
            till.subscribe("/queue/orders.eu.>")
            till.send("/queue/orders.eu.north", "fine")
            self.assertEqual(till.texts(1), ["fine"])
            till.disconnect()
        with self.assertRaisesRegex(RefusedError, "^PERMISSION_DENIED.*user:till publish"):
            self.client("till").send("/queue/payroll", "refused")
        with self.assertRaisesRegex(RefusedError, "^PERMISSION_DENIED.*user:till consume"):
            self.client("till").subscribe("/queue/payroll")

    def test_a_wrong_password_is_refused_and_none_is_logged(self) -> None:
        for password in "", "sesame?":
            with self.assertRaisesRegex(RefusedError, "^UNAUTHENTICATED"):
                self.client("till", password, replica=1)
        self.assertNotIn("sesame", network.log())

    def test_a_plaintext_client_learns_that_it_needs_tls(self) -> None:
        with self.assertRaisesRegex(RefusedError, "this port needs TLS"):
            Client.at(self, network.replicas()[0]).connect(login="till", passcode=Guarded.PASSWORD)

    def test_quotas(self) -> None:
        self.client("once")
        with self.assertRaisesRegex(RefusedError, "limits.connections is 1"):
            self.client("once")
        small = self.client("small")
        with self.assertRaisesRegex(RefusedError, "limits.storedBytes"):
            wait_for("a refusal", lambda: small.send("/queue/orders.large", "x" * 1_000))

    def test_a_websocket_over_tls_that_names_http_1_as_a_browser_does(self) -> None:
        context = ssl.create_default_context(cafile=network.ca())
        context.set_alpn_protocols(["http/1.1"])
        for address in network.replicas():
            secured = context.wrap_socket(
                create_connection(address, PATIENCE), server_hostname=address.host
            )
            self.addCleanup(secured.close)
            opened = websocket.create_connection(f"wss://{address}/", socket=secured)
            opened.send(f"CONNECT\nlogin:till\npasscode:{Guarded.PASSWORD}\n\n\0")
            self.assertRegex(str(opened.recv()), "^CONNECTED\n")
