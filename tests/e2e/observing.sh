#!/usr/bin/env bash
# Scenarios of looking into a network: the kubectl plugin, the console and the metrics.
: "${work:?}" "${system:?}" "${namespace:?}" "${binary:?}"

plugin() { PATH=$(realpath "$(dirname "$binary")"):$PATH kubectl spanmq "$@" -n "$namespace" --network demo; }

# metrics NAMESPACE POD
metrics() { kubectl get --raw "/api/v1/namespaces/$1/pods/$2:7409/proxy/metrics"; }

# As the chart's PodMonitor scrapes. The API server's proxy would not pass the token on.
metrics_with_token() {
  local token
  token=$(k_system get secret spanmq-operator.metrics -o json | jq -r '.data.token | @base64d')
  curl --silent --fail --noproxy '*' -H "authorization: Bearer $token" "http://${forwarded:?}/metrics"
}

operators_metrics() {
  local pods pod
  pods=$(k_system get pods -l app.kubernetes.io/component=operator -o 'jsonpath={.items[*].metadata.name}')
  for pod in $pods; do metrics "$system" "$pod"; done
}

observing() {
  local id link
  pod app-seen inject=demo broker=a | k create -f -
  await_pods app-seen
  id=$(in_pod app-seen pub queue:seen one </dev/null)
  same trace "a published, a forwarded, b received, b stored" \
    "$(plugin trace "$id" -o json | jq -r '[.hops[] | "\(.broker) \(.event)"] | join(", ")')"
  same doctor NO_CONSUMER "$(plugin doctor queue:seen -o json | jq -r '.findings[].cause')"

  "$binary" console --port 0 --network demo -n "$namespace" >"$work/console" &
  clients+=($!)
  await shows '^http' cat "$work/console"
  link=$(<"$work/console")
  same console "$namespace/demo 4" "$(curl --silent --noproxy '*' "${link%#*}api" \
    -H "authorization: Bearer ${link#*#}" -H 'content-type: application/json' -d '{"call": "topology"}' |
    jq -r '"\(.label) \(.brokers | length)"')"

  forward pod/demo-spanmq-b-0 7409
  await shows '^spanmq_queue_depth{.*queue:seen.* 1.0$' metrics_with_token
  metrics "$namespace" demo-spanmq-b-0 >"$work/open-metrics"
  shows '^spanmq_home_depth{' cat "$work/open-metrics" >/dev/null
  if grep queue:seen "$work/open-metrics"; then fail "a scrape with no token names a queue"; fi
  shows '^spanmq_sidecar_cut_off{.* 0.0$' metrics "$namespace" app-seen >/dev/null
  await shows '^spanmq_network_condition{.*/demo",condition="Ready"} 1.0$' operators_metrics
  same "a broker's first log line" INFO "$(k logs demo-spanmq-b-0 | jq -rn input.level)"
  plugin queue delete queue:seen </dev/null
  k delete pod app-seen --wait=false
}
