"""Publishes a retained reading, and then subscribes to it, with paho. See docs/mqtt.md.

With `spanmq dev` running: python mqtt_sensor.py localhost:7400
"""

import sys
from queue import SimpleQueue

import paho.mqtt.client as mqtt
from paho.mqtt.enums import CallbackAPIVersion


def main(server: str) -> None:
    host, port = server.rsplit(":", 1)
    client = mqtt.Client(CallbackAPIVersion.VERSION2, "kitchen", protocol=mqtt.MQTTv5)
    messages: SimpleQueue[mqtt.MQTTMessage] = SimpleQueue()
    client.on_message = lambda _client, _data, message: messages.put(message)
    client.will_set("sensors/kitchen/status", "offline", qos=1, retain=True)
    client.connect(host, int(port))
    client.loop_start()

    # The PUBACK says that the reading is on disk.
    client.publish("sensors/kitchen/temperature", "21.5", qos=1, retain=True).wait_for_publish(30)

    client.subscribe("sensors/+/temperature", qos=1)
    reading = messages.get(timeout=30)
    print(reading.topic, reading.payload.decode())

    client.disconnect()
    client.loop_stop()


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "localhost:7400")
