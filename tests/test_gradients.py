"""Every family under every layout gives transformers' log-probs and gradients."""

import functools
import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import reference
import tiny
from layouts import CASES
from ranks import on_ranks

TOLERANCE = 1e-4
TEMPERATURE = 0.7


def make_routes(records):
    rng = np.random.default_rng(0)
    # Experts 6 and 7 get no completion token, and the order within a token's pair is not sorted.
    shapes = [(len(record["completion_ids"]) - 1, 3, 6) for record in records]
    routes = [rng.random(shape).argsort(-1)[..., :2] for shape in shapes]
    # Completions that begin alike are routed alike, and so share rows. But one takes other experts early on.
    for chosen in routes[-7:]:
        chosen[:] = routes[-6][: len(chosen)]
    routes[-4][1] = (routes[-4][1] + 1) % 6
    return routes


def measure(jobs, records_file):
    """On each rank: the errors of each (family, case), against what transformers gave."""
    from grpo.config import Settings
    from grpo.rollout.records import read_rollouts
    from grpo.update import Learner
    from megatron_bridge.layout import Layout, check_layout
    from megatron_bridge.optimizer import Optimizer
    from megatron_bridge.options import Adam, Options
    from megatron_bridge.packing import Sample
    from megatron_bridge.policy import Distribution, Policy
    from megatron_bridge.source import Source
    from megatron_bridge.verify import relative_errors
    from megatron_bridge.world import World

    world, results = World.join(), {}
    for family, case, folder, expected_file in jobs:
        print(family, case.name, flush=True)
        expected = torch.load(expected_file, weights_only=False)
        source, layout = Source.open(str(folder)), Layout(*case[:6])
        check_layout(source.architecture, layout)
        options = Options(recompute=case.recompute, micro_batch_tokens=case.tokens, share_prompts=not case.plain)
        policy = Policy(source, world, layout, options)
        optimizer = Optimizer(policy, Adam())
        rollouts = read_rollouts(records_file, source.architecture)
        if case.replay:
            rollouts = [replace(r, routed_experts=e) for r, e in zip(rollouts, expected["routes"], strict=True)]

        samples = [Sample(r.prompt_ids, r.completion_ids, r.routed_experts) for r in rollouts]
        logprobs = torch.cat(policy.logprobs(samples, Distribution(TEMPERATURE)))
        settings = dict(temperature=TEMPERATURE, router_replay=case.replay, skip_zero_advantages=not case.plain)
        learner = Learner(optimizer, Settings.of(settings))
        (batch,), distribution = learner.batches(rollouts)
        figures = learner.gradient(batch, distribution)
        errors = relative_errors(world, source.architecture.tensors, optimizer.gradients(), expected["gradients"].get)
        errors["log-probs"] = (logprobs / expected["logprobs"] - 1).abs().max().item()
        errors["loss"] = abs(figures["loss"] / expected["loss"] - 1)
        errors["gradient norm"] = abs(optimizer.step(0.0) / expected["norm"] - 1)
        if case.plain:
            errors["entropy"] = abs(figures["entropy"] / figures["tokens"] / expected["entropy"] - 1)
        results[family, case] = errors
    return results


@pytest.fixture(scope="module")
def errors(models, tmp_path_factory, request):
    """errors(ranks) runs every selected case of that many ranks, in one launch."""
    scratch, records = tmp_path_factory.mktemp("gradients"), reference.with_alike_beginnings(reference.make_records())
    (scratch / "records.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    selected = [
        item.callspec.params for item in request.session.items if item.originalname == "test_matches_transformers"
    ]

    @functools.cache
    def expected(family, replay):
        model, routes = tiny.load(models(family)), make_routes(records) if replay else None
        logprobs, loss, entropy = reference.backward(model, records, TEMPERATURE, routes)
        norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None]).item()
        values = dict(logprobs=torch.cat(logprobs), loss=loss, entropy=entropy, norm=norm, routes=routes)
        torch.save(values | dict(gradients=reference.gradients(model)), file := scratch / f"{family}-{replay}.pt")
        return file

    @functools.cache
    def launch(ranks):
        chosen = [(params["family"], params["case"]) for params in selected if params["case"].ranks == ranks]
        jobs = [(family, case, models(family), expected(family, case.replay)) for family, case in chosen]
        try:
            return on_ranks(ranks, measure, jobs, scratch / "records.jsonl")
        except AssertionError as failure:  # returned, so that the launch is not repeated for each of its cases
            return failure

    return launch


@pytest.mark.parametrize(
    ("family", "case"),
    [
        pytest.param(family, case, id=f"{family}-{case.name}", marks=[pytest.mark.slow] * (case.ranks > 4))
        for case in CASES
        for family in case.families
    ],
)
def test_matches_transformers(errors, family, case, record_property):
    by_rank = errors(case.ranks)
    if isinstance(by_rank, AssertionError):
        raise by_rank
    record_property("worst", max(by_rank[0][family, case].values()))
    for of_rank in by_rank:
        assert {name: error for name, error in of_rank[family, case].items() if not error < TOLERANCE} == {}
