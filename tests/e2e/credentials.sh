#!/usr/bin/env bash
# Scenarios of who gets into a network.
: "${work:?}" "${namespace:?}" "${solo:?}"

bad_credentials() {
  # with FLAG...: publishes with only these flags. A file can come on stdin.
  with() { k exec -i demo-client -- spanmq pub topic:guarded hello -s demo-spanmq:7400 "$@"; }
  token() { k create token default --audience "spanmq.io/$namespace/$1"; }
  local ca=(--ca /spanmq/ca.crt)

  k apply -f - <<<"$solo"
  token demo | with "${ca[@]}" --token-file /dev/stdin
  refused 'no token' with "${ca[@]}" </dev/null
  token solo | refused audience with "${ca[@]}" --token-file /dev/stdin
  refused TLS with </dev/null
  await k get configmap solo-spanmq-ca
  ca solo-spanmq-ca | refused 'not from the CA given' with --ca /dev/stdin --token-file /spanmq/token
  k delete bn solo --cascade=foreground
}

other_namespace() {
  local shop=$namespace-shop copy=demo-spanmq-ca.$namespace manifest
  in_shop() { namespace=$shop "$@"; }
  checkout() { in_shop in_pod app-checkout "$@" </dev/null; }
  is_denied() { (refused PERMISSION_DENIED checkout "$@"); }

  # A ConfigMap that has the copy's name is left alone, and the copy comes once it has gone.
  make_namespace "$shop"
  in_shop k create serviceaccount checkout
  in_shop k create configmap "$copy" --from-literal ca.crt=foreign
  manifest=$(pod app-checkout inject=demo "namespace=$namespace" | jq '.spec.serviceAccountName = "checkout"')
  in_shop k create -f - <<<"$(jq '.spec.schedulingGates = [{name: "spanmq.io/test"}]' <<<"$manifest")"
  await shows "$shop/$copy: one that the operator did not make" \
    k_system logs --tail=-1 -l app.kubernetes.io/component=operator
  same "the foreign ConfigMap" foreign "$(in_shop ca "$copy")"
  in_shop k delete "configmap/$copy" pod/app-checkout
  in_shop k create -f - <<<"$manifest"
  in_shop await_pods app-checkout

  is_denied pub queue:orders.eu early
  edit demo "$(jq -n --arg account "$shop/checkout" '{spec: {access: {rules: [
    {serviceAccount: $account, publish: ["queue:orders.>"], consume: ["topic:prices.>"]}]}}}')"
  await_ready demo
  checkout pub queue:orders.eu admitted
  same queue admitted "$(in_pod demo-spanmq sub queue:orders.eu --count 1 </dev/null)"
  in_shop subscribe prices.tea app-checkout
  echo 3.20 | publish prices.tea demo-spanmq-a
  got_one_copy prices.tea
  is_denied pub queue:payroll x
  is_denied pub topic:prices.tea 0
  is_denied sub queue:orders.eu --timeout 5s
  is_denied sub 'topic:>' --timeout 5s
  is_denied stats

  restore_demo
  is_denied pub queue:orders.eu late
  await shows PERMISSION_DENIED cat "$work/prices.tea.app-checkout.err"

  in_shop k patch configmap "$copy" --patch '{"data": {"ca.crt": "stale"}}'
  await prints "$(ca demo-spanmq-ca)" in_shop ca "$copy"
  in_shop k delete pod app-checkout
  await prints "" in_shop k get configmap "$copy" --ignore-not-found
  kubectl delete namespace "$shop" --wait=false
}
