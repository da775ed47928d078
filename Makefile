export PATH := $(PATH):$(CURDIR)/target/tools/bin

SCRIPTS = $(shell grep -rlsE '^.!/(usr/bin/env |bin/)(ba)?sh' .ci bench examples tests tools)

.PHONY: test lint e2e demo bench crds

# Every check that needs no cluster.
test: lint
	cargo test --workspace --locked
	tests/python/run

lint:
	tools/need shellcheck actionlint helm
	cargo fmt --all --check
	cargo fmt --manifest-path bench/nats-load/Cargo.toml --check
	shellcheck --external-sources $(SCRIPTS)
	actionlint .github/workflows/*.yml
	helm lint --quiet --strict --kube-version 1.33.0 charts/spanmq
	cargo clippy --workspace --all-targets --locked -- -D warnings
	cargo clippy --manifest-path bench/nats-load/Cargo.toml --target-dir target/nats-load \
		--all-targets --locked -- -D warnings

# The chart, the operator and clients in pods: on kind, or on the cluster that tests/e2e/run is given.
e2e:
	cargo build --workspace --all-targets --locked
	tests/e2e/run

# Hub and spokes as local processes: one publication, one copy each.
demo:
	cargo build --locked
	examples/demo.sh

# spanmq beside nats-server, in one run; then a large backlog.
bench:
	bench/run

# Rewrites the CRD in crds/ and in the chart from the Rust types.
crds:
	SPANMQ_WRITE_CRDS=1 cargo test --workspace --test crd
