"""Warnings."""

from types import SimpleNamespace

import pytest

from grpo.run.monitor.health import Health
from grpo.training.colocation import Colocation


@pytest.mark.parametrize(
    ("name", "values", "warning"),
    [
        ("train/reward", [0.8] * 20 + [0.1] * 10, "train/reward has collapsed"),
        ("train/entropy", [1.0] * 20 + [0.01] * 10, "train/entropy has collapsed"),
        ("memory/host_gib", [5 + 0.01 * i for i in range(80)], "growing steadily"),
        ("memory/host_gib", [5.0] * 45 + [6.0] * 45, None),
        ("memory/host_gib", [5 + 0.01 * min(i, 40) for i in range(90)], None),
        ("train/reward", [0.02 * i for i in range(50)], None),
    ],
)
def test_health_warnings(name, values, warning, caplog):
    health = Health(1.05)
    for step, value in enumerate(values, 1):
        health.check(step, {name: value})
    assert warning in caplog.text if warning else not caplog.text


def test_memory_left_after_sleep_is_watched(caplog):
    colocation = SimpleNamespace(left_after_sleep=[], world=SimpleNamespace(all_gather=lambda value: [0, value]))
    for left in (2, 4, 4.5, 4, 12, 12):
        Colocation._watch_growth(colocation, left)
    assert caplog.messages == ["Device memory left after the engine sleeps has grown from 4.0 to 12.0 GiB."]


def test_a_resume_remembers_unless_the_reward_has_changed(caplog):
    past = [{"step": step, "train/reward": 0.8, "memory/host_gib": 5 + 0.01 * step} for step in range(1, 70)]
    for comparable_since, expected in ((0, ["growing", "collapsed"]), (70, ["growing"])):
        caplog.clear()
        health = Health(1.05)
        health.remember(past, comparable_since)
        assert not caplog.text
        for step in range(70, 79):
            health.check(step, {"train/reward": 0.1, "memory/host_gib": 5 + 0.01 * step})
        assert [word for word in ("growing", "collapsed") if word in caplog.text] == expected
