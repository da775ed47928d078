#!/usr/bin/env bash
# What the scenarios are written with. `run` sets these.
: "${work:?}" "${image:?}" "${venv:?}" "${stubs:?}"

system=spanmq-e2e-system
namespace=spanmq-e2e
patience=180
clients=()

k() { kubectl --namespace "$namespace" "$@"; }
k_system() { kubectl --namespace "$system" "$@"; }

fail() {
  echo "e2e: ${FUNCNAME[*]:1:3}, line ${BASH_LINENO[1]}: $*" | tee "$work/cause" >&2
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

# differs OLD COMMAND...
differs() {
  local got
  got=$("${@:2}") && [[ $got != "$1" ]]
}

# shows PATTERN COMMAND...
shows() {
  local got
  got=$("${@:2}") || return
  echo "got '$got'"
  grep -q -- "$1" <<<"$got"
}

# lacks PATTERN COMMAND...
lacks() {
  local got
  got=$("${@:2}") && ! grep -- "$1" <<<"$got"
}

# refused CAUSE COMMAND...: it fails, and says CAUSE.
refused() {
  local said
  if said=$("${@:2}" 2>&1); then fail "was not refused for '$1': $said"; fi
  [[ $said == *"$1"* ]] || fail "wanted a refusal for '$1', got: $said"
}

# manifest NAME SPEC: tries a BrokerNetwork on the API server.
manifest() {
  k create --dry-run=server -f - <<END
{apiVersion: spanmq.io/v1alpha1, kind: BrokerNetwork, metadata: {name: $1}, spec: {$2}}
END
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
  if [[ $(k get "pod/$1-client" --ignore-not-found -o 'jsonpath={..ownerReferences[0].uid}') != $(network "$1" .metadata.uid) ]]; then
    # That of an earlier network of this name may still be there.
    k delete "pod/$1-client" --ignore-not-found
    start_client_pod "$1"
  fi
  await has_condition "$1" Ready ^True
  for service in $(network "$1" '.spec.brokers[].name'); do
    await ask "$1-spanmq-$service" topology .epoch
  done
}

# await_whole NETWORK BROKER: its three replicas are in step.
await_whole() {
  await prints '["Follower","Follower","Leader"]' \
    network "$1" "[.status.brokers.$2.replicas[]? | select(.inStep).role] | sort"
  await has_condition "$1" Degraded ^False
  await_ready "$1"
}

links() { network "$1" '[.status.links[] | "\(.from)-\(.to) \(.state)"] | join(", ")'; }

# ca CONFIGMAP
ca() { k get configmap "$1" -o 'jsonpath={.data.ca\.crt}'; }

# names KINDS NETWORK
names() {
  k get "$1" -l "spanmq.io/network=$2" -o json | jq -r '[.items[].metadata.name] | sort | join(" ")'
}

# pods_behind SERVICE
pods_behind() {
  k get endpointslices -l "kubernetes.io/service-name=$1" -o json |
    jq -r '[.items[].endpoints[]?.targetRef.name] | sort | join(" ")'
}

# lives POD...: changes if any of the pods is replaced, or a container restarts.
lives() {
  k get pod "$@" -o json |
    jq -c '[.items[] | .metadata.uid, (.status | .containerStatuses[], .initContainerStatuses[]?).restartCount]'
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

# pod NAME [LABEL=VALUE...]: a manifest, with those labels under spanmq.io/. The image has no `sleep`,
# so the pod waits for a manifest that never comes.
pod() {
  jq -n --arg name "$1" --arg image "$image" --args '{
    apiVersion: "v1", kind: "Pod",
    metadata: {$name, labels: ($ARGS.positional | map(split("=") | {"spanmq.io/\(.[0])": .[1]}) | add)},
    spec: {terminationGracePeriodSeconds: 1, containers: [{
      name: "app", $image, imagePullPolicy: "IfNotPresent", args: ["plan", "-f", "-"], stdin: true,
      securityContext: {runAsNonRoot: true, runAsUser: 65532, seccompProfile: {type: "RuntimeDefault"},
        allowPrivilegeEscalation: false, capabilities: {drop: ["ALL"]}}}]}}' "${@:2}"
}

await_pods() { k wait --for=condition=Ready --timeout="${patience}s" "${@/#/pod/}"; }

make_namespace() {
  kubectl create namespace "$1"
  kubectl label namespace "$1" pod-security.kubernetes.io/enforce=restricted
  await kubectl --namespace "$1" get serviceaccount default
}

# start_client_pod NETWORK: `NETWORK-client`, with the CA and the admin's token. It goes with the network.
# `place` may name a filter for its manifest.
start_client_pod() {
  await k get "serviceaccount/$1-spanmq-admin" "configmap/$1-spanmq-ca"
  pod "$1-client" | jq --arg network "$1" --arg audience "spanmq.io/$namespace/$1" \
    --argjson owner "$(network "$1" '{apiVersion, kind} + (.metadata | {name, uid})')" '
    .metadata.ownerReferences = [$owner]
    | .spec.serviceAccountName = "\($network)-spanmq-admin"
    | .spec.containers[0].volumeMounts = [{name: "spanmq", mountPath: "/spanmq"}]
    | .spec.volumes = [{name: "spanmq", projected: {sources: [
        {configMap: {name: "\($network)-spanmq-ca"}}, {serviceAccountToken: {path: "token", $audience}}]}}]' |
    "${place:-cat}" | k create -f -
}

# A client goes VIA a network's Service, or is in a pod `app-*` and goes via its sidecar.
# client_command VIA: sets `client` to the spanmq command that does so, and `flags` to its last flags.
client_command() {
  local name=$1
  flags=()
  if [[ $1 != app-* ]]; then
    name=${1%%-spanmq*}-client
    flags=(-s "$1:7400" --ca /spanmq/ca.crt --token-file /spanmq/token)
  fi
  client=(kubectl --namespace "$namespace" exec -i "$name" -c app -- spanmq)
}

# in_pod VIA ARG...: the spanmq command, as a client in a pod.
in_pod() {
  local client flags
  client_command "$1"
  "${client[@]}" "${@:2}" "${flags[@]}"
}

# forward TARGET [PORT]: sets `forwarded` to a local HOST:PORT that leads to PORT, or 7400, on its loopback.
forward() {
  : >"$work/forward"
  kubectl --namespace "$namespace" port-forward --address 127.0.0.1 "$1" ":${2:-7400}" >"$work/forward" &
  clients+=($!)
  await shows '^Forwarding from' cat "$work/forward"
  # shellcheck disable=SC2034 # the caller reads it
  forwarded=$(awk 'NR == 1 { print $3 }' "$work/forward")
}

# The image has no Python, so that runs here, with generated stubs.
python() { PYTHONPATH=$stubs PYTHONDONTWRITEBYTECODE=1 no_grpc_proxy=127.0.0.1 "$venv/bin/python" "$@"; }

# As `python`, until the scenario ends. That function's subshell would not pass the signal on.
python_in_background() {
  PYTHONPATH=$stubs PYTHONDONTWRITEBYTECODE=1 no_grpc_proxy=127.0.0.1 "$venv/bin/python" "$@" &
  clients+=($!)
}

# ask VIA COMMAND FILTER
ask() {
  local -a command
  read -ra command <<<"$2"
  in_pod "$1" "${command[@]}" -o json </dev/null | jq -c "$3"
}

# destination TOPIC: where a TOPIC is asked for, `queue:NAME` will do too.
destination() { if [[ $1 == queue:* ]]; then echo "$1"; else echo "topic:$1"; fi; }

# subscribe TOPIC VIA...: returns when each has subscribed; durably, if `durable` is set.
subscribe() {
  local service client flags
  for service in "${@:2}"; do
    client_command "$service"
    "${client[@]}" sub "$(destination "$1")" ${durable:+--durable "$service"} "${flags[@]}" \
      </dev/null >"$work/$1.$service.out" 2>"$work/$1.$service.err" &
    clients+=($!)
  done
  for service in "${@:2}"; do await shows '^ready$' cat "$work/$1.$service.err"; done
}

# publish TOPIC VIA: each line of stdin, which it notes for `got_one_copy`.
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

# start_flow TOPIC VIA: publishes 20 numbers a second until `end_flow`.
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
  k logs --prefix --tail=20 -l spanmq.io/inject -c spanmq-sidecar
}
