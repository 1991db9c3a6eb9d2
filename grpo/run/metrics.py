"""metrics.jsonl, TensorBoard, and Weights & Biases if asked for. Only rank 0 has one."""

import json
import math
import os
import textwrap
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from grpo.config import Settings
from grpo.rollout.records import Rollout
from megatron_bridge.errors import UserError

SHOWN = 4  # completions that TensorBoard gets of a step


def read_lines(file: Path, up_to_step: int) -> list[dict[str, Any]]:
    """The records of a JSON Lines file up to a step. A kill may have cut the last line short."""
    lines = file.read_bytes().splitlines(keepends=True) if file.exists() else []
    records = [json.loads(line) for line in lines if line.endswith(b"\n") and line.strip()]
    return [record for record in records if record["step"] <= up_to_step]


def replace_text(file: Path, text: str) -> None:
    """The file has its old text or the new, whenever the process is killed."""
    partial = file.with_name(f".{file.name}.partial")
    with partial.open("w", encoding="utf-8") as stream:
        stream.write(text)
        stream.flush()
        os.fsync(stream.fileno())
    partial.replace(file)


def write_lines(file: Path, records: Sequence[Mapping[str, Any]]) -> None:
    replace_text(file, "".join(json.dumps(record) + "\n" for record in records))


class Metrics:
    def __init__(self, folder: Path, step: int, settings: Settings) -> None:
        """Forgets what came after `step`, which the run is about to do again."""
        from torch.utils.tensorboard import SummaryWriter

        self.file = folder / "metrics.jsonl"
        write_lines(self.file, read_lines(self.file, step) if step else [])
        self.board = SummaryWriter(str(folder / "tensorboard"), purge_step=step + 1 if step else 0)
        self.wandb = None
        if settings.run.wandb_project:
            import wandb

            # The id lives in the folder, so that a resumed run goes on in the same W&B run.
            if not (file := folder / "wandb_id").exists():
                replace_text(file, uuid.uuid4().hex[:12])
            name, project = folder.absolute().name, settings.run.wandb_project
            try:
                self.wandb = wandb.init(project=project, dir=folder, id=file.read_text(), name=name, resume="allow")
            except wandb.Error as error:
                raise UserError(
                    f"Weights & Biases can't start ({error}). Run `wandb login`, or set WANDB_MODE=offline."
                ) from error
            self.wandb.config.update(settings.flat(), allow_val_change=True)
            self.wandb.define_metric("*", step_metric="step")

    def record(
        self, step: int, figures: Mapping[str, float], rollouts: Sequence[Rollout] = (), again: bool = False
    ) -> None:
        """With `again`, the figures are added to those that the step may already have."""
        line = {"step": step} | {name: value if math.isfinite(value) else None for name, value in figures.items()}
        if again:
            lines = read_lines(self.file, step)
            write_lines(
                self.file, [*lines[:-1], line | lines[-1]] if lines and lines[-1]["step"] == step else [*lines, line]
            )
        else:
            with self.file.open("a") as stream:
                stream.write(json.dumps(line) + "\n")
                stream.flush()
                os.fsync(stream.fileno())  # a checkpoint of this step may follow at once
        for name, value in figures.items():
            self.board.add_scalar(name, value, step)
        if shown := rollouts[:: math.ceil(len(rollouts) / SHOWN) or 1]:
            blocks = (f"Reward {r.reward}\n\n" + textwrap.indent(r.prompt + r.completion, "    ") for r in shown)
            self.board.add_text("completions", "\n\n".join(blocks), step)
        self.board.flush()
        if self.wandb:
            self.wandb.log({"step": step, **figures})

    def close(self) -> None:
        self.board.close()
        if self.wandb:
            self.wandb.finish()
