#!/usr/bin/env bash
# A broker that is cut off, and an operator that cannot renew its Lease.
: "${work:?}" "${solo:?}" "${system:?}" "${namespace:?}" "${patience:?}"

# `far` reaches the home only through `mid`, which is stopped.
broker_cut_off() {
  consumer_at() { ask chain-spanmq-home clients '[.consumers[].broker]' || true; }
  jq '.metadata.name = "chain" | .spec = {template: {storage: {whenDeleted: "Delete"}}, defaultHome: "home",
    brokers: [{name: "home"}, {name: "mid"}, {name: "far"}],
    links: [{from: "mid", to: "home"}, {from: "far", to: "mid"}]}' <<<"$solo" | k apply -f -
  await_ready chain
  pod app-chain inject=chain broker=far | k create -f -
  await_pods app-chain
  subscribe queue:across app-chain
  start_flow queue:across app-chain
  await prints '["far"]' consumer_at

  k annotate bn chain spanmq.io/paused=true
  await has_condition chain Progressing '^False Paused'
  k scale statefulset chain-spanmq-mid --replicas 0
  await prints chain-spanmq-home-0 pods_behind chain-spanmq
  await prints true network chain .status.brokers.far.cutOff
  flows queue:across
  same "the consumer's broker" '["home"]' "$(consumer_at)"
  # A client that names the broker can still use it.
  subscribe local chain-spanmq-far
  in_pod chain-spanmq-far pub topic:local --transient here </dev/null
  await grep -x here "$work/local.chain-spanmq-far.out"

  k annotate bn chain spanmq.io/paused-
  await prints "$(echo chain-spanmq-{far,home,mid}-0)" pods_behind chain-spanmq
  await prints '["far","far"]' consumer_at
  end_flow queue:across
  k delete bn/chain pod/app-chain --wait=false
}

# The API server refuses the leader's renewals, and the leader still has its brokers.
lease_lost() {
  local first ended
  first=$(leader)
  k_system get pod "$first" >/dev/null
  kubectl apply -f - <<END
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: spanmq-e2e}
spec:
  matchConstraints:
    resourceRules: [{apiGroups: [coordination.k8s.io], apiVersions: [v1], operations: [UPDATE], resources: [leases]}]
  validations: [{expression: "!has(object.spec.holderIdentity) || object.spec.holderIdentity != '$first'"}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: spanmq-e2e}
spec: {policyName: spanmq-e2e, validationActions: [Deny]}
END
  await differs "$first" leader
  await shows 'could not renew its lease in time' k_system logs --previous "$first"
  await shows Z k_system get pod "$first" -o 'jsonpath={.status.containerStatuses[0].lastState.terminated.finishedAt}'
  ended=$(k_system get pod "$first" -o 'jsonpath={.status.containerStatuses[0].lastState.terminated.finishedAt}')
  [[ ${ended%Z} < $(k_system get lease spanmq-operator -o 'jsonpath={.spec.acquireTime}') ]] ||
    fail "the old leader ran until $ended, after the new one had begun"
  kubectl delete validatingadmissionpolicybinding,validatingadmissionpolicy spanmq-e2e
  await_ready demo
}
