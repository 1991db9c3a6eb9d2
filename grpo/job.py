"""One start of a run: put the parts together, pick up where the folder left off, train, and export."""

import contextlib
import logging
import re
import time
from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from grpo import loop
from grpo.config import SECTION_OF, Settings
from grpo.data.feed import Feed
from grpo.flags import flag
from grpo.launch import Launch, Task
from grpo.planner.admit import explaining_out_of_memory
from grpo.planner.plan import GIB, Plan
from grpo.rewards.pool import RewardPool
from grpo.rollout.actor import Actor, Replaying, Sampling
from grpo.rollout.engine import Engine
from grpo.rollout.sampler import Sampler
from grpo.rollout.sizing import engine_options
from grpo.rollout.turns import Turns
from grpo.run import checkpoints as saved
from grpo.run.console import Console, duration
from grpo.run.folder import Folder
from grpo.run.metrics import read_lines, replace_text
from grpo.run.output import Output
from grpo.run.phases import Phases
from grpo.run.progress import Progress
from grpo.run.record import Record
from grpo.run.stop import Stop, StoppedError, seconds_of
from grpo.run.watchdog import Watchdog
from grpo.trainer import build_trainer
from grpo.update import Learner
from grpo.warmup import warm_up
from megatron_bridge.errors import UserError
from megatron_bridge.world import World

log = logging.getLogger(__name__)

FREE_SECTIONS = ("layout", "libraries", "run")  # these don't change what is learned, so a change is not announced


def run_job(launch: Launch, output: Output, console: Console) -> None:
    began = time.monotonic()
    world = World.join(timedelta(seconds=launch.settings.libraries.collective_timeout))
    folder = _claim_folder(launch, world)
    settings = launch.settings.changed(output=str(folder.path.absolute()))
    output.log_to(folder.logs / f"rank_{world.rank}.log")
    output.error_file = folder.error
    phases = Phases(world)
    stop = Stop(folder.stop, seconds_of(settings.run.time_limit) if settings.run.time_limit else None)
    # Nodes may differ, and every rank must cut the same micro-batches and have the same cache.
    plans = world.gather(launch.plan)
    plan = replace(min(plans, key=lambda p: p.micro_batch_tokens), cache_bytes=min(p.cache_bytes for p in plans))

    with explaining_out_of_memory(plan, lambda: phases.current[0]), contextlib.ExitStack() as closing:
        closing.callback(Watchdog(phases, output, folder.stall, settings.run.stall_timeout).close)
        model = launch.source.architecture
        log.info(
            "%s: %s parameters in %s, on %s",
            settings.model.model,
            f"{model.parameters:,}",
            settings.model.dtype,
            _where(launch),
        )
        log.info("Run folder: %s (the libraries' output goes to logs/)", folder.path)
        if settings.sampling.truncates:
            log.warning(
                "With --top-p or --top-k the importance correction is off, and the gap includes the truncation."
            )
        found = saved.find(folder, settings.run.resume_from, world, launch.identity)
        progress, changes = _resume(found, settings)

        # The engine comes first and goes to sleep, so that it and the trainer are never on the device together.
        task, engine = launch.rollouts, None
        if isinstance(task, Task):
            rewards = closing.enter_context(contextlib.closing(RewardPool(settings.rewards, task.columns)))
            options = engine_options(settings, model, launch.machine, plan.cache_bytes)
            engine = Engine(launch.source, world, options, task.tokenizer.end_tokens, task.tokenizer.vocab)
            if options.sleeps:
                engine.sleep()
        sized = settings.changed(micro_batch_tokens=plan.micro_batch_tokens)
        optimizer = build_trainer(sized, launch.source, world, launch.layout)
        info = {"identity": launch.identity, "settings": settings.flat()}
        checkpoints = saved.Checkpoints(folder, optimizer, settings.run, info)
        closing.callback(checkpoints.saver.wait)
        if found:
            checkpoints.load(found)

        turns = Turns(engine, optimizer, phases) if engine else None
        if progress.step < (settings.run.steps or 0):
            warm_up(optimizer.policy, turns, phases, settings.longest)

        actor: Actor
        if isinstance(task, Task) and turns:
            sampler = Sampler(world, turns.engine, task.tokenizer, rewards, stop.requested)
            feed = Feed(task.train, settings.sampling.seed, progress.position)
            actor = Sampling(settings, sampler, turns, feed, task.held_out, phases)
        elif not isinstance(task, Task):
            actor = Replaying(task, progress.position)

        if world.rank == 0:
            folder.begin(progress.step, settings.flat(), changes)
        run = Record(settings, folder, progress, phases, console, stop, lambda: checkpoints.saver.failed)
        closing.callback(run.close)
        try:
            loop.train(actor, Learner(optimizer, settings), checkpoints, run)
            actor.rest()
            with phases("export"):
                checkpoints.saver.wait()
                optimizer.export(folder.hf)
            status = "finished"
        except StoppedError:
            status = f"stopped by {next(filter(None, world.gather(stop.reason)))}"

    if world.rank == 0:
        replace_text(folder.status, status + "\n")
        folder.stop.unlink(missing_ok=True)
        _summarize(folder, status, run.progress.step, time.monotonic() - began, plan, progress.step)
    world.barrier()  # no rank ends while another still needs it


