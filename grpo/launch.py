"""Everything that can be checked before a model is built or a file is written. Imports neither megatron nor vLLM."""

import importlib.util
import math
import os
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grpo.config import Settings
from grpo.data.feed import PromptSet
from grpo.data.prompts import Tokenizer
from grpo.data.sets import open_data, prompt_sets
from grpo.flags import flag
from grpo.rewards.pool import check_rewards
from grpo.rollout.options import RESERVED, broken_engine_rules
from grpo.rollout.replay import Replay
from grpo.run.folder import Folder
from grpo.run.stop import seconds_of
from megatron_bridge.architecture import Architecture
from megatron_bridge.blocks import Experts
from megatron_bridge.checkpoint.format import MANIFEST
from megatron_bridge.errors import UserError
from megatron_bridge.families import architecture_of
from megatron_bridge.families.config import Config
from megatron_bridge.layout import AXES, Layout, broken_model_rules, check_layout
from megatron_bridge.source import Source, read_config

DEFAULT_TOKENS = 1024  # of a prompt, and of a completion


@dataclass(frozen=True)
class Machine:
    ranks: int
    ranks_per_node: int
    gpus: int  # of this node

    @staticmethod
    def here() -> "Machine":
        gpus = 0
        if Path("/dev/nvidiactl").exists() or Path("/dev/dxg").exists():  # spares a CPU the wait for torch
            import torch

            gpus = torch.cuda.device_count()
        machine = Machine(int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("LOCAL_WORLD_SIZE", 1)), gpus)
        if 0 < gpus < machine.ranks_per_node:
            raise UserError(
                f"This node has {gpus} GPUs and {machine.ranks_per_node} ranks. Use --nproc-per-node {gpus}."
            )
        return machine

    @property
    def cuda(self) -> bool:
        return self.gpus > 0


@dataclass(frozen=True)
class Task:
    """The prompts of a run that samples."""

    tokenizer: Tokenizer
    train: PromptSet
    held_out: list[PromptSet]

    @property
    def columns(self) -> dict[str, set[str]]:
        return {prompts.rows.name: prompts.rows.shared_columns for prompts in (self.train, *self.held_out)}


@dataclass(frozen=True)
class Launch:
    settings: Settings  # with the defaults that depend on the model filled in
    machine: Machine
    source: Source
    layout: Layout
    rollouts: Task | Replay

    @property
    def identity(self) -> dict[str, Any]:
        """What a run can't change. The model is told by its fingerprint, so it may move."""
        s = self.settings
        return {"model": s.model.model, "fingerprint": self.source.fingerprint, "optimizer": s.optimization.optimizer}


def prepare(settings: Settings, machine: Machine) -> Launch:
    """The cheapest checks come first."""
    model = architecture_of(Config(read_config(settings.model.model, settings.model.model_overrides)))
    settings = resolved(settings, model, machine)
    layout = layout_of(settings, model, machine)
    _check_training(settings, model, machine)
    run = settings.run
    if run.rollouts:
        replay = Replay(run.rollouts, model, settings.model.router_replay)
        if run.output and replay.folder.resolve().is_relative_to(Folder(Path(run.output)).rollouts.resolve()):
            raise UserError("A replay would overwrite the rollouts that it reads. Give it an --output of its own.")
        settings = settings.changed(steps=max(replay.files) if run.steps is None else run.steps, eval_every=0)
        replay.check(min(replay.files) if run.resume_from else 1, settings.run.steps or 0)
        launch = Launch(settings, machine, open_source(settings), layout, replay)
    else:
        source, task = prepare_sampling(settings, model, machine)
        launch = Launch(settings.changed(steps=100 if run.steps is None else run.steps), machine, source, layout, task)
    if run.output:
        Folder(Path(run.output)).check(launch.identity)
    return launch


def open_source(settings: Settings) -> Source:
    return Source.open(settings.model.model, settings.model.model_overrides)


def prepare_sampling(
    settings: Settings, model: Architecture, machine: Machine, hold_out: bool = True
) -> tuple[Source, Task]:
    _check_engine(settings, model, machine)
    rows = open_data(settings)
    check_rewards(settings.rewards, {r.name: r.shared_columns for r in rows.all})
    source = open_source(settings)
    tokenizer = Tokenizer(source, settings.data)
    return source, Task(tokenizer, *prompt_sets(rows, settings, tokenizer, hold_out))


