"""Proton's blocking client with a few more steps, and a client that writes its frames itself."""

from __future__ import annotations

import socket
import struct
import unittest
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeAlias

from brokers import PATIENCE, Address
from proton import (
    Data,
    Delivery,
    Described,
    Endpoint,
    Message,
    ProtonException,
    uint,
    ulong,
)
from proton.handlers import TransactionHandler
from proton.reactor import Container, LinkOption
from proton.utils import BlockingConnection

# Any AMQP value, or one of Proton's objects, whose own annotations are too narrow.
Value: TypeAlias = Any

HEADER, SASL_HEADER = b"AMQP\0\1\0\0", b"AMQP\3\1\0\0"
OPEN, BEGIN, ATTACH, FLOW, TRANSFER, DISPOSITION, DETACH, END, CLOSE = range(0x10, 0x19)
ACCEPTED, REJECTED, SOURCE, TARGET = 0x24, 0x25, 0x28, 0x29


class RefusedError(Exception):
    """Its text is the condition and the description of a rejection."""


class With(LinkOption):
    """Changes a link before it is attached."""

    def __init__(self, change: Callable[[Any], object]) -> None:
        self.change = change

    def apply(self, link: Value) -> None:
        self.change(link)


class Outcomes(TransactionHandler):
    last = ""

    def on_transaction_committed(self, _: object) -> None:
        self.last = "committed"

    def on_transaction_aborted(self, _: object) -> None:
        self.last = "aborted"

    def on_transaction_commit_failed(self, event: Value) -> None:
        self.last = refusal(event.delivery)


def refusal(delivery: Value) -> str:
    return f"{delivery.remote.condition.name} {delivery.remote.condition.description}"


class Client(BlockingConnection):
    def __init__(
        self, test: unittest.TestCase, url: Address | str, container: str = "", **options: Value
    ) -> None:
        own = Container()
        own.container_id = container or own.container_id
        super().__init__(str(url), timeout=PATIENCE, container=own, **options)
        test.addCleanup(self.leave)
        self.relay = self.create_sender(None, name="relay")

    def leave(self) -> None:
        with suppress(ProtonException):
            self.close()

    def send(self, address: str | None, *bodies: Value, **fields: Value) -> None:
        for body in bodies:
            message = Message(address=address, body=body, **{"durable": True, **fields})
            delivery = self.relay.send(message, error_states=[])
            if delivery.remote_state != Delivery.ACCEPTED:
                raise RefusedError(refusal(delivery))

    def await_outcome(self, delivery: Delivery) -> None:
        self.wait(lambda: delivery.settled)

    def reader(self, address: str | None, *options: LinkOption, **more: Value) -> Reader:
        return Reader(self.create_receiver(address, options=list(options), **more))

    def begin(self, settles_first: bool = False) -> Value:
        assert self.conn
        transaction: Value = self.container.declare_transaction(
            self.conn, Outcomes(), settles_first
        )
        self.wait(lambda: transaction.id)
        return transaction

    def discharge(self, transaction: Value, fails: bool = False) -> str:
        transaction.discharge(fails)
        self.wait(lambda: transaction.handler.last)
        return str(transaction.handler.last)


