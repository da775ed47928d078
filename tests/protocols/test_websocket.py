"""Python's clients over WebSocket, and what the port answers to other HTTP and to bad frames."""

from __future__ import annotations

import socket
import unittest
from http.client import HTTPConnection
from queue import SimpleQueue
from uuid import uuid4

import paho.mqtt.client as mqtt
import stomp  # type: ignore[import-untyped]
from brokers import PATIENCE, Address, Network, wait_for
from paho.mqtt.enums import CallbackAPIVersion
from stomp_clients import Bare, Client
from websocket import ABNF, WebSocket, WebSocketBadStatusException, create_connection

network = Network()


def setUpModule() -> None:
    network.start()


class AtABroker(unittest.TestCase):
    def address(self) -> Address:
        return network.address("c")

    def open(self, **options: object) -> WebSocket:
        opened = create_connection(f"ws://{self.address()}/", PATIENCE, WebSocket, **options)
        self.addCleanup(opened.shutdown)
        return opened

    def test_stomp_py(self) -> None:
        connection = stomp.WSStompConnection([self.address()], auto_decode=False)
        client, queue = Client(self, connection).connect(), f"/queue/{uuid4().hex}"
        bodies = [b"text", bytes(range(256)) * 4_000]
        client.subscribe(queue, "client")
        for body in bodies:
            client.send(queue, body, headers={"content-length": len(body)})
        self.assertTrue([client.receive().body for _ in bodies] == bodies)

    def test_paho(self) -> None:
        for version in mqtt.MQTTv31, mqtt.MQTTv311, mqtt.MQTTv5:
            client = mqtt.Client(
                CallbackAPIVersion.VERSION2,
                uuid4().hex[:20],
                protocol=version,
                transport="websockets",
            )
            inbox: SimpleQueue[bytes] = SimpleQueue()
            client.user_data_set(inbox)
            client.on_subscribe = lambda _c, to, *_: to.put(b"subscribed")
            client.on_message = lambda _c, to, message: to.put(message.payload)
            client.connect(*self.address())
            client.loop_start()
            self.addCleanup(client.loop_stop)
            self.addCleanup(client.disconnect)
            client.subscribe(topic := uuid4().hex, qos=2)
            self.assertEqual(inbox.get(timeout=PATIENCE), b"subscribed")
            for qos, body in enumerate((b"text", bytes(range(256)) * 400, b"\xff")):
                client.publish(topic, body, qos)
                self.assertTrue(inbox.get(timeout=PATIENCE) == body)

    def test_frames_may_be_cut_anywhere_and_each_comes_back_as_one_message(self) -> None:
        opened, topic = self.open(subprotocols=["v11.stomp"]), f"/topic/{uuid4().hex}"
        self.assertEqual(opened.getsubprotocol(), "v11.stomp")
        opened.send_frame(ABNF.create_frame("CON", ABNF.OPCODE_TEXT, fin=0))
        opened.ping("there?")
        self.assertEqual(opened.recv_data(control_frame=True), (ABNF.OPCODE_PONG, b"there?"))
        opened.send_frame(ABNF.create_frame("NECT\n", ABNF.OPCODE_CONT))
        send = f"SEND\ndestination:{topic}\n\n".encode()
        frames = f"\n\0SUBSCRIBE\ndestination:{topic}\n\n\0".encode() + (send + b"text\0") * 100
        opened.send_binary(frames + send + b"\xff\0")
        self.assertRegex(str(opened.recv()), "^CONNECTED\n")
        for _ in range(100):
            self.assertRegex(str(opened.recv()), "^MESSAGE\n[^\0]*\n\ntext\0$")
        self.assertEqual(opened.recv()[-4:], b"\n\n\xff\0")

    def test_amqp_s_header_is_a_message_of_its_own(self) -> None:
        opened, header = self.open(subprotocols=["amqp"]), b"AMQP\3\1\0\0"
        opened.send_binary(header)
        self.assertEqual((opened.getsubprotocol(), opened.recv()), ("amqp", header))
        self.assertIn(b"PLAIN", opened.recv_data()[1])

    def test_by_default_no_page_gets_in_even_by_a_name_that_is_bound_to_this_address(self) -> None:
        for origin in "https://shop.example.com", "null", f"http://{self.address()}":
            with self.assertRaises(WebSocketBadStatusException) as refusal:
                self.open(origin=origin, header=["User-Agent: Mozilla/5.0"])
            self.assertEqual(refusal.exception.status_code, 403)
            self.assertIn(b"access.origins", refusal.exception.resp_body or b"")
        wait_for("a warning", lambda: "may not open a WebSocket" in network.log())

    def test_other_http_is_told_what_the_port_speaks(self) -> None:
        for method, body in ("GET", None), ("POST", Bare.CONNECT):
            connection = HTTPConnection(*self.address(), timeout=PATIENCE)
            self.addCleanup(connection.close)
            connection.request(method, "/", body)
            response = connection.getresponse()
            self.assertEqual(response.status, 426)
            self.assertIn(b"only to open a WebSocket", response.read())
        endless = Bare(self, self.address(), b"GET / HTTP/1.1\r\nCookie: " + b"x" * 20_000)
        self.assertIn(b"at most 16384 bytes", endless.frame())

    def test_a_fault_closes_it_with_the_reason(self) -> None:
        for frame, words in (
            (b"\x81\x02hi", b"no mask"),
            (b"\x82\x90\0\0\0\0PRI * HTTP/2.0\r\n", b"only AMQP 1.0, STOMP and MQTT"),
        ):
            opened = self.open()
            assert isinstance(opened.sock, socket.socket)
            opened.sock.sendall(frame)
            opcode, data = opened.recv_data(control_frame=True)
            self.assertEqual((opcode, data[:2]), (ABNF.OPCODE_CLOSE, b"\x03\xea"))
            self.assertIn(words, data)


class ThroughASidecar(AtABroker):
    def address(self) -> Address:
        return network.sidecar("c")
