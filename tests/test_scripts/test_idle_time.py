"""gpu-report's share of idle GPU time, on made-up traces in the format of torch's profiler."""

import gzip
import json

import numpy as np
import pytest
import torch

from scripts.gpu_report.idle_time import idle_time_by_phase
from scripts.gpu_report.results import training_results

ORIGIN = 4_000_000_000.125  # a trace's clock does not begin at 0


def event(category, name, start, end, stream=7):
    return {"ph": "X", "cat": category, "name": name, "pid": 0, "tid": stream, "ts": ORIGIN + start, "dur": end - start}


def phase(name, start, end):
    return event("user_annotation", f"phase/{name}", start, end)


def idle_time(folder, *events):
    others = [
        {"ph": "M", "name": "process_name", "pid": 0, "tid": 0, "ts": ORIGIN, "args": {"name": "python"}},
        {"ph": "f", "cat": "ac2g", "name": "ac2g", "id": 1, "pid": 0, "tid": 7, "ts": ORIGIN, "bp": "e"},
        event("Trace", "PyTorch Profiler (0)", 0, 10_000),
    ]
    file = folder / "trace.json.gz"
    file.write_bytes(gzip.compress(json.dumps({"traceEvents": [*others, *events]}).encode()))
    return idle_time_by_phase(file)


def test_each_phase_gets_the_time_in_which_no_stream_had_work(tmp_path):
    results = idle_time(
        tmp_path,
        phase("generate", 0, 1000),
        event("gpu_user_annotation", "phase/generate", 100, 600),
        event("cuda_runtime", "cudaLaunchKernel", 0, 900),
        event("kernel", "attention", 100, 400),
        event("gpu_memcpy", "Memcpy DtoH (Device -> Pinned)", 300, 500, stream=13),
        event("kernel", "norm", 150, 200, stream=20),
        event("gpu_memset", "Memset (Device)", 550, 600),
        phase("distribute", 1000, 1100),
        phase("swap", 1100, 1200),
        event("gpu_memcpy", "Memcpy HtoD (Pinned -> Device)", 1150, 1450, stream=13),  # goes on during training
        phase("train", 1200, 2200),
        event("user_annotation", "layer/0/Mlp/forward", 1200, 1300),
        phase("swap", 2200, 2500),
        event("kernel", "copy", 2300, 2350),
    )
    assert results == {
        "generate": pytest.approx({"seconds": 1000e-6, "idle_share": 0.55}),
        "distribute": pytest.approx({"seconds": 100e-6, "idle_share": 1}),
        "swap": pytest.approx({"seconds": 400e-6, "idle_share": 0.75}),
        "train": pytest.approx({"seconds": 1000e-6, "idle_share": 0.75}),
    }


def test_it_agrees_with_counting_each_microsecond(tmp_path):
    generator = np.random.default_rng(0)
    is_busy = np.zeros(2100, bool)
    kernels = []
    for start, length in zip(generator.integers(2000, size=100), generator.integers(40, size=100), strict=True):
        is_busy[start : start + length] = True
        kernels.append(event("kernel", "product", int(start), int(start + length)))
    results = idle_time(tmp_path, phase("train", 300, 1700), *kernels)
    assert results["train"]["idle_share"] == pytest.approx(1 - is_busy[300:1700].mean())


def test_a_real_trace_without_kernels_has_phases_and_no_shares(tmp_path):
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities) as profiler, torch.profiler.record_function("phase/train"):
        torch.ones(8).sum()
    profiler.export_chrome_trace(str(tmp_path / "trace.json.gz"))
    (recorded,) = [event for event in profiler.events() if event.name == "phase/train"]
    seconds = pytest.approx(recorded.cpu_time_total / 1e6, abs=1e-8)
    assert idle_time_by_phase(tmp_path / "trace.json.gz") == {"train": {"seconds": seconds, "idle_share": None}}


def test_the_profiled_step_is_in_no_other_figure(tmp_path):
    keys = ["train/token_mult_prob_error", "speed/tokens_per_second", "speed/mfu", "time/generate", "time/train"]
    keys += ["time/swap", "memory/device_after_sleep_gib", "memory/device_peak_gib"]
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(dict.fromkeys(keys, x)) + "\n" for x in (3, 2, 100)))
    results = training_results(tmp_path, steps=2)
    assert results["train_seconds"] == 2 and results["peak_gib"] == 3 and results["mismatch"] == [3, 2]
