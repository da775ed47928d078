"""Sends an order to a queue and takes it, with stomp.py. See docs/stomp.md.

With `spanmq dev` running: python stomp_orders.py localhost:7400
"""

import sys
from queue import SimpleQueue

import stomp  # type: ignore[import-untyped]
from stomp.utils import Frame  # type: ignore[import-untyped]


def main(server: str) -> None:
    host, port = server.rsplit(":", 1)
    connection = stomp.Connection12([(host, int(port))], heartbeats=(10_000, 10_000))
    frames: SimpleQueue[Frame] = SimpleQueue()
    listener = stomp.ConnectionListener()
    listener.on_message = listener.on_receipt = listener.on_error = frames.put
    connection.set_listener("", listener)
    connection.connect(wait=True)

    def expect(command: str) -> Frame:
        frame = frames.get(timeout=30)
        if frame.cmd != command:
            sys.exit(frame.body)
        return frame

    # The receipt says that the order is on disk.
    connection.send("/queue/orders.eu", "order 17", receipt="stored")
    expect("RECEIPT")

    connection.subscribe("/queue/orders.eu", id="orders", ack="client-individual")
    order = expect("MESSAGE")
    print(order.headers["destination"], order.body)
    connection.ack(order.headers["ack"])

    connection.disconnect(receipt="done")
    expect("RECEIPT")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "localhost:7400")
