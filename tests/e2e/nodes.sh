#!/usr/bin/env bash
# Scenarios on three workers in three zones, whose power can be cut. Each stands on `workers`.
: "${work:?}" "${shared:?}" "${system:?}" "${namespace:?}" "${patience:?}" "${binary:?}"

loaded=(app-{near,side,far,hub,any})

node_in() { kubectl get nodes -l "topology.kubernetes.io/zone=zone-$1" -o 'jsonpath={.items[0].metadata.name}'; }
# worker_of NAMESPACE POD: the number of its node.
worker_of() {
  kubectl get node "$(kubectl -n "$1" get pod "$2" -o 'jsonpath={.spec.nodeName}')" -o json |
    jq -r '.metadata.labels["topology.kubernetes.io/zone"] | ltrimstr("zone-")'
}
# power start-node|kill-node NUMBER
power() {
  local -a command
  read -ra command <<<"${E2E_NODES:?}"
  "${command[@]}" "$@"
}
# nodes_of NAMESPACE SELECTOR: how many nodes its ready pods are on.
nodes_of() {
  kubectl -n "$1" get pods -l "$2" -o json |
    jq '[.items[] | select(.status.containerStatuses[0].ready and .metadata.deletionTimestamp == null).spec.nodeName] | unique | length'
}
# on_first_node: pins the pod on stdin to the node that is never cut.
on_first_node() { jq --arg node "$(<"$shared/first-node")" '.spec.nodeName = $node'; }
ready_behind() {
  kubectl -n "$1" get endpointslices -l "kubernetes.io/service-name=$2" -o json |
    jq -r '[.items[].endpoints[]? | select(.conditions.ready).nodeName] | unique | join(" ")'
}
doctor() { "$binary" doctor --network zones -n "$namespace"; }

# The hub has three replicas. `far` is behind `near`, which shares a node with the operator's leader
# and with `vault`, a home that has no replicas.
workers() {
  local worker first app
  kubectl get pods -n "$system" -o 'jsonpath={.items[0].spec.nodeName}' >"$shared/first-node"
  for worker in 1 2 3; do power start-node "$worker"; done
  kubectl cordon "$(<"$shared/first-node")"
  k_system rollout restart deployment spanmq-operator
  k_system rollout status deployment spanmq-operator --timeout "${patience}s"
  await prints 2 bash -c "kubectl -n $system get pods -l app.kubernetes.io/component=operator -o name | wc -l"
  same "the operator's nodes" 2 "$(nodes_of "$system" app.kubernetes.io/component=operator)"
  # The lease may have no holder yet, or name a pod that is gone.
  # shellcheck disable=SC2329 # `await` calls it
  leaders_worker() { worker_of "$system" "$(leader)" | grep -x '[1-3]'; }
  await leaders_worker
  first=$(leaders_worker)

  jq -n --argjson first "$first" '
    def on($name; $offset): {$name, template: {pod: {spec: {affinity: {nodeAffinity: {
      requiredDuringSchedulingIgnoredDuringExecution: {nodeSelectorTerms: [{matchExpressions: [{
        key: "topology.kubernetes.io/zone", operator: "In", values: ["zone-\(($first - 1 + $offset) % 3 + 1)", "zone-4"]}]}]}}}}}}};
    {apiVersion: "spanmq.io/v1alpha1", kind: "BrokerNetwork", metadata: {name: "zones"}, spec: {
      brokers: [{name: "hub", replicas: 3}, on("near"; 0), on("vault"; 0), on("side"; 1), on("far"; 2)],
      links: [{from: "near", to: "hub"}, {from: "vault", to: "hub"}, {from: "side", to: "hub"},
        {from: "far", to: "near"}, {from: "far", to: "side", cost: 10}],
      destinations: [{match: "queue:vault", home: "vault"}]}}' | k apply -f -
  place=on_first_node start_client_pod zones
  await_whole zones hub
  same "the hub's nodes" 3 "$(nodes_of "$namespace" spanmq.io/network=zones,spanmq.io/broker-name=hub)"
  same problems null "$(network zones .status.problems)"
  for app in "${loaded[@]}"; do
    if [[ $app == app-any ]]; then pod "$app" inject=zones; else pod "$app" inject=zones "broker=${app#app-}"; fi |
      on_first_node | k create -f -
  done
  await_pods "${loaded[@]}"
}

stamp() { while IFS= read -r line; do echo "$EPOCHREALTIME $line"; done; }

