#!/bin/sh
# Writes the gRPC stubs from proto/. With --check, only compares them with those in the package.
#
# The generator is pinned to the last release whose stubs do not check the version of protobuf.
# Later ones refuse an older runtime, and some runtimes warn about the stubs of an older major version.
# It holds protobuf back, so give it a virtual environment of its own.
set -eu

pinned=1.65.5
python=
check=
for argument in "$@"; do
    case $argument in
        --check) check=yes ;;
        -*) python= && break ;;
        *) python=$argument ;;
    esac
done
if [ -z "$python" ]; then
    echo "usage: $0 PYTHON [--check]    (PYTHON has grpcio-tools==$pinned)" >&2
    exit 2
fi

found=$("$python" -c 'from importlib.metadata import version; print(version("grpcio-tools"))' 2>/dev/null || true)
if [ "$found" != "$pinned" ]; then
    echo "$python has grpcio-tools ${found:-missing}: run $python -m pip install grpcio-tools==$pinned" >&2
    exit 2
fi

root=$(cd "$(dirname "$0")/.." && pwd)
package=rpcdist/_coordinator/v1
out=$(mktemp -d)
trap 'rm -rf "$out"' EXIT
"$python" -m grpc_tools.protoc -I "$root/proto" \
    --python_out="$out" --pyi_out="$out" --grpc_python_out="$out" "$package/coordinator.proto"

for stub in "$out/$package"/*; do
    committed=$root/$package/$(basename "$stub")
    if [ -z "$check" ]; then
        cp "$stub" "$committed"
    elif ! diff -u "$committed" "$stub"; then
        echo "The stubs do not match proto/: run $0 $python" >&2
        exit 1
    fi
done
