"""Makes the calls that the checker asks for, on Proton, stomp.py and paho: `clients.py PORT`.

Requests and answers are those of Clients.java. A client with several addresses tries the next when
its connection breaks. One with a single address is behind a sidecar, where it must never break.
"""

from __future__ import annotations

import select
import socket
import socketserver
import struct
import sys
import time
from abc import ABC, abstractmethod
from collections import deque
from contextlib import suppress
from itertools import cycle
from queue import Empty, SimpleQueue
from typing import Any

import paho.mqtt.client as mqtt
import proton
import stomp  # type: ignore[import-untyped]
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode
from proton.utils import BlockingConnection

POLL_SECONDS = 0.1
# By default these clients never notice a silent broker.
HEARTBEAT_SECONDS = 2

# A body, and whether it is marked as redelivered.
Received = tuple[bytes, bool]


class RefusedError(Exception):
    """Its text begins with the broker's reason."""


class Client(ABC):
    def __init__(self, name: str, addresses: list[str]) -> None:
        self.name, self.addresses, self.is_sheltered = name, cycle(addresses), len(addresses) == 1
        self.source = ""
        # It has connected again, and with no session the broker takes it for another consumer.
        self.is_another = False

    def connect(self) -> None:
        """Tries one address after another, and subscribes if it had."""
        while True:
            host, port = next(self.addresses).split(":")
            try:
                return self.open(host, int(port))
            except (OSError, proton.ProtonException, stomp.exception.StompException):
                self.close()
                time.sleep(POLL_SECONDS)

    def reconnect(self, why: object) -> None:
        if self.is_sheltered:
            raise ConnectionError(f"the connection to the sidecar has broken: {why}")
        self.close()
        self.connect()
        self.is_another = not isinstance(self, Mqtt)

    @abstractmethod
    def open(self, host: str, port: int) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def subscribe(self) -> None: ...

    @abstractmethod
    def send(self, destination: str, body: bytes) -> None: ...

    @abstractmethod
    def poll(self) -> Received | None: ...

    @abstractmethod
    def acknowledge(self) -> None: ...


class Amqp(Client):
    connection: Any = None

    def open(self, host: str, port: int) -> None:
        heartbeat = None if self.is_sheltered else 2 * HEARTBEAT_SECONDS
        self.connection = BlockingConnection(f"{host}:{port}", timeout=30, heartbeat=heartbeat)
        self.sender = self.connection.create_sender(None, name="relay")
        if self.source:
            self.subscribe()

    def close(self) -> None:
        with suppress(proton.ProtonException, AttributeError):
            self.connection.timeout = 1
            self.connection.close()

    def subscribe(self) -> None:
        self.receiver = self.connection.create_receiver(self.source.replace(":", "://"), credit=8)

    def send(self, destination: str, body: bytes) -> None:
        address = destination.replace(":", "://")
        message = proton.Message(address=address, body=body, durable=True, inferred=True)
        delivery = self.sender.send(message, timeout=None, error_states=[])
        if delivery.remote_state != proton.Delivery.ACCEPTED:
            raise RefusedError(delivery.remote.condition.description)

    def poll(self) -> Received | None:
        try:
            message = self.receiver.receive(POLL_SECONDS)
            return bytes(message.body), message.delivery_count > 0
        except proton.Timeout:
            return None
        except proton.ProtonException as error:
            self.reconnect(error)
            return None

    def acknowledge(self) -> None:
        self.receiver.accept()


class Stomp(Client):
    connection: Any = None

    def open(self, host: str, port: int) -> None:
        frames: SimpleQueue[Any] = SimpleQueue()
        listener = stomp.ConnectionListener()
        listener.on_message = listener.on_receipt = listener.on_error = frames.put
        listener.on_disconnected = lambda: frames.put(None)
        beats = (0, 0 if self.is_sheltered else HEARTBEAT_SECONDS * 1000)
        self.frames, self.early = frames, deque[Any]()
        self.connection = stomp.Connection12(
            [(host, port)], heartbeats=beats, auto_decode=False, reconnect_attempts_max=1, timeout=5
        )
        listener.on_connected = frames.put
        self.connection.set_listener("", listener)
        self.connection.connect()
        try:
            greeting = frames.get(timeout=5)
        except Empty as cause:
            raise TimeoutError from cause
        if greeting is None or greeting.cmd != "CONNECTED":
            raise ConnectionError(greeting)
        if self.source:
            self.subscribe()

    def close(self) -> None:
        with suppress(OSError, AttributeError):
            self.connection.transport.socket.shutdown(socket.SHUT_RDWR)

    def await_receipt(self) -> None:
        while (frame := self.frames.get()) is not None and frame.cmd == "MESSAGE":
            self.early.append(frame)
        if frame is None or frame.cmd != "RECEIPT":
            raise ConnectionError(frame.headers["message"] if frame else "it has closed")

    def subscribe(self) -> None:
        destination = "/" + self.source.replace(":", "/")
        self.connection.subscribe(destination, id="0", ack="client-individual", receipt="0")
        self.await_receipt()

    def send(self, destination: str, body: bytes) -> None:
        self.connection.send("/" + destination.replace(":", "/"), body, receipt="0")
        try:
            self.await_receipt()
        except ConnectionError as error:
            # An ERROR frame is a connection's last.
            self.connect()
            raise RefusedError(error) from error

    def poll(self) -> Received | None:
        with suppress(Empty):
            frame = self.early.popleft() if self.early else self.frames.get(timeout=POLL_SECONDS)
            if frame is not None and frame.cmd == "MESSAGE":
                self.last = frame.headers["ack"]
                return frame.body, frame.headers.get("redelivered") == "true"
            self.reconnect(frame)
        return None

    def acknowledge(self) -> None:
        # The next poll notices a broken connection.
        with suppress(OSError, stomp.exception.StompException):
            self.connection.ack(self.last)