# Each application publishes 100 numbers a second to a queue of its own at the hub, and consumes them.
start_load() {
  local app client number
  touch "$work/flowing"
  publishers=()
  for app in "${loaded[@]}"; do
    client_command "$app"
    "${client[@]}" sub "queue:$1.$app" </dev/null 2>"$work/$app.err" > >(stamp >"$work/$app.got") &
    clients+=($!)
    for ((number = 0; ; number += 10)); do
      [[ -e $work/flowing ]] || break
      printf '%s\n' $((number + 1)) $((number + 2)) $((number + 3)) $((number + 4)) $((number + 5)) \
        $((number + 6)) $((number + 7)) $((number + 8)) $((number + 9)) $((number + 10))
      sleep 0.1
    done | in_pod "$app" pub "queue:$1.$app" --timeout 2m | stamp >"$work/$app.confirmed" &
    publishers+=($!)
  done
  load_flows
}

# Each application has a confirm and a delivery after this call.
load_flows() {
  local file now=$EPOCHSECONDS
  # shellcheck disable=SC2329 # `await` calls it
  is_later() { (($(tail -n 1 "$1" | cut -d . -f 1) > now + 1)); }
  for file in "${loaded[@]/%/.confirmed}" "${loaded[@]/%/.got}"; do await is_later "$work/$file"; done
}

# Every confirmed number has come once, and in order.
end_load() {
  local app count publisher
  rm "$work/flowing"
  for publisher in "${publishers[@]}"; do wait "$publisher" || fail "a publisher failed"; done
  for app in "${loaded[@]}"; do
    count=$(wc -l <"$work/$app.confirmed")
    await grep " $count\$" "$work/$app.got"
    diff <(seq "$count") <(cut -d ' ' -f 2 "$work/$app.got") >/dev/null || fail "$app did not get each number once, in order"
  done
}

starts_labelled_pod() {
  pod "$1" inject=zones | on_first_node | jq '.spec.containers[0].args = ["pub", "queue:started", "now"]
    | .spec.restartPolicy = "Never"' >"$work/$1.json"
  await k create -f "$work/$1.json"
  k wait --for='jsonpath={.status.containerStatuses[0].state.terminated.exitCode}=0' --timeout="${patience}s" "pod/$1"
}

# The node that has the operator's leader, a replica of the hub and the spoke in transit loses its power.
node_dies() {
  local worker node replica before number
  worker=$(worker_of "$namespace" zones-spanmq-near-0) node=$(node_in "$worker")
  replica=$(network zones ".status.brokers.hub.replicas[] | select(.node == \"$node\").pod")
  before=$(lives zones-spanmq-{side,far}-0)
  start_load dies
  power kill-node "$worker"

  # At once, while every Service still leads there.
  doctor >"$work/doctor" &
  clients+=($!)
  for number in $(seq 10); do in_pod zones-spanmq pub queue:at-once "$number" </dev/null >/dev/null; done
  wait "${clients[-1]}" || fail "doctor failed"
  starts_labelled_pod late
  load_flows
  await prints NotAnswering k get pod "$replica" -o 'jsonpath={.status.conditions[?(@.type=="Ready")].reason}'
  await lacks "$node" ready_behind "$namespace" zones-spanmq
  await lacks "$node" ready_behind "$system" spanmq-operator

  await has_condition zones Degraded "^True .*pod $replica of broker hub, on node $node"
  await shows "$replica.*$node" k get events --field-selector reason=ReplicaDown
  await shows "^$replica  *$node  *zone-$worker  *false" bash -c "'$binary' topology --network zones -n $namespace || true"
  edit zones '{"spec": {"template": {"resources": {"limits": {"memory": "1Gi"}}}}}'
  await has_condition zones Degraded '^True .*a rollout waits for'
  has_condition zones Degraded "pod $replica of broker hub, on node $node"
  await shows "a rollout waits for pod" doctor
  shows "pod $replica of broker hub, on node $node" doctor >/dev/null
  same "the brokers that are blamed" '["hub","near","vault"]' \
    "$("$binary" doctor --network zones -n "$namespace" -o json |
      jq -c '[.findings[] | select(.cause != "NO_CONSUMER").broker] | unique')"
  same "the healthy spokes" "$before" "$(lives zones-spanmq-{side,far}-0)"
  edit zones '{"spec": {"template": null}}'
  end_load
  echo "$worker" >"$shared/dead-worker"
}

