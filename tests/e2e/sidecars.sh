#!/usr/bin/env bash
# Scenarios of the webhook, and of applications behind the sidecars that it adds.
: "${work:?}" "${system:?}" "${namespace:?}" "${patience:?}" "${stubs:?}" "${venv:?}"

# try_pod NAME [LABEL=VALUE...]: prints the pod as it would be admitted.
try_pod() { pod "$@" | k create --dry-run=server -o json -f -; }

# gets_sidecar LABEL=VALUE...
gets_sidecar() { try_pod app "$@" | jq -e '.spec.initContainers[0].name == "spanmq-sidecar"'; }

injection() {
  local admitted
  await gets_sidecar inject=demo
  same "init containers" null "$(try_pod unlabelled | jq .spec.initContainers)"
  refused 'names the network "dmeo"' try_pod app inject=dmeo
  refused 'namespace "nowhere" has none' try_pod app inject=demo namespace=nowhere
  refused 'names the broker "z"' try_pod app inject=demo broker=z

  admitted=$(try_pod app inject=demo)
  same "a pod that is admitted twice" "$(jq -S .spec <<<"$admitted")" \
    "$(k create --dry-run=server -o json -f - <<<"$admitted" | jq -S .spec)"

  # A Job and its own init container find the sidecar listening, and the Job is not kept alive by it.
  pod job inject=demo | jq '{apiVersion: "batch/v1", kind: "Job", metadata: {name: "job"}, spec: {
    backoffLimit: 0, template: {metadata: {labels: .metadata.labels}, spec: (.spec | {
      restartPolicy: "Never",
      initContainers: [.containers[0] + {name: "first", args: ["pub", "queue:jobs", "begun"]}],
      containers: [.containers[0] + {args: ["pub", "queue:jobs", "done"]}]})}}}' | k create -f -
  k wait --for=condition=Complete --timeout="${patience}s" job/job
  same "init containers and their exit codes" 'spanmq-sidecar 0, first 0' \
    "$(k get pods -l job-name=job -o json |
      jq -r '[.items[].status.initContainerStatuses[] | "\(.name) \(.state.terminated.exitCode)"] | join(", ")')"
  same queue $'begun\ndone' "$(in_pod demo-spanmq sub queue:jobs --count 2 </dev/null)"
  k delete job job
}

python_examples() {
  local forwarded
  pod app-python inject=demo | k create -f -
  await_pods app-python
  forward pod/app-python
  printf '{"item": "%s"}\n' tea milk scones | in_pod app-python pub queue:orders.new >/dev/null
  python_in_background examples/orders.py "$forwarded" >"$work/invoices"
  await prints "$(printf 'invoiced %s\n' tea milk scones)" cat "$work/invoices"
  k delete pod app-python --wait=false

  ca demo-spanmq-ca >"$work/ca.crt"
  k create token default --audience "spanmq.io/$namespace/demo" >"$work/token"
  forward service/demo-spanmq
  same direct.py "received hello" "$(python examples/direct.py "$forwarded" --ca "$work/ca.crt" \
    --token-file "$work/token" --server-name "demo-spanmq.$namespace.svc")"
}

# The hub is a replicated broker, and its spokes are the sidecars of three applications.
sidecars_as_spokes() {
  local apps=(app-{a,c,d}) app forwarded old before
  dispatched() { ask demo-spanmq-b stats .brokers.b.dispatch; }
  # one_copy_each WORD: C has one subscriber and D two, and the hub sends once to each sidecar.
  one_copy_each() {
    local first
    subscribe "$1.x" app-c app-d
    subscribe "$1.>" app-d
    first=$(dispatched)
    echo hello | publish "$1.x" app-a
    cp "$work/$1.x.sent" "$work/$1.>.sent"
    got_one_copy "$1.x"
    got_one_copy "$1.>"
    await prints $((first + 2)) dispatched
  }

  edit demo '{"spec": {"brokers": [{"name": "a"}, {"name": "b", "replicas": 3}, {"name": "c"}, {"name": "d"}]}}'
  for app in "${apps[@]}"; do pod "$app" inject=demo broker=b; done | k create -f -
  await_pods "${apps[@]}"
  await_whole demo b
  before=$(lives "${apps[@]}")
  one_copy_each spokes
  same "the pods behind the consumers" "[\"$namespace/app-c\",\"$namespace/app-d\"]" \
    "$(ask demo-spanmq clients '[.consumers[].pod | select(. != null and . != "")] | unique')"

  # The leader's pod goes while A publishes to C and D, and while a Python consumer waits.
  durable=yes subscribe steady app-c app-d
  start_flow steady app-a
  old=$(network demo .status.brokers.b.leader)
  forward pod/app-a
  same "the waiting consumer's message" "at last" \
    "$(python tests/e2e/waiting_consumer.py "$forwarded" kubectl --namespace "$namespace" delete pod "$old")"
  end_flow steady
  await_whole demo b
  one_copy_each later
  same "the applications" "$before" "$(lives "${apps[@]}")"
  same "the sidecars' warnings" "" "$(k logs --tail=-1 -l spanmq.io/broker=b -c spanmq-sidecar | grep -E 'WARN|ERROR')"

  k delete pod "${apps[@]}" --wait=false
  restore_demo
}

