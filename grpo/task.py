"""The prompts, the episodes and the rewards of a run that reads --data."""

import hashlib
import logging
from dataclasses import dataclass, replace

from grpo.config.parts import Config
from grpo.config.resolve import NO_REWARD
from grpo.config.schema import EpisodeSettings, Settings
from grpo.data.chat_format import ChatFormat
from grpo.data.demonstrations import DemonstrationTokenizer
from grpo.data.held_out import SplitRecord
from grpo.data.loader import PromptSet
from grpo.data.prompts import Tokenizer
from grpo.data.row_store import ARITHMETIC, BLANK
from grpo.data.splits import OpenedData, SplitHistory, announce_files, open_data, split_prompts
from grpo.episodes.episode_setup import EpisodeSetup, check_episodes
from grpo.rewards.checked import CheckedRewards, check_rewards
from grpo.rewards.setup import RewardSetup
from grpo.types import PythonObjects
from grpo.workers.loading import digest_of_files
from megatron_bridge.errors import UserError
from megatron_bridge.source import Source

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Task:
    tokenizer: Tokenizer
    train: PromptSet
    held_out: list[PromptSet]
    split: SplitRecord
    episodes: EpisodeSetup
    rewards: CheckedRewards
    digests: dict[str, str]  # of what the files of a setting hold, by that setting's key


def open_episodes(settings: Settings, objects: PythonObjects) -> tuple[Settings, EpisodeSetup]:
    """With the defaults of --reward and --data, which depend on the episodes. `settings` are as given."""
    if settings.run.rollouts:
        return settings, check_episodes(EpisodeSettings(), {})
    episodes = check_episodes(settings.episodes, objects.episodes)
    names_data = "data" in settings.data.model_fields_set
    if episodes.has_own_reward and "reward" not in settings.rewards.model_fields_set:
        settings = settings.changed(reward=NO_REWARD)
    if settings.episodes.env and not names_data and "math" not in settings.rewards.reward:
        settings = settings.changed(data=BLANK)
    return settings, episodes


def open_rewards(config: Config, episodes: EpisodeSetup, objects: PythonObjects) -> CheckedRewards:
    if not config.rewards.reward and not episodes.has_own_reward and not config.is_supervised:
        raise UserError(
            "There is no reward. Name one with --reward, or give an --agent, or an --env with get_reward()."
        )
    rewards = check_rewards(RewardSetup.of(config.rewards, objects.rewards))
    return rewards.with_environments() if config.episodes.env else rewards


def open_rewards_and_data(
    config: Config, episodes: EpisodeSetup, objects: PythonObjects
) -> tuple[CheckedRewards, OpenedData]:
    """These need nothing of the model."""
    rewards = open_rewards(config, episodes, objects)
    data = open_data(config.data, objects.data, rewards.needed_columns)
    for rows in data.all:
        rewards.check_columns(rows)
    return rewards, data


def open_task(
    config: Config,
    source: Source,
    episodes: EpisodeSetup,
    rewards: CheckedRewards,
    data: OpenedData,
    history: SplitHistory | None,
) -> Task:
    """With no history, no prompt is held out."""
    announce_files(data)
    if config.episodes.env and config.data.train == ARITHMETIC:
        log.warning("No --data is given, so each episode of --env begins with a sum from %s.", ARITHMETIC)
    tokenizer_class = DemonstrationTokenizer if config.is_supervised else Tokenizer
    is_tolerant = bool(history and history.began_in_format_1)
    tokenizer = tokenizer_class(source, config.data.reading, is_tolerant, episodes.tool_schemas)
    if episodes.tool_schemas:
        ChatFormat(tokenizer).check_tools()
    train, held_out, split = split_prompts(data, config.data, tokenizer, history)
    digests = {
        "data": data.train.notes.digest,
        "eval_data": " ".join(rows.notes.digest for rows in data.evaluation.values()),
        "reward": digest_of_files(config.rewards.reward),
        "tools": digest_of_files(config.episodes.tools),
        "env": digest_of_files([config.episodes.env or ""]),
        "agent": digest_of_files([config.episodes.agent or ""]),
        "chat_template_file": hashlib.sha256((source.chat_template or "").encode()).hexdigest()[:16],
    }
    return Task(
        tokenizer=tokenizer,
        train=train,
        held_out=held_out,
        split=split,
        episodes=_ready_to_play(episodes, config, rewards),
        rewards=rewards,
        digests=digests,
    )


def _ready_to_play(episodes: EpisodeSetup, config: Config, rewards: CheckedRewards) -> EpisodeSetup:
    episodes = replace(episodes, max_total_tokens=config.engine.max_tokens)
    specs = tuple(spec for spec, signature in rewards.signatures.items() if signature.reads_environments)
    if not config.episodes.env or not specs:
        return episodes
    group_size = max(config.generation.training.group_size, config.generation.evaluation.group_size)
    if (config.episodes.max_concurrent_episodes or group_size) < group_size:
        raise UserError(
            f"The reward {specs[0]} takes a group's live environments, so --max-concurrent-episodes must be "
            f"{group_size} or more. Raise it, or score in the environment's get_reward()."
        )
    return replace(episodes, rewards=rewards.setup, environment_rewards=specs)
