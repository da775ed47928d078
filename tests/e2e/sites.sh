#!/usr/bin/env bash
# The network `world`: a replicated hub and the spoke `near` in the first cluster, `east` in a second
# cluster, and `till` in a process on this machine. Each scenario stands on `sites_join`.
: "${shared:?}" "${work:?}" "${image:?}" "${binary:?}" "${system:?}" "${patience:?}" "${namespace:?}"

world=spanmq-e2e-sites
hub_port=30400

# second COMMAND...: in the second cluster.
second() { KUBECONFIG=${E2E_SECOND_KUBECONFIG:?} "$@"; }
# admin ARG...: the spanmq command on this machine, as the network's admin in one cluster.
admin() { "$binary" "$@" --network world -n "$world"; }
# till ARG...: the spanmq command, on the shop's loopback.
till() { "$binary" "$@" -s "$(shop_address)"; }
shop_address() { sed -n 's/.*broker till takes clients on //p' "$shared/shop.log"; }
node_address() { kubectl get nodes -o json | jq -r 'first(.items[].status.addresses[] | select(.type == "InternalIP")).address'; }
site_states() { network world '[.status.sites // {} | to_entries[] | "\(.key) \(.value.state)"] | join(", ")'; }
home_of() { ask world-spanmq 'queue ls' ".queues[] | select(.name == \"$1\").home"; }

# power_second up|down
power_second() {
  local -a command
  read -ra command <<<"${E2E_SECOND_POWER:-true}"
  "${command[@]}" "$1"
}

second_cluster() {
  local -a load
  read -ra load <<<"${E2E_SECOND_LOAD_IMAGE:?must be set with E2E_SECOND_KUBECONFIG}"
  strip -o "$work/spanmq" "$binary"
  touch "$shared/second-is-up"
  power_second up
  "${load[@]}" "$image" "$work/spanmq"
  "${load[@]}" "$image-next" "$work/spanmq"
  second make_namespace "$system"
  second chart
}

world_manifest() {
  jq -n --arg host "$(node_address)" --argjson port "$hub_port" --arg world "$world" '
    {publish: ["queue:>", "topic:>"], consume: ["queue:>", "topic:>"]} as $all
    | {apiVersion: "spanmq.io/v1alpha1", kind: "BrokerNetwork", metadata: {name: "world"}, spec: {
      brokers: [
        {name: "hub", replicas: 3, expose: {type: "NodePort", $host, $port}}, {name: "near"},
        {name: "east", site: "us", storeAndForward: {enabled: true}},
        {name: "till", site: "shop", storeAndForward: {enabled: true}}],
      destinations: [{match: "queue:us.>", home: "east"}],
      access: {networkPolicy: true, rules: [
        $all + {serviceAccount: "us/\($world)/default"},
        $all + {serviceAccount: "us/\($world)/world-spanmq-admin", admin: true},
        $all + {serviceAccount: "shop/local/default"}]}}}'
}

# start_shop [FLAG...]: `spanmq join`, until `stop_shop` or the scenario's end.
start_shop() {
  : >"$shared/shop.log"
  "$binary" join --data "$shared/shop" --port 0 "$@" </dev/null 2>"$shared/shop.log" &
  shop=$!
  clients+=("$shop")
}
await_shop() { await shows '^ready$' cat "$shared/shop.log"; }
stop_shop() { kill "$shop" && wait "$shop"; }

# A paused network's StatefulSets stay as they are put. With no hub, no site reaches the operator either.
first_cluster_down() {
  k annotate bn world spanmq.io/paused=true
  await has_condition world Progressing Paused
  k scale statefulset world-spanmq-hub --replicas 0
  await prints "" pods_behind world-exposed-hub
}
first_cluster_up() { k annotate bn world spanmq.io/paused-; }

await_sites() {
  await has_condition world SitesReady ^True
  await second has_condition world Ready ^True
  await second has_condition world Degraded ^False
}

