#!/usr/bin/env bash
# The CUDA set with the kernels that are built from source: install_gpu.sh FOLDER
# Needs a CUDA 13 toolkit and a C++ compiler, but no GPU. MAX_JOBS limits the parallel compiles, and
# CUDA_ARCHS lists the compute capabilities to compile for.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
venv=$(realpath -m "${1:?usage: install_gpu.sh FOLDER}")
export CUDA_HOME=${CUDA_HOME:-/usr/local/cuda}
[[ -x $CUDA_HOME/bin/nvcc ]] || { echo "install_gpu: no nvcc under $CUDA_HOME. Set CUDA_HOME to a CUDA 13 toolkit." >&2; exit 2; }

"$root/scripts/setup.sh" "$venv" cuda

# Compile against the cuDNN, NCCL and cuBLAS that torch will load, which are pip's.
nvidia=$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/nvidia
export PATH=$venv/bin:$CUDA_HOME/bin:$PATH
export CUDNN_PATH=$nvidia/cudnn
export CPATH=$CUDA_HOME/include:$nvidia/cudnn/include:$nvidia/nccl/include:$nvidia/cu13/include${CPATH:+:$CPATH}
export CUDA_ARCHS=${CUDA_ARCHS:-80 90 100 103 120} PYTORCH_NVCC=$root/scripts/nvcc_for_archs.sh
# Otherwise these packages fetch unpinned binaries while they build.
export NVTE_PYTORCH_FORCE_BUILD=TRUE CAUSAL_CONV1D_FORCE_BUILD=TRUE MAMBA_FORCE_BUILD=TRUE
uv pip install --python "$venv" --no-deps --require-hashes --no-build-isolation --compile-bytecode \
  -r "$root/requirements/kernels.txt"
