#!/usr/bin/env bash
# But for the last two, each scenario leaves the network `demo` as examples/hub-and-spoke.yaml has it.
: "${shared:?}" "${work:?}" "${image:?}" "${binary:?}" "${system:?}" "${namespace:?}" "${patience:?}"

site_scenarios=second_cluster,sites_join,sites_one_copy,sites_under_load,site_alone
site_scenarios+=,site_replicas,site_away_in_rotation,first_cluster_lost,site_removed,sites_done
# Most of a scenario is waiting, so those that leave the operator and the node alone run side by side.
# shellcheck disable=SC2034,SC2054 # `run` reads it, commas and all
scenarios=(
  install hub_and_spoke idle
  refused_by_the_api_server,refused_in_status,from_outside,injection,bad_credentials,observing,python_examples,other_namespace,rewire,broker_pod_deleted,stored_messages,through_a_proxy,nightly_backup,jms+broker_removed,volumes_grow,broker_cut_off+volume_fills,helm_test,teams
  "sidecars_as_spokes,paused,bad_image+foreign_objects,foreign_secret,assigned_ids,own_ca+$site_scenarios"
  lease_lost+edited_webhook operator_deleted ipv6 operator_upgraded webhook_certificate ca_rotation replicas tokens+mesh
)
# shellcheck disable=SC2034
node_scenarios=(workers node_dies node_replaced workers_done)
# shellcheck disable=SC2034
last_scenarios=(namespaced network_deleted)

demo_pods=(demo-spanmq-{a,b,c,d}-0)
# For `requests`: what the operator writes, and what it reads once in each pass over a network.
writes='resource="brokernetworks".*verb="PUT"|verb="APPLY"'
writes+='|resource="(configmaps|secrets|mutatingwebhookconfigurations)".*verb="(PATCH|POST|PUT)"'
passes='resource="statefulsets",scope="namespace".*verb="LIST"'
operator_user=system:serviceaccount:$system:spanmq-operator
solo='{"apiVersion": "spanmq.io/v1alpha1", "kind": "BrokerNetwork",
  "metadata": {"name": "solo"}, "spec": {"brokers": [{"name": "a"}]}}'

chart() {
  helm upgrade --install spanmq "${E2E_CHART:-charts/spanmq}" --namespace "$system" --wait --timeout "${patience}s" \
    --set "image.repository=${image%:*},image.tag=${image##*:},image.pullPolicy=IfNotPresent" \
    "$@" >/dev/null
}

restore_demo() {
  k patch bn demo --type json \
    --patch "[{\"op\": \"replace\", \"path\": \"/spec\", \"value\": $(<"$shared/demo-spec")}]"
  await_ready demo
}

install() {
  make_namespace "$system"
  make_namespace "$namespace"
  chart
  kubectl wait --for=condition=Established crd/brokernetworks.spanmq.io
  await shows cheapest kubectl explain bn.spec.links.cost
  refused no kubectl auth can-i list secrets -A --as "$operator_user"
  refused no kubectl auth can-i patch mutatingwebhookconfigurations/other --as "$operator_user"
}

hub_and_spoke() {
  k apply -f examples/hub-and-spoke.yaml
  network demo .spec >"$shared/demo-spec"
  start_client_pod demo
  k wait --for=condition=Ready --timeout="${patience}s" bn/demo
  await_ready demo
  k get bn | grep -E '^demo +True +4/4 +3/3 +[0-9]+ '
  same links "a-b Up, c-b Up, d-b Up" "$(links demo)"

  subscribe once demo-spanmq-c demo-spanmq-d
  echo hello | publish once demo-spanmq-a
  got_one_copy once
  local table='[.[] | [.enqueue, .dequeue, .dispatch, .forward, .inflight, .consumers, .duplicates]]'
  await prints '[[1,1,1,1,0,1,0],[1,2,2,2,0,2,0],[1,1,1,0,0,2,0],[1,1,1,0,0,2,0]]' \
    ask demo-spanmq stats ".brokers | $table"
  await prints '[[1,1,1,1,0,0,0],[1,2,2,2,0,0,0],[1,1,1,0,0,1,0],[1,1,1,0,0,1,0]]' \
    network demo "[.status.brokers[].counters] | $table"
  await shows NetworkUp \
    k get events --field-selector involvedObject.name=demo
}