webhook_certificate() {
  local configuration=mutatingwebhookconfiguration/spanmq-operator.$system first
  bundle() { kubectl get "$configuration" -o 'jsonpath={.webhooks[0].clientConfig.caBundle}'; }
  render() { helm template spanmq charts/spanmq --kube-version 1.33.0; }
  # One call through the API server would try only one replica.
  # shellcheck disable=SC2329 # `await` calls it
  all_serve_trusted() {
    local replica forwarded
    bundle | base64 -d >"$work/bundle"
    # A pod from before the upgrade may still be listed, and nothing can be forwarded to it.
    for replica in $(k_system get pods -l app.kubernetes.io/component=operator -o json |
      jq -r '.items[].metadata | select(.deletionTimestamp == null).name'); do
      namespace=$system forward "pod/$replica" 7443
      curl -sS --noproxy '*' --cacert "$work/bundle" --connect-to "::$forwarded" "https://spanmq-operator.$system.svc/" || return
    done
  }

  same "a second rendering" "$(render)" "$(render)"
  first=$(bundle)
  chart --reuse-values --set sidecar.resources.limits.memory=99Mi
  same "the caBundle after an upgrade" "$first" "$(bundle)"
  await shows 99Mi try_pod app inject=demo

  kubectl patch "$configuration" --type json \
    --patch '[{"op": "remove", "path": "/webhooks/0/clientConfig/caBundle"}]'
  await prints "$first" bundle

  k_system delete secret spanmq-operator.webhook
  await differs "$first" bundle
  await all_serve_trusted
  await gets_sidecar inject=demo
}

# The image has no Java, so the program runs here, and reaches the pod's loopback through a forward.
jms() {
  local sidecar classpath forwarded
  with_ports() { pod app-jms inject=demo | jq --arg ports "$1" '.metadata.annotations["spanmq.io/ports"] = $ports'; }
  with_ports 616l6 | refused 'spanmq.io/ports is "616l6"' k create -f -
  with_ports '61616, 5672' | k create -f -
  compile_jms "$work/jms"
  await_pods app-jms
  forward pod/app-jms 61616
  sidecar=$forwarded
  forward pod/demo-spanmq-c-0
  ca demo-spanmq-ca >"$work/ca.crt"
  k create token default --audience "spanmq.io/$namespace/demo" >"$work/token"
  timeout "$patience" java -cp "$classpath" InCluster token "$forwarded" "$work/ca.crt" "$work/token" "$sidecar"
  k delete pod app-jms
  jms_user
}

# set_password TEXT: with the line end that `echo` adds.
set_password() {
  echo "$1" >"$work/password"
  k create secret generic billing-mq --from-file "password=$work/password" --dry-run=client -o json | k apply -f -
}

# The rest of `jms`. Each run has a forward of its own, since kubectl gives one up if a program exits while it is being written to.
jms_user() {
  local before staying one='brokers: [{name: a}]' secret='passwordSecretRef: {name: mq, key: password}'
  as_billing() { timeout "$patience" java -cp "$classpath" InCluster "$1" "$forwarded" "$work/ca.crt" "$work/password" "${@:2}"; }
  refused 'either serviceAccount or user' manifest bad "$one, access: {rules: [{admin: true}]}"
  refused 'either serviceAccount or user' manifest bad "$one, access: {rules: [{serviceAccount: a/b, user: u, $secret}]}"
  refused 'go together' manifest bad "$one, access: {rules: [{user: u}]}"
  refused 'rules[0].user' manifest bad "$one, access: {rules: [{user: a/b, $secret}]}"
  refused 'Duplicate value' manifest bad "$one, access: {rules: [{user: u, $secret}, {user: u, $secret}]}"
  manifest good "$one, access: {rules: [{user: u, $secret}, {user: v, $secret}, {serviceAccount: a/b}, {serviceAccount: a/c}]}"

  before=$(lives demo-spanmq-{a,b,c,d}-0)
  edit demo '{"spec": {"access": {"rules": [{"user": "billing", "passwordSecretRef": {"name": "billing-mq", "key": "password"},
    "publish": ["topic:invoices", "queue:browsed"], "consume": ["topic:invoices", "queue:browsed"]}]}}}'
  await has_condition demo Degraded '^True PasswordUnusable: user billing .* Secret billing-mq does not exist'
  set_password first-sesame
  await has_condition demo Degraded ^False
  await_ready demo
  forward pod/demo-spanmq-c-0
  as_billing user a-guess

  forward pod/demo-spanmq-c-0
  as_billing stay >"$work/stay" &
  staying=$!
  await shows '^ready$' cat "$work/stay"
  set_password second-sesame
  wait "$staying" || fail "the connection with the old password was not sent away: $(<"$work/stay")"
  forward pod/demo-spanmq-c-0
  as_billing user first-sesame
  same "the brokers' pods" "$before" "$(lives demo-spanmq-{a,b,c,d}-0)"

  lacks sesame k get bn,events -o json || fail "a password is in a status or an event"
  lacks sesame k logs demo-spanmq-c-0 || fail "a password is in a broker's log"
  lacks sesame k_system logs --tail=-1 -l app.kubernetes.io/component=operator || fail "a password is in the operator's log"
  restore_demo
  k delete secret billing-mq
}