def resolved(settings: Settings, model: Architecture, machine: Machine) -> Settings:
    """Lengths that fit the context, a dtype, and paths that hold from any folder."""
    prompt, new = settings.data.max_prompt_tokens, settings.sampling.max_new_tokens
    prompt = prompt or max(min(DEFAULT_TOKENS, model.context - (new or model.context // 2)), 1)
    new = new or max(min(DEFAULT_TOKENS, model.context - prompt), 1)
    if prompt + new > model.context:
        raise UserError(
            f"--max-prompt-tokens {prompt} and --max-new-tokens {new} are more than the model's context of "
            f"{model.context} tokens. Lower them, or scale RoPE with --model-overrides (docs/models.md)."
        )

    def absolute(value: str | None) -> str | None:
        path, colon, rest = (value or "").partition(":")
        return os.path.abspath(path) + colon + rest if value and os.path.exists(path) else value

    every, dtype = settings.evaluation.eval_every, settings.model.dtype
    return settings.changed(
        max_prompt_tokens=prompt,
        max_new_tokens=new,
        dtype=dtype if dtype != "auto" else "bfloat16" if machine.cuda else "float32",
        eval_every=every if every is not None else 10 if settings.evaluation.eval_data else 0,
        model=absolute(settings.model.model),
        data=absolute(settings.data.data),
        eval_data=[absolute(value) for value in settings.evaluation.eval_data],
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


def rollout_tp(settings: Settings, machine: Machine) -> int:
    return settings.layout.rollout_tp or (settings.layout.tp if machine.cuda else 1)


def _check_training(settings: Settings, model: Architecture, machine: Machine) -> None:
    run = settings.run
    if not run.rollouts and settings.sampling.group_size < 2:
        raise UserError(
            "--group-size must be 2 or more: an advantage compares a completion with the others of its prompt."
        )
    if not settings.sampling.temperature:
        raise UserError("--temperature must be above 0 to train. --eval-temperature 0 evaluates greedily.")
    for key in ("freeze_router", "router_replay"):
        if getattr(settings.model, key) and not model.sizes(Experts):
            raise UserError(f"{flag(key)} is for models with experts, and this one has none. Leave it out.")
    if settings.model.fp8 and not (machine.cuda and importlib.util.find_spec("transformer_engine")):
        raise UserError("--fp8 needs a GPU and Transformer Engine. Use the Docker image, or leave it out.")
    if (
        run.resume_from
        and not Path(run.resume_from, MANIFEST).exists()
        and not (run.output and Folder(Path(run.output)).saved())
    ):
        raise UserError(
            f"--resume-from {run.resume_from} is not a checkpoint. Give a folder such as RUN/checkpoints/step_000010."
        )
    if run.time_limit:
        seconds_of(run.time_limit)


def _check_engine(settings: Settings, model: Architecture, machine: Machine) -> None:
    def broken(tp: int) -> str | None:
        return next(broken_engine_rules(model, tp, machine.ranks_per_node, machine.ranks, machine.cuda), None)

    tp, libraries = rollout_tp(settings, machine), settings.libraries
    if rule := broken(tp):
        working = ", ".join(str(n) for n in range(1, machine.ranks + 1) if not broken(n))
        raise UserError(
            f"The engine's layout can't work: {rule}. Values of --rollout-tp that work: {working or 'none'}."
        )
    for key in libraries.vllm_args.keys() & RESERVED.keys():
        raise UserError(
            f"--vllm-args can't set {key}: " + (f"use {RESERVED[key]}." if RESERVED[key] else "the run depends on it.")
        )
    if libraries.rollout_fp8 and not machine.cuda:
        raise UserError("--rollout-fp8 needs a GPU. Leave it out.")
    if settings.model.router_replay and machine.cuda:
        if tp > 1:
            raise UserError(
                "On GPUs, vLLM in this process reports its routes only at --rollout-tp 1. Set that, or leave out --router-replay."
            )
        if libraries.vllm_args.get("enable_prefix_caching") is False:
            raise UserError(
                "vLLM reports its routes only with prefix caching. Remove that from --vllm-args, or leave out --router-replay."
            )