idle() {
  local before seen poke
  before=$(requests "$writes")
  ((before > 0)) || fail "the API server's metrics show no writes at all"
  for poke in 1 2 3; do
    seen=$(requests "$passes")
    k annotate --overwrite bn demo "poke=$poke"
    await has_served_more "$passes" "$seen"
  done
  same "writes by an idle operator" "$before" "$(requests "$writes")"
}

refused_by_the_api_server() {
  local two='brokers: [{name: a}, {name: b}]' long
  long=$(printf 'x%.0s' {1..42})
  refused 'unknown field "spec.linx"' manifest bad "$two, linx: []"
  refused 'unknown broker "x"' manifest bad "$two, links: [{from: a, to: b}, {from: x, to: b}]"
  refused 'unknown broker "z"' manifest bad "$two, links: [{from: a, to: z}]"
  refused 'unknown broker "h"' manifest bad "$two, defaultHome: h"
  refused 'unknown broker "r"' manifest bad "$two, destinations: [{match: 'topic:a', home: r}]"
  refused '"b" cannot link to itself' manifest bad "$two, links: [{from: b, to: b}]"
  refused 'Duplicate value: {"name":"a"}' manifest bad 'brokers: [{name: a}, {name: a}]'
  refused 'replicas must be 1, 3 or 5' manifest bad 'brokers: [{name: a, replicas: 2}]'
  refused "\"$long\" have more than 44" manifest bad "brokers: [{name: $long}]"
  refused 'starts with a letter' manifest 1st "$two"
  refused 'whenFull' manifest bad "$two, destinations: [{match: 'queue:a', whenFull: Drop}]"
  refused 'deadLetter' manifest bad "$two, destinations: [{match: 'queue:a', deadLetter: 'queue:*'}]"
  refused 'ackTimeout' manifest bad "$two, destinations: [{match: 'queue:a', ackTimeout: soon}]"
  manifest good "$two, destinations: [{match: 'queue:>', maxBytes: 1Gi, deadLetter: 'queue:d.{name}',
    maxDeliveries: 0, redelivery: {delay: 1m30s, multiplier: 1.5}, whenFull: DropOldest}]"
  refused 'maxBodyBytes' manifest bad "$two, limits: {maxBodyBytes: 3MB}"

  # The largest manifest stays within the rules' budget.
  manifest big "$(jq -nr '"broker-with-a-name-of-some-length-" as $b | {
    brokers: [range(256) | {name: "\($b)\(.)"}],
    links: [range(256) as $i | range(1; 5) | {from: "\($b)\($i)", to: "\($b)\(($i + .) % 256)"}],
    destinations: [range(1024) | {match: "topic:t\(.)", home: "\($b)255"}]} | tojson[1:-1]')"
}

refused_in_status() {
  local before epoch
  before=$(lives "${demo_pods[@]}") epoch=$(network demo .status.epoch)
  subscribe refusal demo-spanmq-d
  start_flow refusal demo-spanmq-a
  edit demo '{"spec": {"links": [{"from": "a", "to": "b"}, {"from": "c", "to": "b"}]}}'
  await has_condition demo Degraded '^True InvalidSpec: .*broker "d" is unreachable'
  same links "a-b Up, c-b Up, d-b Up" "$(links demo)"
  restore_demo

  edit demo '{"spec": {"template": {"pod": {"metadata": {"labels": {"not a label": "x"}}}}}}'
  await has_condition demo Degraded '^True Rejected: .*not a label'
  restore_demo

  edit demo '{"spec": {"template": {"storage": {"storageClassName": "other"}}}}'
  await has_condition demo Degraded '^True StorageFixed: .*a, b, c, d'
  restore_demo

  end_flow refusal
  same epoch "$epoch" "$(network demo .status.epoch)"
  same pods "$before" "$(lives "${demo_pods[@]}")"
  await shows unreachable \
    k get events --field-selector type=Warning,involvedObject.name=demo
}

from_outside() {
  outside() { env -i "KUBECONFIG=$KUBECONFIG" "PATH=$PATH" "HOME=$HOME" "$binary" "$@" -n "$namespace"; }
  subscribe outside demo-spanmq-d
  seq 1000 | tee "$work/outside.sent" | outside pub topic:outside --network demo >/dev/null
  got_one_copy outside
  same bridges '["Up","Up","Up"]' "$(outside topology -o json --network demo | jq -c '[.bridges[].state]')"
  refused 'has no network other' outside stats --network other
}

