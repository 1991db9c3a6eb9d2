"""Tensors -> a Hugging Face folder, one file at a time."""

import json
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from megatron_bridge.architecture import HEAD
from megatron_bridge.source import INDEX, Source

FILE_BYTES = 2 << 30  # which bounds the memory that an export takes
DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16, "F64": torch.float64}

Named = Iterable[tuple[str, Tensor]]


def completed(source: Source, trained: Named, trained_in: torch.dtype | None) -> Iterator[tuple[str, Tensor]]:
    """Every tensor of the source: the trained ones, then the frozen and carried ones as they were.

    A tensor keeps the source's dtype, unless it was `trained_in` a wider one: a float32 run's updates are mostly
    smaller than bfloat16 can show.
    """
    model, rest = source.architecture, dict(source.stored)
    for name, tensor in trained:
        dtype = DTYPES[rest.pop(name).dtype]
        if trained_in == torch.float32 or (trained_in and name in model.float32_tensors):
            dtype = torch.float32
        tensor = tensor.to("cpu", dtype, copy=True)
        yield name, tensor
        if name == model.embedding and model.tied and rest.pop(HEAD, None):
            yield HEAD, tensor.clone()
    for name, stored in rest.items():
        with safe_open(stored.file, "pt") as tensors:
            yield name, tensors.get_tensor(name)


def write_tensors(folder: Path, tensors: Named, file_bytes: int = FILE_BYTES) -> None:
    files: list[list[str]] = []
    held: dict[str, Tensor] = {}
    total = size = 0

    def flush() -> None:
        file = folder / f"{len(files)}.part"
        save_file(held, file, {"format": "pt"})
        file.chmod(folder.stat().st_mode & 0o666)  # safetensors makes files that only their owner can read
        files.append(list(held))
        held.clear()

    for name, tensor in tensors:
        if held and size + tensor.nbytes > file_bytes:
            flush()
            size = 0
        held[name] = tensor.contiguous()
        total, size = total + tensor.nbytes, size + tensor.nbytes
    flush()

    if len(files) == 1:
        (folder / "0.part").rename(folder / "model.safetensors")
        return
    where = {}
    for i, names in enumerate(files):
        file = (folder / f"{i}.part").rename(folder / f"model-{i + 1:05}-of-{len(files):05}.safetensors")
        where |= dict.fromkeys(names, file.name)
    (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": where}, indent=2) + "\n")


def export(source: Source, folder: Path, trained: Named, trained_in: torch.dtype | None) -> None:
    """Write the folder beside its place, and replace what is there only once it is complete.

    `trained_in` is None if there has been no update, and the folder then equals the source.
    """
    partial, old = (folder.with_name(f".{folder.name}.{state}") for state in ("partial", "old"))
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    write_tensors(partial, completed(source, trained, trained_in))
    source.write_side_files(partial, "float32" if trained_in == torch.float32 else None)
    if folder.exists():
        shutil.rmtree(old, ignore_errors=True)
        folder.rename(old)
    partial.rename(folder)
    shutil.rmtree(old, ignore_errors=True)
