#!/usr/bin/env bash
# Usage: sanitize-kernels.sh PYTHON TOOL. Runs the GPU kernel tests under one of compute-sanitizer's tools.
# Each share of them has a sanitizer of its own, since racecheck hangs when it follows pytest's workers.
set -euo pipefail
python=$1
tool=$2
# racecheck reports hazards inside cuBLASLt's own kernels.
own_kernels=()
if [[ $tool == racecheck ]]; then own_kernels=(--kernel-name-exclude kns=nvjet); fi

# Tuning repeats the kernels that the other tests run once.
"$python" -m pytest --collect-only --quiet tests/compiler/test_graphs.py tests/gpu/test_kernels.py \
  tests/gpu/test_quantized_kernels.py tests/compiler/test_ordering.py tests/compiler/test_multi_output_fusion.py \
  tests/compiler/test_fourier.py tests/compiler/test_nms.py \
  -k '(cuda or large or quantized_kernels or joined) and not (kernels_compile or tuned or True)' | grep :: | shuf --random-source=README.md |
  xargs --delimiter='\n' --max-args=24 --max-procs="$(nproc)" \
    compute-sanitizer --tool "$tool" --error-exitcode 1 "${own_kernels[@]}" "$python" -m pytest --quiet
