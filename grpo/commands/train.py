"""train.py and grpo-train."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from grpo.commands import frame
from grpo.flags import Parser, merged, read_config, read_recipe, settings_of
from grpo.launch import Machine, prepare
from grpo.run.console import Console
from grpo.run.folder import Folder
from grpo.run.output import Output

log = logging.getLogger(__name__)


def main(argv: Sequence[str] | None = None) -> NoReturn:
    parser = Parser("Train a language model with GRPO.", "[torchrun --nproc-per-node N] %(prog)s [flags]")
    parser.add_settings()
    frame.run(parser, argv, _train)


def _train(flags: dict[str, Any], output: Output, console: Console) -> None:
    values = merged(flags)
    given = settings_of(values)
    machine = Machine.here()
    if not given.model.model:
        folder = Folder(Path(given.run.output)) if given.run.output else None
        if folder and folder.identity.exists() and folder.config.exists():
            log.info("No --model is given, so the other settings are those of %s", folder.config)
            values = read_config(folder.config) | values
        else:
            recipe = "demo" if not machine.cuda else "qwen3.5-35b-a3b" if given.layout.ep > 1 else "qwen3-0.6b"
            log.info("No --model is given, so this is --recipe %s", recipe)
            values = read_recipe(recipe) | values
    launch = prepare(settings_of(values), machine)

    from grpo.job import run_job  # only now, since it takes seconds to import megatron

    run_job(launch, output, console)
