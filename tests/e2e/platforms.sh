#!/usr/bin/env bash
# Clusters as they are: proxies, assigned IDs, IPv6, a CA of the user's own, and backups.
: "${work:?}" "${solo:?}" "${system:?}" "${namespace:?}" "${patience:?}" "${binary:?}" "${image:?}" "${demo_pods:?}"

through_a_proxy() {
  python_in_background tests/e2e/connect_proxy.py \
    "$(kubectl config view --minify -o 'jsonpath={.clusters[0].cluster.server}')" >"$work/proxy"
  await shows '^[0-9]' cat "$work/proxy"
  with_proxy() { env -i "KUBECONFIG=$KUBECONFIG" "HTTPS_PROXY=http://127.0.0.1:$(head -n 1 "$work/proxy")" "$@"; }
  with_proxy 'NO_PROXY=*' "$binary" topology --network demo -n "$namespace" >/dev/null
  same "tunnels with NO_PROXY" 0 "$(grep -c CONNECT "$work/proxy")"
  with_proxy "$binary" topology --network demo -n "$namespace" >/dev/null
  grep -q CONNECT "$work/proxy" || fail "the proxy was not used"
}

# The namespace is marked as OpenShift does it. The template then stands in for its assigning of IDs.
assigned_ids() {
  local namespace=$namespace-ids
  make_namespace "$namespace"
  kubectl annotate namespace "$namespace" openshift.io/sa.scc.uid-range=1000700/100
  jq '.spec.template.storage.whenDeleted = "Delete"' <<<"$solo" | k apply -f -
  await k get statefulset solo-spanmq-a
  same "fixed IDs" 0 "$({
    k get statefulset solo-spanmq-a -o json | jq .spec.template
    try_pod app inject=solo | jq .spec.initContainers
    k_system get deployment spanmq-operator -o json | jq .spec.template
  } | grep -cE 'runAsUser|runAsGroup|"fsGroup"')"
  edit solo '{"spec": {"template": {"pod": {"spec": {"securityContext":
    {"runAsUser": 1000700, "runAsGroup": 0, "fsGroup": 1000700}}}}}}'
  await_ready solo
  in_pod solo-spanmq pub queue:q stored </dev/null
  kubectl delete namespace "$namespace" --wait=false
}

# The operator is told that its pod has an IPv6 address. A pod's loopback always has one.
ipv6() {
  local before
  before=$(lives "${demo_pods[@]}")
  k_system set env deployment/spanmq-operator --field-manager helm POD_IPS=::1
  k_system rollout status deployment spanmq-operator --timeout "${patience}s"
  jq '.metadata.name = "six" | .spec.template.storage.whenDeleted = "Delete"' <<<"$solo" | k apply -f -
  await_ready six
  k exec six-spanmq-a-0 -- spanmq probe '[::1]:7401'
  refused '::1' k exec "${demo_pods[0]}" -- spanmq probe '[::1]:7401'
  same "the pods that worked" "$before" "$(lives "${demo_pods[@]}")"
  k delete bn six
  k_system delete deployment spanmq-operator --cascade=foreground
  chart
}

# As AKS does, another manager edits the webhook's namespaceSelector.
edited_webhook() {
  kubectl patch "mutatingwebhookconfiguration/spanmq-operator.$system" --field-manager admissionsenforcer --type json \
    --patch '[{"op": "replace", "path": "/webhooks/0/namespaceSelector",
      "value": {"matchExpressions": [{"key": "control-plane", "operator": "DoesNotExist"}]}}]'
  helm template spanmq charts/spanmq --namespace "$system" --kube-version 1.33.0 --show-only templates/webhook.yaml |
    kubectl apply --server-side --field-manager helm --dry-run=server -f - >/dev/null
  same "init containers" null "$(namespace=kube-system try_pod app inject=demo | jq .spec.initContainers)"
}

# A CA as cert-manager makes it by default. Then the network is deleted, and keeps its own CA.
own_ca() {
  local first
  jq '.metadata.name = "ours" | .spec.certificates.caSecretName = "company-ca"
    | .metadata.annotations["spanmq.io/rotation-step"] = "0s"' <<<"$solo" | k apply -f -
  await has_condition ours Degraded '^True BadCa: .*company-ca: it does not exist'
  openssl genrsa -traditional -out "$work/tls.key" 2048
  openssl req -x509 -days 90 -subj /CN=company -key "$work/tls.key" -out "$work/tls.crt"
  k create secret tls company-ca --cert "$work/tls.crt" --key "$work/tls.key"
  k annotate bn ours poke=1
  await_ready ours
  same "what clients trust" "$(<"$work/tls.crt")" "$(ca ours-spanmq-ca)"
  in_pod ours-spanmq pub queue:kept kept </dev/null

  edit ours '{"spec": {"certificates": null}}'
  await lacks "$(sed -n 2p "$work/tls.crt")" ca ours-spanmq-ca
  await prints null network ours .status.certificates.rotation
  first=$(ca ours-spanmq-ca)
  k delete bn ours --cascade=foreground
  k delete pod ours-client --ignore-not-found
  jq '.metadata.name = "ours" | .spec.template.storage.whenDeleted = "Delete"' <<<"$solo" | k apply -f -
  await_ready ours
  same "the CA" "$first" "$(ca ours-spanmq-ca)"
  same queue kept "$(in_pod ours-spanmq sub queue:kept --count 1 </dev/null)"
  k delete bn ours
  await prints "" k get secret ours-spanmq.ca --ignore-not-found
}

nightly_backup() {
  seq 3 | in_pod demo-spanmq pub queue:nightly >/dev/null
  sed "s|spanmq:latest|$image|; s|spanmq.io/default/|spanmq.io/$namespace/|" examples/backup.yaml | k apply -f -
  k create job backup --from cronjob/demo-backup
  k wait --for=condition=Complete --timeout="${patience}s" job/backup
  in_pod demo-spanmq queue purge queue:nightly </dev/null
  k create job restore --from cronjob/demo-backup --dry-run=client -o json |
    jq '.spec.template.spec.containers[0].args[0] = "restore"' | k create -f -
  k wait --for=condition=Complete --timeout="${patience}s" job/restore
  same queue "$(seq 3)" "$(in_pod demo-spanmq sub queue:nightly --count 3 </dev/null)"
  k delete cronjob/demo-backup pvc/demo-backups --wait=false
}