class Reader:
    """Unless it was made with credit, it has only what each step gives it."""

    def __init__(self, receiver: Value) -> None:
        self.receiver, self.link = receiver, receiver.link
        self.wait = receiver.connection.wait

    def hold(self) -> tuple[Message, Delivery]:
        if not self.link.credit and not self.receiver.fetcher.has_message:
            self.link.flow(1)
        self.wait(lambda: self.receiver.fetcher.has_message)
        message, delivery = self.receiver.fetcher.incoming.popleft()
        return message, delivery

    def take(self, outcome: Value = Delivery.ACCEPTED, **flags: bool) -> Value:
        message, delivery = self.hold()
        for name, value in flags.items():
            setattr(delivery.local, name, value)
        delivery.update(outcome)
        delivery.settle()
        return message

    def bodies(self, count: int) -> list[Any]:
        # Proton shows bytes as a view, which is valid only for as long as their message is.
        messages = [self.take() for _ in range(count)]
        return [bytes(it.body) if isinstance(it.body, memoryview) else it.body for it in messages]

    def drain(self, credit: int = 100) -> list[Any]:
        """Accepts what is there now."""
        self.link.drain(credit)
        self.wait(lambda: not self.link.draining() and not self.link.queued)
        self.link.drain_mode = False
        return self.bodies(self.receiver.fetcher.has_message)

    def detach(self) -> None:
        """Proton does not tell when that is answered, but a connection's close comes after it."""
        self.link.detach()
        self.receiver.connection.close()

    def close(self) -> None:
        self.link.close()
        self.wait(lambda: self.link.state & Endpoint.REMOTE_CLOSED)


def described(code: int, *fields: Value) -> Described:
    """Plain numbers become unsigned, as most fields are."""
    return Described(ulong(code), [uint(it) if type(it) is int else it for it in fields])


def encoded(value: object) -> bytes:
    data = Data()
    data.put_object(value)
    return bytes(data.encode())


def frame(body: bytes, channel: int = 0, kind: int = 0) -> bytes:
    return struct.pack(">IBBH", 8 + len(body), 2, kind, channel) + body


class Wire:
    """Says what no library would."""

    def __init__(self, test: unittest.TestCase, address: Address) -> None:
        self.socket = socket.create_connection(address, timeout=PATIENCE)
        self.file = self.socket.makefile("rb")
        test.addCleanup(self.socket.close)
        test.addCleanup(self.file.close)
        self.sent = 0

    def write(self, code: int, *fields: object, payload: bytes = b"", channel: int = 0) -> None:
        self.socket.sendall(frame(encoded(described(code, *fields)) + payload, channel))

    def read(self) -> tuple[int, list[Any], bytes]:
        """A frame's descriptor, its fields and its payload. An empty frame has the descriptor 0."""
        (size,) = struct.unpack(">I4x", self.file.read(8))
        body, data = self.file.read(size - 8), Data()
        if not body:
            return 0, [], b""
        payload = body[data.decode(body) :]
        value: Value = data.get_object()
        return int(value.descriptor), [*value.value, *[None] * 12], payload

    def until(self, code: int) -> list[Any]:
        while (next := self.read())[0] != code:
            assert next[0] != CLOSE, next
        return next[1]

    def open(self, *fields: object, window: int = 1_000) -> Wire:
        self.socket.sendall(HEADER)
        self.write(OPEN, *(fields or ["wire"]))
        self.write(BEGIN, None, 0, window, 1_000)
        assert self.file.read(8) == HEADER
        self.until(BEGIN)
        return self

    def sender(self, address: str, handle: int = 0) -> None:
        ends = described(SOURCE), described(TARGET, address)
        self.write(ATTACH, f"sender {handle}", handle, False, None, None, *ends, None, None, 0)
        self.until(FLOW)

    def receiver(self, address: str, handle: int = 1) -> None:
        ends = described(SOURCE, address), described(TARGET)
        self.write(ATTACH, f"receiver {handle}", handle, True, None, None, *ends)
        self.until(ATTACH)

    def send(self, message: bytes) -> str:
        """Gives why it is rejected, if it is."""
        self.write(TRANSFER, 0, self.sent, b"tag", 0, payload=message)
        self.sent += 1
        outcome = self.until(DISPOSITION)[4]
        return "" if outcome.descriptor == ACCEPTED else told(outcome.value[0])

    def farewell(self) -> str:
        """The error with which the broker closes the connection."""
        error = self.until(CLOSE)[0]
        return told(error)


def told(error: Value) -> str:
    return f"{error.value[0]} {error.value[1]}"
