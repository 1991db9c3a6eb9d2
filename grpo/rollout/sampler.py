"""Prompts -> this rank's share of their scored rollouts."""

import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass, field

import numpy as np

from grpo.config.parts import SamplingParams
from grpo.data.prompts import Prompt, Tokenizer
from grpo.rewards.functions import RewardRequest
from grpo.rewards.pool import RewardPool, Score
from grpo.rollout.assignment import owned_samples, request_seed
from grpo.rollout.vllm.engine import Completion, Engine, GenerationRequest
from grpo.types import Rollout, StoppedError
from megatron_bridge.errors import UserError
from megatron_bridge.parallel.world import World

log = logging.getLogger(__name__)

STOP_POLL_SECONDS = 0.2
LONGEST_REPEATED_ANSWER = 1000  # characters; a longer one, such as a test suite, is in its group's first record only


class RewardsFailedError(UserError):
    """Raised on all ranks at the same point."""


@dataclass(kw_only=True)
class _OwnedGroup:
    """The samples of one group that this rank owns. They are scored together, once the last has finished."""

    number: int
    prompt: Prompt
    samples: list[int]
    completions: dict[int, Completion] = field(default_factory=dict)  # by sample
    texts: list[str] = field(default_factory=list)
    scores: Future[list[Score]] = field(default_factory=Future)


class Sampler:
    def __init__(
        self, world: World, engine: Engine, tokenizer: Tokenizer, rewards: RewardPool, should_stop: Callable[[], bool]
    ) -> None:
        self.world = world
        self.engine = engine
        self.tokenizer = tokenizer
        self.rewards = rewards
        self.should_stop = should_stop
        self.reward_seconds = 0.0  # spent waiting for scores after the last completion; the caller resets it

    def sample(self, prompts: list[Prompt], params: SamplingParams, step: int, first_group: int = 0) -> list[Rollout]:
        """All ranks pass the same prompts. Raises StoppedError on every rank if any was told to stop."""
        lengths = [len(prompt.ids) for prompt in prompts]
        owned = owned_samples(self.world.rank, self.world.size, self.engine.options.tp, lengths, params.group_size)
        groups = [
            _OwnedGroup(number=first_group + index, prompt=prompts[index], samples=samples)
            for index, samples in owned.items()
        ]
        is_complete = self._generate(groups, params, step) and self._wait_for_scores(groups)
        if not all(self.world.all_gather(is_complete)):
            raise StoppedError
        self._report_failures(groups, len(prompts) * params.group_size)
        rollouts: list[Rollout] = []
        for group in groups:
            rollouts += self._rollouts_of(group)
        return rollouts

    def _generate(self, groups: list[_OwnedGroup], params: SamplingParams, step: int) -> bool:
        """Groups are scored while others still generate. Returns False if it was stopped."""
        running = {}
        for group in groups:
            for sample in group.samples:
                request = GenerationRequest(
                    prompt_ids=group.prompt.ids,
                    seed=request_seed(params.seed, step, group.number, sample),
                    max_tokens=min(params.max_new_tokens, params.max_total_tokens - len(group.prompt.ids)),
                    temperature=params.temperature,
                    top_p=params.top_p,
                    top_k=params.top_k,
                )
                running[self.engine.submit(request)] = group, sample

        is_stopped = False
        while (finished := self.engine.step()) is not None:
            for request_id, completion in finished.items():
                group, sample = running.pop(request_id)
                group.completions[sample] = completion
                if len(group.completions) == len(group.samples):
                    self._start_scoring(group, step)
            if running and self.should_stop():
                self.engine.abort(list(running))
                running.clear()
                is_stopped = True
        return not is_stopped

    def _start_scoring(self, group: _OwnedGroup, step: int) -> None:
        ids = [group.completions[sample].ids.tolist() for sample in group.samples]
        group.texts = [self.tokenizer.completion(of_sample) for of_sample in ids]
        group.scores = self.rewards.submit(RewardRequest(group.prompt.row, group.texts, ids, step))

    def _wait_for_scores(self, groups: list[_OwnedGroup]) -> bool:
        """Returns False if it was stopped."""
        started = time.perf_counter()
        while wait([group.scores for group in groups], timeout=STOP_POLL_SECONDS).not_done:
            if self.should_stop():
                return False
        self.reward_seconds += time.perf_counter() - started
        return True

    def _report_failures(self, groups: list[_OwnedGroup], completions: int) -> None:
        failures: list[str] = []
        for group in groups:
            failures += [score.failure for score in group.scores.result() if score.failure]
        by_rank = self.world.all_gather((len(failures), failures[:1]))
        failed = sum(count for count, _ in by_rank)
        if not failed:
            return
        example = next(first[0] for count, first in by_rank if count)
        share = f"{failed} of {completions} completions could not be scored"
        if failed > self.rewards.settings.max_reward_failures * completions:
            raise RewardsFailedError(f"{share}, which is above --max-reward-failures. The first:\n{example}")
        log.warning("%s, and are left out. The first:\n%s", share, example)

    def _rollouts_of(self, group: _OwnedGroup) -> Iterator[Rollout]:
        columns = group.prompt.row.columns
        data_source = columns.get("data_source")
        answer = columns.get("answer")
        is_short = len(str(answer)) <= LONGEST_REPEATED_ANSWER
        for sample, text, score in zip(group.samples, group.texts, group.scores.result(), strict=True):
            completion = group.completions[sample]
            yield Rollout(
                group=group.number,
                sample=sample,
                prompt_ids=group.prompt.ids,
                completion_ids=completion.ids,
                loss_mask=np.ones(len(completion.ids), bool),
                engine_logprobs=completion.logprobs,
                routed_experts=completion.routed_experts,
                sampled_vocab=self.tokenizer.vocab,
                finish_reason=completion.finish_reason,
                reward=score.reward,
                reward_parts=score.parts,
                prompt=group.prompt.text,
                completion=text,
                row=group.prompt.row_number,
                answer=answer if sample == 0 or is_short else None,
                data_source=None if data_source is None else str(data_source),
            )
