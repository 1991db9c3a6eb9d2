"""All that can be checked before a model is built or a file is written. Imports neither megatron nor vLLM."""

import logging
import math
import shlex
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from grpo.config.parts import Config
from grpo.config.resolve import resolve
from grpo.config.schema import SECTION_OF, RunSettings, Settings
from grpo.config.validation import check_training
from grpo.config.yaml_files import overlaid, read_config_file, read_recipe
from grpo.data.loader import PromptSet
from grpo.data.prompts import Tokenizer
from grpo.data.splits import open_data, split_prompts
from grpo.machine import Machine
from grpo.planner.admit import admitted
from grpo.planner.estimate import Planner
from grpo.planner.hardware import hardware_of
from grpo.planner.plan import Choice, Plan
from grpo.rewards.pool import check_rewards
from grpo.rewards.setup import RewardSetup
from grpo.rollout.replay import Replay
from grpo.rollout.vllm.rules import check_engine
from grpo.run.folder import RunFolder
from grpo.types import PythonObjects
from megatron_bridge.checkpoint.manifest import MANIFEST
from megatron_bridge.errors import UserError
from megatron_bridge.families import architecture_of
from megatron_bridge.families.hf_config import HfConfig
from megatron_bridge.quantization.formats import check_quantizable
from megatron_bridge.source import Source, read_config
from megatron_bridge.spec.architecture import Architecture
from megatron_bridge.spec.layout import AXES, Layout
from megatron_bridge.spec.layout_rules import check_layout, layout_errors

log = logging.getLogger(__name__)

GENERATION_KEYS = {key for key, section in SECTION_OF.items() if section in ("data", "rewards", "sampling")}
GENERATION_KEYS |= {"model", "model_overrides", "dtype", "router_replay", "rollout_tp", "rollout_fp8", "vllm_args"}


@dataclass(frozen=True, kw_only=True)
class Task:
    """The prompts and the rewards of a run that samples."""

    tokenizer: Tokenizer
    train: PromptSet
    held_out: list[PromptSet]
    rewards: RewardSetup


@dataclass(frozen=True, kw_only=True)
class TrainingLaunch:
    config: Config
    machine: Machine
    source: Source
    layout: Layout
    rollouts_from: Task | Replay
    plan: Plan

    @property
    def identity(self) -> dict[str, Any]:
        """What a run can't change. The model is told by its fingerprint, so it may move."""
        settings = self.config.settings
        return {
            "model": settings.model.model,
            "fingerprint": self.source.fingerprint,
            "optimizer": settings.optimization.optimizer,
            "lora_rank": settings.model.lora_rank,
            "lora_alpha": settings.model.lora_alpha,
        }


@dataclass(frozen=True, kw_only=True)
class GenerationLaunch:
    config: Config
    machine: Machine
    source: Source
    task: Task
    file: Path | None


def with_default_model(values: dict[str, Any], machine: Machine) -> dict[str, Any]:
    """With no model among the given values, the others come from the run in --output, or else from a recipe."""
    given = Settings.of(values)
    if given.model.model:
        return values
    if given.run.output:
        folder = RunFolder(Path(given.run.output))
        if folder.identity.exists() and folder.config.exists():
            log.info("No --model is given, so the other settings are those of %s", folder.config)
            return overlaid(read_config_file(folder.config), values)
    if not machine.cuda:
        recipe = "demo"
    elif given.layout.ep > 1:
        recipe = "qwen3.5-35b-a3b"
    else:
        recipe = "qwen3-0.6b"
    log.info("No --model is given, so this is --recipe %s", recipe)
    return overlaid(read_recipe(recipe), values)


def prepare_training(settings: Settings, machine: Machine, objects: PythonObjects) -> TrainingLaunch:
    """The cheapest checks come first."""
    model = read_architecture(settings)
    config = resolve(settings, model, machine.device)
    layout = layout_of(settings, model, machine)
    check_training(config, model, layout, machine.device)
    run = config.settings.run
    _check_resume_from(run)
    if not config.is_replay:
        check_engine(config, model, machine)
    plan = admitted(
        Planner(config, model, hardware_of(machine)), Choice(layout, config.model.recompute, config.engine.tp)
    )

    rollouts_from: Task | Replay
    if run.rollouts:
        rollouts_from = Replay(run.rollouts, model, config.batching.replays_routes)
        settings = _with_replay(config.settings, rollouts_from)
        source = open_source(settings)
    else:
        source, rollouts_from = open_task(config, objects)
        steps = config.run.steps
        if run.epochs:
            steps = math.ceil(run.epochs * len(rollouts_from.train.indices) / config.generation.prompts_per_step)
        settings = config.settings.changed(steps=steps, epochs=None)
    config = resolve(settings, model, machine.device)

    launch = TrainingLaunch(
        config=config, machine=machine, source=source, layout=layout, rollouts_from=rollouts_from, plan=plan
    )
    if config.model.quantize:
        check_quantizable(config.model.quantize, source.architecture, layout)
    if run.output:
        RunFolder(Path(run.output)).check(launch.identity)
    return launch


