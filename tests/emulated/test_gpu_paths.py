"""The parts of the product that only a GPU takes, one by one."""

import gc
import os
from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch

import test_gpu
import test_planner
import tiny
from emulated.setups import LIBRARIES, TORCH_ONLY
from megatron_bridge.kernels import Kernels
from ranks import on_ranks

BOTH_SETUPS = pytest.mark.parametrize(
    "libraries", [pytest.param(True, marks=LIBRARIES), pytest.param(False, marks=TORCH_ONLY)]
)


def kernels_of_a_pass(folders):
    """For each model, how often each kind of node is in its autograd graph."""
    from megatron_bridge.layout import Layout
    from megatron_bridge.options import Options
    from megatron_bridge.packing import Sample
    from megatron_bridge.policy import Distribution, Policy
    from megatron_bridge.source import Source
    from megatron_bridge.world import World

    def nodes(node, seen):
        if node is not None and node not in seen:
            seen.add(node)
            for parent, _ in node.next_functions:
                nodes(parent, seen)
        return seen

    def loss(scores):
        graphs.append(Counter(node.name() for node in nodes(scores.logprobs.grad_fn, set())))
        return scores.logprobs.sum(), {}

    os.environ["NVTE_FLASH_ATTN"] = "1"  # as in many users' job scripts
    world = World.join()
    graphs = []
    samples = [Sample(np.arange(5), np.arange(start, start + 4)) for start in range(3)]
    for folder in folders:
        Policy(Source.open(str(folder)), world, Layout(), Options("bfloat16")).backward(samples, loss, Distribution())
    return graphs


@BOTH_SETUPS
def test_fused_kernels_are_the_default(models, libraries):
    """Heads of 256 stand for the shapes that cuDNN has no kernel for."""
    (graphs,) = on_ranks(1, kernels_of_a_pass, [models("llama"), models("llama", head_dim=256)])
    for graph, has_cudnn_kernel in zip(graphs, (libraries, False), strict=True):
        variable_length = sum(count for name, count in graph.items() if "varlen_attn" in name)
        assert (graph["FusedAttnFuncBackward"], variable_length) == ((3, 0) if has_cudnn_kernel else (0, 3))
        assert graph["_RotationBackward"] == 6 and graph["TritonSwiGLUFunctionBackward"] == 3
        assert not [name for name in graph if "Softmax" in name]


@BOTH_SETUPS
def test_bfloat16_gradients(models, tmp_path, libraries):
    """The attention kernels take no float32, so this is what holds them against transformers."""
    test_gpu.check_bfloat16_gradients(models, tmp_path, ("llama", "qwen3_moe", "qwen3_5", "nemotron_h"))


@TORCH_ONLY
@pytest.mark.parametrize("check", [test_gpu.compare_rotations, test_gpu.compare_attention, test_gpu.compare_logprobs])
def test_kernels(check):
    on_ranks(1, check)


@LIBRARIES
def test_offloading(models):
    on_ranks(1, test_gpu.park, models("qwen3_moe"))


def share_under_the_users_options():
    from megatron_bridge.weights import staging

    torch.cuda.init()
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True,max_split_size_mb:64")
    before = torch.cuda.memory._snapshot()["allocator_settings"]
    staging._make_cuda(1 << 20, torch.device("cuda", 0))  # the emulated GPU has no expandable segments to give
    after = torch.cuda.memory._snapshot()["allocator_settings"]
    assert after["expandable_segments"] and after["max_split_size"] == before["max_split_size"] == 64 << 20


@TORCH_ONLY
def test_the_staging_buffer_leaves_the_allocators_options():
    on_ranks(1, share_under_the_users_options)


def reference_is_pinned(folder):
    from megatron_bridge.layout import Layout
    from megatron_bridge.optimizer import Optimizer
    from megatron_bridge.options import Adam, Options
    from megatron_bridge.policy import Policy
    from megatron_bridge.source import Source
    from megatron_bridge.world import World

    policy = Policy(Source.open(str(folder)), World.join(), Layout(), Options("bfloat16", keep_reference=True))
    Optimizer(policy, Adam())
    return [tensor.is_pinned() for tensor in policy.reference]


@TORCH_ONLY
def test_the_kl_reference_is_pinned(models):
    (pinned,) = on_ranks(1, reference_is_pinned, models("nemotron_h"))
    assert pinned and all(pinned)


def engine_with_routes(folder):
    from grpo.rollout.engine import Engine
    from grpo.rollout.options import EngineOptions
    from megatron_bridge.source import Source
    from megatron_bridge.world import World

    world = World.join()
    options = EngineOptions(world.size, "float32", 64, 4, 1 << 22, sleeps=True, routes=True)
    return Engine(Source.open(str(folder)), world, options, list(tiny.MANY_END_TOKENS), tiny.VOCAB)


