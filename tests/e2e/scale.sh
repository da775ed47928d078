#!/usr/bin/env bash
# Many brokers, and many networks. They take minutes and print figures, so they run only by name:
#   E2E_BINARY=target/release/spanmq tests/e2e/run install thirty_brokers hundred_networks
: "${solo:?}" "${system:?}" "${writes:?}" "${passes:?}"

now_ms() { date +%s%3N; }

ready_networks() {
  k get bn -o json | jq '[.items[].status.conditions[]? | select(.reason == "NetworkUp")] | length'
}
are_ready() { (($(ready_networks) >= $1)); }

thirty_brokers() {
  local started
  # chain LAST: each broker is linked to the one before it, but b29 to LAST.
  chain() {
    jq --arg last "$1" '.metadata.name = "wide" | .spec = {
      brokers: [range(30) | {name: "b\(.)"}], defaultHome: "b0", template: {storage: {whenDeleted: "Delete"}},
      links: [(range(1; 29) | {from: "b\(.)", to: "b\(. - 1)"}), {from: "b29", to: $last}]}' <<<"$solo"
  }
  started=$(now_ms)
  chain b28 | k apply -f -
  k wait --for=condition=Ready --timeout=10m bn/wide
  echo "30 brokers were ready $(($(now_ms) - started)) ms after the apply"

  for last in b0 b14 b28; do
    started=$(now_ms)
    chain "$last" | k apply -f -
    k wait --timeout=1m bn/wide --for='jsonpath={.status.observedGeneration}'="$(network wide .metadata.generation)"
    k wait --timeout=1m bn/wide --for=condition=Ready
    echo "a link to $last was up $(($(now_ms) - started)) ms after the apply"
    shows "b29-$last Up" links wide >/dev/null
  done
  k delete bn wide --cascade=foreground
}

hundred_networks() {
  local before seen pid
  jq -c 'range(100) as $n | .metadata.name = "n\($n)" | .spec.template.storage.whenDeleted = "Delete"' \
    <<<"$solo" | k apply -f - >/dev/null
  # One node may have no room for the last few pods. A network that waits for its pod must be quiet too.
  patience=900 await are_ready 95

  # Each network is looked at every 30 s. The first round may still write what its broker has counted.
  seen=$(requests "$passes")
  await has_served_more "$passes" $((seen + 150))
  before=$(requests "$writes") seen=$(requests "$passes")
  await has_served_more "$passes" $((seen + 200))
  same "writes by an idle operator" "$before" "$(requests "$writes")"

  echo "$(ready_networks) of the networks are ready"
  # The kubelet's figure is the whole node's where pods have no cgroups of their own.
  for pid in $(pgrep -f 'spanmq operator'); do
    echo "the operator's peak, seen from this machine: $(grep VmHWM "/proc/$pid/status")"
  done
  k delete bn --all --wait=false >/dev/null
}
