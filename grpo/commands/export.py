"""grpo-export: a checkpoint as a Hugging Face folder, in one process."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from grpo.commands import frame
from grpo.config import Settings
from grpo.flags import Parser
from grpo.options import policy_options
from grpo.run.console import Console
from grpo.run.folder import Folder
from grpo.run.output import Output
from grpo.run.progress import best_step
from megatron_bridge.checkpoint.format import MANIFEST, Manifest
from megatron_bridge.errors import UserError
from megatron_bridge.source import Source

log = logging.getLogger(__name__)


def main(argv: Sequence[str] | None = None) -> NoReturn:
    parser = Parser(
        "Write a checkpoint as a Hugging Face folder. Needs no GPU, and memory for one tensor and one file."
    )
    parser.add_argument("run", metavar="RUN", help="A run folder, or one checkpoint.")
    parser.add_argument("--step", metavar="best|N", help="Default: the latest.")
    parser.add_argument("--output", metavar="FOLDER", help="Default: RUN/hf_step_N.")
    parser.add_argument("--model", help="Where the model that the run started from is now, if it has moved.")
    frame.run(parser, argv, _export)


def _choose(run: Path, step: str | None) -> Path:
    if (run / MANIFEST).exists() and step is None:
        return run
    saved = Folder(run).saved()
    if not saved:
        raise UserError(f"{run} has no checkpoint. Give the folder that was a run's --output.")
    chosen = best_step(saved) if step == "best" else max(saved) if step is None else int(step) if step.isdigit() else -1
    if chosen not in saved:
        problem = "No checkpoint was evaluated" if chosen is None else f"There is no checkpoint of step {step}"
        raise UserError(f"{problem}. Give --step one of: {', '.join(map(str, saved))}.")
    return saved[chosen]


def _export(flags: dict[str, Any], output: Output, console: Console) -> None:
    checkpoint = _choose(Path(flags["run"]), flags["step"])
    manifest = Manifest.read(checkpoint)
    settings, progress = manifest.info["settings"], manifest.info["progress"]
    folder = Path(flags["output"] or checkpoint.absolute().parent.parent / f"hf_step_{progress['step']:06}")
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UserError(f"{folder} already exists. Remove it, or give another --output.")
    if damage := manifest.damage(checkpoint):
        raise UserError(f"The checkpoint is damaged: {damage}. Give another --step.")
    # Frozen and carried tensors, the config and the tokenizer come from the model that the run started from.
    source = Source.open(flags["model"] or settings["model"], settings["model_overrides"])
    if source.fingerprint != manifest.info["identity"]["fingerprint"]:
        raise UserError(f"{source.folder} is not the model that this run started from. Give that one as --model.")

    from megatron_bridge.checkpoint.load import Reader
    from megatron_bridge.weights.export import export

    reader = Reader(checkpoint)
    options = policy_options(Settings.of(settings), cuda=False)
    table = options.lora.added_to(source.architecture) if options.lora else source.architecture
    trained = ((name, reader.whole("weight", name)) for name in table.tensors if f"weight.{name}" in reader.tensors)
    export(source, folder.absolute(), trained, options, updated=progress["updates"] > 0)
    log.info("Wrote step %d to %s", progress["step"], folder)
