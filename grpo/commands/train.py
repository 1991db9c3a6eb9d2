"""train.py and grpo-train."""

import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from grpo.commands import frame
from grpo.config import Settings
from grpo.data.preview import preview
from grpo.flags import Parser, merged, overlaid, read_config, read_recipe, settings_of
from grpo.launch import open_source, open_task, prepare, resolved
from grpo.machine import Machine
from grpo.planner import command as planning
from grpo.planner.plan import Planner
from grpo.run.console import Console
from grpo.run.folder import Folder
from grpo.run.output import Output
from megatron_bridge.families import architecture_of
from megatron_bridge.families.config import Config
from megatron_bridge.source import read_config as read_model_config

log = logging.getLogger(__name__)


def main(argv: Sequence[str] | None = None) -> NoReturn:
    parser = Parser("Train a language model with GRPO.", "[torchrun --nproc-per-node N] %(prog)s [flags]")
    parser.add_argument(
        "--preview", nargs="?", const=3, type=int, metavar="N", help="Show the first prompts, and stop."
    )
    parser.add_argument("--prefetch", action="store_true", help="Download the model and the data, and stop.")
    planning.add_flags(parser)
    parser.add_settings()
    frame.run(parser, argv, _train)


def _train(flags: dict[str, Any], output: Output, console: Console) -> None:
    values = merged(flags)
    given = settings_of(values)
    planning.check_flags(flags)
    if flags["json"]:
        console.rich.quiet = True  # nothing but the object goes to standard output
    machine = Machine(1, 1, gpus=1) if flags["plan"] else Machine.here()
    if not given.model.model:
        folder = Folder(Path(given.run.output)) if given.run.output else None
        if folder and folder.identity.exists() and folder.config.exists():
            log.info("No --model is given, so the other settings are those of %s", folder.config)
            values = overlaid(read_config(folder.config), values)
        else:
            recipe = "demo" if not machine.cuda else "qwen3.5-35b-a3b" if given.layout.ep > 1 else "qwen3-0.6b"
            log.info("No --model is given, so this is --recipe %s", recipe)
            values = overlaid(read_recipe(recipe), values)
    if flags["plan"]:
        return _plan(values, flags, machine, output)
    if flags["preview"] is not None or flags["prefetch"]:
        return _look(settings_of(values), machine, flags["preview"])
    launch = prepare(settings_of(values), machine)

    from grpo.job import run_job  # only now, since it takes seconds to import megatron

    run_job(launch, output, console)


def _plan(values: dict[str, Any], flags: dict[str, Any], machine: Machine, output: Output) -> None:
    settings = settings_of(values)
    model = architecture_of(Config(read_model_config(settings.model.model, settings.model.model_overrides)))
    planner = Planner(resolved(settings, model, machine), model, planning.hardware_of(flags))
    if int(os.environ.get("RANK", 0)) == 0:
        planning.answer(planner, values, flags, sys.argv, output.out)


def _look(settings: Settings, machine: Machine, shown: int | None) -> None:
    """Open the model and the data, in one process whatever the layout."""
    source = open_source(settings)
    task = open_task(resolved(settings, source.architecture, machine), source)
    if shown is None:
        log.info("The model and the data are here. Set HF_HUB_OFFLINE=1, and HF_HOME as it is now, to run offline.")
    else:
        log.info("%s", "\n".join(preview(prompts, shown) for prompts in (task.train, *task.held_out)))
