"""One side of a round on Proton or stomp.py.

Its arguments are PROTOCOL SIDE ADDRESS QUEUE COUNT.
It prints a line once it is ready, and begins at a line on stdin.
"""

from __future__ import annotations

import sys
import threading

import stomp  # type: ignore[import-untyped]
from proton import Event, Message
from proton.handlers import MessagingHandler
from proton.reactor import Container
from stomp.utils import Frame  # type: ignore[import-untyped]

BODY = bytes(1024)
# Unconfirmed sends, and unacknowledged deliveries.
WINDOW = 500


def wait_for_the_start() -> None:
    print("ready", flush=True)
    input()


class Amqp(MessagingHandler):
    def __init__(self, sends: bool, address: str, queue: str, count: int) -> None:
        super().__init__(prefetch=WINDOW)
        self.sends, self.address, self.queue, self.count = sends, address, queue, count
        self.sent = self.done = 0
        self.encoded = Message(body=BODY, durable=True, inferred=True).encode()

    def on_start(self, event: Event) -> None:
        connection = event.container.connect(self.address, reconnect=False)
        create = event.container.create_sender if self.sends else event.container.create_receiver
        create(connection, self.queue)

    def on_link_opened(self, _: Event) -> None:
        wait_for_the_start()

    def on_sendable(self, event: Event) -> None:
        sender = event.sender
        while sender and sender.credit and self.sent < min(self.count, self.done + WINDOW):
            sender.delivery(str(self.sent))
            sender.stream(self.encoded)
            sender.advance()
            self.sent += 1

    def on_accepted(self, event: Event) -> None:
        self.on_message(event)
        self.on_sendable(event)

    def on_message(self, event: Event) -> None:
        self.done += 1
        if self.done == self.count and event.connection:
            event.connection.close()


def run_stomp(sends: bool, address: str, queue: str, count: int) -> None:
    host, port = address.split(":")
    connection = stomp.Connection12([(host, int(port))], auto_decode=False)
    listener, done = stomp.ConnectionListener(), threading.Semaphore(WINDOW if sends else 0)

    def on_message(frame: Frame) -> None:
        connection.ack(frame.headers["ack"])
        done.release()

    listener.on_message, listener.on_receipt = on_message, lambda _: done.release()
    connection.set_listener("", listener)
    connection.connect(wait=True)
    if not sends:
        headers = {"activemq.prefetchSize": WINDOW}
        connection.subscribe(queue, id="0", ack="client-individual", headers=headers)
    wait_for_the_start()
    for number in range(count + WINDOW * sends):
        done.acquire()
        if sends and number < count:
            connection.send(queue, BODY, persistent="true", receipt=str(number))
    connection.disconnect(receipt="last")
    done.acquire()


if __name__ == "__main__":
    protocol, side, address, queue, count = sys.argv[1:]
    if protocol == "amqp":
        Container(Amqp(side == "send", address, queue, int(count))).run()
    else:
        run_stomp(side == "send", address, queue, int(count))
