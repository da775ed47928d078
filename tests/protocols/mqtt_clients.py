"""paho as the MQTT tests use it, and a socket for the steps that paho takes by itself."""

from __future__ import annotations

import socket
import unittest
from queue import SimpleQueue
from typing import Any

import paho.mqtt.client as mqtt
from brokers import PATIENCE, Address
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.subscribeoptions import SubscribeOptions


def properties(packet: int, **values: object) -> Properties:
    made = Properties(packet)  # type: ignore[no-untyped-call]
    for name, value in values.items():
        setattr(made, name, value)
    return made


class RefusedError(Exception):
    """Its text is the reason code's name, and then the reason string."""


class Client:
    """It never reconnects by itself."""

    def __init__(self, test: unittest.TestCase, name: str = "", version: int = 5) -> None:
        self.is_5 = version == 5
        self.paho = mqtt.Client(
            CallbackAPIVersion.VERSION2,
            name,
            protocol=mqtt.MQTTv5 if self.is_5 else mqtt.MQTTv311,
            reconnect_on_failure=False,
        )
        self.messages: SimpleQueue[mqtt.MQTTMessage] = SimpleQueue()
        self.answers: SimpleQueue[tuple[Any, Any]] = SimpleQueue()
        self.paho.on_message = lambda _c, _u, message: self.messages.put(message)
        self.paho.on_connect = self.on_connect
        self.paho.on_publish = lambda _c, _u, _id, code, more: self.answers.put((code, more))
        self.paho.on_subscribe = lambda _c, _u, _id, codes, more: self.answers.put((codes[0], more))
        self.paho.on_unsubscribe = lambda _c, _u, _id, _codes, more: self.answers.put((None, more))
        self.paho.on_disconnect = lambda _c, _u, _flags, code, more: self.answers.put((code, more))
        test.addCleanup(self.paho.disconnect)

    def on_connect(self, _c: object, _u: object, flags: mqtt.ConnectFlags, *answer: Any) -> None:  # noqa: ANN401
        self.is_present = flags.session_present
        self.answers.put((answer[0], answer[1]))

    def answer(self) -> Any:  # noqa: ANN401
        code, more = self.answers.get(timeout=PATIENCE)
        if code is not None and code.is_failure:
            raise RefusedError(f"{code}: {getattr(more, 'ReasonString', '')}")
        return code

    def connect(self, address: Address, expiry: int = 0, anew: bool = False) -> Client:
        if self.is_5:
            asked = properties(PacketTypes.CONNECT, SessionExpiryInterval=expiry)
            self.paho.connect(*address, clean_start=anew, properties=asked)
        else:
            self.paho.connect(*address)
        self.paho.loop_start()
        self.answer()
        return self

    def subscribe(self, topic: str, qos: int = 0, number: int = 0, **options: Any) -> int:  # noqa: ANN401
        """Gives the QoS that is granted."""
        if self.is_5:
            named = {"SubscriptionIdentifier": number} if number else {}
            more = properties(PacketTypes.SUBSCRIBE, **named)
            self.paho.subscribe(topic, options=SubscribeOptions(qos, **options), properties=more)
        else:
            self.paho.subscribe(topic, qos)
        return int(self.answer().value)

    def unsubscribe(self, topic: str) -> None:
        self.paho.unsubscribe(topic)
        self.answer()

    def publish(
        self, topic: str, *bodies: str | bytes, qos: int = 1, retain: bool = False, **values: object
    ) -> None:
        """Sends all, and then waits for their answers."""
        more = properties(PacketTypes.PUBLISH, **values) if values else None
        for body in bodies:
            self.paho.publish(topic, body, qos, retain, more)
        for _ in bodies:
            self.answer()

    def receive(self) -> Any:  # noqa: ANN401
        return self.messages.get(timeout=PATIENCE)

    def texts(self, count: int) -> list[str]:
        return [self.receive().payload.decode() for _ in range(count)]

    def disconnect(self, **values: object) -> None:
        self.paho.disconnect(properties=properties(PacketTypes.DISCONNECT, **values))
        self.answer()
        self.paho.loop_stop()

    def drop(self) -> None:
        """Ends the connection with no DISCONNECT."""
        connection = self.paho.socket()
        assert isinstance(connection, socket.socket)
        connection.shutdown(socket.SHUT_RDWR)
        self.paho.loop_stop()


def text(value: str) -> bytes:
    return len(value.encode()).to_bytes(2, "big") + value.encode()


def packet(first: int, *parts: bytes) -> bytes:
    body, length = b"".join(parts), bytearray()
    left = len(body)
    while left > 127:
        length.append(left & 127 | 128)
        left >>= 7
    return bytes([first, *length, left]) + body


PUBACK, PUBREC, PUBREL, PUBCOMP = 0x40, 0x50, 0x62, 0x70
PING, PONG = packet(0xC0), packet(0xD0)


def step(first: int, number: int) -> bytes:
    return packet(first, number.to_bytes(2, "big"))


def publish(topic: str, body: str, qos: int, number: int, repeat: bool = False) -> bytes:
    first = 0x30 | repeat << 3 | qos << 1
    return packet(first, text(topic), number.to_bytes(2, "big") * (qos > 0), b"\0", body.encode())


class Raw:
    """An MQTT 5 client whose session lasts for an hour."""

    def __init__(
        self,
        test: unittest.TestCase,
        address: Address,
        name: str,
        keep_alive: int = 0,
        more: bytes = b"",
    ) -> None:
        self.socket = socket.create_connection(address, PATIENCE)
        self.file = self.socket.makefile("rb")
        test.addCleanup(self.close)
        asked = b"\x11" + (3600).to_bytes(4, "big") + more
        head = text("MQTT") + bytes([5, 0, 0, keep_alive, len(asked)])
        accepted = self.ask(packet(0x10, head, asked, text(name)))
        assert (accepted[0], accepted[3]) == (0x20, 0), accepted

    def send(self, *packets: bytes) -> None:
        self.socket.sendall(b"".join(packets))

    def next(self) -> bytes:
        """Empty at the connection's end."""
        if not (first := self.file.read(1)):
            return b""
        length = shift = 0
        while (byte := self.file.read(1)[0]) > 127:
            length, shift = length | (byte & 127) << shift, shift + 7
        return packet(first[0], self.file.read(length | byte << shift))

    def ask(self, sent: bytes) -> bytes:
        self.send(sent)
        return self.next()

    def subscribe(self, topic: str, qos: int) -> None:
        granted = self.ask(packet(0x82, b"\0\1\0", text(topic), bytes([qos])))
        assert granted == packet(0x90, b"\0\1\0", bytes([qos])), granted

    def close(self) -> None:
        self.file.close()
        self.socket.close()
