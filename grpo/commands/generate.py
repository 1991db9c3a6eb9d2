"""generate.py and grpo-generate."""

import itertools
import json
import logging
from collections.abc import Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any, NoReturn

from grpo.checks import check_engine
from grpo.commands import frame
from grpo.config import SECTION_OF, Settings
from grpo.flags import Parser, merged, settings_of
from grpo.launch import Task, prepare_sampling, resolved
from grpo.machine import Machine, rollout_tp
from grpo.planner.plan import Planner
from grpo.rollout.figures import pass_at
from grpo.run.console import Console
from grpo.run.output import Output
from megatron_bridge.errors import UserError
from megatron_bridge.families import architecture_of
from megatron_bridge.families.config import Config
from megatron_bridge.source import Source, read_config

log = logging.getLogger(__name__)

KEYS = {key for key, section in SECTION_OF.items() if section in ("data", "rewards", "sampling")}
KEYS |= {"model", "model_overrides", "dtype", "router_replay", "rollout_tp", "rollout_fp8", "vllm_args"}
SAMPLES_AT_ONCE = 256  # for each replica


def main(argv: Sequence[str] | None = None) -> NoReturn:
    description = "Sample from a model, score the completions, and write rollout records."
    parser = Parser(description, "[torchrun --nproc-per-node N] %(prog)s --model M --data D --output FILE [flags]")
    parser.add_argument("--output", dest="file", metavar="FILE", required=True, help="The JSON Lines file to write.")
    parser.add_argument("--rows", type=int, metavar="N", help="Use only the first N rows.")
    parser.add_settings(KEYS)
    frame.run(parser, argv, _prepare)


def _prepare(flags: dict[str, Any], output: Output, console: Console) -> None:
    settings = settings_of({key: value for key, value in merged(flags).items() if key in KEYS})
    file, rows = Path(flags["file"]), flags["rows"]
    if not settings.model.model:
        raise UserError("Give a --model: a Hugging Face hub id or folder.")
    if file.is_dir() or file.resolve() == Path(settings.data.data).resolve():
        raise UserError(f"--output {file} is {'a folder' if file.is_dir() else 'the data'}. Name a new file.")
    if rows is not None and rows < 1:
        raise UserError(f"--rows must be 1 or more, not {rows}.")
    machine = Machine.here()
    model = architecture_of(Config(read_config(settings.model.model, settings.model.model_overrides)))
    settings = resolved(settings, model, machine)
    check_engine(settings, model, machine)
    source, task = prepare_sampling(settings, hold_out=False)
    file.parent.mkdir(parents=True, exist_ok=True)
    output.log_to(file.with_name(f"{file.name}.log"))
    _generate(
        settings,
        machine,
        source,
        replace(task, train=replace(task.train, indices=task.train.indices[:rows])),
        file,
        console,
    )


def _generate(settings: Settings, machine: Machine, source: Source, task: Task, file: Path, console: Console) -> None:
    from grpo.rewards.pool import RewardPool
    from grpo.rollout.engine import Engine
    from grpo.rollout.sampler import Draw, Sampler
    from grpo.rollout.sizing import engine_options
    from megatron_bridge.world import World

    s, world = settings.sampling, World.join()
    at_once = max(SAMPLES_AT_ONCE * world.size // s.group_size, 1)
    settings, model = settings.changed(prompts_per_step=at_once), source.architecture
    cache = Planner(settings, model, machine.hardware).cache_bytes(rollout_tp(settings, machine), world.size)
    options = engine_options(settings, model, machine, min(world.gather(cache)), trains=False)
    engine = Engine(source, world, options, task.tokenizer.end_tokens, task.tokenizer.vocab)
    draw = Draw.of(s, step=1)
    batches = list(itertools.batched(task.train.indices, at_once))
    partial, kept = file.with_name(f".{file.name}.partial"), list[tuple[Any, ...]]()
    console.start(0, len(batches))
    with (
        closing(RewardPool(settings.rewards, task.columns)) as rewards,
        partial.open("w") if world.rank == 0 else nullcontext() as stream,
    ):
        sampler = Sampler(world, engine, task.tokenizer, rewards, lambda: False)
        for done, batch in enumerate(batches, 1):
            prompts = [prompt for index in batch if (prompt := task.train.get(index))]
            rollouts = sampler.sample(prompts, draw, first_group=len(kept) // s.group_size)
            if stream:
                stream.writelines(json.dumps(rollout.record()) + "\n" for rollout in rollouts)
            kept += [(rollout.group, rollout.correct, rollout.reward) for rollout in rollouts]
            if left := console.advance(done):
                log.info("%d completions%s", len(kept), left)
    console.close()
    if world.rank == 0:
        partial.replace(file)
    if dropped := len(task.train.indices) - len(kept) // s.group_size:
        log.warning("%d prompts are longer than --max-prompt-tokens, and were dropped.", dropped)
    log.info("Wrote %d completions of %d prompts to %s", len(kept), len(kept) // s.group_size, file)
    if kept:
        log.info("mean reward %.4f", fmean(reward for *_, reward in kept if reward is not None))
        log.info(
            "  ".join(
                f"pass@{k} {value:.4f}" for k, value in pass_at((entry[:2] for entry in kept), s.group_size).items()
            )
        )
    world.barrier()
