#!/usr/bin/env bash
# Scenarios of what an operations team does to a network that is running.
: "${work:?}" "${solo:?}" "${system:?}" "${patience:?}" "${binary:?}" "${namespace:?}" "${image:?}" "${demo_pods:?}"

helm_test() {
  helm test spanmq --namespace "$system" --timeout "${patience}s" | grep -E '^Phase: +Succeeded'
  await prints "" k_system get bn,statefulsets,pvc -o name
}

paused() {
  local epoch
  replicas_of_d() { k get statefulset demo-spanmq-d -o 'jsonpath={.spec.replicas}'; }
  k annotate bn demo spanmq.io/paused=maybe
  await has_condition demo Degraded '^True InvalidSpec: .*spanmq.io/paused'
  k annotate --overwrite bn demo spanmq.io/paused=false
  await has_condition demo Progressing '^False Settled'
  k annotate --overwrite bn demo spanmq.io/paused=true
  await has_condition demo Progressing '^False Paused'
  has_condition demo Ready ^True

  # An edit waits, and what is changed by hand stays.
  epoch=$(network demo .status.epoch)
  edit demo '{"spec": {"limits": {"maxBodyBytes": "1Ki"}}}'
  await has_condition demo Ready '^False EditPaused'
  same epoch "$epoch" "$(network demo .status.epoch)"
  in_pod demo-spanmq-c pub topic:big "$(printf '%02000d' 0)" </dev/null
  k scale statefulset demo-spanmq-d --replicas 0
  await has_condition demo Degraded '^True BrokersNotReady: waiting for brokers: d'
  same "d's pods" 0 "$(replicas_of_d)"

  k annotate bn demo spanmq.io/paused-
  await_ready demo
  same "d's pods" 1 "$(replicas_of_d)"
  refused 1024 in_pod demo-spanmq-c pub topic:big "$(printf '%02000d' 0)" </dev/null
  restore_demo
}

# A hub that holds messages is renamed under load. Then a home dies, and is removed.
broker_removed() {
  shape() {
    jq --arg hub "$1" '.metadata.name = "day2" | .spec = {template: {storage: {whenDeleted: "Delete"}},
      brokers: [{name: "a"}, {name: $hub}], defaultHome: $hub}' <<<"$solo"
  }
  shape b | k apply -f -
  await_ready day2
  pod app-day2 inject=day2 | k create -f -
  await_pods app-day2
  seq 5000 | in_pod day2-spanmq-a pub queue:kept >/dev/null
  subscribe queue:moving app-day2
  start_flow queue:moving day2-spanmq

  # The old hub serves for as long as the new one cannot start.
  shape c | jq '.spec.brokers[1].template.pod.spec.nodeSelector = {none: "such"}' | k apply -f -
  await has_condition day2 Progressing '^True MovingHomes: .* from broker b to c'
  await prints '[true,"b","c","Copying",true]' \
    network day2 '.status | [.brokers.b.leaving, (.moves[0] | .from, .to, .phase, .bytesLeft > 0)]'
  flows queue:moving
  shape c | k apply -f -
  await_ready day2
  await prints "" k get statefulsets,services,pods,pvc -l spanmq.io/network=day2,spanmq.io/broker-name=b -o name
  end_flow queue:moving
  "$binary" backup "$work/backup" --network day2 -n "$namespace"
  same queue "$(seq 5000)" "$(in_pod day2-spanmq-a sub queue:kept --count 5000 </dev/null)"

  shape c | jq '.spec.brokers[1].template.pod.spec.nodeSelector = {none: "such"}' | k apply -f -
  await has_condition day2 Ready '^False BrokersNotReady'
  shape c | jq 'del(.spec.brokers[1], .spec.defaultHome)' | k apply -f -
  await has_condition day2 Degraded '^True RemovalBlocked: .*spanmq forget c'
  "$binary" forget c --yes --network day2 -n "$namespace"
  await_ready day2
  "$binary" restore "$work/backup" --network day2 -n "$namespace"
  same queue "$(seq 5000)" "$(in_pod day2-spanmq-a sub queue:kept --count 5000 </dev/null)"
  k delete pod/app-day2 bn/day2 --wait=false
}

