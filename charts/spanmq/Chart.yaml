apiVersion: v2
name: spanmq
description: An operator that runs networks of message brokers that behave like one broker
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.33.0-0"
