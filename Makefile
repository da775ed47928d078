export PATH := $(PATH):$(CURDIR)/target/tools/bin

SCRIPTS = $(shell grep -rlsE --exclude-dir=node_modules '^.!/(usr/bin/env |bin/)(ba)?sh' .ci bench examples fuzz/run tests tools)

JARS ?= /usr/share/java
DURATION ?= 1m
NEED_FOR_CHAOS = tools/need ip nft javac $(JARS)/activemq-client.jar && bash -e tests/python/stubs.sh
BUILD_CHAOS = cargo build --workspace --bins --examples --locked

.PHONY: test with-python without-python lint lint-java e2e upgrade budget chaos chaos-cluster chaos-sites chaos-build chaos-planted fuzz demo bench crds dist packaging

# Every check that needs no cluster.
test: lint
	tools/need openssl unshare mount
	cargo test --workspace --locked
	$(MAKE) --jobs=2 --output-sync=line with-python without-python

# These mostly wait, so the two lists run side by side. Those of the first share Python's stubs.
with-python:
	tests/python/run
	tests/protocols/run
	tests/workers/run

without-python:
	tests/jms/run
	tests/monitoring/run
	tests/console/run

lint:
	tools/need shellcheck actionlint helm cargo-deny
	cargo deny --locked check licenses bans sources
	tools/layers
	cargo fmt --all --check
	cargo fmt --manifest-path bench/peer-load/Cargo.toml --check
	cargo fmt --manifest-path fuzz/Cargo.toml --check
	shellcheck --external-sources $(SCRIPTS)
	actionlint .github/workflows/*.yml
	helm lint --quiet --strict --kube-version 1.33.0 charts/spanmq
	cargo clippy --workspace --all-targets --locked -- -D warnings
	cargo clippy --manifest-path bench/peer-load/Cargo.toml --target-dir target/peer-load \
		--all-targets --locked -- -D warnings

# The JMS clients of the benchmark and of chaos. It is apart from `lint`, which needs no Java.
lint-java:
	tools/need javac $(JARS)/activemq-client.jar
	javac -Xlint:all,-path -Werror -cp $(JARS)/activemq-client.jar:$(JARS)/geronimo-jms_1.1_spec.jar \
		-d target/java bench/activemq-load/Load.java tests/chaos/workloads/foreign/Clients.java

# The chart, the operator and clients in pods: on kind, or on the cluster that tests/e2e/run is given.
e2e:
	cargo build --workspace --all-targets --locked
	tests/e2e/run

# Rolls a network from the last release to this build, under traffic from that release's clients.
upgrade:
	tests/upgrade/run

# The loads of the memory budget's tests, with ten times the clients.
budget:
	cargo test --workspace --locked --test process budget -- --ignored --test-threads 1

# Real brokers under seeded faults, judged by what their clients saw: make chaos DURATION=1h SEED=7
# The rounds with sites mostly wait, so they run beside the others.
chaos:
	$(MAKE) --jobs=2 --output-sync=target chaos-cluster chaos-sites

chaos-cluster chaos-sites: chaos-build
	target/debug/examples/chaos run $(if $(filter chaos-sites,$@),--sites) --duration $(DURATION) $(if $(SEED),--seed $(SEED))

chaos-build:
	$(NEED_FOR_CHAOS)
	$(BUILD_CHAOS)

# Fails unless that checker catches brokers that break a promise. Their build must not keep its name.
chaos-planted:
	$(NEED_FOR_CHAOS)
	$(BUILD_CHAOS) --features spanmq-home/planted-faults
	mv target/debug/spanmq target/debug/spanmq-planted
	target/debug/examples/chaos planted --spanmq target/debug/spanmq-planted --patience 25s

# Each parser under libFuzzer: make fuzz FUZZ_SECONDS=600 FUZZ_TARGETS=log
fuzz:
	fuzz/run $(or $(FUZZ_SECONDS),60) $(FUZZ_TARGETS)

# Hub and spokes as local processes: one publication, one copy each.
demo:
	cargo build --locked
	examples/demo.sh

# spanmq beside NATS, ActiveMQ, RabbitMQ and mosquitto. With QUICK=1 it is rough, and takes about two minutes.
bench:
	bench/run compare $(if $(QUICK),--quick)
	bench/run protocols $(if $(QUICK),--quick)
	bench/run retention $(if $(QUICK),--quick)
	bench/run partitions $(if $(QUICK),--quick)

# The release archive and the packed chart, in target/dist.
dist:
	tools/package

# Installs the last commit with cargo and from an archive, and runs each outside the checkout.
packaging:
	tests/packaging/run

# Rewrites the CRD in crds/ and in the chart from the Rust types.
crds:
	SPANMQ_WRITE_CRDS=1 cargo test --workspace --test crd
