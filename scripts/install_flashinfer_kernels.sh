#!/usr/bin/env bash
# Add FlashInfer's prebuilt kernels to an environment that has the CUDA set: install_flashinfer_kernels.sh FOLDER
# These are what `vllm download-kernels` installs, but only for the compute capabilities in CUDA_ARCHS. FlashInfer
# chooses the wheels that match its own version and torch's CUDA. Needs no GPU.
set -euo pipefail
venv=$(realpath -m "${1:?usage: install_flashinfer_kernels.sh FOLDER}")
[[ -x $venv/bin/python ]] || { echo "install_flashinfer_kernels: first run scripts/setup.sh $venv cuda" >&2; exit 2; }

targets=()
for architecture in ${CUDA_ARCHS:-80 90 100 103 120}; do
  targets+=(--sm "sm$architecture")
done

# Otherwise kernels left by another version of FlashInfer would stop the command that replaces them.
export FLASHINFER_DISABLE_VERSION_CHECK=1
"$venv/bin/python" -m flashinfer install-cubin-wheel
"$venv/bin/python" -m flashinfer install-jit-cache-wheel --mode minimal "${targets[@]}"
