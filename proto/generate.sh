#!/bin/sh
# Writes the Python stubs under the folder given (default: common). Run it through `make stubs`.
# The files are mapped into judgeloop_common because the import name `judgeloop` is the command's.
set -eu
out=${1:-common}
python -m grpc_tools.protoc -Ijudgeloop_common/v1=proto/judgeloop/v1 \
    --python_out="$out" --grpc_python_out="$out" --mypy_out=quiet:"$out" --mypy_grpc_out=quiet:"$out" \
    proto/judgeloop/v1/*.proto