# runbook NUMBER: runs that block of commands from the manual, as it is written.
runbook() {
  awk -v wanted="$1" '/^## / { inside = /A node that never returns/ }
    inside && /^```/ { on = /sh$/ && ++seen == wanted; next } on' docs/operations.md >"$work/runbook"
  PATH=$(realpath "$(dirname "$binary")"):$PATH NAMESPACE=$namespace NETWORK=zones bash -eu "$work/runbook"
}

# That node never returns, and another joins later.
node_replaced() {
  local node replica volume
  node=$(node_in "$(<"$shared/dead-worker")")
  replica=$(network zones ".status.brokers.hub.replicas[] | select(.inStep | not).pod")
  volume=$(k get pvc "data-$replica" -o 'jsonpath={.spec.volumeName}')
  kubectl patch pv "$volume" --patch '{"spec": {"persistentVolumeReclaimPolicy": "Delete"}}'
  seq 100 | in_pod zones-spanmq-side pub queue:kept >/dev/null

  NODE=$node runbook 1
  await shows "$replica gets a new volume" k get events --field-selector reason=Rebuilding
  await has_condition zones Degraded "pod $replica of broker hub cannot be scheduled: .*topology spread"
  power start-node 4
  await prints "$(node_in 4) true" network zones \
    ".status.brokers.hub.replicas[] | select(.pod == \"$replica\") | \"\\(.node) \\(.inStep)\""
  await prints true network zones .status.brokers.near.ready

  await shows "pod zones-spanmq-vault-0 of broker vault has its volume on node $node, which is gone" doctor
  BROKER=vault runbook 2
  await_whole zones hub
  in_pod zones-spanmq pub queue:vault new </dev/null
  same "the hub's nodes" 3 "$(nodes_of "$namespace" spanmq.io/network=zones,spanmq.io/broker-name=hub)"
  same queue "$(seq 100)" "$(in_pod zones-spanmq-near sub queue:kept --count 100 </dev/null)"
  same "the old volume" Retain "$(kubectl get pv "$volume" -o 'jsonpath={.spec.persistentVolumeReclaimPolicy}')"
  runbook 3 | grep "^$volume  *data-$replica"
}

workers_done() {
  k delete bn zones
  k delete pod "${loaded[@]}" --wait=false
  kubectl uncordon "$(<"$shared/first-node")"
}

# longest_pause SINCE APP...: between two confirms or two deliveries, in seconds.
longest_pause() {
  local app
  # shellcheck disable=SC2016 # it is awk's
  for app in "${@:2}"; do echo "$work/$app.confirmed" "$work/$app.got"; done | xargs awk -v since="$1" '
    FNR > 1 && $1 > since && $1 - last > most { most = $1 - last } { last = $1 } END { printf "%.1f", most }'
}

# Not a test, so it runs only by name: the pauses that docs/failover.md gives.
power_cuts() {
  local run worker node had cut started spoke
  local -a own others
  start_load cuts
  echo "| run | the node had | clients of other spokes | of its spoke | through Services | a labelled pod |"
  for run in $(seq "${E2E_CUTS:-10}"); do
    case $((run % 3)) in
      1) worker=$(worker_of "$system" "$(leader)") ;;
      2) worker=$(worker_of "$namespace" "$(network zones .status.brokers.hub.leader)") ;;
      0) worker=$((run / 3 % 3 + 1)) ;;
    esac
    node=$(node_in "$worker") had="" own=() others=()
    [[ $(worker_of "$system" "$(leader)") != "$worker" ]] || had+="the operator's leader, "
    [[ $(worker_of "$namespace" "$(network zones .status.brokers.hub.leader)") != "$worker" ]] || had+="the hub's leader, "
    for spoke in near side far; do
      if [[ $(network zones ".status.brokers.$spoke.node") == "$node" ]]; then own+=("app-$spoke") had+=$spoke; else others+=("app-$spoke"); fi
    done
    cut=$EPOCHREALTIME
    power kill-node "$worker"
    starts_labelled_pod "late-$run" >/dev/null
    started=$(awk "BEGIN { printf \"%.1f\", $EPOCHREALTIME - $cut }")
    load_flows
    await has_condition zones Degraded "on node $node"
    load_flows
    echo "| $run | $had | $(longest_pause "$cut" "${others[@]}") | $(longest_pause "$cut" "${own[@]}")" \
      "| $(longest_pause "$cut" app-hub app-any) | $started |"
    power start-node "$worker"
    await_whole zones hub
    await prints 2 k_system get deployment spanmq-operator -o 'jsonpath={.status.readyReplicas}'
    await prints '["far","near","side"]' ask zones-spanmq clients '[.consumers[] | select(.pod | test("app-(near|side|far)")).broker] | sort'
  done
  end_load
}
