#!/usr/bin/env bash
# Install the Python of Transformer Engine, fla and mamba-ssm for the emulated GPU. Nothing is compiled.
# They go beside .venv's packages and not among them, so that only the emulated GPU finds them.
set -euo pipefail
cd "$(dirname "$0")/.."
target=.venv/gpu-libraries
pins=requirements/emulated.txt

stamp=$(sha256sum <"$pins")
[[ $(cat "$target/.pins" 2>/dev/null) == "$stamp" ]] && exit 0

rm -rf "$target"
export MAMBA_FORCE_BUILD=TRUE MAMBA_SKIP_CUDA_BUILD=TRUE
export CAUSAL_CONV1D_FORCE_BUILD=TRUE CAUSAL_CONV1D_SKIP_CUDA_BUILD=TRUE
# Without the cache: a wheel that has no kernels must never be taken for a real install.
.venv/bin/uv pip install --quiet --python .venv --target "$target" --no-cache \
  --no-deps --require-hashes --no-build-isolation --compile-bytecode -r "$pins"
echo "$stamp" >"$target/.pins"
