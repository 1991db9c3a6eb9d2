"""grpo-check: a model and a layout against transformers, before a long run."""

import logging
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from grpo.commands import frame
from grpo.flags import Parser, merged, settings_of
from grpo.launch import layout_of, open_source
from grpo.machine import Machine
from grpo.run.console import Console
from grpo.run.output import Output
from megatron_bridge.errors import UserError
from megatron_bridge.layout import AXES
from megatron_bridge.packing import Sample

log = logging.getLogger(__name__)

KEYS = {"model", "model_overrides", "recompute", "micro_batch_tokens", "share_prompts", "megatron_args", *AXES}
# Relative error of the log-probs, and of the worst tensor's gradient. A mistake in a layout gives errors near 1.
LIMITS = {"float32": (1e-4, 1e-3), "bfloat16": (2e-2, 0.3)}


def main(argv: Sequence[str] | None = None) -> NoReturn:
    description = "Compare log-probs and every gradient with transformers, which runs in float32 on rank 0's CPU."
    parser = Parser(description, "[torchrun --nproc-per-node N --no-python] %(prog)s --model M [flags]")
    parser.add_argument(
        "--layers", type=int, metavar="N", help="Only the first N, if 8 bytes a parameter don't fit the host."
    )
    parser.add_argument("--dtype", dest="precision", choices=list(LIMITS), default="float32", help="Default: float32.")
    parser.add_settings(KEYS)
    frame.run(parser, argv, _check)


def _check(flags: dict[str, Any], output: Output, console: Console) -> None:
    settings = settings_of(
        {key: value for key, value in merged(flags).items() if key in KEYS} | {"dtype": flags["precision"]}
    )
    if not settings.model.model:
        raise UserError("Give a --model: a Hugging Face hub id or folder.")
    if flags["layers"] is not None and flags["layers"] < 1:
        raise UserError(f"--layers must be 1 or more, not {flags['layers']}.")
    source = open_source(settings)
    source = source.shortened(flags["layers"]) if flags["layers"] else source
    layout = layout_of(settings, source.architecture, Machine.here())

    import torch

    from grpo.trainer import build_trainer
    from megatron_bridge import verify
    from megatron_bridge.policy import Distribution, Scores
    from megatron_bridge.world import World

    rng, model = np.random.default_rng(0), source.architecture
    prompts = [rng.integers(model.vocab, size=length) for length in (23, 6)]
    samples = [Sample(prompt, rng.integers(model.vocab, size=length)) for prompt in prompts for length in (1, 18)]
    weights = [1.0, -0.5, 0.7, 0.3]

    def loss(scores: Scores) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        each = [weights[i] for i in scores.samples for _ in samples[i].completion]
        return (scores.logprobs * scores.logprobs.new_tensor(each)).sum(), {}

    world = World.join()
    expected, gradients = verify.reference(source, samples, weights) if world.rank == 0 else (None, {})
    optimizer = build_trainer(settings, source, world, layout)
    expected, logprobs = world.broadcast(expected), torch.cat(optimizer.policy.logprobs(samples, Distribution()))
    optimizer.policy.backward(samples, loss, Distribution())
    errors = verify.relative_errors(
        world, model.tensors, optimizer.gradients(), verify.from_rank_0(world, model.tensors, gradients)
    )

    assert expected is not None
    worst = max(errors, key=lambda name: np.nan_to_num(errors[name], nan=np.inf))
    found, limits = (float((logprobs - expected).norm() / expected.norm()), errors[worst]), LIMITS[flags["precision"]]
    log.info("log-probs: relative error %.1e (limit %.0e)", found[0], limits[0])
    log.info("gradients: relative error %.1e (limit %.0e) at worst, in %s", found[1], limits[1], worst)
    if not all(error < limit for error, limit in zip(found, limits, strict=True)):
        raise UserError(
            f"{settings.model.model} with {layout.flags} does not match transformers. Don't train this way."
        )
    log.info("%s with %s matches transformers, in all %d tensors.", settings.model.model, layout.flags, len(errors))
    world.barrier()
