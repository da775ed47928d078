#!/usr/bin/env bash
# The network's CA rotates while the operator is killed, and lost certificates heal.
: "${solo:?}" "${namespace:?}"

# From the CA's Secret, which is written before anything else shows the step.
rotation_step() {
  k get secret demo-spanmq.ca -o json | jq -r '.data["state.json"] | @base64d | fromjson | .step'
}

# The kubelet would take a minute or two, which the default hour for a step allows for.
refresh() { k annotate --overwrite pod "$1" "refresh=$RANDOM"; }

ca_rotation() {
  local pods=(demo-spanmq-{a,b,c,d}-0) before old step far=$namespace-far
  afar() { namespace=$far "$@"; }

  # A sidecar in another namespace has only a copy of the CA.
  make_namespace "$far"
  edit demo "{\"spec\": {\"access\": {\"rules\": [{\"serviceAccount\": \"$far/*\", \"consume\": [\"queue:far\"]}]}}}"
  pod app-far inject=demo "namespace=$namespace" broker=d | afar k create -f -
  afar await_pods app-far
  await_ready demo
  afar subscribe queue:far app-far
  before=$(lives "${pods[@]}")
  old=$(ca demo-spanmq-ca)
  subscribe rotating demo-spanmq-c demo-spanmq-d
  start_flow rotating demo-spanmq-a

  k annotate --overwrite bn demo spanmq.io/rotation-step=15s "spanmq.io/rotate-ca=$RANDOM"
  for step in Trusting Issuing Dropping; do
    await prints "$step" rotation_step
    k_system delete pod -l app.kubernetes.io/component=operator --force --grace-period=0 2>/dev/null
    same "the step that the operator was killed in" "$step" "$(rotation_step)"
    await prints "$step" network demo .status.certificates.rotation
    refresh demo-client
    await prints "$(ca demo-spanmq-ca)" afar ca "demo-spanmq-ca.$namespace"
    afar refresh app-far
    flows rotating
    # A new connection works too.
    ask demo-spanmq topology .epoch >/dev/null
  done
  await shows CaRotated k get events --field-selector involvedObject.name=demo
  [[ $(ca demo-spanmq-ca) != *"$old"* ]] || fail "the old CA is still trusted"

  k delete secret/demo-spanmq-b.tls configmap/demo-spanmq-ca
  k annotate bn demo spanmq.io/rotation-step- spanmq.io/rotate-ca-
  await k get secret/demo-spanmq-b.tls configmap/demo-spanmq-ca
  end_flow rotating
  same "the brokers' pods" "$before" "$(lives "${pods[@]}")"
  await_ready demo

  # Its first connection outlived the old CA. The next is made under the new one.
  k delete pod demo-spanmq-d-0
  echo rotated | publish queue:far demo-spanmq-a
  got_one_copy queue:far
  restore_demo
  kubectl delete namespace "$far" --wait=false
}

foreign_secret() {
  local version
  version=$(k create secret generic solo-spanmq-a.tls -o 'jsonpath={.metadata.resourceVersion}')
  jq '.spec.brokers += [{name: "ca"}]' <<<"$solo" | k apply -f -
  await has_condition solo Degraded '^True NameTaken: Secret solo-spanmq-a.tls'
  same "what would mount it" "" "$(names statefulsets solo)"
  same Secrets "solo-spanmq-ca.tls solo-spanmq.ca" "$(names secrets solo)"
  k delete bn solo --cascade=foreground
  same "the foreign Secret" "$version" \
    "$(k get secret solo-spanmq-a.tls -o 'jsonpath={.metadata.resourceVersion}')"
}