def sync_and_generate(folder):
    import runs
    from grpo.rollout.engine import Engine, Request

    engine = engine_with_routes(folder)
    weights = {name: tensor.cuda() for name, tensor in runs.tensors(folder).items()}
    experts = {name: parameter.data_ptr() for name, parameter in engine.model.named_parameters() if "experts" in name}
    assert os.environ["VLLM_ALLREDUCE_USE_FLASHINFER"] == "0"

    # Experts are overwritten where they lie, and each of their rows is checked.
    for omitted in ("experts.5.up_proj", "experts.0.gate_proj", "experts.7.down_proj"):
        with pytest.raises(RuntimeError, match=r"layers\.2\.mlp\.experts\S* has 64 of \d+ rows unwritten"):
            engine.load_weights(item for item in weights.items() if f"layers.2.mlp.{omitted}" not in item[0])

    def turn(end_tokens, stopping):
        engine.end_tokens = end_tokens
        with mock.patch("vllm.model_executor.model_loader.reload.layerwise._layerwise_process") as rebuild:
            engine.load_weights(weights.items())
        assert not rebuild.called
        requests = [Request(np.arange(40, 45), seed, 40, 1.0) for seed in range(2)]
        done = dict(engine.generate(requests, lambda: stopping))
        return len(done), len(engine.llm.llm_engine.engine_core.engine_core.batch_queue)

    assert turn([], stopping=True) == (0, 0)
    assert turn(list(tiny.MANY_END_TOKENS), stopping=False) == (2, 0)
    assert experts == {name: p.data_ptr() for name, p in engine.model.named_parameters() if "experts" in name}

    with mock.patch.object(Engine, "_finish_batches_in_flight"):
        assert turn(list(tiny.MANY_END_TOKENS), stopping=False) == (2, 1), "vLLM finishes its batches itself"


@TORCH_ONLY
def test_experts_are_synced_in_place_and_no_batch_is_left_in_flight(models):
    on_ranks(1, sync_and_generate, models("qwen3_moe"))


def arguments_on(capability, has_toolkit, folder, extra):
    from grpo.rollout import arguments
    from grpo.rollout.options import EngineOptions
    from megatron_bridge.source import Source

    options = EngineOptions(1, "bfloat16", 64, 4, 1 << 22, fp8=True, extra=extra)
    with (
        mock.patch("torch.cuda.get_device_capability", return_value=capability),
        mock.patch("vllm.utils.flashinfer.has_flashinfer", return_value=has_toolkit),
        mock.patch.object(arguments, "cuda_toolkit", return_value=folder if has_toolkit else None),
    ):
        chosen = arguments.engine_arguments(Source.open(str(folder)).architecture, options, cuda=True)
    from vllm import envs

    switches = ("ALLREDUCE_USE_FLASHINFER", "USE_FLASHINFER_SAMPLER", "USE_DEEP_GEMM", "USE_DEEP_GEMM_E8M0")
    off = {name for name in switches if not getattr(envs, f"VLLM_{name}")}
    return off, chosen.get("gdn_prefill_backend"), chosen.get("attention_backend")


NEED_A_TOOLKIT = {"ALLREDUCE_USE_FLASHINFER", "USE_FLASHINFER_SAMPLER", "USE_DEEP_GEMM"}


@TORCH_ONLY
@pytest.mark.parametrize(
    ("capability", "has_toolkit", "extra", "expected"),
    [
        ((9, 0), True, {}, ({"USE_DEEP_GEMM_E8M0"}, None, None)),
        ((9, 0), False, {}, (NEED_A_TOOLKIT | {"USE_DEEP_GEMM_E8M0"}, "triton", None)),
        ((10, 0), True, {}, (set(), None, None)),
        ((10, 0), False, {}, (NEED_A_TOOLKIT, "triton", "TRITON_ATTN")),
        ((10, 0), False, {"attention_config": {"backend": "FLASH_ATTN"}}, (NEED_A_TOOLKIT, "triton", None)),
    ],
)
def test_no_kernel_is_chosen_that_could_not_compile(models, capability, has_toolkit, extra, expected):
    assert on_ranks(1, arguments_on, capability, has_toolkit, models("qwen3_5"), extra) == [expected]


def routes_without_the_patch(folder):
    from grpo.rollout import engine

    engine.EVERY_PEER_REPORTS_ROUTES = engine.NO_CHAT_WARM_UP
    connector = engine_with_routes(folder).runner.aux_output_connector
    return connector._buffer is not None


@TORCH_ONLY
def test_vllm_still_keeps_routes_on_the_first_rank_alone(models):
    assert on_ranks(2, routes_without_the_patch, models("qwen3_moe")) == [True, False]


class Allocated:
    """As memory.LiveTensors, but from torch's CUDA allocator, which sees Triton's and TE's tensors too."""

    def __enter__(self):
        gc.collect()
        self.before = torch.cuda.memory_allocated()
        return self

    def __exit__(self, *error):
        pass

    @property
    def now(self):
        return torch.cuda.memory_allocated() - self.before

    @property
    def peak(self):
        return torch.cuda.max_memory_allocated() - self.before

    @peak.setter
    def peak(self, _now):
        torch.cuda.reset_peak_memory_stats()


PLANNED = [
    test_planner.Case("llama", dtype="bfloat16"),
    test_planner.Case("qwen3", dtype="bfloat16", samples=3, recompute="selective"),
    test_planner.Case("qwen3_moe", dtype="bfloat16"),
    test_planner.Case("qwen3_moe", 2, ep=2, dtype="bfloat16", recompute="selective"),
]


@BOTH_SETUPS
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_plan_follows_the_fused_kernels(models, libraries, ranks, record_property):
    folders = {case: models(case.family) for case in PLANNED if case.ranks == ranks}
    by_rank = on_ranks(ranks, test_planner.measure, folders, Allocated, True)
    errors = {}
    for case, folder in folders.items():
        (stage,) = test_planner.planned(case, folder, Kernels(cuda=True, transformer_engine=libraries))
        errors[str(case)] = stage.peak / max(results[case].peak for results in by_rank) - 1
    record_property("errors", errors)
    assert all(abs(error) < 0.1 for error in errors.values()), errors
