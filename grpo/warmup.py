"""A rehearsal of a step, before the first. What would fail after a whole generation fails in the first minute."""

import logging
import time

import numpy as np
import torch
from torch import Tensor

from grpo.rollout.engine import Request
from grpo.rollout.turns import Turns
from grpo.run.phases import Phases
from megatron_bridge.packing import Sample
from megatron_bridge.policy import Distribution, Policy, Scores

log = logging.getLogger(__name__)

PROMPT_TOKENS = 8
COMPLETION_TOKENS = 2  # a prefill and a decode
# Triton tunes a kernel on the first input that it sees, and keeps that choice. So on a GPU this one is not tiny.
TUNING_TOKENS = 4096


def warm_up(policy: Policy, turns: Turns | None, phases: Phases, longest_sample: int) -> None:
    """Runs the engine's and the model's kernels. It makes no update, reads no data, and moves no RNG. Collective."""
    started = time.monotonic()
    if turns is not None:
        turns.to_engine()
        # On a CPU, vLLM's sampler also draws from torch's global RNG, and throws those numbers away.
        with phases("generate"), torch.random.fork_rng(devices=[]):
            _generate(turns)
        turns.to_trainer()
        turns.left_after_sleep.clear()
    with phases("train"):
        _forward_and_backward(policy, longest_sample)
    phases.take()  # none of this belongs to the first step's metrics
    log.info("Warmed up in %.1f s", time.monotonic() - started)


def _generate(turns: Turns) -> None:
    longest = turns.engine.options.max_tokens
    completion_tokens = min(COMPLETION_TOKENS, longest - 1)
    prompt = np.arange(min(PROMPT_TOKENS, longest - completion_tokens))
    request = Request(prompt=prompt, seed=0, max_tokens=completion_tokens, temperature=1.0)
    for _, completion in turns.engine.generate([request], stopping=lambda: False):
        if not np.isfinite(completion.logprobs).all():
            raise RuntimeError("The engine's log-probs are not finite after its first weight sync.")


def _forward_and_backward(policy: Policy, longest_sample: int) -> None:
    """Each data-parallel rank gets a prompt with two completions. The next backward pass replaces the gradient."""
    completion_tokens = COMPLETION_TOKENS
    if policy.world.device.type == "cuda":
        tokens = min(TUNING_TOKENS, longest_sample, policy.options.micro_batch_tokens * policy.layout.cp)
        completion_tokens = max(completion_tokens, tokens // 2 - PROMPT_TOKENS)
    vocab = policy.source.architecture.vocab
    samples = []
    for rank in range(policy.layout.dp):
        prompt = (rank + np.arange(PROMPT_TOKENS)) % vocab
        for first_token in (0, 1):
            completion = (first_token + np.arange(completion_tokens)) % vocab
            samples.append(Sample(prompt, completion))

    def loss(scores: Scores) -> tuple[Tensor, dict[str, Tensor]]:
        return (scores.logprobs + scores.entropy).sum(), {}

    policy.backward(samples, loss, Distribution())