def _claim_folder(launch: Launch, world: World) -> Folder:
    name = re.sub(r"[^\w.]+", "-", Path(launch.settings.model.model).name).lower()
    path = launch.settings.run.output or world.broadcast(f"runs/{name}-{datetime.now():%Y%m%d-%H%M%S}")
    folder, refusal = Folder(Path(path)), None
    try:
        if world.rank == 0:
            folder.claim(launch.identity)
    except UserError as error:
        refusal = error
    if refusal := world.broadcast(refusal):
        raise refusal
    if not all(world.gather(folder.identity.exists())):
        raise UserError(f"Not every node sees {folder.path}. Put --output on a file system that they share.")
    return folder


def _where(launch: Launch) -> str:
    layout = launch.layout
    devices = f"{layout.ranks} {'GPU' if launch.machine.cuda else 'CPU rank'}{'s' * (layout.ranks > 1)}"
    return devices + (f" ({layout.flags}, DP {layout.dp})" if layout.ranks > 1 else "")


def _resume(found: saved.Found | None, settings: Settings) -> tuple[Progress, dict[str, tuple[Any, Any]]]:
    """Where to go on from, and the settings that have changed since."""
    if found is None:
        return Progress(), {}
    progress = replace(found.progress, skipped_in_a_row=0)
    log.info("Resuming after step %d, from %s", progress.step, found.path)
    then = Settings().flat() | found.settings  # an older version saved fewer settings
    changes = {
        key: (then[key], value)
        for key, value in settings.flat().items()
        if then[key] != value and SECTION_OF[key] not in FREE_SECTIONS and key not in ("model", "eval_every")
    }
    for key, (old, new) in changes.items():
        log.info("From step %d on, %s is %s (it was %s)", progress.step + 1, flag(key), new, old)
    return replace(progress, position=0) if "data" in changes else progress, changes


def _summarize(folder: Folder, status: str, step: int, seconds: float, plan: Plan, resumed_after: int) -> None:
    lines = read_lines(folder.path / "metrics.jsonl", step)
    log.info("%s at step %d, after %s", status[0].upper() + status[1:], step, duration(seconds))
    for label, key in (("training reward", "train/reward"), ("held-out reward", "eval/reward")):
        if values := [line[key] for line in lines if line.get(key) is not None]:
            log.info("  %-17s%.3f -> %.3f", label, values[0], values[-1])
    if gaps := [line["train/token_mult_prob_error"] for line in lines if line.get("train/token_mult_prob_error")]:
        log.info("  %-17s%.5f at most", "gap to engine", max(gaps))
    # Earlier starts may have had another layout.
    if peaks := [line.get("memory/device_peak_gib", 0) for line in lines if line["step"] > resumed_after]:
        log.info("  %-17s%.1f GiB a rank measured, %.1f planned", "peak memory", max(peaks), plan.peak / GIB)
    if status == "finished":
        log.info("  %-17s%s", "model", folder.hf)
    else:
        log.info("  %-17sstart again with --output %s", "to go on", folder.path)
    log.info("  %-17stensorboard --logdir %s", "curves", folder.path / "tensorboard")