class Mqtt(Client):
    """All at QoS 2, in a session that lasts. No delivery is marked, since none may come twice."""

    def __init__(self, name: str, addresses: list[str]) -> None:
        super().__init__(name, addresses)
        self.client = mqtt.Client(CallbackAPIVersion.VERSION2, name, protocol=mqtt.MQTTv5)
        self.client.connect_timeout = 1
        self.bodies: deque[bytes | bytearray] = deque()
        self.answers: deque[ReasonCode] = deque()
        self.client.on_message = lambda _c, _u, message: self.bodies.append(message.payload)
        self.client.on_publish = lambda _c, _u, _id, code, _p: self.answers.append(code)
        self.client.on_subscribe = lambda _c, _u, _id, codes, _p: self.answers.extend(codes)

    def open(self, host: str, port: int) -> None:
        lasting = Properties(PacketTypes.CONNECT)  # type: ignore[no-untyped-call]
        lasting.SessionExpiryInterval = 3600
        # After two tries in a row, paho 2.2 would publish again what it has already released.
        for message in self.client._out_messages.values():
            if message.state == mqtt.mqtt_ms_resend_pubrel:
                message.state = mqtt.mqtt_ms_wait_for_pubcomp
        self.client.connect(host, port, HEARTBEAT_SECONDS, clean_start=False, properties=lasting)

    def close(self) -> None:
        """The next `connect` closes the socket."""

    def turn(self) -> None:
        if (code := self.client.loop(POLL_SECONDS)) != mqtt.MQTT_ERR_SUCCESS:
            time.sleep(POLL_SECONDS)
            self.reconnect(code)

    def answer(self) -> ReasonCode:
        while not self.answers:
            self.turn()
        return self.answers.popleft()

    @staticmethod
    def topic(destination: str) -> str:
        return destination.removeprefix("topic:").replace(".", "/")

    def subscribe(self) -> None:
        self.client.subscribe(self.topic(self.source), qos=2)
        if (code := self.answer()).is_failure:
            raise ConnectionError(code)

    def send(self, destination: str, body: bytes) -> None:
        self.client.publish(self.topic(destination), body, qos=2)
        if (code := self.answer()).is_failure:
            raise RefusedError(f"OUTCOME_UNKNOWN: {code}")

    def poll(self) -> Received | None:
        if not self.bodies:
            self.turn()
        return (bytes(self.bodies.popleft()), False) if self.bodies else None

    def acknowledge(self) -> None:
        """paho has done so."""


LIBRARIES: dict[str, type[Client]] = {"Amqp": Amqp, "Stomp": Stomp, "Mqtt": Mqtt}


class Calls(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with suppress(struct.error):
            while True:
                request, body = self.read_part(), self.read_part()
                try:
                    text, body = self.call(request.decode().split(), body)
                except Exception as error:
                    text, body = f"{type(error).__name__}, an Exception: {error}", b""
                parts = (struct.pack(">I", len(it)) + it for it in (text.encode(), body))
                self.wfile.write(b"".join(parts))
        with suppress(AttributeError):
            self.client.close()

    def read_part(self) -> bytes:
        return self.rfile.read(struct.unpack(">I", self.rfile.read(4))[0])

    def call(self, words: list[str], body: bytes) -> tuple[str, bytes]:
        match words:
            case ["connect", library, name, addresses]:
                self.client = LIBRARIES[library](name, addresses.split(","))
                self.client.connect()
            case ["consume", source] | ["subscribe", source, _]:
                self.client.source = source
                self.client.subscribe()
            case ["send", destination, "false"]:
                self.client.send(destination, body)
            case ["acknowledge"]:
                self.client.acknowledge()
            case ["receive", "0"]:
                # The checker ends a receive by closing its side.
                while not select.select([self.connection], [], [], 0)[0]:
                    if self.client.is_another:
                        self.client.is_another = False
                        return "another", b""
                    if received := self.client.poll():
                        return "redelivered" if received[1] else "new", received[0]
            case _:
                raise ValueError(words)
        return "ok", b""


if __name__ == "__main__":
    socketserver.ThreadingTCPServer.daemon_threads = True
    socketserver.ThreadingTCPServer(("127.0.0.1", int(sys.argv[1])), Calls).serve_forever()
