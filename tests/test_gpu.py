"""`make test-gpu`: one GPU, torch, transformers and a few small wheels. See docs/gpu.md.

With GPU_TESTS_ON_CPU=1 the same tests run on a CPU, which checks the tests themselves and nothing about CUDA.
"""

import dataclasses
import importlib.util
import os
from unittest import mock

import pytest
import torch

import reference
import runs
import test_logprobs
import tiny
from megatron_bridge.logprobs import token_logprobs_and_entropy
from ranks import on_ranks

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(DEVICE == "cpu" and not os.environ.get("GPU_TESTS_ON_CPU"), reason="needs a GPU"),
]


def needs(module):
    return pytest.mark.skipif(importlib.util.find_spec(module) is None, reason=f"needs {module}")


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
def test_token_logprobs(dtype, tolerance):
    hidden, weight, targets = test_logprobs.inputs(300, 20_000, 19_990, dtype, DEVICE)
    ours = token_logprobs_and_entropy(hidden, weight, targets, temperature=0.7, vocab_size=19_990)
    theirs = test_logprobs.plain(hidden, weight, targets, 0.7, 19_990)
    gradients = (test_logprobs.with_gradients(outputs, hidden, weight) for outputs in (ours, theirs))
    test_logprobs.assert_close(*gradients, tolerance)


def check_in_bfloat16(folders, replay):
    from grpo.config import Settings
    from grpo.rollout.records import read_rollouts
    from grpo.trainer import build_trainer
    from grpo.update import Learner
    from megatron_bridge.layout import Layout
    from megatron_bridge.source import Source
    from megatron_bridge.world import World

    world, settings, results = World.join(), Settings.of(dict(dtype="bfloat16")), {}
    for family, folder in folders.items():
        source = Source.open(str(folder))
        learner = Learner(build_trainer(settings, source, world, Layout()), settings)
        (batch,), distribution = learner.batches(read_rollouts(replay, source.architecture))
        learner.gradient(batch, distribution)
        results[family] = {box: view.cpu() for box, view in learner.optimizer.gradients().items()}
    return results


def test_bfloat16_gradients_are_as_close_as_transformers_own(models, tmp_path):
    """bfloat16 flips routes and rounds everywhere, so the yardstick is transformers in bfloat16 on the same device."""
    replay = runs.write_replay(tmp_path / "replay", 1) / "step_000001.jsonl"
    folders = {family: models(family, dtype=torch.bfloat16) for family in tiny.FAMILIES}
    for family, ours in on_ranks(1, check_in_bfloat16, folders, replay)[0].items():
        theirs = []
        for dtype in (torch.float32, torch.bfloat16):
            model = tiny.load(folders[family], dtype).to(DEVICE)
            reference.backward(model, runs.lines(replay))
            theirs.append(reference.gradients(model.cpu()))
        exact, rounded = theirs
        our_error = sum((view - exact[box.tensor][box.slices]).square().sum() for box, view in ours.items()).sqrt()
        their_error = sum((rounded[name] - exact[name]).square().sum() for name in exact).sqrt()
        assert our_error < 3 * their_error, family


def test_checkpoints(models, tmp_path):
    source = models("qwen3_moe")
    settings = dict(
        model=source, rollouts=runs.write_replay(tmp_path / "replay", 3), dtype="float32", lr=1e-4, adam_eps=1e-6
    )
    runs.train(output=tmp_path / "whole", **settings)
    runs.train(output=tmp_path / "parts", steps=2, **settings)
    runs.train(output=tmp_path / "parts", **settings)
    assert runs.update_error(tmp_path / "parts", tmp_path / "whole", source) < 1e-2


def park(folder):
    from megatron_bridge.layout import Layout
    from megatron_bridge.offload import Parking
    from megatron_bridge.optimizer import Optimizer
    from megatron_bridge.options import Adam, Options
    from megatron_bridge.policy import Policy
    from megatron_bridge.source import Source
    from megatron_bridge.world import World

    optimizer = Optimizer(Policy(Source.open(str(folder)), World.join(), Layout(), Options("bfloat16")), Adam())
    views = [view for parts in (optimizer.policy.weights(), *optimizer.state().values()) for view in parts.values()]
    expected, parking, before = (
        [view.normal_().cpu().clone() for view in views],
        Parking(views),
        torch.cuda.memory_allocated(),
    )
    for _ in range(2):
        parking.park()
        assert all(view.untyped_storage().nbytes() == 0 for view in views)
        if DEVICE == "cuda":
            assert parking.host.is_pinned()
            assert before - torch.cuda.memory_allocated() >= 14 * optimizer.policy.source.architecture.parameters
        parking.fetch()
        assert all(view.cpu().equal(values) for view, values in zip(views, expected, strict=True))


def test_offloading(models):
    on_ranks(1, park, models("qwen3_moe"))


def read_each_others_halves():
    from megatron_bridge.table import Box
    from megatron_bridge.weights.transport import Transport
    from megatron_bridge.world import World

    # NCCL refuses two ranks on one GPU, and within a node the transport does not need it.
    with mock.patch("torch.cuda.is_available", return_value=False):
        world = dataclasses.replace(World.join(), device=torch.device(DEVICE, 0 if DEVICE == "cuda" else None))
    whole = torch.arange(1000 * 64.0, device=world.device).view(1000, 64)
    box = Box("w", (0, 32 * world.rank), (1000, 32))
    mine = whole[box.slices].contiguous()
    transport = Transport(world, {"w": (1000, 64)}, {box: mine}, bucket_bytes=1 << 14)
    assert transport.bytes_by_route["shared"] == mine.nbytes
    for step in range(3):
        assert dict(transport.stream())["w"].equal(whole + step)
        mine += 1


def test_ipc_between_two_processes():
    on_ranks(2, read_each_others_halves)


@needs("vllm")
@pytest.mark.parametrize(("family", "extra"), [("qwen3", {}), ("qwen3_moe", dict(router_replay=True))])
def test_taking_turns_with_vllm(models, tmp_path, family, extra):
    runs.train(model=models(family, head_dim=64), output=tmp_path, steps=4, offload=True, **extra)
    assert max(runs.metrics(tmp_path, "train/token_mult_prob_error")) < 1.05


@needs("transformer_engine")
def test_fp8_training_with_transformer_engine(models, tmp_path):
    source = models("qwen3", hidden_size=256, intermediate_size=512, head_dim=64)
    settings = dict(model=source, rollouts=runs.write_replay(tmp_path / "replay", 1))
    norms = []
    for fp8 in (False, True):
        runs.train(output=tmp_path / str(fp8), fp8=fp8, **settings)
        norms += runs.metrics(tmp_path / str(fp8), "train/grad_norm")
    assert norms[0] != norms[1] == pytest.approx(norms[0], rel=0.3)
