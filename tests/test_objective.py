"""The objectives: other trainers' known answers, and the same updates under any packing, DP and CP."""

import copy
import functools
import json
import math
import statistics

import pytest
import torch

import reference
import tiny
from grpo.config import Optimization, Settings
from grpo.objective import loss as losses
from grpo.objective.advantages import group_advantages, overlong_penalty
from grpo.objective.recipe import Parts, parts_of
from grpo.objective.schedule import learning_rate
from ranks import on_ranks

approx = functools.partial(pytest.approx, abs=1e-4)
T = torch.tensor
LOGP, OLD, SAMPLER, ADVANTAGES = [-1.69315, -1.0, -0.59453], [-1.0] * 3, [-0.5, -1.5, -0.8], [1.0, -1.0, 2.0]


def test_advantages():
    assert group_advantages(T([1.0, 3.0])).tolist() == approx([-0.70711, 0.70711])
    assert group_advantages(T([0.1] * 3)).tolist() == [0, 0, 0] and group_advantages(T([5.0])).tolist() == [0]
    assert (T([1.0, 2, 3]) - group_advantages(T([1.0, 2, 3]), "leave_one_out", scale=False)).tolist() == [2.5, 2, 1.5]


# The figures are those of NeMo RL's and slime's tests.
@pytest.mark.parametrize(
    ("parts", "inputs", "expected"),
    [
        ({}, {}, [-0.5, 1, -2.4]),
        (
            dict(dual_clip=3),
            dict(logprobs=[-1.69315, -1, -0.69741], old=[-1.0, -1, -3], advantages=[1.0, -1, -4]),
            [-0.5, 1, 12],
        ),
        (dict(sequence_ratio=True), {}, [-0.9086, 0.9086, -1.8171]),
        (dict(sequence_ratio=True), dict(old=[-2.0] * 3), [-1.2, 2.4697, -2.4]),
        (dict(surrogate="cispo"), {}, [0.8 * 1.69315, -1, 2.4 * 0.59453]),
        (dict(correction_max=0.8), dict(sampler=SAMPLER), [-0.3033, 0.8, -1.92]),
        (
            dict(sequence_ratio=True, correction_level="sequence", correction_max=0.8),
            dict(sampler=SAMPLER),
            [-0.7268, 0.7268, -1.4537],
        ),
        (
            dict(correction="mask", correction_min=0.5, correction_max=5),
            dict(logprobs=OLD, sampler=[-0.5, -3.5, -0.8]),
            [-0.6065, 0, -1.6375],
        ),
    ],
)
def test_token_losses(parts, inputs, expected):
    values = dict(logprobs=LOGP, old=OLD, advantages=ADVANTAGES, entropy=[0.0] * 3) | inputs
    values = {name: T(value) for name, value in ({"sampler": values["old"]} | values).items()}
    tokens = losses.Tokens(**values, reference=None, lengths=T([3]))
    assert losses.token_losses(Parts(**parts), tokens).tolist() == approx(expected)


def test_kl_estimators_and_overlong_shaping():
    estimates = [losses.kl(name, T([-1.0] * 3), T([0.0, -15, -30])).tolist() for name in ("k1", "k2", "k3")]
    assert estimates == [[-1, 14, 29], [0.5, 98, 420.5], approx([0.7183, 13, 28])]
    assert [overlong_penalty(length, 100, 20, 1.0) for length in (80, 90, 100, 120)] == [0, 0.5, 1, 1]


def test_schedule():
    settings = Optimization(lr=1, warmup_steps=2, lr_decay="cosine", min_lr_share=0.5)
    assert [learning_rate(settings, step, 4) for step in (1, 2, 3, 4)] == approx([0.5, 1, 1, 0.75])
    assert learning_rate(Optimization(lr=3e-6), 7, 9) == 3e-6


def test_a_truncated_sampler_turns_the_correction_off():
    settings = Settings.of(dict(top_p=0.9))
    assert parts_of(settings.objective, settings.sampling).correction == "none"


LIMIT, ADAM = 40, dict(lr=2e-3, adam_eps=1e-3, weight_decay=0.1)
OBJECTIVES = {
    "dapo": dict(dual_clip=1.1, overlong_tokens=30),
    "grpo": dict(kl_coef=0.1, entropy_coef=0.05),
    "dr_grpo": dict(baseline="leave_one_out"),
    "gspo": dict(correction_level="sequence"),
    "cispo": dict(clip_high=0.1, correction="mask", correction_min=0.5),
    "sapo": dict(kl_coef=0.1, kl_estimator="k2"),
}


