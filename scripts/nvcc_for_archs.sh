#!/usr/bin/env bash
# nvcc, but only for the architectures in CUDA_ARCHS. causal-conv1d and mamba-ssm hard-code nine, which takes hours.
kept=()
if [[ $* == *selective_scan* ]]; then
  # Mamba 1's kernels: mamba-ssm does not import without them, and Mamba 2 never calls them. So, the quickest build.
  CUDA_ARCHS=none
  kept=(-arch=compute_80 --Ofast-compile=max)
fi
while (($#)); do
  if [[ $1 == -gencode ]]; then
    [[ " $CUDA_ARCHS " == *" ${2##*sm_} "* ]] && kept+=("$1" "$2")
    shift
  else
    kept+=("$1")
  fi
  shift
done
exec "$CUDA_HOME/bin/nvcc" "${kept[@]}"
