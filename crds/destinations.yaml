# Generated from the operator's types by `make crds`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: destinations.spanmq.io
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: spanmq.io
  scope: Namespaced
  names:
    kind: Destination
    plural: destinations
    singular: destination
    shortNames:
    - dest
    categories:
    - spanmq
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Network
      type: string
      jsonPath: .spec.network.name
    - name: Match
      type: string
      jsonPath: .spec.match
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
    - name: Reason
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        description: >-
          A team's settings for its own queues or topics. The network must let the team's
          namespace manage them.
        type: object
        required:
        - spec
        properties:
          spec:
            type: object
            required:
            - network
            - match
            properties:
              ackTimeout:
                description: >-
                  How long a delivery may be the oldest that its consumer holds before it counts
                  as failed. A consumer can extend it. The default is 30m.
                type: string
                maxLength: 32
                pattern: ^(0|([0-9.]+ *[a-zA-Zµ]+ *)+)$
              deadLetter:
                description: >-
                  Where dead letters go. "{name}" stands for the name that the message was sent
                  to. The default is "queue:dlq.{name}".
                type: string
                maxLength: 263
                pattern: ^(queue|topic):([^*>{} ]|\{name\})+$
              dedupWindow:
                description: How long an idempotency key is remembered. The default is 10m.
                type: string
                maxLength: 32
                pattern: ^(0|([0-9.]+ *[a-zA-Zµ]+ *)+)$
              deleteUnusedAfter:
                description: >-
                  Delete a queue or a durable subscription, with its messages, once it has had no
                  consumer for this long, such as "7d". Left out, it is kept.
                type: string
                maxLength: 32
                pattern: ^(0|([0-9.]+ *[a-zA-Zµ]+ *)+)$
              keepLast:
                description: >-
                  Keep the last message of each of these topics, however old it is. An empty body
                  clears it.
                type: boolean
              match:
                description: >-
                  A name or pattern, such as "topic:prices.>". `*` stands for one word and a
                  final `>` for one or more.
                type: string
                maxLength: 263
              maxBytes:
                description: >-
                  The most that each queue or durable subscription holds. Left out, what the disk
                  holds.
                pattern: ^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+|[KMGTP]i|[mkMGTP])?$
                x-kubernetes-int-or-string: true
              maxDeliveries:
                description: >-
                  How many deliveries of a message may fail before it is a dead letter. The
                  default is 10, and 0 means no limit.
                type: integer
                format: int64
                maximum: 4294967295
                minimum: 0
              partitions:
                description: >-
                  Divides each of these queues into this many partitions, by its messages' keys.
                  A queue gets another count only once it is empty. The default is 1, a plain queue.
                type: integer
                format: int64
                maximum: 64
                minimum: 1
              redelivery:
                description: How long a message waits after a delivery has failed.
                type: object
                properties:
                  delay:
                    description: The wait after the first failure. The default is 1s.
                    type: string
                    maxLength: 32
                    pattern: ^(0|([0-9.]+ *[a-zA-Zµ]+ *)+)$
                  maxDelay:
                    description: The longest wait. The default is 5m.
                    type: string
                    maxLength: 32
                    pattern: ^(0|([0-9.]+ *[a-zA-Zµ]+ *)+)$
                  multiplier:
                    description: Each wait is this many times the one before. The default is 2.
                    type: number
                    format: double
                    maximum: 100.0
                    minimum: 1
              retain:
                description: >-
                  Keep the messages of these topics for readers that come later, within an age, a
                  size or both. Taking this out drops what is retained.
                type: object
                properties:
                  maxAge:
                    description: A message is let go this long after it was published, such as "7d".
                    type: string
                    maxLength: 32
                    pattern: ^(0|([0-9.]+ *[a-zA-Zµ]+ *)+)$
                  maxBytes:
                    description: >-
                      The oldest messages are let go once all the topics of this rule hold this much
                      at one home.
                    pattern: ^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+|[KMGTP]i|[mkMGTP])?$
                    x-kubernetes-int-or-string: true
              slowAfter:
                description: >-
                  How long a live subscriber may hold back producers before it is shed with a gap
                  notice, such as "500ms". The default is 2s.
                type: string
                maxLength: 32
                pattern: ^(0|([0-9.]+ *[a-zA-Zµ]+ *)+)$
              whenExpired:
                description: "What becomes of a persistent message whose time to live runs out: it is a dead letter (DeadLetter, the default), or it is dropped and counted (Drop)."
                type: string
                enum:
                - DeadLetter
                - Drop
              whenFull:
                description: "What happens at maxBytes: producers wait (Block, the default), producers are refused (Refuse), or the oldest messages are dropped (DropOldest)."
                type: string
                enum:
                - Block
                - Refuse
                - DropOldest
              network:
                description: The BrokerNetwork that this rule is for. It cannot be changed.
                type: object
                required:
                - name
                properties:
                  name:
                    description: Its name.
                    type: string
                    maxLength: 63
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                  namespace:
                    description: Left out, this object's own.
                    type: string
                    maxLength: 63
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                x-kubernetes-validations:
                - rule: self == oldSelf
                  message: "cannot be changed: make another Destination"
          status:
            description: Whether the rule is in force.
            type: object
            properties:
              accepted:
                description: The last spec that was accepted. Its rule stays while a later one is refused.
                type: object
                x-kubernetes-preserve-unknown-fields: true
              conditions:
                description: Ready.
                x-kubernetes-list-type: map
                type: array
                items:
                  description: >-
                    Condition contains details for one aspect of the current state of this API
                    Resource.
                  type: object
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  properties:
                    lastTransitionTime:
                      description: >-
                        lastTransitionTime is the last time the condition transitioned from one status
                        to another. This should be when the underlying condition changed.  If that is not
                        known, then using the time when the API field changed is acceptable.
                      type: string
                      format: date-time
                    message:
                      description: >-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      type: string
                    observedGeneration:
                      description: >-
                        observedGeneration represents the .metadata.generation that the condition was
                        set based upon. For instance, if .metadata.generation is currently 12, but the
                        .status.conditions[x].observedGeneration is 9, the condition is out of date with
                        respect to the current state of the instance.
                      type: integer
                      format: int64
                    reason:
                      description: >-
                        reason contains a programmatic identifier indicating the reason for the
                        condition's last transition. Producers of specific condition types may define expected
                        values and meanings for this field, and whether the values are considered a
                        guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                x-kubernetes-list-map-keys:
                - type
              observedGeneration:
                description: The generation of the spec that this status is about.
                format: int64
                type: integer
    selectableFields:
    - jsonPath: .spec.network.name