def prepare_generation(
    settings: Settings, machine: Machine, objects: PythonObjects, rows: int | None, file: Path | None
) -> GenerationLaunch:
    if not settings.model.model:
        raise UserError("Give a --model: a Hugging Face hub id or folder.")
    if file and file.is_dir():
        raise UserError(f"--output {file} is a folder. Name a new file.")
    if file and file.resolve() == Path(settings.data.data).resolve():
        raise UserError(f"--output {file} is the data. Name a new file.")
    if rows is not None and rows < 1:
        raise UserError(f"--rows must be 1 or more, not {rows}.")
    model = read_architecture(settings)
    config = resolve(settings, model, machine.device)
    check_engine(config, model, machine)
    source, task = open_task(config, objects, holds_out=False)
    task = replace(task, train=replace(task.train, indices=task.train.indices[:rows]))
    return GenerationLaunch(config=config, machine=machine, source=source, task=task, file=file)


def read_architecture(settings: Settings) -> Architecture:
    """From config.json alone, so no weight is fetched."""
    return architecture_of(HfConfig(read_config(settings.model.model, settings.model.model_overrides)))


def open_source(settings: Settings) -> Source:
    return Source.open(settings.model.model, settings.model.model_overrides)


def open_task(config: Config, objects: PythonObjects, holds_out: bool = True) -> tuple[Source, Task]:
    data = open_data(config.data, objects.data)
    rewards = RewardSetup.of(config.rewards, objects.rewards, {rows.name: rows.missing_columns for rows in data.all})
    check_rewards(rewards)
    source = open_source(config.settings)
    tokenizer = Tokenizer(source, config.data.reading)
    train, held_out = split_prompts(data, config.data, tokenizer, holds_out)
    return source, Task(tokenizer=tokenizer, train=train, held_out=held_out, rewards=rewards)


def layout_of(settings: Settings, model: Architecture, machine: Machine) -> Layout:
    layout = Layout(machine.ranks, **{axis: getattr(settings.layout, axis) for axis in AXES})
    try:
        check_layout(model, layout)
    except UserError as error:
        if any(layout_errors(model, layout)):
            raise
        command = _torchrun_command(layout.fewest_ranks, machine.gpus)
        raise UserError(f"{error}\nOr start enough ranks:\n  {command}") from error
    return layout


def _torchrun_command(ranks: int, gpus_per_node: int) -> str:
    program = shlex.join(sys.argv)
    if not sys.argv[0].endswith(".py"):
        program = shlex.join(["--no-python", Path(sys.argv[0]).name, *sys.argv[1:]])
    if not 0 < gpus_per_node < ranks:
        return f"torchrun --nproc-per-node {ranks} {program}"
    nodes = math.lcm(ranks, gpus_per_node) // gpus_per_node
    cluster = f"--nnodes {nodes} --nproc-per-node {gpus_per_node} --rdzv-backend c10d --rdzv-endpoint FIRST_NODE:29500"
    return f"torchrun {cluster} {program}    # on each of {nodes} nodes"


def _check_resume_from(run: RunSettings) -> None:
    if not run.resume_from or Path(run.resume_from, MANIFEST).exists():
        return
    if not (run.output and RunFolder(Path(run.output)).saved()):  # a run with checkpoints of its own needs it no more
        raise UserError(
            f"--resume-from {run.resume_from} is not a checkpoint. Give a folder such as RUN/checkpoints/step_000010."
        )


def _with_replay(settings: Settings, replay: Replay) -> Settings:
    run = settings.run
    if run.output and replay.folder.resolve().is_relative_to(RunFolder(Path(run.output)).rollouts.resolve()):
        raise UserError("A replay would overwrite the rollouts that it reads. Give it an --output of its own.")
    steps = max(replay.files) if run.steps is None else run.steps
    replay.check(min(replay.files) if run.resume_from else 1, steps)
    return settings.changed(steps=steps, eval_every=0)
