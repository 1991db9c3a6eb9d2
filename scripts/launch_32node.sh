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
    --recipe | --recipe=* | --config | --config=* | --model | --model=* | --ep | --ep=*) recipe=() ;;
  esac
  previous=$argument
done
output=$(realpath -m "$output")
mkdir -p "$output/logs"

# torchrun reads its options from these, so that on every node `torchrun train.py ...` is the whole command.
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
PET_MASTER_ADDR=$(scontrol show node "${nodes[0]}" | sed -nE 's/.*NodeAddr=([^ ]+).*/\1/p')
export PET_MASTER_ADDR PET_MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
export PET_NNODES=$SLURM_JOB_NUM_NODES PET_NPROC_PER_NODE=${RANKS_PER_NODE:-${SLURM_GPUS_ON_NODE:-8}}
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=600 # after a SIGTERM, time to save; the default is 30 s

# Hundreds of ranks that compile into one shared home folder corrupt each other's caches.
cache=${NODE_CACHE:-/tmp/grpo-cache-$(id -u)}
export TRITON_CACHE_DIR=$cache/triton TORCHINDUCTOR_CACHE_DIR=$cache/inductor VLLM_CACHE_ROOT=$cache/vllm
export CUDA_CACHE_PATH=$cache/cuda FLASHINFER_WORKSPACE_BASE=$cache/flashinfer
export HF_HOME=${HF_HOME:-$HOME/.cache/huggingface}

step=(srun --ntasks-per-node=1 --kill-on-bad-exit=1 --open-mode=append --output="$output/logs/node_%n.log")
[[ -n ${SLURM_CPUS_ON_NODE:-} ]] && step+=(--cpus-per-task="$SLURM_CPUS_ON_NODE")
if [[ -n ${IMAGE:-} ]]; then
  mkdir -p "$HF_HOME"
  step+=(--container-image="$IMAGE" --container-workdir="$PWD")
  step+=(--container-mounts="$PWD:$PWD,$output:$output,$HF_HOME:$HF_HOME${MOUNTS:+,$MOUNTS}")
  program=/opt/megatron-grpo/train.py
else
  [[ -f train.py ]] || fail "There is no train.py in $PWD. Submit from the checkout, or set IMAGE."
  export PATH=${VENV:-$PWD/.venv}/bin:$PATH
  command -v torchrun >/dev/null || fail "torchrun is not installed. Run make setup, or set VENV or IMAGE."
  program=train.py
fi

echo "$(date '+%F %T') Start $((${SLURM_RESTART_COUNT:-0} + 1)) on $PET_NNODES nodes. Follow it in $output/logs/node_0.log"
out_of_time=
trap 'out_of_time=yes' USR1
# shellcheck disable=SC2016 # SLURM_NODEID is each node's own
"${step[@]}" bash -c 'PET_NODE_RANK=$SLURM_NODEID exec torchrun "$@"' torchrun "$program" "${recipe[@]}" "$@" --output "$output" &
job=$!

# torchrun would pass a signal on, but then reports a failure even after a clean save. So use the stop file, again
# and again: a run that is still starting removes it.
while kill -0 "$job" 2>/dev/null; do
  [[ -n $out_of_time ]] && echo "the time limit" >"$output/STOP"
  sleep 1
done
status=0
wait "$job" || status=$?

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
