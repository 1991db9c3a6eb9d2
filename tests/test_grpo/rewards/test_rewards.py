"""Built-in rewards, and users' functions in their worker processes."""

import contextlib
import time

import pytest

from grpo.config.schema import RewardSettings
from grpo.data.rows import Row
from grpo.rewards import math_reward
from grpo.rewards.builtin import choice_reward, exact_reward, format_reward
from grpo.rewards.functions import RewardRequest
from grpo.rewards.pool import RewardPool, check_rewards
from grpo.rewards.setup import RewardSetup
from megatron_bridge.errors import UserError


@pytest.mark.parametrize(
    ("reward", "answer", "right", "wrong"),
    [
        (
            math_reward,
            "47",
            ["47", "36 + 11 = 47", "It is 47.0", r"\boxed{47} or 3"],
            ["", "The sum 36 + 11 is", "470"],
        ),
        (math_reward, "4 + 3 = <<4+3=7>>7\n#### 1,200", ["$1200", "So 7.\nA: 1,200", "#### 1200"], ["7"]),
        (math_reward, r"\frac{1}{2}", ["0.5", "1/2", r"<think>3</think> $\frac12$"], ["<think>1/2</think> 2"]),
        (math_reward, r"Thus $\boxed{x + 1}$.", [r"\boxed{1+x}"], [r"\boxed{x}"]),
        (math_reward, 1024, [r"\boxed{2^{10}}"], ["2"]),
        (math_reward, "72 clips", ["72"], ["7"]),
        (
            exact_reward,
            ["007", "Bond"],
            [" bond.", "So <answer>007</answer>", r"\boxed{\text{Bond}}"],
            ["7", "not Bond"],
        ),
        (
            choice_reward,
            "B",
            ["B", "(b)", "B. Paris", "A cat. The answer is (B).", r"\boxed{B}"],
            ["A", "A or B", "B. x C. y"],
        ),
        (choice_reward, 0, ["Answer: **A**"], ["A dog", "The answer is A or B"]),
    ],
)
def test_built_in(reward, answer, right, wrong):
    completions = right + wrong
    expected = [1.0] * len(right) + [0.0] * len(wrong)
    assert reward(completions=completions, answer=[answer] * len(completions), other=None) == expected
    chats = [[{"role": "assistant", "content": text}] for text in completions]
    assert reward(completions=chats, answer=[answer] * len(chats)) == expected


def test_format():
    assert format_reward(["<think>a\n</think>b", "b"], RewardSettings().format_pattern) == [1, 0]


FUNCTIONS = """
import asyncio, os

def trl(prompts, completions, level, **kwargs):
    assert prompts[0][0]["role"] == "user" and len(kwargs["completion_ids"]) == len(completions)
    return [None if c[0]["content"] == "skip" else len(c[0]["content"]) * n for c, n in zip(completions, level)]

async def compute_score(data_source, solution_str, ground_truth, extra_info):
    await asyncio.sleep(0.01)
    return {"score": solution_str == ground_truth, "length": len(solution_str), "note": "text"}

async def later(completions):
    return [0.5] * len(completions)

def troubled(completions):
    texts = [c[0]["content"] for c in completions]
    while "loop" in texts:
        pass
    if "exit" in texts:
        os._exit(3)
    return [{"nan": float("nan"), "text": "1"}.get(text) or 1 / (text != "raise") for text in texts]
"""
MISSING_COLUMNS = {"data": {"answer": "", "level": ""}}


@pytest.fixture
def file(tmp_path):
    (tmp_path / "mine.py").write_text(FUNCTIONS)
    return tmp_path / "mine.py"


def score(completions, **settings):
    row = Row([{"role": "user", "content": "Q"}], {"answer": "yes", "level": 2})
    with contextlib.closing(RewardPool(RewardSetup.of(RewardSettings(**settings), {}, MISSING_COLUMNS))) as pool:
        return pool.submit(RewardRequest(row, completions, [[1]] * len(completions), 1)).result()


def test_several_forms_with_weights(file):
    scores = score(
        ["yes", "skip"], reward=[f"{file}:trl", str(file), f"{file}:later", "exact"], reward_weights=[1, 10, 100, 0]
    )
    assert scores[0] == (6 + 10 + 50, {"trl": 6, "mine": 1, "mine/length": 3, "later": 0.5, "exact": 1}, None)
    assert scores[1] == (50, {"mine": 0, "mine/length": 4, "later": 0.5, "exact": 0}, None)


def test_failures_are_told_apart_and_never_become_zero(file):
    started = time.monotonic()
    scores = score(["loop", "ok", "raise", "exit", "nan", "text", "ok"], reward=f"{file}:troubled", reward_timeout=1)
    assert [s.reward for s in scores] == [None, 1, None, None, None, None, 1]
    causes = ["more than 1 s", "ZeroDivisionError", "status 3", "returned nan", "returned '1'"]
    assert [cause in s.failure for cause, s in zip(causes, (s for s in scores if s.failure), strict=True)] == [True] * 5
    assert time.monotonic() - started < 60


@pytest.mark.parametrize(
    ("reward", "missing_columns", "message"),
    [
        ("maths", MISSING_COLUMNS, "Did you mean math?"),
        ("{file}:tlr", MISSING_COLUMNS, "has no function 'tlr'. It has: trl"),
        ("{file}.py:f", MISSING_COLUMNS, "does not exist"),
        ("{file}:trl", {"d.csv": {"answer": ""}}, "needs 'level', and d.csv has only the columns: answer"),
        ("{file}", {"d.csv": {"answer": "d.csv, line 9"}}, "d.csv, line 9: there is no answer"),
    ],
)
def test_messages(file, reward, missing_columns, message):
    with pytest.raises(UserError) as caught:
        check_rewards(RewardSetup.of(RewardSettings(reward=reward.format(file=file)), {}, missing_columns))
    assert message in str(caught.value)
