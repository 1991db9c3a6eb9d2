"""Everything that can be checked before a model is built or a file is written. Imports neither megatron nor vLLM."""

import glob
import math
import os
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grpo.checks import check_engine, check_training
from grpo.config import Settings
from grpo.data.feed import PromptSet
from grpo.data.prompts import Tokenizer
from grpo.data.sets import Opened, named, open_data, prompt_sets
from grpo.data.sources import Gaps
from grpo.machine import Machine, rollout_tp
from grpo.planner.admit import admitted
from grpo.planner.plan import Choice, Plan, Planner
from grpo.rewards.pool import check_rewards
from grpo.rollout.replay import Replay
from grpo.run.folder import Folder
from megatron_bridge.architecture import Architecture
from megatron_bridge.errors import UserError
from megatron_bridge.families import architecture_of
from megatron_bridge.families.config import Config
from megatron_bridge.formats import check_quantizable
from megatron_bridge.layout import AXES, Layout, broken_model_rules, check_layout
from megatron_bridge.source import Source, read_config

DEFAULT_TOKENS = 1024  # of a prompt, and of a completion


@dataclass(frozen=True)
class Task:
    """The prompts of a run that samples."""

    tokenizer: Tokenizer
    train: PromptSet
    held_out: list[PromptSet]

    @property
    def columns(self) -> dict[str, Gaps]:
        return {prompts.rows.name: prompts.rows.gaps for prompts in (self.train, *self.held_out)}


@dataclass(frozen=True)
class Launch:
    settings: Settings  # with the defaults that depend on the model filled in
    machine: Machine
    source: Source
    layout: Layout
    rollouts: Task | Replay
    plan: Plan

    @property
    def identity(self) -> dict[str, Any]:
        """What a run can't change. The model is told by its fingerprint, so it may move."""
        s = self.settings
        fixed = {
            "optimizer": s.optimization.optimizer,
            "lora_rank": s.model.lora_rank,
            "lora_alpha": s.model.lora_alpha,
        }
        return {"model": s.model.model, "fingerprint": self.source.fingerprint, **fixed}


def prepare(settings: Settings, machine: Machine) -> Launch:
    """The cheapest checks come first."""
    model = architecture_of(Config(read_config(settings.model.model, settings.model.model_overrides)))
    settings = resolved(settings, model, machine)
    layout = layout_of(settings, model, machine)
    check_training(settings, model, layout, machine)
    run = settings.run
    if not run.rollouts:
        check_engine(settings, model, machine)
    choice = Choice(layout, settings.layout.recompute, rollout_tp(settings, machine))
    plan = admitted(Planner(settings, model, machine.hardware), choice)
    if run.rollouts:
        replay = Replay(run.rollouts, model, settings.model.router_replay)
        if run.output and replay.folder.resolve().is_relative_to(Folder(Path(run.output)).rollouts.resolve()):
            raise UserError("A replay would overwrite the rollouts that it reads. Give it an --output of its own.")
        settings = settings.changed(steps=max(replay.files) if run.steps is None else run.steps, eval_every=0)
        replay.check(min(replay.files) if run.resume_from else 1, settings.run.steps or 0)
        launch = Launch(settings, machine, open_source(settings), layout, replay, plan)
    else:
        source, task = prepare_sampling(settings)
        in_epochs = math.ceil((run.epochs or 0) * len(task.train.indices) / settings.sampling.prompts_per_step)
        steps = (in_epochs or 100) if run.steps is None else run.steps
        launch = Launch(settings.changed(steps=steps, epochs=None), machine, source, layout, task, plan)
    if settings.model.quantize:
        check_quantizable(settings.model.quantize, launch.source.architecture, layout)
    if run.output:
        Folder(Path(run.output)).check(launch.identity)
    return launch


def open_source(settings: Settings) -> Source:
    return Source.open(settings.model.model, settings.model.model_overrides)


def open_task(settings: Settings, source: Source, rows: Opened | None = None, hold_out: bool = True) -> Task:
    tokenizer = Tokenizer(source, settings.data)
    return Task(tokenizer, *prompt_sets(rows or open_data(settings), settings, tokenizer, hold_out))


def prepare_sampling(settings: Settings, hold_out: bool = True) -> tuple[Source, Task]:
    rows = open_data(settings)
    check_rewards(settings.rewards, {r.name: r.gaps for r in rows.all})
    source = open_source(settings)
    return source, open_task(settings, source, rows, hold_out)


def resolved(settings: Settings, model: Architecture, machine: Machine) -> Settings:
    """Lengths that fit the context, a dtype, and paths that hold from any folder."""
    prompt, new = settings.data.max_prompt_tokens, settings.sampling.max_new_tokens
    if total := settings.sampling.max_total_tokens:
        prompt, new = max(min(prompt or total // 2, total - 1), 1), new or total
    prompt = prompt or max(min(DEFAULT_TOKENS, model.context - (new or model.context // 2)), 1)
    new = new or max(min(DEFAULT_TOKENS, model.context - prompt), 1)
    if (longest := settings.changed(max_prompt_tokens=prompt, max_new_tokens=new).longest) > model.context:
        raise UserError(
            f"--max-prompt-tokens {prompt} and the longest completion come to {longest} tokens, more than the model's "
            f"context of {model.context}. Lower --max-new-tokens, or scale RoPE (docs/models.md)."
        )

    def absolute(value: str | None) -> str | None:
        path, colon, rest = (value or "").partition(":")
        return os.path.abspath(path) + colon + rest if value and (os.path.exists(path) or glob.glob(path)) else value

    every, dtype = settings.evaluation.eval_every, settings.model.dtype
    return settings.changed(
        max_prompt_tokens=prompt,
        max_new_tokens=new,
        dtype=dtype if dtype != "auto" else "bfloat16" if machine.cuda else "float32",
        eval_every=every if every is not None else 10 if settings.evaluation.eval_data else 0,
        model=absolute(settings.model.model),
        data=absolute(settings.data.data),
        eval_data=[
            f"{name}{'=' * bool(name)}{absolute(data)}" for name, data in map(named, settings.evaluation.eval_data)
        ],
        lora_alpha=(settings.model.lora_alpha or 2 * settings.model.lora_rank) if settings.model.lora_rank else None,
        reward=[absolute(value) if ".py" in value else value for value in settings.rewards.reward],
        rollouts=absolute(settings.run.rollouts),
        resume_from=absolute(settings.run.resume_from),
    )


def layout_of(settings: Settings, model: Architecture, machine: Machine) -> Layout:
    layout = Layout(machine.ranks, *(getattr(settings.layout, axis) for axis in AXES))
    try:
        check_layout(model, layout)
    except UserError as error:
        if any(broken_model_rules(model, layout)):
            raise
        raise UserError(f"{error}\nOr start enough ranks:\n  {_command(layout.fewest_ranks, machine.gpus)}") from error
    return layout


def _command(ranks: int, gpus: int) -> str:
    program = shlex.join(
        sys.argv if sys.argv[0].endswith(".py") else ["--no-python", Path(sys.argv[0]).name, *sys.argv[1:]]
    )
    if not 0 < gpus < ranks:
        return f"torchrun --nproc-per-node {ranks} {program}"
    nodes = math.lcm(ranks, gpus) // gpus
    rendezvous = "--rdzv-backend c10d --rdzv-endpoint FIRST_NODE:29500"
    return f"torchrun --nnodes {nodes} --nproc-per-node {gpus} {rendezvous} {program}    # on each of {nodes} nodes"
