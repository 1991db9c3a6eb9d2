"""An emulated GPU: see docs/emulator.md. Importing this changes nothing; `install` does, for the whole process."""

import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path

from emulator import hooks, runtime

# The Python of Transformer Engine, fla and mamba-ssm. `make test-emulated` puts it here, out of other tests' sight.
GPU_LIBRARIES = Path(sys.prefix, "gpu-libraries")

SWITCHES = {
    "CUDA_HOME": str(Path(__file__).with_name("toolkit")),
    "TRITON_INTERPRET": "1",
    "TORCH_COMPILE_DISABLE": "1",
    "NVTE_PROJECT_BUILDING": "1",  # Transformer Engine then loads no compiled library
    "NVTE_TORCH_COMPILE": "0",
    "VLLM_DISABLE_PYNCCL": "1",  # with the next, vLLM's collectives go through torch.distributed
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_HOST_IP": "127.0.0.1",
}

# Functions of this package that are called with a module, once that is imported.
INSTALLERS = {
    "torch": ["aten:install", "nccl:install"],
    "triton": ["interpreter:install"],
    "transformer_engine.common": ["transformer_engine_kernels:install"],
    "vllm.platforms": ["vllm_platform:choose_cuda"],
    "vllm.platforms.cuda": ["vllm_platform:without_graphs", "vllm_kernels:install_operators"],
    "vllm.device_allocator.cumem": ["vllm_platform:name_allocator"],
    "vllm.distributed.device_communicators.cuda_wrapper": ["vllm_platform:use_our_runtime"],
}

# Functions that launch Triton or FlashAttention kernels, by module, and what stands in for each.
STAND_INS = {
    "fla.modules.convolution": {"causal_conv1d": "recurrent_kernels:causal_conv1d"},
    "fla.modules.l2norm": {"l2norm": "recurrent_kernels:l2norm"},
    "fla.ops.gated_delta_rule": {"chunk_gated_delta_rule": "recurrent_kernels:chunk_gated_delta_rule"},
    "mamba_ssm.ops.triton.layernorm_gated": {"rmsnorm_fn": "recurrent_kernels:rmsnorm_fn"},
    "mamba_ssm.ops.triton.ssd_combined": {
        "mamba_split_conv1d_scan_combined": "recurrent_kernels:mamba_split_conv1d_scan_combined"
    },
    "transformer_engine.pytorch.triton.permutation": {
        "make_row_id_map": "permutation_kernels:make_row_id_map",
        "permute_with_mask_map": "permutation_kernels:permute_with_mask_map",
        "unpermute_with_mask_map": "permutation_kernels:unpermute_with_mask_map",
        "make_chunk_sort_map": "permutation_kernels:make_chunk_sort_map",
        "sort_chunks_by_map": "permutation_kernels:sort_chunks_by_map",
    },
    "vllm.vllm_flash_attn.flash_attn_interface": {
        "flash_attn_varlen_func": "vllm_kernels:paged_attention",
        "get_scheduler_metadata": "vllm_kernels:get_scheduler_metadata",
    },
    "vllm.v1.sample.ops.topk_topp_triton": {"apply_top_k_top_p_triton": "vllm_kernels:top_k_top_p"},
    "vllm.v1.attention.ops.triton_unified_attention": {"unified_attention": "vllm_kernels:paged_attention"},
    "vllm.v1.attention.ops.triton_reshape_and_cache_flash": {
        "triton_reshape_and_cache_flash": "vllm_kernels:write_to_cache"
    },
    "vllm.model_executor.layers.fused_moe.fused_moe": {
        "invoke_fused_moe_triton_kernel": "vllm_kernels:expert_products"
    },
}


def environment(with_libraries):
    """The variables with which every Python process that is started has the emulated GPU."""
    here = Path(__file__).parent
    path = [here / "startup", here.parent]
    if with_libraries:
        if not GPU_LIBRARIES.exists():
            raise FileNotFoundError(f"{GPU_LIBRARIES} is missing. Run make setup-emulated.")
        path.append(GPU_LIBRARIES)
    path += filter(None, [os.environ.get("PYTHONPATH")])
    return {"PYTHONPATH": os.pathsep.join(map(str, path))}


def install():
    assert "torch" not in sys.modules, "torch has already bound the real CUDA runtime"
    os.environ.update(SWITCHES)
    runtime.library()
    if str(GPU_LIBRARIES) in sys.path:
        for name in ("causal_conv1d_cuda", "selective_scan_cuda", "tilelang"):  # looked for, and never called
            sys.modules[name] = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None))
    sys.meta_path.insert(0, hooks.AfterImport(INSTALLERS, STAND_INS))
