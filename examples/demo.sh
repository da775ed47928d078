#!/usr/bin/env bash
# Starts hub b with spokes a, c and d as local processes, publishes once on a, and shows that c
# and d get one copy each. SPANMQ names the binary; `make demo` builds the default one.
set -euo pipefail
cd "$(dirname "$0")/.."
spanmq=${SPANMQ:-${CARGO_TARGET_DIR:-target}/debug/spanmq}
topic=topic:prices.gold
scratch=$(mktemp -d)

stop() {
    local pid
    for pid in $(jobs -p); do kill "$pid" 2>/dev/null || true; done
    wait
    rm -rf "$scratch"
}
trap stop EXIT

# await PID FILE PATTERN: until the process has written a matching line.
await() {
    local deadline=$((SECONDS + 60))
    until grep -qs "$3" "$2"; do
        if ! kill -0 "$1" 2>/dev/null || ((SECONDS > deadline)); then
            echo "demo: gave up waiting for a line that matches $3" >&2
            cat "$scratch"/*.log >&2
            exit 1
        fi
        sleep 0.05
    done
}

address() {
    tr -d ' \n' <"$scratch/data/network.json" | sed -E "s/.*\"$1\":\{\"addresses\":\[\"([^\"]+).*/\1/"
}

echo '$ spanmq dev -f examples/hub-and-spoke.yaml --port 0'
"$spanmq" dev -f examples/hub-and-spoke.yaml --port 0 --data "$scratch/data" >"$scratch/dev.log" 2>&1 &
await $! "$scratch/dev.log" '^ready$'
for broker in a b c d; do echo "broker $broker is on $(address $broker)"; done

echo
subscribers=()
for broker in c d; do
    echo "\$ spanmq sub $topic -s $(address $broker) &"
    "$spanmq" sub $topic -s "$(address $broker)" >"$scratch/$broker.out" 2>"$scratch/$broker.log" &
    subscribers+=($!)
    await $! "$scratch/$broker.log" '^ready$'
done

echo "\$ spanmq pub $topic 2412.50 -s $(address a)"
id=$("$spanmq" pub $topic 2412.50 -s "$(address a)")
echo "$id"
await "${subscribers[0]}" "$scratch/c.out" .
await "${subscribers[1]}" "$scratch/d.out" .
stats=$("$spanmq" stats -s "$(address a)")
kill "${subscribers[@]}"
wait "${subscribers[@]}"

echo
for broker in c d; do
    copies=$(grep -c . "$scratch/$broker.out")
    echo "the subscriber on $broker got $copies copy: $(cat "$scratch/$broker.out")"
    ((copies == 1)) || exit 1
done
printf '\n$ spanmq trace %s\n' "$id"
"$spanmq" trace "$id" -s "$(address d)"
printf '\n$ spanmq stats\n%s\n' "$stats"
