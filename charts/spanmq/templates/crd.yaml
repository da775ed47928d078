{{- if .Values.crds.install }}
# Generated from the operator's types by `make crds`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: brokernetworks.spanmq.io
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: spanmq.io
  scope: Namespaced
  names:
    kind: BrokerNetwork
    plural: brokernetworks
    singular: brokernetwork
    shortNames:
    - bn
    categories:
    - spanmq
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
    - name: Brokers
      type: string
      jsonPath: .status.readyBrokers
    - name: Bridges
      type: string
      jsonPath: .status.bridgesUp
    - name: Epoch
      type: integer
      jsonPath: .status.epoch
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Sites
      type: string
      jsonPath: .status.sitesAttached
      priority: 1
    - name: Site
      type: string
      jsonPath: .status.site
      priority: 1
    schema:
      openAPIV3Schema:
        description: A network of message brokers that behaves like one broker.
        type: object
        required:
        - spec
        properties:
          metadata:
            type: object
            properties:
              name:
                type: string
                maxLength: 44
          spec:
            description: The brokers, and how they may be linked.
            type: object
            properties:
              access:
                description: >-
                  Which ServiceAccounts may publish, consume and administer. Left out, those of
                  the network's own namespace may publish and consume.
                type: object
                properties:
                  allowOwnNamespace:
                    description: >-
                      Whether every ServiceAccount of the network's namespace may publish and consume
                      anything. The default is true.
                    type: boolean
                  networkPolicy:
                    description: >-
                      Makes a NetworkPolicy that lets only the network's namespace, and those that
                      the rules name, reach its brokers. The default is false.
                    type: boolean
                  origins:
                    description: >-
                      The web pages that may open a WebSocket to a broker, such as
                      "https://shop.example.com". The default is none. A page logs in like any other client.
                    type: array
                    items:
                      type: string
                      maxLength: 300
                      pattern: ^[-+.A-Za-z0-9]+://([-._A-Za-z0-9]+|\[[.:0-9A-Fa-f]+\])(:[0-9]{1,5})?/?$
                    maxItems: 256
                  rules:
                    description: >-
                      Whom else to let in, and for what. Rules only add. A change applies to open
                      streams too.
                    type: array
                    items:
                      type: object
                      properties:
                        admin:
                          description: "Whether it may make Admin calls: see every counter, client and queue, disconnect clients, and purge and delete queues. To browse or redrive it needs `consume` and `publish` too."
                          type: boolean
                        consume:
                          description: >-
                            Names or patterns that it may consume. A subscription must lie wholly within
                            one of them.
                          type: array
                          items:
                            type: string
                            maxLength: 263
                            pattern: ^(queue|topic):(//)?((\*|[^.*>\s]+)\.)*(\*|>|[^.*>\s]+)$
                          maxItems: 64
                        limits:
                          description: >-
                            What each of its accounts may use of one broker. An account's own rule comes
                            before its namespace's.
                          type: object
                          properties:
                            connections:
                              description: Open connections. One more is refused.
                              type: integer
                              format: int64
                              minimum: 1
                            messagesPerSecond:
                              description: How fast it may publish. Past it, it is slowed.
                              type: integer
                              format: int64
                              minimum: 1
                            storedBytes:
                              description: >-
                                The size of the messages that it has published, and that are still stored. Past
                                it, it is refused.
                              pattern: ^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+|[KMGTP]i|[mkMGTP])?$
                              x-kubernetes-int-or-string: true
                        manage:
                          description: >-
                            Names or patterns that it may list, browse, purge, redrive and trace. In a rule
                            for NAMESPACE/*, that namespace may also set their rules, with Destination
                            objects.
                          type: array
                          items:
                            type: string
                            maxLength: 263
                            pattern: ^(queue|topic):(//)?((\*|[^.*>\s]+)\.)*(\*|>|[^.*>\s]+)$
                          maxItems: 64
                        passwordSecretRef:
                          description: Where the user's password is. A change to that Secret applies with no restart.
                          type: object
                          required:
                          - key
                          - name
                          properties:
                            key:
                              description: The key in it. Line ends at the end of its value are not part of the password.
                              type: string
                              maxLength: 253
                              pattern: ^[-._A-Za-z0-9]+$
                            name:
                              description: A Secret in the network's namespace.
                              type: string
                              maxLength: 253
                              pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                        publish:
                          description: Names or patterns that it may publish to, such as "queue:orders.>".
                          type: array
                          items:
                            type: string
                            maxLength: 263
                            pattern: ^(queue|topic):(//)?((\*|[^.*>\s]+)\.)*(\*|>|[^.*>\s]+)$
                          maxItems: 64
                        serviceAccount:
                          description: >-
                            NAMESPACE/NAME, or NAMESPACE/* for all of a namespace. SITE/ before either
                            means that site's cluster. SITE/local/default is the clients on a joined machine's
                            loopback, and */local/default those of every site. A rule has this or `user`.
                          type: string
                          maxLength: 381
                          x-kubernetes-validations:
                          - rule: >-
                              self in ['', '*/local/default'] ||
                              self.matches('^([a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?/){1,2}([*]|[a-z0-9]([-.a-z0-9]*[a-z0-9])?)$')
                            message: >-
                              must be NAMESPACE/NAME or NAMESPACE/*, with or without SITE/ before it, or
                              */local/default
                          default: ""
                        sites:
                          description: >-
                            The sites where the user may log in, beside the first cluster. Each gets its
                            password's hash, and can act as the user.
                          type: array
                          items:
                            type: string
                            maxLength: 63
                            pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                          maxItems: 256
                        user:
                          description: The name that a client logs in with, if it has only a name and a password.
                          type: string
                          maxLength: 128
                          pattern: ^([A-Za-z0-9][-._@A-Za-z0-9]*)?$
                          default: ""
                      x-kubernetes-validations:
                      - rule: (size(self.serviceAccount) == 0) != (size(self.user) == 0)
                        message: a rule needs either serviceAccount or user
                      - rule: (size(self.user) > 0) == has(self.passwordSecretRef)
                        message: user and passwordSecretRef go together
                      - rule: size(self.user) > 0 || !has(self.sites)
                        message: only a user has sites
                    maxItems: 1024
                    x-kubernetes-list-type: map
                    x-kubernetes-list-map-keys:
                    - serviceAccount
                    - user
              brokers:
                description: The brokers of the network. Each replica of each is one pod with one volume.
                type: array
                items:
                  type: object
                  required:
                  - name
                  properties:
                    expose:
                      description: >-
                        Opens one port to the outside, for clients of every protocol and for other
                        sites.
                      type: object
                      properties:
                        annotations:
                          description: For the Service.
                          type: object
                          additionalProperties:
                            type: string
                        host:
                          description: The name or IP address that others dial. Left out, the load balancer's.
                          type: string
                          maxLength: 253
                        port:
                          description: >-
                            The port that others dial. The default is 7400. With NodePort it is the node
                            port, and the default is one that Kubernetes picks.
                          type: integer
                          format: int64
                          maximum: 65535
                          minimum: 1
                        type:
                          description: >-
                            The type of its Service. The default is LoadBalancer. ClusterIP is for a TCP
                            gateway of your own. It means nothing on a machine.
                          type: string
                          enum:
                          - LoadBalancer
                          - NodePort
                          - ClusterIP
                    name:
                      description: A DNS label. With the network's name it may have 44 characters.
                      type: string
                      maxLength: 44
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                    replicas:
                      description: "Pods that make up this broker: 1, the default, 3 or 5. It works while most of them do. The number can be changed while it runs, and keeps the data."
                      type: integer
                      format: int64
                      minimum: 0
                    site:
                      description: "The cluster or machine where this broker runs: the one that has used the invitation for this name. Left out, the first cluster."
                      type: string
                      maxLength: 63
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                    storeAndForward:
                      description: Lets this broker confirm its own producers while their homes are out of reach.
                      type: object
                      required:
                      - enabled
                      properties:
                        enabled:
                          description: >-
                            Whether the broker logs its producers' messages in an outbox, confirms them,
                            and takes them to their homes later. The network's Service leaves such a broker
                            out, so changing this replaces its pod.
                          type: boolean
                        maxBytes:
                          description: The most that the outbox holds. Left out, what the disk holds.
                          pattern: ^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+|[KMGTP]i|[mkMGTP])?$
                          x-kubernetes-int-or-string: true
                    template:
                      description: Overrides the network's template for this broker, field by field.
                      type: object
                      properties:
                        pod:
                          description: >-
                            A pod template (`metadata` and `spec`) that is merged into the operator's. The
                            broker's container is named "broker".
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        resources:
                          description: >-
                            CPU and memory for the broker's container. The memory limit is the broker's
                            budget, and is 1Gi by default.
                          type: object
                          properties:
                            limits:
                              description: The most that the container may use.
                              type: object
                              additionalProperties:
                                pattern: ^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+|[KMGTP]i|[mkMGTP])?$
                                x-kubernetes-int-or-string: true
                            requests:
                              description: What the scheduler sets aside.
                              type: object
                              additionalProperties:
                                pattern: ^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+|[KMGTP]i|[mkMGTP])?$
                                x-kubernetes-int-or-string: true
                        storage:
                          description: The broker's volume.
                          type: object
                          properties:
                            size:
                              description: >-
                                The size of the volume. The default is 10Gi. It can grow, if its StorageClass
                                allows, and cannot shrink.
                              pattern: ^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+|[KMGTP]i|[mkMGTP])?$
                              x-kubernetes-int-or-string: true
                            storageClassName:
                              description: >-
                                The StorageClass. Left out, the cluster's default. It is fixed once the broker
                                exists.
                              type: string
                            whenDeleted:
                              description: >-
                                Whether the volume claim is kept (Retain, the default) or deleted (Delete) when
                                its broker or the network is deleted, or its replica leaves because `replicas`
                                is lowered.
                              type: string
                              enum:
                              - Retain
                              - Delete
                  x-kubernetes-validations:
                  - rule: "!has(self.replicas) || self.replicas in [1, 3, 5]"
                    message: replicas must be 1, 3 or 5
                    fieldPath: .replicas
                maxItems: 256
                minItems: 1
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
              certificates:
                description: Who signs the brokers' certificates. Left out, a CA that the operator makes.
                type: object
                properties:
                  caSecretName:
                    description: >-
                      A Secret in the network's namespace, with a CA's certificate in tls.crt and its
                      key in tls.key. When that CA changes, the network rotates to the new one.
                    type: string
                    maxLength: 253
                    pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
              defaultHome:
                description: >-
                  The root of the tree, and the home of each destination that no rule gives one.
                  Left out, a replicated broker is chosen, or else the most central, and then kept.
                type: string
                maxLength: 44
              destinations:
                description: >-
                  Settings for queues and topics. Each setting of a destination comes from the
                  first matching rule that has it.
                type: array
                items:
                  type: object
                  required:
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
                      x-kubernetes-validations:
                      - rule: "!self.endsWith(':{name}') && !self.endsWith('://{name}')"
                        message: needs a fixed part, as in queue:dlq.{name}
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
                    home:
                      description: >-
                        The broker that stores these destinations' messages. After an edit, they move
                        there.
                      type: string
                      maxLength: 44
                    homes:
                      description: "In place of `home`: the brokers that store the partitions, in turn. A broker may be listed more than once. After an edit, the partitions move."
                      type: array
                      items:
                        type: string
                        maxLength: 44
                      maxItems: 64
                      minItems: 1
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
                      pattern: "^(queue|topic):"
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
                maxItems: 1024
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - match
              image:
                description: >-
                  The brokers' image. Left out, the operator's own is taken when the network is
                  created and then kept, so that upgrading the operator restarts no broker.
                type: string
              limits:
                description: Sizes past which a message is refused.
                type: object
                properties:
                  maxBodyBytes:
                    description: >-
                      The largest message body, up to 64Mi. The default is 3Mi. Generated gRPC stubs
                      receive 4 MiB unless told otherwise.
                    pattern: ^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+|[KMGTP]i|[mkMGTP])?$
                    x-kubernetes-int-or-string: true
              links:
                description: "The pairs of brokers that may be bridged. Loops are welcome: the operator picks a tree, and the other links stand by. Left out, any pair may link."
                type: array
                items:
                  type: object
                  required:
                  - from
                  - to
                  properties:
                    cost:
                      description: >-
                        The tree takes the cheapest path from the default home to each broker. The
                        default is 1.
                      type: integer
                      format: int64
                      maximum: 1000000
                      minimum: 1
                    from:
                      description: The broker that dials. Traffic flows both ways.
                      type: string
                      maxLength: 44
                    to:
                      description: The broker that is dialled.
                      type: string
                      maxLength: 44
                  x-kubernetes-validations:
                  - rule: self.from != self.to
                    messageExpression: "'broker \"%s\" cannot link to itself'.format([self.from])"
                maxItems: 1024
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - from
                - to
              template:
                description: Storage, resources and pod settings for every broker.
                type: object
                properties:
                  pod:
                    description: >-
                      A pod template (`metadata` and `spec`) that is merged into the operator's. The
                      broker's container is named "broker".
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  resources:
                    description: >-
                      CPU and memory for the broker's container. The memory limit is the broker's
                      budget, and is 1Gi by default.
                    type: object
                    properties:
                      limits:
                        description: The most that the container may use.
                        type: object
                        additionalProperties:
                          pattern: ^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+|[KMGTP]i|[mkMGTP])?$
                          x-kubernetes-int-or-string: true
                      requests:
                        description: What the scheduler sets aside.
                        type: object
                        additionalProperties:
                          pattern: ^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+|[KMGTP]i|[mkMGTP])?$
                          x-kubernetes-int-or-string: true
                  storage:
                    description: The broker's volume.
                    type: object
                    properties:
                      size:
                        description: >-
                          The size of the volume. The default is 10Gi. It can grow, if its StorageClass
                          allows, and cannot shrink.
                        pattern: ^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+|[KMGTP]i|[mkMGTP])?$
                        x-kubernetes-int-or-string: true
                      storageClassName:
                        description: >-
                          The StorageClass. Left out, the cluster's default. It is fixed once the broker
                          exists.
                        type: string
                      whenDeleted:
                        description: >-
                          Whether the volume claim is kept (Retain, the default) or deleted (Delete) when
                          its broker or the network is deleted, or its replica leaves because `replicas`
                          is lowered.
                        type: string
                        enum:
                        - Retain
                        - Delete
              join:
                type: object
                required:
                - invitationSecretName
                properties:
                  invitationSecretName:
                    description: >-
                      A Secret in this namespace, with what `spanmq invite` has printed under the key
                      `invitation`. It may be deleted once the site has joined.
                    type: string
                    maxLength: 253
                    pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                description: >-
                  Makes this cluster a site of another's network, in place of `brokers`. `spanmq
                  invite SITE -o yaml` prints it. An `image` or a `template` beside it is for this
                  site alone.
            x-kubernetes-validations:
            - rule: has(self.brokers) || has(self.join)
              message: needs brokers, or join
            - rule: "!has(self.join) || !has(self.access) && !has(self.brokers) && !has(self.certificates) && !has(self.defaultHome) && !has(self.destinations) && !has(self.limits) && !has(self.links)"
              message: "beside join there may be only image and template: the rest belongs in the first cluster"
            - rule: has(self.join) == has(oldSelf.join)
              message: "cannot change between brokers and join: is this the right cluster?"
            - rule: "!has(self.brokers) || !has(self.links) || ![self.brokers.transformMapEntry(i, b, {b.name: true})].exists(names, self.links.exists(item, has(item.from) && !(item.from in names)))"
              messageExpression: "'unknown broker \"%s\": it is not in spec.brokers'.format([self.brokers.transformMapEntry(i, b, {b.name: true})].map(names, self.links.filter(item, has(item.from) && !(item.from in names))[0].from))"
              fieldPath: .links
            - rule: "!has(self.brokers) || !has(self.links) || ![self.brokers.transformMapEntry(i, b, {b.name: true})].exists(names, self.links.exists(item, has(item.to) && !(item.to in names)))"
              messageExpression: "'unknown broker \"%s\": it is not in spec.brokers'.format([self.brokers.transformMapEntry(i, b, {b.name: true})].map(names, self.links.filter(item, has(item.to) && !(item.to in names))[0].to))"
              fieldPath: .links
            - rule: "!has(self.brokers) || !has(self.destinations) || ![self.brokers.transformMapEntry(i, b, {b.name: true})].exists(names, self.destinations.exists(item, has(item.home) && !(item.home in names)))"
              messageExpression: "'unknown broker \"%s\": it is not in spec.brokers'.format([self.brokers.transformMapEntry(i, b, {b.name: true})].map(names, self.destinations.filter(item, has(item.home) && !(item.home in names))[0].home))"
              fieldPath: .destinations
            - rule: "!has(self.brokers) || !has(self.defaultHome) || self.brokers.exists(b, b.name == self.defaultHome)"
              messageExpression: "'unknown broker \"%s\": it is not in spec.brokers'.format([self.defaultHome])"
              fieldPath: .defaultHome
          status:
            description: What the operator last saw.
            type: object
            properties:
              bridgesUp:
                description: Bridges that are up, out of all, such as "2/3".
                type: string
              brokers:
                description: Each broker, by name. A second cluster has only its own.
                additionalProperties:
                  description: Where a replica runs, and since when.
                  type: object
                  properties:
                    address:
                      description: HOST:PORT that reaches it from outside, if it is exposed.
                      type: string
                    counters:
                      description: Counts since it started, up to 30 seconds old. Absent while it is not attached.
                      type: object
                      properties:
                        consumers:
                          description: Consumers that are connected to this broker.
                          format: int64
                          type: integer
                        dequeue:
                          description: "Copies done with: confirmed by a consumer, or passed on where no confirmation is owed."
                          format: int64
                          type: integer
                        dispatch:
                          description: Copies handed to a consumer or a bridge.
                          format: int64
                          type: integer
                        duplicates:
                          description: Resent copies that were dropped.
                          format: int64
                          type: integer
                        enqueue:
                          description: Messages taken in, from a producer or a bridge.
                          format: int64
                          type: integer
                        forward:
                          description: Of those, to a bridge.
                          format: int64
                          type: integer
                        inflight:
                          description: Dispatched and not yet confirmed.
                          format: int64
                          type: integer
                        refused:
                          description: >-
                            Calls, subscriptions and batches that were refused for their token or for want
                            of a grant.
                          format: int64
                          type: integer
                    cutOff:
                      description: >-
                        Set while it has lost the rest of the network, and is left out of the network's
                        Service.
                      type: boolean
                    homes:
                      description: The patterns of the rules that make it a home.
                      items:
                        type: string
                      type: array
                    leader:
                      description: >-
                        The pod that leads it, or its only one. Absent while none is attached to the
                        operator.
                      type: string
                    leaving:
                      description: Set while the spec no longer has it, and it passes on what it holds.
                      type: boolean
                    node:
                      description: Its pod's node.
                      type: string
                    ready:
                      description: Whether it is attached to the operator and runs the current plan.
                      type: boolean
                    replicas:
                      description: Each replica, if it has several.
                      type: array
                      items:
                        description: Where a replica runs, and since when.
                        type: object
                        required:
                        - inStep
                        - pod
                        - role
                        properties:
                          inStep:
                            description: Whether it votes, and has caught up with the leader.
                            type: boolean
                          node:
                            description: Its pod's node.
                            type: string
                          pod:
                            description: The name of its pod.
                            type: string
                          restarts:
                            description: How often its pod's container has ended and started again.
                            type: integer
                            format: int64
                            minimum: 0
                          role:
                            description: >-
                              Leader or Follower; Learner while it is being given the log; Waiting while it
                              knows of no leader; Damaged until it can be rebuilt; or Absent while it is not
                              attached to the operator.
                            type: string
                            enum:
                            - Leader
                            - Follower
                            - Learner
                            - Waiting
                            - Damaged
                            - Absent
                          startedAt:
                            description: When its container started. It changes with each restart, and with each new pod.
                            type: string
                            format: date-time
                    restarts:
                      description: How often its pod's container has ended and started again.
                      type: integer
                      format: int64
                      minimum: 0
                    site:
                      description: Where it runs. Absent for the first cluster.
                      type: string
                    startedAt:
                      description: When its container started. It changes with each restart, and with each new pod.
                      type: string
                      format: date-time
                    storeAndForward:
                      description: Set if it stores and forwards.
                      type: boolean
                type: object
              certificates:
                description: When the certificates run out, and how a rotation of the CA stands.
                properties:
                  caExpires:
                    description: When the CA that signs runs out.
                    type: string
                    format: date-time
                  expires:
                    description: When the first broker's certificate runs out, unless the operator renews it.
                    type: string
                    format: date-time
                  rotation:
                    description: "The step, while the CA is rotated: Trusting both CAs, Issuing from the new, Dropping the old."
                    type: string
                  waitingFor:
                    description: What that step is waiting for.
                    type: string
                type: object
              conditions:
                description: >-
                  Ready, Progressing and Degraded, which are about this cluster's brokers. With
                  sites, the first cluster has SitesReady too, and each other has Attached.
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
              defaultHome:
                description: The root of the tree, and the home of each destination that no rule gives one.
                type: string
              epoch:
                description: >-
                  The number of the plan. It rises with each change of wiring or rules, and each
                  start of a broker.
                minimum: 0
                type: integer
                format: int64
              image:
                description: "The image that brokers run while the spec names none: the last that all of them ran."
                type: string
              links:
                description: The bridges, and up to 1024 other links.
                items:
                  type: object
                  required:
                  - from
                  - state
                  - to
                  properties:
                    from:
                      description: The broker that dials.
                      type: string
                    roundTripMs:
                      description: Of a bridge between sites, in milliseconds. Small changes are not written.
                      type: integer
                      format: int64
                      minimum: 0
                    state:
                      description: >-
                        Up or Down for a bridge. A link that is not in the tree is Standby, or Down
                        while it is avoided and does not work.
                      type: string
                      enum:
                      - Up
                      - Down
                      - Standby
                    to:
                      description: The broker that is dialled.
                      type: string
                type: array
              moves:
                description: Destinations that are on their way from one home to another.
                type: array
                items:
                  type: object
                  required:
                  - from
                  - phase
                  - to
                  properties:
                    bytes:
                      description: >-
                        What the moving queues and durable subscriptions hold. Absent while it is not
                        known.
                      type: integer
                      format: int64
                    bytesLeft:
                      description: About how much of that has not been copied.
                      type: integer
                      format: int64
                    from:
                      description: The broker that has been the home.
                      type: string
                    phase:
                      description: >-
                        Copying while the old home serves and the edit can be undone, and then
                        Switching.
                      type: string
                      enum:
                      - Copying
                      - Switching
                    to:
                      description: The broker that is to be.
                      type: string
              observedGeneration:
                description: The generation of the spec that this status is about.
                format: int64
                type: integer
              omitted:
                description: >-
                  The details that are left out, because a network this large would have too long
                  a status.
                type: array
                items:
                  type: string
              plan:
                description: A plan that an earlier release saved here. The operator moves it to a Secret.
                type: string
                x-kubernetes-validations:
                - rule: self == oldSelf
                  message: this definition is for a later operator
              problems:
                description: >-
                  What is wrong with the pods, their nodes and their volumes, and with sites. The
                  32 worst are listed.
                type: array
                items:
                  type: object
                  properties:
                    broker:
                      description: The broker that it concerns.
                      type: string
                    message:
                      description: What is wrong, and what to do.
                      type: string
                    node:
                      description: The node, if it concerns one.
                      type: string
                    pod:
                      description: The pod, if it concerns one.
                      type: string
                    reason:
                      description: >-
                        ReplicaDown, Unschedulable, RolloutHeld, VolumeNearlyFull, SharedNode,
                        SharedZone, Restarted, SiteNotJoined or SiteUnreachable.
                      type: string
                    site:
                      description: The site, if it concerns another than this one.
                      type: string
              readyBrokers:
                description: Brokers that run the plan, out of all, such as "3/4".
                type: string
              site:
                description: "In a second cluster: the site that it is."
                type: string
              sites:
                description: "In the first cluster: each other site, by name."
                type: object
                additionalProperties:
                  type: object
                  required:
                  - leaf
                  - since
                  - state
                  properties:
                    leaf:
                      description: Whether no other site's traffic passes through it.
                      type: boolean
                    problem:
                      description: Why it was last refused, or is of no use though it is attached.
                      type: string
                    since:
                      description: When its state last changed.
                      type: string
                      format: date-time
                    state:
                      description: >-
                        NotInvited; Invited; Attached while the operator hears it; Away once it has
                        joined and is not heard; or Removed while the spec no longer has it and it may hold
                        messages.
                      type: string
                      enum:
                      - NotInvited
                      - Invited
                      - Attached
                      - Away
                      - Removed
                    version:
                      description: The releases that run there, as it has last said.
                      type: string
              sitesAttached:
                description: Sites that the operator hears, out of all, such as "1/2".
                type: string
        x-kubernetes-validations:
        - rule: self.metadata.name.matches('^[a-z]([-a-z0-9]*[a-z0-9])?$')
          message: metadata.name must be a DNS label that starts with a letter
        - rule: "!has(self.spec.brokers) || !self.spec.brokers.exists(b, size(self.metadata.name) + size(b.name) > 44)"
          messageExpression: "'\"%s\" and \"%s\" have more than 44 characters together'.format([self.metadata.name, self.spec.brokers.filter(b, size(self.metadata.name) + size(b.name) > 44)[0].name])"
          fieldPath: .spec.brokers
---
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
{{- end }}
