export PATH := $(PATH):$(CURDIR)/target/tools/bin

SCRIPTS = $(shell grep -rlsE '^.!/(usr/bin/env |bin/)(ba)?sh' .ci bench examples tests tools)

.PHONY: test lint demo bench

# Every check that needs no cluster.
test: lint
	cargo test --workspace --locked

lint:
	tools/need shellcheck
	cargo fmt --all --check
	shellcheck --external-sources $(SCRIPTS)
	cargo clippy --workspace --all-targets --locked -- -D warnings

# Hub and spokes as local processes: one publication, one copy each.
demo:
	cargo build --locked
	examples/demo.sh

# spanmq beside nats-server, in one run.
bench:
	bench/run