sites_join() {
  local namespace=$world invitation
  make_namespace "$world"
  refused 'needs brokers, or join' manifest bad ''
  refused 'beside join' manifest bad 'join: {invitationSecretName: s}, brokers: [{name: a}]'

  k create service nodeport squatter --tcp 80 --node-port "$hub_port"
  world_manifest | k apply -f -
  await has_condition world Degraded "^True PortTaken: .*broker hub.*$hub_port"
  k delete service squatter
  k annotate bn world poke=1
  start_client_pod world
  k wait --for=condition=Ready --timeout="${patience}s" bn/world
  same "the hub's address" "$(node_address):$hub_port" "$(network world .status.brokers.hub.address)"
  same StatefulSets "world-spanmq-hub world-spanmq-near" "$(names statefulsets world)"
  has_condition world SitesReady '^False SitesNotJoined: .*shop, us'

  admin invite shop >"$work/shop-invitation"
  start_shop --invitation "$work/shop-invitation"
  admin invite us -o yaml >"$work/us.yaml"
  refused 'is this the right cluster' kubectl apply --dry-run=server -f "$work/us.yaml"
  await_shop

  # The cluster is first given the invitation that the shop has used.
  second make_namespace "$world"
  second k create secret generic world-spanmq-invitation --from-file "invitation=$work/shop-invitation" --save-config
  second kubectl apply -f "$work/us.yaml" --dry-run=client -o json | jq '.items[] | select(.kind == "BrokerNetwork")' | second k apply -f -
  await second has_condition world Ready '^False InvitationRefused: .*used already'
  second kubectl apply -f "$work/us.yaml"
  second k wait --for=condition=Ready --timeout="${patience}s" bn/world
  second start_client_pod world
  pod app-us inject=world | second k create -f -
  await_sites
  same sites "shop Attached, us Attached" "$(site_states)"
  same "the second cluster's StatefulSets" world-spanmq-east "$(second names statefulsets world)"
  refused 'runs it at the site "us"' try_pod app inject=world broker=east
  refused 'has none of that name in this cluster' second try_pod app inject=world broker=hub
  lacks SPANMQ_FALLBACK second try_pod app inject=world broker=east || fail "a broker with an outbox has a stand-in"
  pod app-afar inject=world "namespace=$world" | second k_system create -f -
  await second k_system get configmap "world-spanmq-ca.$world"
  second k_system delete pod app-afar --wait=false

  second k create -f - <<<'{apiVersion: spanmq.io/v1alpha1, kind: Destination, metadata: {name: mine},
    spec: {network: {name: world}, match: "queue:us.mine", maxDeliveries: 2}}'
  await prints NotFirstCluster second k get destination mine -o 'jsonpath={.status.conditions[0].reason}'

  invitation=$(second k get secret world-spanmq-invitation -o 'jsonpath={.data.invitation}' | base64 -d)
  # shellcheck disable=SC2329 # `lacks` calls it
  shown() { k get bn,events -o json && k_system logs --tail=-1 -l app.kubernetes.io/component=operator; }
  for invitation in "$invitation" "$(<"$work/shop-invitation")"; do
    lacks "${invitation: -24}" shown || fail "an invitation shows in the first cluster"
    lacks "${invitation: -24}" second shown || fail "an invitation shows in the second cluster"
  done
  second k delete secret world-spanmq-invitation
  second await_pods app-us world-client
  stop_shop
}

# A publishes in the second cluster. C is a JMS program in the shop, and D is in the first cluster.
sites_one_copy() {
  local namespace=$world classpath
  start_shop
  compile_jms "$work/jms"
  await_shop
  java -XX:TieredStopAtLevel=1 -cp "$classpath" Spoke "tcp://$(shop_address)" prices us.seen \
    >"$work/prices.jms.out" 2>"$work/prices.jms.err" &
  clients+=($!)
  subscribe prices world-spanmq-near
  await shows '^ready$' cat "$work/prices.jms.err"
  seq 100 | second publish prices app-us
  got_one_copy prices
  same "what the shop has sent back" "$(seq 100)" "$(second admin sub queue:us.seen --count 100 </dev/null)"
  same duplicates 0 "$(ask world-spanmq stats '[.brokers[].duplicates] | add')"
  await prints true network world '[.status.links[] | select(.from == "east" or .from == "till").roundTripMs > 0] | all'

  # Each cluster's brokers take its own tokens, and a site's account needs a rule.
  second ca world-spanmq-ca >"$work/ca.crt"
  second k create serviceaccount stranger
  second forward service/world-spanmq
  at_east() {
    "$binary" pub queue:tokens x -s "${forwarded:?}" --ca "$work/ca.crt" --token-file "$work/token" --server-name "world-spanmq.$world.svc"
  }
  second k create token default --audience "spanmq.io/$world/world" >"$work/token"
  at_east
  second k create token stranger --audience "spanmq.io/$world/world" >"$work/token"
  refused "us/$world/stranger" at_east
  k create token default --audience "spanmq.io/$world/world" >"$work/token"
  refused UNAUTHENTICATED at_east

  # A client outside both knows the hub by its address.
  "$binary" pub queue:tokens x -s "$(node_address):$hub_port" --ca "$work/ca.crt" --token-file "$work/token"
  stop_shop
}

