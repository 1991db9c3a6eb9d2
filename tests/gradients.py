"""Holding log-probs and gradients against transformers, for many families and layouts in one launch."""

import json
from dataclasses import replace

import numpy as np
import torch

import reference
import tiny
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


def measure(jobs, records_file, before=None):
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

    if before:
        before()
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


class Comparison:
    def __init__(self, models, scratch):
        self.models = models
        self.scratch = scratch
        self.records = reference.with_alike_beginnings(reference.make_records())
        self.records_file = scratch / "records.jsonl"
        self.records_file.write_text("".join(json.dumps(record) + "\n" for record in self.records))
        self.launches = {}

    def expected(self, family, replay):
        """The file with what transformers gives."""
        file = self.scratch / f"{family}-{replay}.pt"
        if not file.exists():
            model = tiny.load(self.models(family))
            routes = make_routes(self.records) if replay else None
            logprobs, loss, entropy = reference.backward(model, self.records, TEMPERATURE, routes)
            norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None]).item()
            values = dict(logprobs=torch.cat(logprobs), loss=loss, entropy=entropy, norm=norm, routes=routes)
            torch.save(values | dict(gradients=reference.gradients(model)), file)
        return file

    def check(self, family, case, together_with=(), before=None):
        """The worst error. The (family, case) pairs of as many ranks in `together_with` share its launch."""
        chosen = tuple(pair for pair in together_with if pair[1].ranks == case.ranks) or ((family, case),)
        if (chosen, before) not in self.launches:
            jobs = [(name, one, self.models(name), self.expected(name, one.replay)) for name, one in chosen]
            try:
                self.launches[chosen, before] = on_ranks(case.ranks, measure, jobs, self.records_file, before)
            except AssertionError as failure:  # kept, so that the launch is not repeated for each of its cases
                self.launches[chosen, before] = failure
        by_rank = self.launches[chosen, before]
        if isinstance(by_rank, AssertionError):
            raise by_rank
        for of_rank in by_rank:
            too_large = {name: error for name, error in of_rank[family, case].items() if not error < TOLERANCE}
            assert not too_large, f"errors above {TOLERANCE}: {too_large}"
        return max(by_rank[0][family, case].values())


def selected(request):
    """The (family, case) pairs with which the requesting test is run."""
    items = [item for item in request.session.items if item.function is request.function]
    return list(dict.fromkeys((item.callspec.params["family"], item.callspec.params["case"]) for item in items))