rewire() {
  local before
  before=$(lives "${demo_pods[@]}")
  subscribe rewire demo-spanmq-c demo-spanmq-d
  start_flow rewire demo-spanmq-a
  edit demo '{"spec": {
    "brokers": [{"name": "a"}, {"name": "b"}, {"name": "c"}, {"name": "d"},
      {"name": "e", "template": {"storage": {"whenDeleted": "Delete"}}}],
    "links": [{"from": "a", "to": "b"}, {"from": "c", "to": "b"}, {"from": "d", "to": "c"},
      {"from": "e", "to": "d"}, {"from": "d", "to": "b", "cost": 10}]}}'
  await_ready demo
  same links "a-b Up, c-b Up, d-c Up, e-d Up, d-b Standby" "$(links demo)"
  subscribe far demo-spanmq-e
  seq 100 | publish far demo-spanmq-a
  got_one_copy far
  end_flow rewire

  restore_demo
  await prints "" k get statefulsets,services,pods,pvc -l spanmq.io/broker-name=e -o name
  same pods "$before" "$(lives "${demo_pods[@]}")"
}

broker_pod_deleted() {
  k delete pod demo-spanmq-b-0
  await k wait --for=condition=Ready pod/demo-spanmq-b-0
  await_ready demo
  subscribe hub demo-spanmq-c demo-spanmq-d
  seq 1000 | publish hub demo-spanmq-a
  got_one_copy hub
  await shows 'waiting for brokers: b' \
    k get events --field-selector type=Warning,involvedObject.name=demo

  k delete service demo-spanmq
  await k get service demo-spanmq
}

stored_messages() {
  local before

  # A queue outlives its pod.
  seq 1000 | in_pod demo-spanmq-a pub queue:kept >/dev/null
  k delete pod demo-spanmq-b-0
  await k wait --for=condition=Ready pod/demo-spanmq-b-0
  await_ready demo

  # It moves with its home, while another broker's pod is replaced.
  before=$(lives "${demo_pods[@]:1}")
  edit demo '{"spec": {"destinations": [{"match": "queue:kept", "home": "c"}], "brokers": [
    {"name": "a", "storeAndForward": {"enabled": true}}, {"name": "b"}, {"name": "c"}, {"name": "d"}]}}'
  await_ready demo
  same home '"c"' "$(ask demo-spanmq-d 'queue ls' '.queues[] | select(.name == "queue:kept").home')"
  same queue "$(seq 1000)" "$(in_pod demo-spanmq-d sub queue:kept --count 1000 </dev/null)"
  await prints "${demo_pods[*]:1}" pods_behind demo-spanmq
  same "the other pods" "$before" "$(lives "${demo_pods[@]:1}")"

  # The home loses its volume.
  k delete pvc/data-demo-spanmq-c-0 pod/demo-spanmq-c-0 --wait=false
  await has_condition demo Degraded '^True StoreLost: .*spanmq forget c'
  await prints '["Up","Up","Up"]' ask demo-spanmq-d topology '[.bridges[].state]'
  refused STORE_LOST in_pod demo-spanmq-d pub queue:kept refused </dev/null
  "$binary" forget c --yes --network demo -n "$namespace"
  await_ready demo
  in_pod demo-spanmq-a pub queue:kept new </dev/null
  same queue new "$(in_pod demo-spanmq-d sub queue:kept --count 1 </dev/null)"
  restore_demo
}

operator_deleted() {
  local epoch first
  epoch=$(network demo .status.epoch)
  subscribe alone demo-spanmq-c
  start_flow alone demo-spanmq-a
  k_system delete deployment spanmq-operator --cascade=foreground
  end_flow alone

  # Only pods that ask for a sidecar depend on the operator.
  try_pod unlabelled >/dev/null
  refused 'failed calling webhook "inject.spanmq.io"' try_pod labelled inject=demo

  # With no operator, a broker comes back from the plan on its disk.
  k delete pod demo-spanmq-d-0
  await k wait --for=condition=Ready pod/demo-spanmq-d-0
  await prints '["Up","Up","Up"]' ask demo-spanmq-d topology '[.bridges[].state]'
  subscribe back demo-spanmq-d
  seq 100 | publish back demo-spanmq-a
  got_one_copy back

  # The saved plan and the status are lost too, and the new operator takes the brokers' plan.
  subscribe again demo-spanmq-c demo-spanmq-d
  start_flow again demo-spanmq-a
  k patch bn demo --subresource status --type json --patch '[{"op": "remove", "path": "/status"}]'
  k delete secret demo-spanmq.plan
  chart
  await_ready demo
  # The one new plan records d's start.
  same epoch "$((epoch + 1))" "$(network demo .status.epoch)"

  first=$(leader)
  k_system delete pod "$first"
  edit demo '{"spec": {"limits": {"maxBodyBytes": "1Ki"}}}'
  await_ready demo
  [[ $(leader) != "$first" ]] || fail "the lease did not change hands"
  refused 1024 in_pod demo-spanmq-c pub topic:big "$(printf '%02000d' 0)" </dev/null
  restore_demo
  end_flow again
}

