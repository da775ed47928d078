name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

env:
  RUSTUP_TOOLCHAIN: "1.95"

jobs:
  advisories:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v6
      - uses: EmbarkStudios/cargo-deny-action@v2
        with:
          command: check advisories

  check:
    name: make ${{ matrix.target }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        target: [test, e2e]
    steps:
      - uses: actions/checkout@v6
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component clippy,rustfmt
      - uses: Swatinem/rust-cache@v2
        with:
          key: ${{ matrix.target }}
      # With this on PATH, the Makefile installs whichever programs the runner lacks.
      - uses: mamba-org/setup-micromamba@v3
        with:
          micromamba-binary-path: ${{ runner.temp }}/bin/micromamba
      - run: echo "$RUNNER_TEMP/bin" >> "$GITHUB_PATH"
      # Both targets run JMS programs.
      - run: |
          sudo apt-get update
          sudo apt-get install --yes --no-install-recommends libactivemq-java libspring-jms-java junit4
      - if: matrix.target == 'test'
        run: |
          sudo apt-get install --yes --no-install-recommends faketime protoc-gen-go protoc-gen-go-grpc \
            golang-github-golang-protobuf-1-5-dev golang-google-grpc-dev
          # Ubuntu keeps user namespaces from programs that it does not know.
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: make ${{ matrix.target }}
      # Here, it shares the build.
      - if: matrix.target == 'test'
        run: |
          sudo apt-get install --yes --no-install-recommends nftables
          make lint-java
          make chaos SEED=6 DURATION=45s
      - if: failure()
        uses: actions/upload-artifact@v6
        with:
          name: chaos-${{ matrix.target }}
          path: |
            target/chaos/*/history.jsonl
            target/chaos/*/*.log
          if-no-files-found: ignore
