#!/usr/bin/env bash
# Many brokers, and many networks. They take minutes and print figures, so they run only by name:
#   E2E_BINARY=target/release/spanmq tests/e2e/run install thirty_brokers hundred_networks
: "${solo:?}" "${system:?}" "${writes:?}" "${passes:?}"

now_ms() { date +%s%3N; }

ready_networks() {
  k get bn -o json | jq '[.items[].status.conditions[]? | select(.reason == "NetworkUp")] | length'
}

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
  local before seen node pod
  jq -c 'range(100) as $n | .metadata.name = "n\($n)" | .spec.template.storage.whenDeleted = "Delete"' \
    <<<"$solo" | k apply -f - >/dev/null
  patience=900 await prints 100 ready_networks

  # Each network is looked at every 30 s. The first round may still write what its broker has counted.
  seen=$(requests "$passes")
  await has_served_more "$passes" $((seen + 150))
  before=$(requests "$writes") seen=$(requests "$passes")
  await has_served_more "$passes" $((seen + 200))
  same "writes by an idle operator" "$before" "$(requests "$writes")"

  read -r node pod < <(k_system get pods -l app.kubernetes.io/component=operator \
    -o 'jsonpath={.items[0].spec.nodeName} {.items[0].metadata.name}{"\n"}')
  kubectl get --raw "/api/v1/nodes/$node/proxy/stats/summary" | jq --arg pod "$pod" \
    '.pods[] | select(.podRef.name == $pod).containers[0].memory | {workingSetBytes, rssBytes}'
  k delete bn --all --wait=false >/dev/null
}
