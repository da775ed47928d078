"""STOMP with TLS, passwords, rules and quotas, and at the replicas of a broker."""

from __future__ import annotations

import ssl
import unittest
from socket import create_connection

import stomp  # type: ignore[import-untyped]
import websocket
from brokers import PATIENCE, Address, Network, wait_for
from stomp_clients import Client, RefusedError

# A STOMP frame has these escaped, and a CONNECT frame does not.
PASSWORD = "open: \\sesame"
USERS = {"till": {}, "once": {"connections": 1}, "small": {"storedBytes": "1Ki"}}


class Guarded(Network):
    def spawn(self, *arguments: str) -> str:
        keys, secret = self.folder / "keys.json", self.folder / "mq"
        keys.write_text('{"keys": []}')
        secret.mkdir()
        (secret / "password").write_text(PASSWORD)
        flags = ("--tls", "--token-keys", str(keys), "--secrets", str(self.folder))
        return super().spawn(*arguments, *flags)


rules = [
    {
        "user": user,
        "passwordSecretRef": {"name": "mq", "key": "password"},
        "publish": ["queue:orders.>"],
        "consume": ["queue:orders.>"],
        "limits": limits,
    }
    for user, limits in USERS.items()
]
network = Guarded(brokers=[{"name": "b", "replicas": 3}], links=[], access={"rules": rules})


def setUpModule() -> None:
    network.start()


def replicas() -> list[Address]:
    return [Address.of(it) for it in network.broker("b")["addresses"]]


def ca() -> str:
    return str(network.folder / "data/tls/ca.crt")


class Access(unittest.TestCase):
    def client(self, user: str, password: str = PASSWORD, replica: int = 0) -> Client:
        address = replicas()[replica]
        connection = stomp.Connection12([address], auto_decode=False)
        connection.set_ssl([address], ca_certs=ca(), ssl_version=ssl.PROTOCOL_TLS_CLIENT)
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
            Client.at(self, replicas()[0]).connect(login="till", passcode=PASSWORD)

    def test_quotas(self) -> None:
        self.client("once")
        with self.assertRaisesRegex(RefusedError, "limits.connections is 1"):
            self.client("once")
        small = self.client("small")
        with self.assertRaisesRegex(RefusedError, "limits.storedBytes"):
            wait_for("a refusal", lambda: small.send("/queue/orders.large", "x" * 1_000))

    def test_a_websocket_over_tls_that_names_http_1_as_a_browser_does(self) -> None:
        context = ssl.create_default_context(cafile=ca())
        context.set_alpn_protocols(["http/1.1"])
        for address in replicas():
            secured = context.wrap_socket(
                create_connection(address, PATIENCE), server_hostname=address.host
            )
            self.addCleanup(secured.close)
            opened = websocket.create_connection(f"wss://{address}/", socket=secured)
            opened.send(f"CONNECT\nlogin:till\npasscode:{PASSWORD}\n\n\0")
            self.assertRegex(str(opened.recv()), "^CONNECTED\n")
