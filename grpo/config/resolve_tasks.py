"""Settings -> each task's config, for training and for evaluation."""

import functools
from dataclasses import replace

from grpo.config.parts import DataConfig, SamplingParams, TaskConfig
from grpo.config.schema import RewardSettings, Settings
from grpo.config.task_settings import data_by_name, settings_of_task
from megatron_bridge.spec.architecture import Architecture

DEFAULT_TOKENS = 1024  # of a prompt, and of a completion
DEFAULT_EPISODE_TURNS = 4  # of full length, that an episode has room for
LEAST_DEFAULT_EPISODE_TOKENS = 4096
NO_REWARD = "none"


def with_default_lengths(settings: Settings, model: Architecture) -> Settings:
    """The run's; and a task's, where its own settings lead to others. So a second call changes nothing."""
    of_run = _default_lengths(settings, model)
    own_settings = {}
    for name, own in settings.data.data_settings.items():
        of_task = _default_lengths(settings_of_task(settings, name), model)
        own_settings[name] = own | {key: value for key, value in of_task.items() if key in own or value != of_run[key]}
    return settings.changed(**of_run, data_settings=own_settings)


def _default_lengths(settings: Settings, model: Architecture) -> dict[str, int]:
    prompt_tokens = settings.data.max_prompt_tokens
    new_tokens = settings.sampling.max_new_tokens
    if total := settings.sampling.max_total_tokens:
        prompt_tokens = max(min(prompt_tokens or total // 2, total - 1), 1)
        new_tokens = new_tokens or total
    prompt_tokens = prompt_tokens or max(min(DEFAULT_TOKENS, model.context - (new_tokens or model.context // 2)), 1)
    new_tokens = new_tokens or max(min(DEFAULT_TOKENS, model.context - prompt_tokens), 1)
    return {"max_prompt_tokens": prompt_tokens, "max_new_tokens": new_tokens}


def data_config(settings: Settings, model: Architecture) -> DataConfig:
    of_task = functools.partial(settings_of_task, settings)
    training = data_by_name("data", settings.data.data)
    evaluation = data_by_name("eval_data", settings.evaluation.eval_data) or dict.fromkeys(training, "")
    return DataConfig(
        training=tuple(_training_task(name, data, of_task(name), model) for name, data in training.items()),
        evaluation=tuple(_evaluation_task(name, data, of_task(name), model) for name, data in evaluation.items()),
        weights=settings.data.data_weights,
        evaluation_rows=settings.evaluation.eval_rows or 0,
        evaluates=bool(settings.evaluation.eval_every),
    )


def widest_sampling(tasks: tuple[TaskConfig, ...]) -> SamplingParams:
    """With the highest of each limit. All else is the same in every task."""
    return replace(
        tasks[0].sampling,
        max_new_tokens=max(task.sampling.max_new_tokens for task in tasks),
        max_prompt_tokens=max(task.sampling.max_prompt_tokens for task in tasks),
        max_total_tokens=max(task.sampling.max_total_tokens for task in tasks),
    )


def _training_task(name: str, data: str, settings: Settings, model: Architecture) -> TaskConfig:
    sampling = settings.sampling
    new_tokens = sampling.max_new_tokens or 0
    total_tokens = _total_tokens(settings, model, new_tokens, sampling.max_total_tokens)
    prompt_tokens = settings.data.max_prompt_tokens or 0
    rewards = _with_rewards(settings.rewards, settings.rewards.reward, settings.rewards.reward_weights)
    matches_sampling = sampling.match_sampling and sampling.top_k > 0
    if settings.data.sft:  # a whole demonstration counts as the prompt
        prompt_tokens = total_tokens
        rewards = _with_rewards(rewards, (), ())
    return TaskConfig(
        name=name,
        data=data,
        reading=settings.data,
        episodes=settings.episodes,
        rewards=rewards,
        needs_reward=not (settings.data.sft or settings.objective.teacher),
        sampling=SamplingParams(
            group_size=sampling.group_size,
            max_new_tokens=new_tokens,
            max_prompt_tokens=prompt_tokens,
            max_total_tokens=total_tokens,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            records_kept_tokens=matches_sampling,
            cuts_logprobs=matches_sampling,
            seed=sampling.seed,
        ),
    )


def _evaluation_task(name: str, data: str, settings: Settings, model: Architecture) -> TaskConfig:
    task = _training_task(name, data, settings, model)
    evaluation = settings.evaluation
    sampling = replace(
        task.sampling,
        group_size=evaluation.eval_samples,
        top_p=evaluation.eval_top_p or task.sampling.top_p,
        records_kept_tokens=False,
    )
    if evaluation.eval_temperature is not None:
        sampling = replace(sampling, temperature=evaluation.eval_temperature)
    if evaluation.eval_max_new_tokens:
        given = settings.sampling.max_total_tokens if task.has_turns else None
        total = _total_tokens(settings, model, evaluation.eval_max_new_tokens, given)
        sampling = replace(sampling, max_new_tokens=evaluation.eval_max_new_tokens, max_total_tokens=total)
    if settings.data.sft:
        return replace(task, sampling=sampling)

    rewards = task.rewards
    if evaluation.eval_reward:
        rewards = _with_rewards(rewards, evaluation.eval_reward, ())
    elif settings.objective.teacher and not (rewards.reward or task.episodes.env or task.episodes.agent):
        rewards = _with_rewards(rewards, RewardSettings().reward, ())
    return replace(task, sampling=sampling, rewards=rewards, needs_reward=True)


def _with_rewards(settings: RewardSettings, specs: tuple[str, ...], weights: tuple[float, ...]) -> RewardSettings:
    named = tuple(spec for spec in specs if spec != NO_REWARD)
    return settings.model_copy(update={"reward": named, "reward_weights": weights})


def _total_tokens(settings: Settings, model: Architecture, new_tokens: int, given: int | None) -> int:
    """Of a prompt and all that follows it."""
    prompt_tokens = settings.data.max_prompt_tokens or 0
    if not (settings.episodes.specs or settings.data.sft):
        return min(prompt_tokens + new_tokens, given or prompt_tokens + new_tokens)
    usual = max(prompt_tokens + DEFAULT_EPISODE_TURNS * new_tokens, LEAST_DEFAULT_EPISODE_TOKENS)
    return given or min(usual, model.context)
