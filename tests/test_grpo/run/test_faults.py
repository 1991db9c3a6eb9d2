"""Kills, signals, stalls, full disks and damaged files: the run is never lost, and never hangs in silence."""

import functools
import math
import os
import random
import resource
import shutil
import signal
import threading
import time
from pathlib import Path

import pytest

import runs
from grpo.run.stop import StopRequest
from ranks import ROOT

TWO = dict(tp=2, steps=6, save_every=1, eval_every=3, eval_rows=4)


@pytest.fixture(scope="module")
def undisturbed(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    runs.train(2, model=models("qwen3"), output=folder, **TWO)
    return folder


def wait_for(condition, launch):
    deadline = time.monotonic() + 300
    while not condition():
        assert launch.alive and time.monotonic() < deadline, launch.output
        time.sleep(0.001)


def never_end():
    """However fast the machine, the kill finds a process."""
    from grpo import job

    job.log_summary = lambda *_: (job.log.info("Waiting\nto be killed"), sleep_for_ever())


def hang_in_the_first_save():
    """With the shards written and the folder not yet named."""
    from megatron_bridge.checkpoint import save

    save.publish = lambda *_: sleep_for_ever()
    never_end()


def kill_at_random(rng, run, settings, mid_save):
    """Returns whether a save was under way."""

    def saving():
        return any((run / "checkpoints").glob(".step_*.partial"))

    launch = runs.start_training(2, before=hang_in_the_first_save if mid_save else never_end, **settings)
    printed = rng.randint(3, 5)  # the three opening lines come before any model is built
    wait_for(saving if mid_save else lambda: len(launch.output.splitlines()) >= printed, launch)
    time.sleep(rng.uniform(0, 0.02 if mid_save else 0.5))
    for victim in rng.choice([launch.processes, launch.processes[:1], launch.processes[1:]]):
        victim.kill()
    assert any(launch.finish(grace=0 if mid_save else rng.choice([0, 1])).codes)
    return saving()


@pytest.mark.parametrize(
    ("seed", "kills"), [(0, 3), *(pytest.param(seed, 2, marks=pytest.mark.slow) for seed in range(1, 11))]
)
def test_kills_change_nothing(undisturbed, models, tmp_path, seed, kills, record_property):
    rng, settings = random.Random(seed), dict(model=models("qwen3"), output=tmp_path, **TWO)
    in_a_save = [kill_at_random(rng, tmp_path, settings, mid_save=i == 0) for i in range(kills)]
    record_property("mid_save", sum(in_a_save))
    assert in_a_save[0]
    runs.train(2, **settings)
    runs.assert_same_run(tmp_path, undisturbed)
    assert not list((tmp_path / "checkpoints").glob(".*"))


def wait_for_a_stop_after_each_step():
    """So that the run can't finish first, however fast the machine."""
    from grpo.loop import TrainingLoop

    train_step = TrainingLoop.train_step

    def then_wait(loop, step):
        train_step(loop, step)
        deadline = time.monotonic() + 20
        while not loop.progress.stop.is_requested(fresh=True):
            assert time.monotonic() < deadline, "the request to stop was swallowed"
            time.sleep(0.01)

    TrainingLoop.train_step = then_wait


def test_stopping_saves_the_last_step(undisturbed, models, tmp_path):
    settings = dict(model=models("qwen3"), output=tmp_path, **TWO | dict(save_every=100))
    stops = {
        "SIGTERM": lambda launch: os.kill(launch.processes[1].pid, signal.SIGTERM),
        "SIGINT": lambda launch: [os.kill(process.pid, signal.SIGINT) for process in launch.processes],
        "the stop file": lambda launch: (tmp_path / "STOP").touch(),
    }
    for step, (reason, stop) in enumerate(stops.items(), 1):
        launch = runs.start_training(2, before=wait_for_a_stop_after_each_step, **settings)
        wait_for(lambda launch=launch: " entropy " in launch.output, launch)
        stop(launch)
        printed = runs.succeeded(launch)
        assert f"Stopped by {reason} at step {step}," in printed
        assert step == runs.saved_steps(tmp_path)[-1] == runs.metrics(tmp_path)[-1]["step"]
    runs.train(2, **settings)
    runs.assert_same_run(tmp_path, undisturbed)


def test_a_long_generation_is_abandoned_and_a_second_job_refused(models, tmp_path):
    # With no end token and so many samples, this one step would take many minutes.
    source = models("mistral", max_position_embeddings=8192)
    settings = dict(model=source, output=tmp_path, rollout_tp=2, max_new_tokens=8000, group_size=2000, time_limit="30s")
    started, first = time.monotonic(), runs.start_training(2, **settings)
    wait_for(lambda: "Run folder" in first.output, first)
    assert "Another job is running" in runs.refused(runs.start_training(2, **settings))
    assert "Stopped by the time limit at step 0" in runs.succeeded(first)
    assert time.monotonic() - started < 120


def test_a_rank_keeps_its_own_reason_and_tells_the_others(tmp_path):
    late, other = StopRequest(tmp_path / "STOP", deadline=0), StopRequest(tmp_path / "STOP", deadline=math.inf)
    assert late.is_requested() and other.is_requested() and other.reason == "the time limit"
    assert [file.name for file in tmp_path.iterdir()] == ["STOP"]
    (tmp_path / "STOP").write_text("")
    late = StopRequest(tmp_path / "STOP", deadline=0)
    assert late.is_requested() and late.reason == "the time limit"


def in_step_2_on_rank_1(action):
    from grpo.loop import TrainingLoop

    update = TrainingLoop.update_policy

    def disturbed(loop, *args):
        if loop.progress.state.step == 1 and os.environ["RANK"] == "1":
            action()
        return update(loop, *args)

    TrainingLoop.update_policy = disturbed


def sleep_for_ever():
    threading.Event().wait()


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def fail():
    raise ArithmeticError("the real cause")


@pytest.mark.parametrize(
    ("action", "expected"),
    [
        (sleep_for_ever, ["stalled", "'train'", "Late ranks: 1.", "sleep_for_ever"]),
        pytest.param(freeze, ["Late ranks: 1.", "Rank 1 does not answer"], marks=pytest.mark.slow),
        (fail, ["error: Rank 1 failed", "ArithmeticError: the real cause"]),
    ],
)
def test_one_ranks_trouble_ends_all(baseline, tmp_path, action, expected):
    settings = dict(model=baseline.settings["model"], rollouts=baseline.folder, output=tmp_path, stall_timeout=5)
    result = runs.start_training(3, before=functools.partial(in_step_2_on_rank_1, action), **settings).finish(
        120, grace=5
    )
    assert [result.codes[0], result.codes[2]] == [1, 1]  # by themselves, with nothing there to kill them
    assert result.output.count("error: ") == 1
    assert [text for text in expected if text not in result.output] == []


RESTARTS = """
import os, sys
from grpo.cli.train import main
from grpo.loop import TrainingLoop
update = TrainingLoop.update_policy
def once(loop, *args):
    if (loop.progress.state.step, os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]) == (3, "1", "0"):
        os._exit(9)
    return update(loop, *args)
TrainingLoop.update_policy = once
main()
"""


@pytest.mark.slow
def test_torchrun_restarts_from_the_last_checkpoint(baseline, tmp_path):
    (tmp_path / "crash.py").write_text(RESTARTS)
    source, run = baseline.settings["model"], tmp_path / "run"
    argv = runs.flags(model=source, rollouts=baseline.folder, output=run, lr=3e-3, save_every=1)
    printed = runs.run([*runs.torchrun(2, "--max-restarts", "1"), tmp_path / "crash.py", *argv], cwd=ROOT)
    assert "Resuming after step" in printed
    assert [line["step"] for line in runs.metrics(run)] == [1, 2, 3, 4]
    assert runs.update_error(run, baseline.folder, source) < 1e-3


@pytest.fixture
def copy(baseline, tmp_path):
    """The baseline's folder, and settings that go on from it without an engine."""
    run = Path(shutil.copytree(baseline.folder, tmp_path / "run"))
    return run, dict(model=baseline.settings["model"], rollouts=baseline.folder, output=run, save_every=1, keep_last=1)


def truncate(file):
    os.truncate(file, file.stat().st_size // 2)


def alter(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


def test_damaged_checkpoints_are_passed_over(baseline, copy):
    run, settings = copy
    for step, damage in {4: truncate, 3: alter, 2: Path.unlink}.items():
        damage(run / "checkpoints" / f"step_{step:06}" / "__0_0.distcp")
    before = runs.contents(run / "checkpoints" / "step_000003")
    printed = runs.train(2, **settings)
    for text in ("bytes and should have", "was altered", "is missing", "Resuming after step 1"):
        assert text in printed
    assert runs.contents(run / "checkpoints" / "step_000003.damaged-1") == before
    assert runs.update_error(run, baseline.folder, baseline.settings["model"]) < 1e-3

    for checkpoint in (run / "checkpoints").glob("step_??????"):
        alter(checkpoint / "manifest.json")
    before = runs.contents(run / "checkpoints")
    assert "No checkpoint is whole" in runs.refused(runs.start_training(**settings))
    assert runs.contents(run / "checkpoints") == before


def limit_file_size():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))


def test_a_full_disk_loses_nothing(baseline, copy):
    run, settings = copy
    for step in (3, 4):
        shutil.rmtree(run / "checkpoints" / f"step_{step:06}")
    before = runs.contents(run / "checkpoints")
    message = runs.refused(runs.start_training(2, before=limit_file_size, **settings))
    assert "could not be written" in message and "File too large" in message
    assert runs.contents(run / "checkpoints") == before
    assert "Resuming after step 2" in runs.train(**settings)


def drop_capabilities():
    """root may write anywhere, unless it gives that up."""
    import ctypes

    header, nothing = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    assert ctypes.CDLL(None).capset(header, nothing) == 0


@pytest.mark.parametrize("part", [".", "checkpoints"])
def test_an_unwritable_folder(copy, part):
    run, settings = copy
    shutil.rmtree(run / "checkpoints" / "step_000004")
    before = runs.contents(run / "checkpoints")
    (run / part).chmod(0o555)
    message = runs.refused(runs.start_training(before=drop_capabilities, **settings))
    (run / part).chmod(0o755)
    assert "be written" in message and "Permission denied" in message
    assert runs.contents(run / "checkpoints") == before


def poison(steps):
    """Rank 1's gradient, at these steps."""
    from megatron_bridge.optimizer import Optimizer

    step, calls = Optimizer.step, []

    def poisoned(optimizer, lr):
        calls.append(lr)
        if len(calls) in steps and os.environ["RANK"] == "1":
            next(iter(optimizer.gradients().values())).fill_(float("nan"))
        return step(optimizer, lr)

    Optimizer.step = poisoned


def test_non_finite_gradients(baseline, tmp_path):
    settings = dict(model=baseline.settings["model"], rollouts=baseline.folder, save_every=1, keep_last=9)
    run = tmp_path / "once"
    assert "the update was skipped" in runs.train(2, output=run, before=functools.partial(poison, {2}), **settings)
    assert runs.metrics(run, "train/skipped_updates") == [0, 1, 1, 1]
    shards = [
        [f.read_bytes() for f in sorted(run.glob(f"checkpoints/step_00000{step}/*.distcp"))] for step in (1, 2, 3)
    ]
    assert shards[0] == shards[1] != shards[2]

    launch = runs.start_training(2, output=tmp_path / "often", before=functools.partial(poison, {1, 2, 3}), **settings)
    assert "not finite 3 times in a row" in runs.refused(launch)
    assert len(runs.metrics(tmp_path / "often")) == 3


def test_a_failing_reward_stops_the_run_and_saves_it(baseline, tmp_path):
    settings = dict(model=baseline.settings["model"], output=tmp_path, reward=f"{runs.REWARDS}:fails_from_step_3")
    message = runs.refused(runs.start_training(2, **settings))
    assert "12 of 12 completions" in message and "ZeroDivisionError" in message and "in fails_from_step_3" in message
    assert runs.saved_steps(tmp_path) == [2]
