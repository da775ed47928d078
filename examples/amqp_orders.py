"""Sends an order and takes it, over AMQP 1.0. docs/amqp.md explains it.

python amqp_orders.py [HOST:PORT]
"""

import sys

from proton import Message
from proton.utils import BlockingConnection

connection = BlockingConnection(sys.argv[1] if len(sys.argv) > 1 else "localhost:7400")

# This returns once the order is stored.
connection.create_sender("orders.new").send(Message(body="a teapot", durable=True))

receiver = connection.create_receiver("orders.new")
print("invoiced", receiver.receive(timeout=30).body)
receiver.accept()
connection.close()