mesh() {
  local services=(mesh-spanmq-{east,north,south,west}) service before
  k create -f examples/mesh.yaml --dry-run=client -o json |
    jq '.spec.template.storage.whenDeleted = "Delete" | .spec.links[3].cost = 2' | k apply -f -
  await_ready mesh
  same "bridges and links that stand by" '["3/3",3]' \
    "$(network mesh '.status | [.bridgesUp, (.links | map(select(.state == "Standby")) | length)]')"
  same homes '["topic:prices.>"]' "$(network mesh .status.brokers.east.homes)"
  subscribe prices.gold "${services[@]}"
  for service in "${services[@]}"; do
    seq -f "$service %g" 200 | publish prices.gold "$service"
  done
  got_one_copy prices.gold
  same duplicates 0 "$(ask mesh-spanmq stats '[.brokers[].duplicates] | add')"

  # A broker in transit cannot start, and south goes round it.
  before=$(links mesh)
  subscribe detour mesh-spanmq-south
  kubectl cordon --selector kubernetes.io/hostname
  k delete pod mesh-spanmq-east-0
  await shows 'south-east Down' links mesh
  seq 100 | publish detour mesh-spanmq-north
  await grep -x 100 "$work/detour.mesh-spanmq-south.out"
  kubectl uncordon --selector kubernetes.io/hostname
  await prints "$before" links mesh

  k delete bn mesh
  await prints "" names statefulsets,services,pods,pvc mesh
}

# One network goes from 1 replica to 3 and back, twice, and keeps a queue through all that befalls it.
replicas() {
  local pods=(ha-spanmq-a-{0,1,2}) first old follower claims
  claim_ids() { k get pvc "${pods[@]/#/data-}" -o 'jsonpath={.items[*].metadata.uid}'; }
  leading() { network ha .status.brokers.a.leader; }

  jq '.metadata.name = "ha" | .spec.brokers += [{name: "b"}] | .spec.template.storage.whenDeleted = "Delete"' \
    <<<"$solo" | k apply -f -
  await_ready ha
  seq 1000 | in_pod ha-spanmq-b pub queue:kept >/dev/null
  first=$(lives "${pods[0]}" ha-spanmq-b-0)
  edit ha '{"spec": {"brokers": [{"name": "a", "replicas": 3}, {"name": "b"}]}}'
  await_whole ha a
  same "the first pods" "$first" "$(lives "${pods[0]}" ha-spanmq-b-0)"
  await prints '2 1' k get pdb ha-spanmq-a -o 'jsonpath={.spec.minAvailable} {.status.disruptionsAllowed}'

  # With no operator, the leader's pod goes and another takes over: the node is closed to the first.
  old=$(leading)
  subscribe queue:flow ha-spanmq-b
  start_flow queue:flow ha-spanmq-a
  k_system scale deployment spanmq-operator --replicas 0
  await prints "" k_system get pods -o name
  kubectl cordon --selector kubernetes.io/hostname
  k delete pod "$old"
  flows queue:flow
  for follower in "${pods[@]}"; do [[ $follower == "$old" ]] || break; done
  refused 'disruption budget' evict "$follower"
  kubectl uncordon --selector kubernetes.io/hostname
  k_system scale deployment spanmq-operator --replicas 2
  await prints true network ha ".status.brokers.a.leader | . != null and . != \"$old\""
  await_whole ha a

  # A replica that loses its volume is rebuilt. That takes only a moment, so it is held up to be seen.
  follower=$(network ha 'first(.status.brokers.a.replicas[] | select(.role == "Follower").pod)')
  kubectl cordon --selector kubernetes.io/hostname
  k delete "pvc/data-$follower" "pod/$follower" --wait=false
  await has_condition ha Degraded "^True ReplicasNotReady: .*$follower"
  await has_condition ha Ready ^True
  kubectl uncordon --selector kubernetes.io/hostname
  await_whole ha a

  # A new template reaches every pod, the leader's last.
  old=$(leading)
  edit ha '{"spec": {"brokers": [{"name": "b"},
    {"name": "a", "replicas": 3, "template": {"pod": {"metadata": {"labels": {"round": "2"}}}}}]}}'
  await_whole ha a
  same "the pod replaced last" "3 $old" "$(k get pods -l round=2 -o json |
    jq -r '.items | "\(length) \(max_by(.metadata.creationTimestamp).metadata.name)"')"

  # With Retain, the replicas that leave keep their claims, and come back on them.
  edit ha '{"spec": {"template": {"storage": {"whenDeleted": "Retain"}}}}'
  claims=$(claim_ids)
  k patch bn ha --type json --patch '[{"op": "remove", "path": "/spec/brokers/1/replicas"}]'
  await_ready ha
  await prints "" k get pods "${pods[@]:1}" --ignore-not-found -o name
  k patch bn ha --type json --patch '[{"op": "add", "path": "/spec/brokers/1/replicas", "value": 3}]'
  await_whole ha a
  same "the claims" "$claims" "$(claim_ids)"

  edit ha '{"spec": {"template": {"storage": {"whenDeleted": "Delete"}}}}'
  k patch bn ha --type json --patch '[{"op": "remove", "path": "/spec/brokers/1/replicas"}]'
  await_ready ha
  await prints "data-${pods[0]} data-ha-spanmq-b-0" names pvc,pdb ha
  end_flow queue:flow
  same queue "$(seq 1000)" "$(in_pod ha-spanmq-b sub queue:kept --count 1000 </dev/null)"
  k delete bn ha
  await prints "" names statefulsets,services,pods,pvc ha
}