# The shop is away meanwhile.
sites_under_load() {
  local namespace=$world old
  await prints "shop Away, us Attached" site_states
  has_condition world Ready ^True
  await shows SiteAway k get events --field-selector type=Warning,involvedObject.name=world
  subscribe queue:orders world-spanmq-near
  second start_flow queue:orders app-us

  old=$(network world .status.brokers.hub.leader)
  k delete pod "$old" --force --grace-period=0 2>/dev/null
  flows queue:orders
  await has_condition world Degraded ^False

  start_shop
  k patch bn world --type json --patch '[{"op": "add", "path": "/spec/destinations/-", "value": {"match": "queue:orders", "home": "east"}}]'
  await prints '"east"' home_of queue:orders
  await has_condition world Progressing '^False Settled'
  end_flow queue:orders
  stop_shop
}

site_alone() {
  local namespace=$world
  seq 100 | second in_pod app-us pub queue:us.kept >/dev/null
  first_cluster_down
  seq 500 | second in_pod app-us pub queue:backlog >/dev/null
  second k_system delete pod -l app.kubernetes.io/component=operator --wait=false
  second k delete pod world-spanmq-east-0
  # Only an operator that runs the site again would put this back.
  second k delete service world-spanmq
  await second k get service world-spanmq
  await second k wait --for=condition=Ready pod/world-spanmq-east-0
  await second has_condition world Attached '^False'
  await second has_condition world Ready ^True
  seq 501 1000 | second in_pod app-us pub queue:backlog --timeout 2m >/dev/null
  same "its own queue" "$(seq 100)" "$(second in_pod app-us sub queue:us.kept --count 100 </dev/null)"

  first_cluster_up
  await prints "shop Away, us Attached" site_states
  await has_condition world Ready ^True
  same "its outbox" "$(seq 1000)" "$(admin sub queue:backlog --count 1000 </dev/null)"
}

# The second cluster's broker is replicated and exposed, and then upgraded by that cluster alone.
site_replicas() {
  local namespace=$world before address
  before=$(lives world-spanmq-hub-{0,1,2})
  seq 100 | second in_pod app-us pub queue:us.grown >/dev/null
  k patch bn world --type json --patch "$(jq -n --arg host "$(second node_address)" '[
    {op: "add", path: "/spec/brokers/2/replicas", value: 3},
    {op: "add", path: "/spec/brokers/2/expose", value: {type: "NodePort", $host}}]')"
  await second k get service world-exposed-east
  address=$(second node_address):$(second k get service world-exposed-east -o 'jsonpath={.spec.ports[0].nodePort}')
  await prints "$address" network world .status.brokers.east.address
  second edit world "{\"spec\": {\"image\": \"$image-next\"}}"
  await prints "$image-next" second network world .status.image
  await prints '[true,true,true]' network world '[.status.brokers.east.replicas[].inStep]'
  await second has_condition world Degraded ^False
  same "the hub's pods" "$before" "$(lives world-spanmq-hub-{0,1,2})"

  second ca world-spanmq-ca >"$work/ca.crt"
  second k create token default --audience "spanmq.io/$world/world" >"$work/token"
  same "its queue, from outside" "$(seq 100)" \
    "$("$binary" sub queue:us.grown --count 100 -s "$address" --ca "$work/ca.crt" --token-file "$work/token" </dev/null)"

  k patch bn world --type json \
    --patch '[{"op": "remove", "path": "/spec/brokers/2/replicas"}, {"op": "remove", "path": "/spec/brokers/2/expose"}]'
  await prints world-spanmq-east-0 second names pods world
  await prints "" second k get service world-exposed-east --ignore-not-found
  await second has_condition world Degraded ^False
}

