"""The arithmetic that a training pass needs, and what a device can do."""

import functools
import math
import time
from collections.abc import Sequence

import torch

from megatron_bridge.architecture import Architecture
from megatron_bridge.blocks import Attention, Experts
from megatron_bridge.packing import Sample, Segment, branches

# Dense bfloat16 TFLOPS, from NVIDIA's data sheets. The first name that is in the device's counts.
PEAKS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
    "GB200": 2500,
    "B200": 2250,
}


def forward_flops(model: Architecture, samples: Sequence[Sample], segments: Sequence[Segment]) -> int:
    """Matrix products and attention. Padding, recomputation and the scans of recurrent layers don't count."""
    per_token = per_pair = 0
    for layer in model.layers:
        matrices = [w for w in layer.weights if len(w.rows[0].row_shape) == 1]
        used = layer.kind.top_k if isinstance(layer.kind, Experts) else 0
        per_token += sum(2 * math.prod(w.shard_shape(1)) for w in matrices if w.expert is None or w.expert < used)
        per_pair += 4 * layer.kind.heads * layer.kind.head_size if isinstance(layer.kind, Attention) else 0

    def up_to(tokens: int) -> int:
        return per_token * tokens + per_pair * tokens * (tokens + 1) // 2

    total = 0
    for segment in segments:
        prompt = len(samples[segment.samples[0]].prompt)
        total += up_to(prompt)
        for i, shared_rows, shared_targets in branches(samples, segment):
            targets = len(samples[i].completion)
            total += up_to(prompt + targets - 1) - up_to(prompt + shared_rows)
            total += 2 * model.hidden * model.vocab * (targets - shared_targets)
    return total


@functools.cache
def peak_flops(device: torch.device) -> float:
    """A known GPU's rated figure, and otherwise the best that a large matrix product reaches here."""
    cuda = device.type == "cuda"
    if rated := [peak for name, peak in PEAKS.items() if cuda and name in torch.cuda.get_device_name(device)]:
        return rated[0] * 1e12
    size, seconds = 8192 if cuda else 1024, []
    matrix = torch.ones(size, size, device=device, dtype=torch.bfloat16 if cuda else torch.float32)
    for _ in range(4):
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)
