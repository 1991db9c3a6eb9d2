"""Prompts -> scored rollouts, with the work spread over the replicas and the result on every rank."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass

import numpy as np

from grpo.config import Sampling
from grpo.data.prompts import Prompt, Tokenizer
from grpo.rewards import functions
from grpo.rewards.pool import RewardPool, Score
from grpo.rollout.engine import Completion, Engine, Request
from grpo.rollout.records import Rollout
from grpo.run.stop import StoppedError
from megatron_bridge.errors import UserError
from megatron_bridge.world import World

log = logging.getLogger(__name__)


class RewardsFailedError(UserError):
    """Raised on all ranks at the same point."""


@dataclass(frozen=True)
class Draw:
    """How to sample. A request's seed follows from `seed`, `step`, its group and its place in the group."""

    samples: int
    max_tokens: int
    max_total: int | None  # of the prompt and the completion
    temperature: float
    top_p: float
    top_k: int
    seed: int
    step: int  # 0 in evaluation, so that two evaluations differ only by the weights

    @staticmethod
    def of(s: Sampling, step: int) -> "Draw":
        return Draw(
            s.group_size, s.max_new_tokens or 0, s.max_total_tokens, s.temperature, s.top_p, s.top_k, s.seed, step
        )

    def request(self, prompt: Prompt, group: int, sample: int) -> Request:
        seed = np.random.SeedSequence([self.seed, self.step, group, sample]).generate_state(1, np.uint64)[0]
        tokens = min(self.max_tokens, self.max_total - len(prompt.ids)) if self.max_total else self.max_tokens
        return Request(prompt.ids, int(seed) >> 1, tokens, self.temperature, self.top_p, self.top_k)


def share_of(replica: int, replicas: int, prompts: Sequence[Prompt], samples: int) -> list[tuple[int, int]]:
    """A replica's (prompt, sample) pairs. All replicas get equally many, and few groups are split.

    Groups are dealt out by prompt length, back and forth, so that the work of prefilling is even too.
    """
    by_length = sorted(range(len(prompts)), key=lambda i: len(prompts[i].ids))
    lap = [*range(replicas), *reversed(range(replicas))]
    dealt = sorted(range(len(prompts)), key=lambda place: lap[place % len(lap)])
    pairs = [(by_length[place], sample) for place in dealt for sample in range(samples)]
    return sorted(pairs[replica * len(pairs) // replicas : (replica + 1) * len(pairs) // replicas])


class Sampler:
    def __init__(
        self, world: World, engine: Engine, tokenizer: Tokenizer, rewards: RewardPool, stopping: Callable[[], bool]
    ) -> None:
        self.world, self.engine, self.tokenizer, self.rewards, self.stopping = (
            world,
            engine,
            tokenizer,
            rewards,
            stopping,
        )
        self.reward_seconds = 0.0  # spent waiting for scores after the last completion; the caller resets it

    def sample(self, prompts: Sequence[Prompt], draw: Draw, first_group: int = 0) -> list[Rollout]:
        """In group order. Raises StoppedError on every rank if any was told to stop."""
        pairs = share_of(self.engine.replica, self.engine.replicas, prompts, draw.samples)
        requests = [draw.request(prompts[prompt], first_group + prompt, sample) for prompt, sample in pairs]
        unfinished = Counter(prompt for prompt, _ in pairs)
        # A replica's ranks all see every completion. They share the scoring, so that each is scored once.
        finished: dict[int, dict[int, Completion]] = {
            p: {} for p in list(unfinished)[self.engine.peer :: self.engine.options.tp]
        }
        scoring: dict[int, tuple[functions.Request, Future[list[Score]]]] = {}
        for i, completion in self.engine.generate(requests, self.stopping):
            prompt, sample = pairs[i]
            unfinished[prompt] -= 1
            if prompt in finished:
                finished[prompt][sample] = completion
                if not unfinished[prompt]:
                    ids = [finished[prompt][sample].ids.tolist() for sample in sorted(finished[prompt])]
                    request = functions.Request(
                        prompts[prompt].row, [*map(self.tokenizer.completion, ids)], ids, draw.step
                    )
                    scoring[prompt] = request, self.rewards.submit(request)

        started = time.perf_counter()
        mine = {}
        complete = not unfinished.total() and self._wait([future for _, future in scoring.values()])
        for prompt, (request, future) in scoring.items() if complete else ():
            for sample, text, score in zip(sorted(finished[prompt]), request.completions, future.result(), strict=True):
                mine[prompt, sample] = finished[prompt][sample], text, score
        self.reward_seconds += time.perf_counter() - started

        of_ranks = self.world.gather(mine if complete else None)
        if None in of_ranks:
            raise StoppedError
        results = sorted(entry for of_rank in of_ranks for entry in (of_rank or {}).items())
        self._report_failures([score for _, (_, _, score) in results])
        return [self._rollout(first_group + p, prompts[p], *result) for (p, _), result in results]

    def _wait(self, futures: list[Future[list[Score]]]) -> bool:
        while wait(futures, timeout=0.2).not_done:
            if self.stopping():
                return False
        return True

    def _rollout(self, group: int, prompt: Prompt, completion: Completion, text: str, score: Score) -> Rollout:
        source = prompt.row.columns.get("data_source")
        return Rollout(
            group,
            prompt.ids,
            completion.ids,
            score.reward,
            completion.logprobs,
            prompt.text,
            text,
            completion.finish_reason,
            score.parts,
            None if source is None else str(source),
            self.tokenizer.vocab,
            completion.routes,
        )

    def _report_failures(self, scores: list[Score]) -> None:
        failures = [score.failure for score in scores if score.failure]
        count = f"{len(failures)} of {len(scores)} completions could not be scored"
        if len(failures) > self.rewards.settings.max_reward_failures * len(scores):
            raise RewardsFailedError(f"{count}, which is above --max-reward-failures. The first:\n{failures[0]}")
        if failures:
            log.warning("%s, and are left out. The first:\n%s", count, failures[0])
