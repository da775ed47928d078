"""A client of each of the five protocols, with the same few steps.

Each listens on a topic and on a reply address of the kind that its protocol's users choose.
"""

from __future__ import annotations

import os
import subprocess
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple
from uuid import uuid4

import grpc
import paho.mqtt.client as mqtt
import proton
import stomp  # type: ignore[import-untyped]
from brokers import PATIENCE, Address
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from proton.utils import BlockingConnection
from spanmq.v1 import broker_pb2 as api
from spanmq.v1.broker_pb2_grpc import BrokerStub

JARS = (
    "activemq-client",
    "geronimo-jms_1.1_spec",
    "geronimo-j2ee-management-1.1-spec",
    "hawtbuf",
    "slf4j-api",
    "slf4j-nop",
)


class Letter(NamedTuple):
    body: str | bytes
    # A header.
    colour: str
    correlation_id: str

    def encoded(self) -> bytes:
        return self.body.encode() if isinstance(self.body, str) else self.body

    def is_text(self) -> bool:
        return isinstance(self.body, str)


def body_of(encoded: bytes, is_text: bool) -> str | bytes:
    return encoded.decode() if is_text else encoded


class Peer(ABC):
    """`topic` is a name such as `a.b`."""

    def __init__(self, stack: ExitStack, address: Address, topic: str) -> None:
        self.inbox: SimpleQueue[Any] = SimpleQueue()
        # The reply address of the last letter, as this protocol has shown it.
        self.asker = ""
        self.open(stack, address, topic)

    def next(self) -> Any:  # noqa: ANN401
        return self.inbox.get(timeout=PATIENCE)

    @abstractmethod
    def open(self, stack: ExitStack, address: Address, topic: str) -> None: ...

    @abstractmethod
    def send(self, topic: str | None, letter: Letter) -> None:
        """With no topic, it is the reply to the last letter."""

    @abstractmethod
    def receive(self) -> Letter: ...


class Grpc(Peer):
    def open(self, stack: ExitStack, address: Address, topic: str) -> None:
        channel = grpc.insecure_channel(str(address), [("grpc.enable_http_proxy", 0)])
        self.stub, self.replies = BrokerStub(channel), f"topic:reply.{uuid4().hex}"
        stack.callback(channel.close)
        for destination in f"topic:{topic}", self.replies:
            request = api.ConsumeRequest(subscribe=api.Subscribe(destination=destination))
            responses = self.stub.Consume(iter([request]))
            next(responses)
            threading.Thread(target=self.read, args=[responses], daemon=True).start()

    def read(self, responses: Iterator[api.ConsumeResponse]) -> None:
        try:
            for delivery in (it for response in responses for it in response.deliveries):
                self.inbox.put(delivery)
        except grpc.RpcError as error:
            self.inbox.put(error)

    def send(self, topic: str | None, letter: Letter) -> None:
        message = api.Message(
            destination=f"topic:{topic}" if topic else self.asker,
            body=letter.encoded(),
            headers={"colour": api.HeaderValue(text=letter.colour)},
            options=api.Options(
                reply_to=self.replies,
                correlation_id=letter.correlation_id,
                metadata=api.Metadata(is_text=letter.is_text()),
            ),
        )
        self.stub.Publish(api.PublishRequest(message=message), timeout=PATIENCE)

    def receive(self) -> Letter:
        got = self.next()
        self.asker, body = got.options.reply_to, body_of(got.body, got.options.metadata.is_text)
        return Letter(body, got.headers["colour"].text, got.options.correlation_id)


class OpenWire(Peer):
    def open(self, stack: ExitStack, address: Address, topic: str) -> None:
        folder = os.environ.get("JARS", "/usr/share/java")
        jars = ":".join(f"{folder}/{name}.jar" for name in JARS)
        source = Path(__file__).parents[1] / "jms/Peer.java"
        flags = ["-XX:TieredStopAtLevel=1", "-Dfile.encoding=UTF-8", "-cp", jars]
        command, pipe = ["java", *flags, str(source), str(address), topic], subprocess.PIPE
        self.java = subprocess.Popen(command, stdin=pipe, stdout=pipe, encoding="utf-8")
        stack.enter_context(self.java)
        stack.callback(self.java.kill)
        threading.Thread(target=self.read, daemon=True).start()
        assert self.next() == ["ready"]

    def read(self) -> None:
        for line in self.java.stdout or []:
            self.inbox.put(line.rstrip("\n").split("\t"))

    def send(self, topic: str | None, letter: Letter) -> None:
        body = ("text" if letter.is_text() else "bytes", letter.encoded().hex())
        print(topic or "-", *body, *letter[1:], sep="\t", file=self.java.stdin, flush=True)

    def receive(self) -> Letter:
        kind, body, *rest = self.next()
        return Letter(body_of(bytes.fromhex(body), kind == "text"), *rest)