foreign_objects() {
  local version
  version=$(k create service clusterip solo-spanmq-a --tcp=80 -o 'jsonpath={.metadata.resourceVersion}')
  k apply -f - <<<"$solo"
  await has_condition solo Degraded '^True NameTaken: Service solo-spanmq-a'
  same children "" "$(names statefulsets,services solo)"
  k delete bn solo --cascade=foreground
  same "the foreign Service" "$version" \
    "$(k get service solo-spanmq-a -o 'jsonpath={.metadata.resourceVersion}')"
}

bad_image() {
  local before
  before=$(lives "${demo_pods[@]:1}")
  edit demo '{"spec": {"image": "localhost/missing:1",
    "template": {"pod": {"spec": {"containers": [{"name": "broker", "imagePullPolicy": "Never"}]}}}}}'
  await prints ErrImageNeverPull \
    k get pod demo-spanmq-a-0 -o 'jsonpath={.status.containerStatuses[0].state.waiting.reason}'
  await has_condition demo Progressing '^True BrokersNotReady: waiting for brokers: a; .*cannot get its image; a rollout waits'
  restore_demo
  same "the other pods" "$before" "$(lives "${demo_pods[@]:1}")"
}

namespaced() {
  chart --set namespaced=true
  refused no kubectl auth can-i list statefulsets --namespace "$namespace" --as "$operator_user"
  k_system apply -f - <<<"$solo"
  k_system wait --for=condition=Ready --timeout="${patience}s" bn/solo

  # Its webhook keeps to its namespace, and a release of the same name can serve another.
  namespace=$system await gets_sidecar inject=solo
  pod app inject=demo "namespace=$namespace" | refused 'serves only' k_system create -f -
  same "init containers" null "$(try_pod app inject=demo | jq .spec.initContainers)"
  system=$namespace chart --set namespaced=true,crds.install=false
  await gets_sidecar inject=demo
  namespace=$system gets_sidecar inject=solo
  helm uninstall spanmq --namespace "$namespace" --wait
}

network_deleted() {
  # With those of any replicas that have left.
  local claims
  claims=$(names pvc demo)
  [[ $claims == *data-demo-spanmq-d-0* ]] || fail "demo has only the claims '$claims'"
  # The chart goes first: nothing may hang on the operator.
  helm uninstall spanmq --namespace "$system" --wait
  await prints "" k_system get secret spanmq-operator.webhook spanmq-operator.metrics --ignore-not-found
  k delete bn demo --timeout="${patience}s"
  await prints "" names statefulsets,services,pods,endpointslices,controllerrevisions demo
  same "retained claims" "$claims" "$(names pvc demo)"
  kubectl delete namespace "$namespace" "$system" --timeout="${patience}s"
  kubectl delete crd {brokernetworks,destinations}.spanmq.io
}
