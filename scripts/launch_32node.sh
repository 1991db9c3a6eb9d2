#!/usr/bin/env bash
# Train under Slurm. With no arguments this is the Qwen2.5-32B recipe on 32 x 8 GPUs.
#
#   sbatch scripts/launch_32node.sh [flags of train.py]
#   sbatch -N 2 scripts/launch_32node.sh --recipe qwen3.5-35b-a3b
#   IMAGE=grpo.sqsh MOUNTS=/data:/data sbatch scripts/launch_32node.sh
#
# Ten minutes before the time limit, the run saves and the job is requeued. docs/cluster.md lists the variables.
#
#SBATCH --job-name=grpo
#SBATCH --nodes=32
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=4:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

fail() { echo "error: $*" >&2; exit 2; }
[[ -n ${SLURM_JOB_ID:-} ]] || fail "This is a Slurm job. Start it with: sbatch $0"

# The job's id survives a requeue, so the default run folder does too, and the run resumes.
output=runs/$SLURM_JOB_NAME-$SLURM_JOB_ID
recipe=(--recipe qwen2.5-32b)
previous=
for argument in "$@"; do
  [[ $previous == --output ]] && output=$argument
  case $argument in
    --output=*) output=${argument#*=} ;;
    --recipe | --recipe=* | --config | --config=* | --model | --model=* | --ep | --ep=* | --resume-from*) recipe=() ;;
  esac
  previous=$argument
done
output=$(realpath -m "$output")
[[ -f $output/config.yaml ]] && recipe=() # a run that resumes has settings of its own
mkdir -p "$output/logs"

# torchrun reads its options from these, so that on every node `torchrun train.py ...` is the whole command.
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
PET_MASTER_ADDR=$(scontrol show node "${nodes[0]}" | sed -nE 's/.*NodeAddr=([^ ]+).*/\1/p')
export PET_MASTER_ADDR PET_MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
export PET_NNODES=$SLURM_JOB_NUM_NODES PET_NPROC_PER_NODE=${RANKS_PER_NODE:-${SLURM_GPUS_ON_NODE:-8}}
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=600 # after a SIGTERM, time to save; the default is 30 s

# Models and data stay where --prefetch put them, so this comes before XDG_CACHE_HOME changes.
export HF_HOME=${HF_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/huggingface}

# Many clusters empty a node's disk after each job, so a copy of the first node's cache is kept where all nodes see it.
saved_cache=${SAVED_CACHE-${XDG_CACHE_HOME:-$HOME/.cache}/megatron-grpo/node-cache.tar}

# The libraries compile into the home folder. In a container that is read-only, and where it is shared, hundreds of
# ranks corrupt each other's caches.
cache=$(realpath --canonicalize-missing --no-symlinks "${NODE_CACHE:-/tmp/grpo-cache-$(id -u)}")
export XDG_CACHE_HOME=$cache/xdg
export CUDA_CACHE_PATH=$cache/cuda
export CUTE_DSL_CACHE_DIR=$cache/cute-dsl
export FLASHINFER_WORKSPACE_BASE=$cache/flashinfer
export HUMMING_CACHE_DIR=$cache/humming/cache
export HUMMING_TMP_DIR=$cache/humming/tmp
export QUACK_CACHE_DIR=$cache/quack
export TILELANG_CACHE_DIR=$cache/tilelang
export TORCH_EXTENSIONS_DIR=$cache/torch-extensions
export TORCHINDUCTOR_CACHE_DIR=$cache/inductor
export TRITON_CACHE_DIR=$cache/triton
export TRTLLM_DG_CACHE_DIR=$cache/trtllm-deep-gemm
export TVM_FFI_CACHE_DIR=$cache/tvm-ffi
export VLLM_CACHE_ROOT=$cache/vllm

step=(srun --ntasks-per-node=1 --kill-on-bad-exit=1 --open-mode=append --output="$output/logs/node_%n.log")
[[ -n ${SLURM_CPUS_ON_NODE:-} ]] && step+=(--cpus-per-task="$SLURM_CPUS_ON_NODE")
if [[ -n ${IMAGE:-} ]]; then
  mkdir -p "$HF_HOME"
  step+=(--container-image="$IMAGE" --container-workdir="$PWD")
  step+=(--container-mounts="$PWD:$PWD,$output:$output,$HF_HOME:$HF_HOME,$cache:$cache${MOUNTS:+,$MOUNTS}")
  program=/opt/megatron-grpo/train.py
else
  [[ -f train.py ]] || fail "There is no train.py in $PWD. Submit from the checkout, or set IMAGE."
  export PATH=${VENV:-$PWD/.venv}/bin:$PATH
  command -v torchrun >/dev/null || fail "torchrun is not installed. Run make setup, or set VENV or IMAGE."
  program=train.py
fi

# Outside the container, which can only mount a folder that exists.
# shellcheck disable=SC2016 # $1 is the inner shell's
srun --ntasks-per-node=1 bash -c 'mkdir -p "$1" && test -w "$1"' make-cache "$cache" ||
  fail "Not every node can write to $cache. Set NODE_CACHE to a folder on each node's own disk."
if [[ -f $saved_cache ]]; then
  srun --ntasks-per-node=1 tar --extract --skip-old-files --file "$saved_cache" --directory "$cache" ||
    echo "Not every node could unpack $saved_cache. Those will compile their kernels again."
fi

# This script runs on the first node. The archive is replaced atomically, since another job may be unpacking it.
save_cache() {
  local partial=$saved_cache.$SLURM_JOB_ID.partial
  mkdir -p "$(dirname "$saved_cache")" &&
    tar --create --file "$partial" --directory "$cache" . &&
    mv "$partial" "$saved_cache" &&
    return
  echo "The compiled kernels could not be saved to $saved_cache."
  rm -f "$partial" || true
}

echo "$(date '+%F %T') Start $((${SLURM_RESTART_COUNT:-0} + 1)) on $PET_NNODES nodes. Follow it in $output/logs/node_0.log"
out_of_time=
trap 'out_of_time=yes' USR1
# The first node's torchrun holds a socket for every rank of the job.
# shellcheck disable=SC2016 # SLURM_NODEID is each node's own
on_each_node='ulimit -Sn hard; PET_NODE_RANK=$SLURM_NODEID exec torchrun "$@"'
"${step[@]}" bash -c "$on_each_node" torchrun "$program" "${recipe[@]}" "$@" --output "$output" &
job=$!

# torchrun would pass a signal on, but then reports a failure even after a clean save. So use the stop file, again
# and again: a run that is still starting removes it.
while kill -0 "$job" 2>/dev/null; do
  [[ -n $out_of_time ]] && echo "the time limit" >"$output/STOP"
  sleep 1
done
status=0
wait "$job" || status=$?
[[ -n $saved_cache ]] && save_cache

if ((status)); then
  echo "The run failed with status $status:"
  cat "$output/logs/error.txt" 2>/dev/null || tail -n 40 "$output/logs/node_0.log"
  exit "$status"
fi
echo "$(date '+%F %T') The run is $(cat "$output/status" 2>/dev/null || echo over)."
if grep -qs 'time limit' "$output/status"; then
  ((${SLURM_RESTART_COUNT:-0} < ${MAX_REQUEUES:-100})) || fail "MAX_REQUEUES is reached. Submit again with --output $output."
  echo "Requeueing."
  scontrol requeue "$SLURM_JOB_ID"
fi
