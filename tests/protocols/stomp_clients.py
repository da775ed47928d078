"""stomp.py with an inbox, and a bare socket for the frames that it would not write."""

from __future__ import annotations

import socket
import threading
import unittest
from collections import deque
from contextlib import suppress
from queue import SimpleQueue
from typing import Any
from uuid import uuid4

import stomp  # type: ignore[import-untyped]
from brokers import PATIENCE, Address
from stomp.utils import Frame  # type: ignore[import-untyped]

VERSIONS = {"1.0": stomp.Connection10, "1.1": stomp.Connection11, "1.2": stomp.Connection12}


class RefusedError(Exception):
    """An ERROR frame, as its body."""


class Client:
    """Each of its calls waits for a receipt."""

    def __init__(self, test: unittest.TestCase, connection: stomp.Connection12) -> None:
        self.connection = connection
        self.frames: SimpleQueue[Frame] = SimpleQueue()
        self.early: deque[Frame] = deque()
        self.heart_beats, self.closed = threading.Semaphore(0), threading.Event()
        listener = stomp.ConnectionListener()
        listener.on_connected = listener.on_message = self.frames.put
        listener.on_receipt = listener.on_error = self.frames.put
        listener.on_heartbeat, listener.on_disconnected = self.heart_beats.release, self.closed.set
        connection.set_listener("", listener)
        test.addCleanup(self.vanish)

    @classmethod
    def at(
        cls, test: unittest.TestCase, address: Address, version: str = "1.2", **options: object
    ) -> Client:
        plain = {"auto_decode": False, "auto_content_length": False}
        return cls(test, VERSIONS[version]([address], **plain, **options))

    def connect(self, **headers: str) -> Client:
        self.connection.connect(headers={k.replace("_", "-"): v for k, v in headers.items()})
        self.greeting: dict[str, str] = self.expect("CONNECTED").headers
        return self

    def vanish(self) -> None:
        with suppress(OSError, AttributeError):
            held = self.connection.transport.socket
            getattr(held, "sock", held).shutdown(socket.SHUT_RDWR)

    def expect(self, command: str) -> Frame:
        while (frame := self.frames.get(timeout=PATIENCE)).cmd != command:
            if frame.cmd == "ERROR":
                raise RefusedError(frame.body.decode())
            assert frame.cmd == "MESSAGE", frame
            self.early.append(frame)
        return frame

    def call(self, command: str, headers: dict[str, Any], body: str | bytes = "") -> None:
        receipt = uuid4().hex
        self.connection.send_frame(command, {**headers, "receipt": receipt}, body)
        assert self.expect("RECEIPT").headers["receipt-id"] == receipt

    def send(self, to: str, *bodies: str | bytes, headers: dict[str, Any] | None = None) -> None:
        for body in bodies:
            self.call("SEND", {"destination": to, **(headers or {})}, body)

    def subscribe(self, to: str, ack: str = "auto", headers: dict[str, Any] | None = None) -> None:
        self.call("SUBSCRIBE", {"destination": to, "id": to, "ack": ack, **(headers or {})})

    def receive(self) -> Frame:
        return self.early.popleft() if self.early else self.expect("MESSAGE")

    def texts(self, count: int) -> list[str]:
        return [self.receive().body.decode() for _ in range(count)]

    def settle(self, message: Frame, command: str = "ACK", **more: str) -> None:
        given = message.headers
        earlier = {name: given[name] for name in ("message-id", "subscription")}
        self.call(command, {**({"id": given["ack"]} if "ack" in given else earlier), **more})

    def disconnect(self) -> None:
        self.call("DISCONNECT", {})


class Bare:
    CONNECT = b"CONNECT\naccept-version:1.2\n\n\0"

    def __init__(self, test: unittest.TestCase, address: Address, frames: bytes) -> None:
        self.socket = socket.create_connection(address, PATIENCE)
        test.addCleanup(self.socket.close)
        self.socket.sendall(frames)
        self.unread = b""

    def frame(self) -> bytes:
        """The next one, which must have no NUL in its body. Empty at the connection's end."""
        while b"\0" not in self.unread and (more := self.socket.recv(1 << 16)):
            self.unread += more
        frame, _, self.unread = self.unread.partition(b"\0")
        return frame.lstrip(b"\n")

    def rest(self) -> list[bytes]:
        return list(iter(self.frame, b""))
