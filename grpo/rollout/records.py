"""A rollout, and its form in a JSON Lines file. See docs/run-folder.md."""

import base64
import json
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megatron_bridge.architecture import Architecture
from megatron_bridge.blocks import Experts
from megatron_bridge.errors import UserError
from megatron_bridge.packing import Ids


@dataclass(frozen=True)
class Rollout:
    group: int
    prompt_ids: Ids
    completion_ids: Ids
    reward: float | None  # None if scoring failed; such a rollout is not trained on
    logprobs: NDArray[np.float32] | None = None  # the sampler's
    prompt: str = ""
    completion: str = ""
    finish_reason: str = "stop"
    scores: dict[str, float] = field(default_factory=dict)  # each reward before weighting, and what it reported
    data_source: str | None = None
    sampled_vocab: int | None = None  # the sampler drew only ids below this; None for all of the model's
    routed_experts: Ids | None = None  # [completion - 1, expert layers, top k]: the last token is never routed
    dropped: bool = False  # by dynamic sampling, and so not trained on

    @property
    def correct(self) -> bool:
        """By the first reward, unweighted: its `acc` if it reports one, and otherwise whether it reached 1."""
        first = next(iter(self.scores), "").partition("/")[0]
        return self.scores.get(f"{first}/acc", self.scores.get(first, self.reward or 0)) >= 1

    def record(self) -> dict[str, Any]:
        record = {
            key: value.tolist() if isinstance(value, np.ndarray) else value
            for key, value in vars(self).items()
            if key != "routed_experts"
        }
        if self.routed_experts is not None:
            record["routed_experts"] = base64.b64encode(self.routed_experts.astype("<i2").tobytes()).decode()
        record["dropped"] = self.dropped or None
        return {key: value for key, value in record.items() if value not in (None, {}) or key == "reward"}


def write_rollouts(file: Path, rollouts: Iterable[Rollout]) -> None:
    """The file appears whole or not at all."""
    partial = file.with_name(f".{file.name}.partial")
    with partial.open("w", encoding="utf-8") as stream:
        stream.writelines(json.dumps(rollout.record()) + "\n" for rollout in rollouts)
    partial.replace(file)


def read_rollouts(file: Path, model: Architecture) -> list[Rollout]:
    rollouts = []
    try:
        with file.open("rb") as stream:
            for number, line in enumerate(stream, 1):
                try:
                    if line.strip():
                        rollouts.append(_parse(json.loads(line), model))
                except ValueError as error:
                    cause = f"not valid JSON ({error.msg})" if isinstance(error, json.JSONDecodeError) else error
                    raise UserError(
                        f"{file}, line {number}: {cause}. docs/run-folder.md describes the records."
                    ) from error
    except OSError as error:
        raise UserError(f"{file} can't be read ({error.strerror}). Check --rollouts.") from error
    if all(rollout.reward is None or rollout.dropped for rollout in rollouts):
        raise UserError(f"{file} has no rollout with a reward. Remove the file, or fill it.")
    return rollouts


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _parse(record: Any, model: Architecture) -> Rollout:
    for key in ("group", "prompt_ids", "completion_ids", "reward"):
        if not isinstance(record, dict) or key not in record:
            raise ValueError(f"the record has no '{key}'")
    if type(record["group"]) is not int:
        raise ValueError("'group' must be an integer")
    if record["reward"] is not None and not _is_number(record["reward"]):
        raise ValueError("'reward' must be a finite number, or null")
    vocab = record.get("sampled_vocab") or model.vocab
    if type(vocab) is not int or not 0 < vocab <= model.vocab:
        raise ValueError(f"'sampled_vocab' must be an integer from 1 to the model's {model.vocab}")
    for key, limit in (("prompt_ids", model.vocab), ("completion_ids", vocab)):
        ids = record[key]
        if not (isinstance(ids, list) and ids and all(type(i) is int and 0 <= i < limit for i in ids)):
            raise ValueError(f"'{key}' must list one or more of this model's token ids, 0 to {limit - 1}")
    count, logprobs = len(record["completion_ids"]), record.get("logprobs")
    if len(record["prompt_ids"]) + count > model.context:
        raise ValueError(f"the rollout is longer than the model's context of {model.context} tokens")
    if logprobs is not None and not (
        isinstance(logprobs, list) and len(logprobs) == count and all(map(_is_number, logprobs))
    ):
        raise ValueError(f"'logprobs' must have one finite number for each of the {count} completion tokens")
    scores = record.get("scores")
    return Rollout(
        record["group"],
        np.array(record["prompt_ids"], np.int32),
        np.array(record["completion_ids"], np.int32),
        record["reward"],
        None if logprobs is None else np.array(logprobs, np.float32),
        **{
            key: str(record[key]) for key in ("prompt", "completion", "finish_reason", "data_source") if record.get(key)
        },
        scores={k: v for k, v in scores.items() if _is_number(v)} if isinstance(scores, dict) else {},
        sampled_vocab=record.get("sampled_vocab"),
        dropped=record.get("dropped") is True,
        routed_experts=_parse_routes(record.get("routed_experts"), count - 1, model),
    )


def _parse_routes(text: Any, tokens: int, model: Architecture) -> Ids | None:
    experts = model.sizes(Experts)
    if text is None or experts is None:
        return None
    shape = (tokens, model.expert_layers, experts.top_k)
    routes = np.frombuffer(base64.b64decode(text if isinstance(text, str) else "", validate=True), "<i2")
    if routes.size != math.prod(shape) or ((routes < 0) | (routes >= experts.count)).any():
        raise ValueError(f"'routed_experts' must be base64 of {list(shape)} int16 experts, 0 to {experts.count - 1}")
    return routes.reshape(shape)
