"""Talks to a broker with no sidecar: TLS, a ServiceAccount token, and generated stubs.

python direct.py demo-spanmq.NAMESPACE.svc:7400 --ca ca.crt --token-file token
"""

import argparse
from pathlib import Path

import grpc
from spanmq.v1.broker_pb2 import AckRequest, Message, PublishRequest, ReceiveRequest
from spanmq.v1.broker_pb2_grpc import BrokerStub


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("server", help="HOST:PORT")
    parser.add_argument("--ca", type=Path, required=True, help="from ConfigMap NETWORK-spanmq-ca")
    parser.add_argument("--token-file", type=Path, required=True, help="for the network's audience")
    parser.add_argument("--server-name", help="the name to verify, if it is not HOST")
    args = parser.parse_args()

    def bearer() -> tuple[tuple[str, str]]:
        # The kubelet renews the file, so it is read for each call.
        return (("authorization", f"Bearer {args.token_file.read_text().strip()}"),)

    trust = grpc.ssl_channel_credentials(args.ca.read_bytes())
    options = [("grpc.ssl_target_name_override", args.server_name)] if args.server_name else []
    with grpc.secure_channel(args.server, trust, options) as channel:
        broker = BrokerStub(channel)
        greeting = Message(destination="queue:greetings", body=b"hello")
        broker.Publish(PublishRequest(message=greeting), metadata=bearer(), timeout=30)

        request = ReceiveRequest(destination="queue:greetings")
        for delivery in broker.Receive(request, metadata=bearer(), timeout=30).deliveries:
            broker.Ack(AckRequest(tokens=[delivery.token]), metadata=bearer(), timeout=30)
            print("received", delivery.body.decode())


if __name__ == "__main__":
    main()
