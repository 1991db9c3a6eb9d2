#!/usr/bin/env bash
# Add DeepEP, for megatron-core's flex dispatcher, to an environment that has the CUDA set: install_deepep.sh FOLDER
# Needs a CUDA 13 toolkit, a C++ compiler, git and the RDMA headers, but no GPU. MAX_JOBS limits the parallel compiles,
# and CUDA_ARCHS lists the compute capabilities to compile for.
set -euo pipefail

# The last commit of version 1. Version 2 needs a newer NCCL than torch brings.
commit=567632dd59810d77b3cc05553df953cc0f779799
repository=https://github.com/deepseek-ai/DeepEP.git

fail() { echo "install_deepep: $*" >&2; exit 2; }
venv=$(realpath -m "${1:?usage: install_deepep.sh FOLDER}")

# On 80 DeepEP has no kernels between nodes, and 120 has neither NVLink nor the shared memory that they take.
architectures=()
for architecture in ${CUDA_ARCHS:-90 100 103}; do
  case $architecture in
    90) architectures+=(9.0) ;;
    100) architectures+=(10.0) ;;
    103) architectures+=(10.3) ;;
  esac
done
if ((${#architectures[@]} == 0)); then
  echo "install_deepep: skipped, since DeepEP is for 90, 100 and 103, and CUDA_ARCHS is '$CUDA_ARCHS'."
  exit 0
fi

export CUDA_HOME=${CUDA_HOME:-/usr/local/cuda}
[[ -x $CUDA_HOME/bin/nvcc ]] || fail "no nvcc under $CUDA_HOME. Set CUDA_HOME to a CUDA 13 toolkit."
[[ -x $venv/bin/uv ]] || fail "$venv is not set up. First run scripts/install_gpu.sh $venv"
command -v git >/dev/null || fail "git is not installed."
"${CXX:-c++}" -E -x c++ -include infiniband/mlx5dv.h /dev/null >/dev/null 2>&1 ||
  fail "the compiler does not find infiniband/mlx5dv.h. Debian and Ubuntu have it in libibverbs-dev."

checkout=$(mktemp -d)
trap 'rm -rf "$checkout"' EXIT
git -C "$checkout" init --quiet
git -C "$checkout" fetch --quiet --depth 1 "$repository" "$commit"
git -C "$checkout" checkout --quiet "$commit"

# DeepEP gives up on a peer after 100 s. A node with empty compile caches can be later than that, so allow 1,000 s.
redefine() {
  local name=$1 old=$2 new=$3
  local header=$checkout/csrc/kernels/configs.cuh
  grep -q "^#define $name $old\b" "$header" || fail "DeepEP does not define $name as $old."
  sed -i "s/^#define $name $old\b/#define $name $new/" "$header"
}
redefine NUM_CPU_TIMEOUT_SECS 100 1000
redefine NUM_TIMEOUT_CYCLES 200000000000ull 2000000000000ull

# DeepEP then takes pip's NVSHMEM, which is the one that torch loads. Its device and host halves must be of one version.
unset NVSHMEM_DIR
export PATH=$venv/bin:$CUDA_HOME/bin:$PATH
export TORCH_CUDA_ARCH_LIST="${architectures[*]}"
# NVSHMEM's headers include libcu++, which CUDA 13 keeps where only nvcc looks.
export CPATH=$CUDA_HOME/include/cccl${CPATH:+:$CPATH}
# Without a driver, link against the toolkit's stub of libcuda.
export LIBRARY_PATH=$CUDA_HOME/lib64/stubs${LIBRARY_PATH:+:$LIBRARY_PATH}
uv pip install --python "$venv" --no-cache --no-deps --no-build-isolation --compile-bytecode "$checkout"