# The second cluster takes each step. The shop misses them all, and catches up.
site_away_in_rotation() {
  local namespace=$world old
  old=$(ca world-spanmq-ca)
  k annotate --overwrite bn world spanmq.io/rotation-step=1s "spanmq.io/rotate-ca=$RANDOM"
  await shows CaRotated k get events --field-selector involvedObject.name=world
  [[ $(ca world-spanmq-ca) != *"$old"* ]] || fail "the old CA is still trusted"
  same "the second cluster's CA" "$(ca world-spanmq-ca)" "$(second ca world-spanmq-ca)"
  refresh world-client
  second refresh app-us
  start_shop
  await_sites
  till pub queue:us.rotated after </dev/null
  same "what the shop has sent" after "$(second admin sub queue:us.rotated --count 1 </dev/null)"
  stop_shop
}

# "Losing the first cluster" in docs/sites.md.
first_cluster_lost() {
  local namespace=$world
  network world '{apiVersion, kind, metadata: {name: "world"}, spec}' >"$work/world.json"
  seq 100 | second admin pub queue:us.survivor >/dev/null
  kubectl delete namespace "$world" --timeout="${patience}s"
  seq 100 | second admin pub queue:waiting >/dev/null

  second k get secret world-spanmq.plan -o 'jsonpath={.data.plan\.pb\.gz}' >"$work/plan.txt"
  make_namespace "$world"
  kubectl annotate --local -f "$work/world.json" -o yaml "spanmq.io/recovered-plan=$(<"$work/plan.txt")" | k create -f -
  await has_condition world Degraded '^True StoreLost: .*spanmq forget hub'
  admin invite us -o yaml | second kubectl apply -f -
  admin invite shop >"$work/shop-invitation"
  start_shop --invitation "$work/shop-invitation"
  await prints "shop Attached, us Attached" site_states
  admin forget hub --yes
  k annotate bn world spanmq.io/recovered-plan-
  k wait --for=condition=Ready --for=condition=SitesReady --timeout="${patience}s" bn/world

  start_client_pod world
  second refresh app-us
  await_sites
  same "the site's own queue" "$(seq 100)" "$(admin sub queue:us.survivor --count 100 </dev/null)"
  same "its outbox" "$(seq 100)" "$(till sub queue:waiting --count 100 </dev/null)"
  await_pods world-client
  stop_shop
}

# It is shut out at once, while it still holds a queue.
site_removed() {
  local namespace=$world
  start_shop
  second admin pub queue:us.left behind </dev/null
  edit world "$(network world '{spec: {destinations: null, brokers: .spec.brokers | map(select(.site != "us"))}}')"
  await second has_condition world Ready '^False SiteRemoved'
  await has_condition world Degraded '^True RemovalBlocked: .*east still holds messages.*spanmq forget east'
  await has_condition world Ready ^True
  await prints "shop Attached, us Removed" site_states
  lacks east links world || fail "a removed site has a link"
  if second in_pod app-us pub queue:shut out --timeout 3s </dev/null; then fail "a removed site took a message"; fi

  admin forget east --yes
  await second has_condition world Ready '^False ShutOut: .*removed'
  await prints "shop Attached" site_states
  await prints "" second k get pods -l spanmq.io/broker-name=east -o name
  second k get pvc data-world-spanmq-east-0
  await_shop
  till pub queue:shut in </dev/null
  same "the queue" in "$(admin sub queue:shut --count 1 </dev/null)"
  stop_shop
}

# After a failure.
show_sites() {
  local namespace=$world
  [[ -e $shared/second-is-up ]] || return 0
  tail -n 20 "$shared/shop.log"
  show_cluster
  second show_cluster
  power_second down
}

sites_done() {
  rm -f "$shared/second-is-up"
  kubectl delete namespace "$world" --wait=false
  second kubectl delete namespace "$world" --wait=false
  power_second down
}