def plain_loss(name, record, group, new, old, start, entropy):
    """One completion's summed loss, from the papers' formulas."""
    rewards = [r["reward"] - (max(len(r["completion_ids"]) - 10, 0) / 30 if name == "dapo" else 0) for r in group]
    reward = rewards[group.index(record)]
    a = (reward - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-6)
    a = reward - (sum(rewards) - reward) / (len(group) - 1) if name == "dr_grpo" else a
    gap = old - T(record["logprobs"]) if "logprobs" in record else 0 * old
    ratio, w = (new - old).exp(), gap.exp().clamp(max=2)

    def ppo(ratio, low, high):
        return -torch.min(ratio * a, ratio.clamp(1 - low, 1 + high) * a)

    tau = 1.0 if a > 0 else 1.05
    return {
        "dapo": w * (ppo(ratio, 0.2, 0.28).clamp(max=-1.1 * a) if a < 0 else ppo(ratio, 0.2, 0.28)),
        "grpo": w * ppo(ratio, 0.2, 0.2) + 0.1 * ((start - new).exp() - (start - new) - 1) - 0.05 * entropy,
        "dr_grpo": w * ppo(ratio, 0.2, 0.2),
        "gspo": min(gap.sum().exp(), 2) * ppo((new - old).mean().exp(), 3e-4, 4e-4) * torch.ones_like(new),
        "cispo": -gap.exp() * ((gap >= math.log(0.5)) & (gap <= math.log(2))) * ratio.detach().clamp(max=1.1) * a * new,
        "sapo": -w * torch.sigmoid(tau * (ratio - 1)) * 4 / tau * a + 0.1 * (new - start) ** 2 / 2,
    }[name].sum()


def plain_step(folder, name, records):
    """The gradient of the step's second update, which comes after a real first one."""
    model = tiny.load(folder)
    start = copy.deepcopy(model).requires_grad_(False)
    groups = [{"params": [p for p in model.parameters() if p.ndim == n], "weight_decay": 0.1 * (n - 1)} for n in (1, 2)]
    adam = torch.optim.AdamW(groups, lr=ADAM["lr"], eps=ADAM["adam_eps"])
    for update in ((0, 1), (2, 3)):
        adam.zero_grad()
        batch = [record for record in records if record["group"] in update]
        for record in batch:
            everything = reference.completion_logprobs(model, record)
            old = reference.chosen(reference.completion_logprobs(start, record), record)
            group, entropy = (
                [r for r in batch if r["group"] == record["group"]],
                -(everything.exp() * everything).sum(1),
            )
            total = plain_loss(name, record, group, reference.chosen(everything, record), old, old, entropy)
            tokens = sum(len(r["completion_ids"]) for r in batch)
            (
                total
                / {"dapo": tokens, "cispo": tokens, "dr_grpo": len(batch) * LIMIT}.get(name, len(batch) * len(old))
            ).backward()
        if update == (0, 1):
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            adam.step()
    return reference.gradients(model)


def two_updates(folder, file, expected_file):
    from grpo.rollout.records import read_rollouts
    from grpo.trainer import build_trainer
    from grpo.update import Learner
    from megatron_bridge.layout import Layout
    from megatron_bridge.source import Source
    from megatron_bridge.verify import relative_errors
    from megatron_bridge.world import World

    world, source, results = World.join(), Source.open(str(folder)), {}
    rollouts = read_rollouts(file, source.architecture)
    for name, expected in torch.load(expected_file).items():
        for cp, tokens in ((1, 16), (1, 4096), (2, 32)):
            values = dict(
                loss=name, updates_per_step=2, max_new_tokens=LIMIT, micro_batch_tokens=tokens, dtype="float32"
            )
            settings = Settings.of(values | ADAM | OBJECTIVES[name])
            learner = Learner(build_trainer(settings, source, world, Layout(2, cp=cp)), settings)
            (first, second), distribution = learner.batches(rollouts)
            learner.gradient(first, distribution)
            learner.optimizer.step(ADAM["lr"])
            clipped = learner.gradient(second, distribution)["clipped"]
            errors = relative_errors(world, source.architecture.tensors, learner.optimizer.gradients(), expected.get)
            results[name, cp, tokens] = max(errors.values()), clipped
    return results


def test_every_loss_under_any_packing_dp_and_cp(models, tmp_path, record_property):
    records = reference.make_records()
    (tmp_path / "r.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    torch.save({name: plain_step(models("qwen3"), name, records) for name in OBJECTIVES}, tmp_path / "expected.pt")
    results = on_ranks(2, two_updates, models("qwen3"), tmp_path / "r.jsonl", tmp_path / "expected.pt")[0]
    record_property("worst", max(error for error, _ in results.values()))
    assert {case: error for case, (error, _) in results.items() if not error < 1e-4} == {}
    assert all(clipped > 0 for _, clipped in results.values())
