#!/usr/bin/env bash
# Teams that look after their own destinations, and share one manifest.
: "${work:?}" "${solo:?}" "${namespace:?}" "${patience:?}"

teams() {
  local team=$namespace-team
  as_lead() { kubectl --namespace "$team" --as lead "$@"; }
  # declare_rule NAME FIELDS
  declare_rule() {
    as_lead apply -f - <<<"{apiVersion: spanmq.io/v1alpha1, kind: Destination, metadata: {name: $1},
      spec: {network: {name: ${3:-shared}, namespace: $namespace}, $2}}"
  }
  # shellcheck disable=SC2329 # `await` calls it
  verdict() { as_lead get destination "$1" -o json | jq -r '.status.conditions[]? | "\(.status) \(.reason): \(.message)"'; }
  # add MANAGER SPEC: as one of several who apply their own parts of the manifest.
  add() { jq ".metadata.name = \"shared\" | .spec = $2" <<<"$solo" | k apply --server-side --field-manager "$1" -f -; }

  make_namespace "$team"
  kubectl --namespace "$team" create rolebinding lead --clusterrole edit --user lead
  kubectl --namespace "$team" create rolebinding guest --clusterrole view --user guest
  await kubectl --namespace "$team" auth can-i list destinations.spanmq.io --as guest
  refused no kubectl --namespace "$team" auth can-i create destinations.spanmq.io --as guest
  refused no k auth can-i patch brokernetworks.spanmq.io --as lead

  add platform '{brokers: [{name: "a"}], template: {storage: {whenDeleted: "Delete"}},
    destinations: [{match: "queue:shop.capped", maxBytes: "2Mi"}],
    access: {rules: [{serviceAccount: "bank/*", manage: ["queue:bank.>"]}]}}'
  add shop "{destinations: [{match: \"topic:shop.>\", slowAfter: \"1s\"}],
    access: {rules: [{serviceAccount: \"$team/*\", manage: [\"queue:shop.>\"], publish: [\"queue:shop.>\"]}]}}"
  same "the merged lists" '[2,2]' "$(network shared '.spec | [.destinations, .access.rules | length]')"
  await_ready shared

  declare_rule orders 'match: "queue:shop.*", maxBytes: 1Ki, whenFull: Refuse'
  as_lead wait --for=condition=Ready --timeout="${patience}s" destination/orders
  declare_rule rival 'match: "queue:shop.orders", maxBytes: 9Gi'
  declare_rule theirs 'match: "queue:bank.in", maxBytes: 1Ki'
  declare_rule leak 'match: "queue:shop.x.y", deadLetter: "queue:bank.in"'
  declare_rule typo 'match: "queue:shop..x"'
  declare_rule stray 'match: "queue:shop.x"' nowhere
  await shows "^True Outranked: .*queue:shop.capped" verdict orders
  await shows "^False Conflict: .*$team/orders" verdict rival
  await shows '^False NotGranted: spec.match' verdict theirs
  await shows '^False NotGranted: spec.deadLetter' verdict leak
  await shows '^False InvalidSpec: spec.match' verdict typo
  await shows '^False NetworkNotFound' verdict stray
  has_condition shared Degraded ^False >/dev/null

  declare_rule orders 'match: "queue:shop.*", maxBytes: 9Ki, ackTimeout: 30d'
  await shows '^False InvalidSpec: spec.ackTimeout.*last accepted spec stands' verdict orders

  pod app-team inject=shared "namespace=$namespace" | kubectl --namespace "$team" create -f -
  namespace=$team await_pods app-team
  in_pod shared-spanmq pub queue:bank.in secret </dev/null
  in_team() { namespace=$team in_pod app-team "$@" </dev/null; }
  in_team pub queue:shop.orders one
  in_team pub queue:shop.capped one
  refused DESTINATION_FULL in_team pub queue:shop.orders "$(printf '%01018d' 0)"
  same "the team's queues" '[["queue:shop.capped",1,2097152],["queue:shop.orders",1,1024]]' \
    "$(in_team queue ls -o json | jq -c '[.queues[] | [.name, .depth, .maxBytes]]')"
  refused PERMISSION_DENIED in_team queue browse queue:bank.in

  as_lead delete destination orders
  await shows '^True InForce' verdict rival
  kubectl delete namespace "$team" --wait=false
  k delete bn shared
}
