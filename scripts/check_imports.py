"""Import every library of the GPU set in one process. Needs no GPU, so the image's build runs it."""

import ctypes
import importlib
import importlib.metadata
import os
from pathlib import Path

MODULES = {
    "torch": ["torch"],
    "transformer-engine": ["transformer_engine.pytorch"],
    "megatron-core": ["megatron.core", "megatron_bridge.layers.transformer_engine", "megatron_bridge.optimizer"],
    "vllm": ["vllm.entrypoints.llm", "vllm._C_stable_libtorch", "vllm.cumem_allocator", "grpo.rollout.reload"],
    "nvidia-modelopt": ["modelopt.torch.quantization", "modelopt.torch.export.convert_hf_config"],
    "flash-linear-attention": ["fla.ops.gated_delta_rule"],
    "causal-conv1d": ["causal_conv1d"],
    "mamba-ssm": ["mamba_ssm.ops.triton.ssd_combined"],
    "emerging-optimizers": ["emerging_optimizers.orthogonalized_optimizers"],
    "datasets": ["datasets"],
    "math-verify": ["math_verify"],
}


def load_driver() -> None:
    """Without a GPU there is no libcuda, and the toolkit's stub has the same symbols."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        ctypes.CDLL(
            str(Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "lib64/stubs/libcuda.so")), ctypes.RTLD_GLOBAL
        )


def main() -> None:
    load_driver()
    for package, modules in MODULES.items():
        for module in modules:
            importlib.import_module(module)
        print(package, importlib.metadata.version(package))


if __name__ == "__main__":
    main()