class Amqp(Peer):
    def open(self, stack: ExitStack, address: Address, topic: str) -> None:
        self.connection: Any = BlockingConnection(str(address), timeout=PATIENCE)
        stack.callback(self.connection.close)
        self.sender = self.connection.create_sender(None)
        self.replies = self.connection.create_receiver(None, dynamic=True, credit=1)
        listener = self.connection.create_receiver(f"topic://{topic}", credit=1)
        self.receivers: list[Any] = [self.replies, listener]

    def send(self, topic: str | None, letter: Letter) -> None:
        message = proton.Message(
            address=f"topic://{topic}" if topic else self.asker,
            body=letter.body,
            properties={"colour": letter.colour},
            correlation_id=letter.correlation_id,
            reply_to=self.replies.remote_source.address,
        )
        self.sender.send(message)

    def receive(self) -> Letter:
        self.connection.wait(lambda: any(it.fetcher.has_message for it in self.receivers))
        receiver = next(it for it in self.receivers if it.fetcher.has_message)
        got = receiver.receive()
        receiver.accept()
        self.asker, body = got.reply_to, got.body if isinstance(got.body, str) else bytes(got.body)
        return Letter(body, got.properties["colour"], got.correlation_id)


class Stomp(Peer):
    REPLIES = "/temp-queue/replies"

    def open(self, stack: ExitStack, address: Address, topic: str) -> None:
        self.connection = stomp.Connection12(
            [address], auto_decode=False, auto_content_length=False
        )
        listener = stomp.ConnectionListener()
        listener.on_message = listener.on_receipt = listener.on_error = self.inbox.put
        self.connection.set_listener("", listener)
        self.connection.connect(wait=True)
        stack.callback(self.connection.transport.disconnect_socket)
        for destination in f"/topic/{topic}", self.REPLIES:
            self.connection.subscribe(destination, id=destination, receipt="subscribed")
            assert self.next().cmd == "RECEIPT"

    def send(self, topic: str | None, letter: Letter) -> None:
        headers = {"correlation-id": letter.correlation_id, "reply-to": self.REPLIES}
        if not letter.is_text():
            headers["content-length"] = str(len(letter.body))
        to = f"/topic/{topic}" if topic else self.asker
        self.connection.send(to, letter.encoded(), headers=headers, colour=letter.colour)

    def receive(self) -> Letter:
        got = self.next()
        assert got.cmd == "MESSAGE", got
        self.asker = got.headers["reply-to"]
        body = body_of(got.body, "content-length" not in got.headers)
        return Letter(body, got.headers["colour"], got.headers["correlation-id"])


class Mqtt(Peer):
    def open(self, stack: ExitStack, address: Address, topic: str) -> None:
        self.client = mqtt.Client(CallbackAPIVersion.VERSION2, protocol=mqtt.MQTTv5)
        self.client.on_message = lambda _c, _u, message: self.inbox.put(message)
        self.client.on_subscribe = lambda _c, _u, _id, codes, _p: self.inbox.put(codes)
        self.client.connect(*address)
        self.client.loop_start()
        stack.callback(self.client.loop_stop)
        stack.callback(self.client.disconnect)
        self.replies = f"devices/{uuid4().hex}/replies v1.0"
        self.client.subscribe([(topic.replace(".", "/"), 1), (self.replies, 1)])
        assert self.next() == [1, 1]

    def send(self, topic: str | None, letter: Letter) -> None:
        properties = Properties(PacketTypes.PUBLISH)  # type: ignore[no-untyped-call]
        properties.PayloadFormatIndicator = int(letter.is_text())
        properties.UserProperty = ("colour", letter.colour)
        properties.CorrelationData = letter.correlation_id.encode()
        properties.ResponseTopic = self.replies
        to = topic.replace(".", "/") if topic else self.asker
        self.client.publish(to, letter.encoded(), qos=1, properties=properties)

    def receive(self) -> Letter:
        got = self.next()
        self.asker, correlation_id = got.properties.ResponseTopic, got.properties.CorrelationData
        body = body_of(got.payload, getattr(got.properties, "PayloadFormatIndicator", 0) == 1)
        return Letter(body, dict(got.properties.UserProperty)["colour"], correlation_id.decode())