# The new operator has another image, and so would give that to new networks.
operator_upgraded() {
  local before
  before=$(lives "${demo_pods[@]}")
  image=$image-next chart
  edit demo '{"spec": {"limits": {"maxBodyBytes": "2Mi"}}}'
  await_ready demo
  same image "$image" "$(network demo .status.image)"
  restore_demo
  same pods "$before" "$(lives "${demo_pods[@]}")"
  chart
}

# The cluster need not be able to grow a volume: this goes as far as the claim.
volumes_grow() {
  local claim=pvc/data-kept-spanmq-a-0 class before
  size() { edit kept "{\"spec\": {\"template\": {\"storage\": {\"size\": \"$1\"}}}}"; }
  requested() { k get "$claim" -o 'jsonpath={.spec.resources.requests.storage}'; }
  expansion() { kubectl patch storageclass "$class" --patch "{\"allowVolumeExpansion\": $1}"; }
  make_kept() { jq '.metadata.name = "kept" | .spec.brokers += [{name: "b"}]' <<<"$solo" | k apply -f -; }

  make_kept
  await_ready kept
  seq 1000 | in_pod kept-spanmq-b pub queue:kept >/dev/null
  before=$(lives kept-spanmq-{a,b}-0)
  class=$(k get "$claim" -o 'jsonpath={.spec.storageClassName}')
  expansion false

  size 5Gi
  await has_condition kept Degraded '^True StorageFixed: .*a, b$'
  size 2Ti
  await has_condition kept Degraded '^True VolumeCannotGrow: .*data-kept-spanmq-b-0: .*support resize'
  has_condition kept Ready ^True
  same "the claim" 10Gi "$(requested)"
  expansion true
  size 3Ti
  await has_condition kept Progressing '^True VolumeGrowing: .*data-kept-spanmq-a-0'
  same "the claim" 3Ti "$(requested)"
  expansion false
  same "the pods" "$before" "$(lives kept-spanmq-{a,b}-0)"

  # Deleted and applied again, it has a new CA and no status, and its messages.
  k delete bn kept --cascade=foreground
  await prints "" k get pods kept-client kept-spanmq-{a,b}-0 --ignore-not-found
  make_kept
  await_ready kept
  has_condition kept Degraded ^False
  same queue "$(seq 1000)" "$(in_pod kept-spanmq-b sub queue:kept --count 1000 </dev/null)"
  k delete bn kept --wait=false
}

# The broker's folder is a small tmpfs.
volume_fills() {
  local body
  jq '.metadata.name = "tiny" | .spec.template = {storage: {whenDeleted: "Delete"}, pod: {spec: {
    volumes: [{name: "tiny", emptyDir: {medium: "Memory", sizeLimit: "64Mi"}}],
    containers: [{name: "broker", volumeMounts: [{name: "tiny", mountPath: "/data"}]}]}}}' <<<"$solo" | k apply -f -
  await_ready tiny
  has_condition tiny Degraded ^False
  body=$(printf '%0100000d' 0)
  for _ in $(seq 700); do echo "$body"; done >"$work/bodies"
  refused DISK_FULL in_pod tiny-spanmq pub queue:full <"$work/bodies"
  await has_condition tiny Degraded '^True DiskFull: .*broker: a'
  await prints '[["VolumeNearlyFull","tiny-spanmq-a-0"]]' network tiny '[.status.problems[] | [.reason, .pod]]'
  has_condition tiny Ready ^True
  shows 'the disk of broker a is full' in_pod tiny-spanmq doctor queue:full </dev/null

  in_pod tiny-spanmq sub queue:full --timeout 2s </dev/null >/dev/null
  await has_condition tiny Degraded ^False
  in_pod tiny-spanmq pub queue:full again </dev/null
  k delete bn tiny --wait=false
}
