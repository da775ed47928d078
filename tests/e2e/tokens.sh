#!/usr/bin/env bash
# Tokens and spec.access against a real API server.
: "${work:?}" "${namespace:?}"

# as_account ACCOUNT AUDIENCE ARG...: the spanmq command on this machine, through a forwarded port.
as_account() {
  k create token "$1" --audience "$2" >"$work/token"
  "${binary:?}" "${@:3}" --token-file "$work/token" --ca "$work/keys-ca" \
    --server-name "keys-spanmq.$namespace.svc" -s "${forwarded:?}"
}

has_keys() {
  k get secret keys-spanmq.plan -o json | jq -r '.data[]' | base64 -d | gunzip | grep -ac '[RE]S256'
}
has_no_keys() { ! has_keys; }
policy() { k get networkpolicy keys-spanmq -o json | jq -c "$1"; }

# With its keys hidden, the cluster is asked about each token.
hide_keys() {
  kubectl get clusterrolebinding system:service-account-issuer-discovery -o json |
    jq 'del(.metadata.resourceVersion, .metadata.uid)' >"$work/discovery"
  kubectl delete clusterrolebinding system:service-account-issuer-discovery
  kubectl get clusterrole spanmq-operator -o json | jq 'del(.metadata.resourceVersion)' >"$work/role"
  jq 'del(.rules[] | select(.nonResourceURLs))' "$work/role" | kubectl replace -f -
}

# The operator may take a minute to see them again, so no scenario that stops it may follow.
show_keys() {
  kubectl create -f "$work/discovery"
  kubectl replace -f "$work/role"
}

tokens() {
  local audience=spanmq.io/$namespace/keys one='brokers: [{name: a}]' reviews
  refused 'must be NAMESPACE/NAME' manifest bad "$one, access: {rules: [{serviceAccount: web}]}"
  refused 'consume[0]' manifest bad "$one, access: {rules: [{serviceAccount: a/b, consume: ['queue:a*']}]}"
  refused 'needs a fixed part' manifest bad "$one, destinations: [{match: 'topic:>', deadLetter: 'queue:{name}'}]"

  k apply -f - <<END
apiVersion: spanmq.io/v1alpha1
kind: BrokerNetwork
metadata: {name: keys}
spec:
  brokers: [{name: a}]
  template: {storage: {whenDeleted: Delete}}
  access:
    networkPolicy: true
    rules: [{serviceAccount: "shop/*", publish: ["queue:orders.>", "topic:*.é"]}]
END
  await has_condition keys Ready ^True
  await has_keys
  same 'admitted namespaces' "[\"shop\",\"$namespace\"]" \
    "$(policy '.spec.ingress[0].from[0].namespaceSelector.matchExpressions[0].values')"

  ca keys-spanmq-ca >"$work/keys-ca"
  forward pod/keys-spanmq-a-0
  reviews=$(requests 'resource="tokenreviews"')
  as_account default "$audience" pub queue:q signed
  as_account keys-spanmq-admin "$audience" stats
  refused 'Admin calls' as_account default "$audience" stats
  refused 'is for the audience "other"' as_account default other pub queue:q x
  same 'reviews while the keys are known' "$reviews" "$(requests 'resource="tokenreviews"')"

  hide_keys
  await has_no_keys
  as_account default "$audience" pub queue:q reviewed
  has_served_more 'resource="tokenreviews"' "$reviews" || fail "no token was reviewed"
  show_keys
  await prints 2 network keys .status.brokers.a.counters.refused

  # The rules apply although the rest of the spec is refused.
  edit keys '{"spec": {"limits": {"maxBodyBytes": "65Mi"}, "access": {"allowOwnNamespace": false}}}'
  await has_condition keys Degraded InvalidSpec
  await is_shut_out "$audience"
  edit keys '{"spec": {"limits": null, "access": null}}'
  await as_account default "$audience" pub queue:q again
  await prints '' names networkpolicies keys
  k delete bn keys
  await prints '' names serviceaccounts keys
}

is_shut_out() { (refused 'use this network' as_account default "$1" pub queue:q x); }
