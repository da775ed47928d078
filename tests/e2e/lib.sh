#!/usr/bin/env bash
# What the scenarios are written with. `run` sets these.
: "${work:?}" "${image:?}"

system=spanmq-e2e-system
namespace=spanmq-e2e
patience=180
clients=()

k() { kubectl --namespace "$namespace" "$@"; }
k_system() { kubectl --namespace "$system" "$@"; }

fail() {
  echo "e2e: $*" >&2
  exit 1
}

# same WHAT WANTED GOT
same() { [[ $3 == "$2" ]] || fail "$1: wanted '$2', got '$3'"; }

# await COMMAND...: until it succeeds.
await() {
  local deadline=$((SECONDS + patience))
  until "$@" &>"$work/await"; do
    ((SECONDS < deadline)) || fail "timed out on: $* ($(tail -n 5 "$work/await"))"
    sleep 0.5
  done
}

# prints WANTED COMMAND...
prints() { (same "${*:2}" "$1" "$("${@:2}" || echo failed)"); }

# shows PATTERN COMMAND...
shows() {
  local got
  got=$("${@:2}") || return
  echo "got '$got'"
  grep -q -- "$1" <<<"$got"
}

# refused CAUSE COMMAND...: it fails, and says CAUSE.
refused() {
  local said
  if said=$("${@:2}" 2>&1); then fail "was not refused for '$1': $said"; fi
  [[ $said == *"$1"* ]] || fail "wanted a refusal for '$1', got: $said"
}

# network NAME FILTER: what jq makes of a BrokerNetwork.
network() { k get bn "$1" -o json | jq -cr "$2"; }
edit() { k patch bn "$1" --type merge --patch "$2"; }

# condition NETWORK TYPE: "STATUS REASON: MESSAGE", once it is about the current spec.
condition() {
  network "$1" ".metadata.generation as \$now | .status.conditions[]?
    | select(.type == \"$2\" and .observedGeneration == \$now)
    | \"\(.status) \(.reason): \(.message)\""
}
has_condition() { shows "$3" condition "$1" "$2"; }

# A Service leads to a pod only a moment after the pod is ready.
await_ready() {
  local service
  await has_condition "$1" Ready ^True
  for service in $(network "$1" '.spec.brokers[].name'); do
    await ask "$1-spanmq-$service" topology .epoch
  done
}

links() { network "$1" '[.status.links[] | "\(.from)-\(.to) \(.state)"] | join(", ")'; }

# names KINDS NETWORK
names() {
  k get "$1" -l "spanmq.io/network=$2" -o json | jq -r '[.items[].metadata.name] | sort | join(" ")'
}

# pods_behind SERVICE
pods_behind() {
  k get endpointslices -l "kubernetes.io/service-name=$1" -o json |
    jq -r '[.items[].endpoints[]?.targetRef.name] | sort | join(" ")'
}

# lives POD...: changes if any of the pods is replaced, or its container restarts.
lives() {
  k get pod "$@" -o json | jq -c '[.items[] | .metadata.uid, .status.containerStatuses[].restartCount]'
}

# evict POD: as a drain does, and only as a trial.
evict() {
  jq -n --arg name "$1" '{apiVersion: "policy/v1", kind: "Eviction", metadata: {$name}}' |
    kubectl create --raw "/api/v1/namespaces/$namespace/pods/$1/eviction?dryRun=All" -f -
}

leader() { k_system get lease spanmq-operator -o 'jsonpath={.spec.holderIdentity}'; }

# requests PATTERN: how many requests with these labels the API server has served.
requests() {
  kubectl get --raw /metrics | grep '^apiserver_request_total' |
    awk -v pattern="$1" '$0 ~ pattern { sum += $NF } END { print sum + 0 }'
}
has_served_more() { (($(requests "$1") > $2)); }

# The image has no `sleep`, so the pod waits for a manifest that never comes.
start_client_pod() {
  k apply -f - <<END
apiVersion: v1
kind: Pod
metadata: {name: client}
spec:
  terminationGracePeriodSeconds: 0
  securityContext: {runAsNonRoot: true, runAsUser: 65532, seccompProfile: {type: RuntimeDefault}}
  containers:
    - name: client
      image: $image
      imagePullPolicy: IfNotPresent
      args: [plan, -f, "-"]
      stdin: true
      securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
END
  k wait --for=condition=Ready --timeout="${patience}s" pod/client
}

# in_pod SERVICE ARG...: the spanmq command, as a client in a pod.
in_pod() { k exec -i client -- spanmq "${@:2}" -s "$1:7400"; }

# ask SERVICE COMMAND FILTER
ask() { in_pod "$1" "$2" -o json </dev/null | jq -c "$3"; }

# destination TOPIC: where a TOPIC is asked for, `queue:NAME` will do too.
destination() { if [[ $1 == queue:* ]]; then echo "$1"; else echo "topic:$1"; fi; }

# subscribe TOPIC SERVICE...: returns when each has subscribed.
subscribe() {
  local service
  for service in "${@:2}"; do
    kubectl --namespace "$namespace" exec client -- spanmq sub "$(destination "$1")" \
      -s "$service:7400" >"$work/$1.$service.out" 2>"$work/$1.$service.err" &
    clients+=($!)
  done
  for service in "${@:2}"; do await shows '^ready$' cat "$work/$1.$service.err"; done
}

# publish TOPIC SERVICE: each line of stdin, which it notes for `got_one_copy`.
publish() {
  tee -a "$work/$1.sent" | in_pod "$2" pub "$(destination "$1")" --timeout 2m >/dev/null
}

# got_one_copy TOPIC: each subscriber got what was sent, in order, with no gap and nothing more.
got_one_copy() {
  local file
  for file in "$work/$1".*.out; do
    await grep -x "$(tail -n 1 "$work/$1.sent")" "$file"
    diff "$work/$1.sent" "$file" || fail "${file##*/} is not what was sent"
    if grep -i gap "${file%.out}.err"; then fail "${file##*/} has a gap"; fi
  done
}

# start_flow TOPIC SERVICE: publishes 20 numbers a second until `end_flow`.
start_flow() {
  touch "$work/flowing"
  for number in $(seq 20000); do
    [[ -e $work/flowing ]] || break
    echo "$number"
    sleep 0.05
  done | publish "$1" "$2" &
  flow=$!
  flows "$1"
}

# flows TOPIC: each subscriber gets something that was sent after this was called.
flows() {
  local file next
  await test -s "$work/$1.sent"
  next=$(($(wc -l <"$work/$1.sent") + 5))
  for file in "$work/$1".*.out; do await grep -x "$next" "$file"; done
}

end_flow() {
  flows "$1"
  rm "$work/flowing"
  wait "$flow" || fail "the publisher failed"
  got_one_copy "$1"
}

stop_clients() {
  rm -f "$work/flowing"
  if ((${#clients[@]})); then kill "${clients[@]}" 2>/dev/null || true; fi
  clients=()
}

show_cluster() {
  k get bn,statefulsets,pods,services,pvc
  k get bn -o json | jq '.items[].status.conditions'
  k get events --sort-by=.lastTimestamp | tail -n 30
  k_system logs --prefix --tail=40 -l app.kubernetes.io/component=operator
  k logs --prefix --tail=20 -l app.kubernetes.io/component=broker
}
