"""The prompts and the rewards of a run that samples."""

from dataclasses import dataclass

from grpo.config.parts import Config
from grpo.data.held_out import SplitRecord
from grpo.data.loader import PromptSet
from grpo.data.prompts import Tokenizer
from grpo.data.splits import OpenedData, SplitHistory, announce_files, open_data, split_prompts
from grpo.rewards.checked import CheckedRewards, check_rewards
from grpo.rewards.setup import RewardSetup
from grpo.types import PythonObjects
from megatron_bridge.source import Source


@dataclass(frozen=True, kw_only=True)
class Task:
    tokenizer: Tokenizer
    train: PromptSet
    held_out: list[PromptSet]
    split: SplitRecord
    rewards: CheckedRewards
    digests: dict[str, str]  # of what the files of a setting hold, by that setting's key


def open_rewards(config: Config, objects: PythonObjects) -> CheckedRewards:
    return check_rewards(RewardSetup.of(config.rewards, objects.rewards))


def open_rewards_and_data(config: Config, objects: PythonObjects) -> tuple[CheckedRewards, OpenedData]:
    """These need nothing of the model."""
    rewards = open_rewards(config, objects)
    data = open_data(config.data, objects.data, rewards.needed_columns)
    for rows in data.all:
        rewards.check_columns(rows)
    return rewards, data


def open_task(
    config: Config, source: Source, rewards: CheckedRewards, data: OpenedData, history: SplitHistory | None
) -> Task:
    """With no history, no prompt is held out."""
    announce_files(data)
    tokenizer = Tokenizer(source, config.data.reading, is_tolerant=bool(history and history.began_in_format_1))
    train, held_out, split = split_prompts(data, config.data, tokenizer, history)
    digests = {
        "data": data.train.notes.digest,
        "eval_data": " ".join(rows.notes.digest for rows in data.evaluation.values()),
        "reward": rewards.setup.digest,
    }
    return Task(tokenizer=tokenizer, train=train, held_out=held_out, split=split, rewards=rewards, digests=digests)
