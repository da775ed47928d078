#!/usr/bin/env bash
# To be sourced at the repository's root. Installs requirements.txt in $venv, and generates Python
# stubs from the .proto files in $stubs.
target=${CARGO_TARGET_DIR:-$PWD/target}
venv=$target/python/venv
stubs=$target/python/stubs

if ! cmp -s tests/python/requirements.txt "$venv/requirements.txt"; then
    python3 -m venv --clear "$venv"
    "$venv/bin/pip" install --quiet --disable-pip-version-check -r tests/python/requirements.txt
    cp tests/python/requirements.txt "$venv/"
fi

rm -rf "$stubs"
mkdir -p "$stubs"
PATH=$venv/bin:$PATH python -m grpc_tools.protoc -I api/proto \
    --python_out="$stubs" --grpc_python_out="$stubs" \
    --mypy_out=quiet:"$stubs" --mypy_grpc_out=quiet:"$stubs" api/proto/spanmq/v1/*.proto
