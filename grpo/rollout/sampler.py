"""Prompts -> this rank's share of their scored rollouts."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from grpo.config.parts import SamplingParams
from grpo.data.prompts import Prompt, Tokenizer
from grpo.rewards.pool import RewardPool, Score
from grpo.rollout.assignment import owned_samples, request_seed
from grpo.rollout.scoring import CompletionToScore, Scoring
from grpo.rollout.vllm.engine import Completion, Engine, GenerationRequest
from grpo.types import Rollout
from megatron_bridge.parallel.world import World

LONGEST_REPEATED_ANSWER = 1000  # characters; a longer one, such as a test suite, is in its group's first record only


@dataclass(kw_only=True)
class _OwnedGroup:
    """The samples of one group that this rank owns."""

    number: int
    prompt: Prompt
    samples: list[int]
    completions: dict[int, Completion] = field(default_factory=dict)  # by sample
    texts: dict[int, str] = field(default_factory=dict)


class Sampler:
    def __init__(
        self, world: World, engine: Engine, tokenizer: Tokenizer, rewards: RewardPool, should_stop: Callable[[], bool]
    ) -> None:
        self.world = world
        self.engine = engine
        self.tokenizer = tokenizer
        self.rewards = rewards
        self.should_stop = should_stop
        # The caller resets these two.
        self.reward_seconds = 0.0  # spent waiting for scores after the last completion
        self.reward_timeouts = 0

    def sample(self, prompts: list[Prompt], params: SamplingParams, step: int, first_group: int = 0) -> list[Rollout]:
        """All ranks pass the same prompts. Raises StoppedError on every rank if any was told to stop."""
        lengths = [len(prompt.ids) for prompt in prompts]
        owned = owned_samples(self.world.rank, self.world.size, self.engine.options.tp, lengths, params.group_size)
        groups = [
            _OwnedGroup(number=first_group + index, prompt=prompts[index], samples=samples)
            for index, samples in owned.items()
        ]
        scoring = Scoring(self.rewards, self.world, {group.number: group.prompt for group in groups}, step)
        is_stopped = self._generate(groups, params, step, scoring)
        scores = scoring.finish(is_stopped, self.should_stop)
        self.reward_seconds += scoring.waited_seconds
        self.reward_timeouts += scoring.overruns
        rollouts: list[Rollout] = []
        for group in groups:
            rollouts += self._rollouts_of(group, scores)
        return rollouts

    def _generate(self, groups: list[_OwnedGroup], params: SamplingParams, step: int, scoring: Scoring) -> bool:
        """Groups are scored while others still generate. Returns whether it was stopped."""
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
                    scoring.add(list(self._decode(group)))
            if running and self.should_stop():
                self.engine.abort(list(running))
                running.clear()
                is_stopped = True
        return is_stopped

    def _decode(self, group: _OwnedGroup) -> Iterator[CompletionToScore]:
        for sample in group.samples:
            ids = group.completions[sample].ids.tolist()
            group.texts[sample] = self.tokenizer.completion(ids)
            yield CompletionToScore(group.number, sample, self.world.rank, group.texts[sample], ids)

    def _rollouts_of(self, group: _OwnedGroup, scores: dict[tuple[int, int], Score]) -> Iterator[Rollout]:
        columns = group.prompt.row.columns
        data_source = columns.get("data_source")
        answer = columns.get("answer")
        is_short = len(str(answer)) <= LONGEST_REPEATED_ANSWER
        for sample in group.samples:
            completion = group.completions[sample]
            score = scores[group.number, sample]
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
                reward_info=score.info,
                is_correct=score.is_correct,
                prompt=group.prompt.text,
                completion=group.texts[sample],
                row=group.prompt.row_number,
                answer=answer if sample == 0 or is_short else None,
                data_source=None if data_source is None else str(data_source),
            )
