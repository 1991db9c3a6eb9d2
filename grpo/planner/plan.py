"""One layout's plan: the worst rank's bytes in each phase, and the sizes that a run takes from it."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from grpo.config import Settings
from grpo.options import policy_options
from grpo.planner.cost import Batch
from grpo.planner.engine import BUCKET_BYTES, Serving, serving
from grpo.planner.state import State
from grpo.planner.training import Trainer, fullest_batch
from megatron_bridge.architecture import Architecture
from megatron_bridge.dispatch import DEEP_EP_BUFFER_BYTES, uses_deep_ep
from megatron_bridge.kernels import Kernels
from megatron_bridge.layout import Layout

GIB = 2**30
MOST_TOKENS = {False: 768, True: 16384}  # in a micro-batch that the plan chooses, on a CPU and on a GPU
ENOUGH_CPU_TOKENS = 512  # more gain a CPU little speed, unless they keep a group with its prompt
LEAST_TOKENS = 256
PROCESS_BYTES = {False: GIB * 3 // 4, True: 6 * GIB}  # host memory of a rank's interpreter and libraries
# On a GPU, what is not a tensor: the CUDA context, NCCL's buffers, CUDA graphs and workspaces; and fragmentation.
RESERVE_BYTES, RESERVE_SHARE = 4 * GIB, 0.05
FILL = 0.9  # of the room, at most, for sizes that are free to choose: the plan's estimates may be a little low

Parts = dict[str, int]  # bytes


@dataclass(frozen=True)
class Hardware:
    ranks_per_node: int
    memory: int  # bytes of one rank's device; on a CPU, its share of the node's
    kernels: Kernels
    host_memory: int | None = None  # of a node, if it is known

    @property
    def cuda(self) -> bool:
        return self.kernels.cuda

    @property
    def reserve(self) -> int:
        return RESERVE_BYTES + int(RESERVE_SHARE * self.memory) if self.cuda else PROCESS_BYTES[False]


class Choice(NamedTuple):
    """What a search chooses."""

    layout: Layout
    recompute: str
    rollout_tp: int

    @property
    def flags(self) -> str:
        return f"{self.layout.flags} --rollout-tp {self.rollout_tp} --recompute {self.recompute}"


@dataclass(frozen=True)
class Plan:
    choice: Choice
    hardware: Hardware
    micro_batch_tokens: int
    rows: int  # of the fullest micro-batch, on one rank
    cache_bytes: int
    cached_sequences: int  # of full length, in a replica
    running_sequences: int  # the most that a replica runs at once
    cache_blocks: int | None  # of a GPU's cache
    rank_parameters: int  # a count
    logprob_bytes: int  # of the log-prob pass, whether or not the peak falls in it
    phases: dict[str, Parts]
    host: Parts  # of a node, beside the phases

    @property
    def nodes(self) -> int:
        return math.ceil(self.choice.layout.ranks / self.hardware.ranks_per_node)

    @property
    def fullest_phase(self) -> str:
        return max(self.phases, key=lambda phase: sum(self.phases[phase].values()))

    @property
    def peak(self) -> int:
        return sum(self.phases[self.fullest_phase].values())

    @property
    def fits_device(self) -> bool:
        return self.peak <= self.hardware.memory

    @property
    def fits(self) -> bool:
        return self.fits_device and sum(self.host.values()) <= (self.hardware.host_memory or math.inf)


class _Around(NamedTuple):
    """All of a plan that does not depend on the micro-batch."""

    phases: dict[str, dict[str, float]]
    host: Parts
    cache: int


def _resting(state: State) -> dict[str, float]:
    return {"parameters": state.parameters, "gradients": state.gradients, "optimizer": state.optimizer}


def _whole(parts: dict[str, float]) -> Parts:
    return {part: int(size) for part, size in parts.items() if size}


class Planner:
    def __init__(self, settings: Settings, model: Architecture, hardware: Hardware) -> None:
        """The settings' lengths and dtype must be resolved. Their layout flags are not used."""
        self.settings, self.model, self.hardware = settings, model, hardware
        self.options = policy_options(settings, hardware.cuda)
        self.trainer = Trainer(model, self.options, hardware.kernels)
        self.samples = not settings.run.rollouts
        offload = settings.libraries.offload
        self.offloads = self.samples and (hardware.cuda if offload is None else offload)
        s, self.prompt = settings.sampling, settings.data.max_prompt_tokens or 0
        self.longest = min(self.prompt + (s.max_new_tokens or 0), s.max_total_tokens or model.context)
        self._servings: dict[tuple[int, int], Serving] = {}

    def serving(self, tp: int, ranks: int) -> Serving:
        if not self.samples:
            return Serving(0, 0, 0, 1, 0, 0, 0)
        if (tp, ranks) not in self._servings:
            self._servings[tp, ranks] = serving(self.settings, self.model, tp, ranks, self.hardware.kernels)
        return self._servings[tp, ranks]

    def staging(self, ranks: int) -> int:
        return 2 * BUCKET_BYTES[self.hardware.cuda] * (ranks > 1)

    def cache_bytes(self, tp: int, ranks: int, beside: float = 0, share: float = FILL) -> int:
        """As much as the sequences can fill, or `share` of the room. A CPU's is small, whatever the room."""
        engine, hardware = self.serving(tp, ranks), self.hardware
        taken = hardware.reserve + self.staging(ranks) + engine.weights + engine.activations + beside
        room = int((hardware.memory - taken) * share) if hardware.cuda else engine.most_cache
        return max(min(room, engine.most_cache), engine.least_cache)

    def _batch(self, tokens: int, layout: Layout) -> Batch:
        shares = self.options.share_prompts and not self.model.recurrent
        return fullest_batch(tokens, self.longest, self.prompt, self.settings.sampling.group_size * shares, layout)

    def _token_counts(self, layout: Layout) -> list[int]:
        """To try, largest first. Below the longest sample, fewer tokens would save nothing."""
        if given := self.settings.layout.micro_batch_tokens:
            return [given]
        s, counts = self.settings.sampling, [MOST_TOKENS[self.hardware.cuda]]
        if not self.hardware.cuda:
            counts = [min(counts[0], max(ENOUGH_CPU_TOKENS, self.prompt + s.group_size * (s.max_new_tokens or 0)))]
        least = max(math.ceil(self.longest / layout.cp), LEAST_TOKENS)
        while counts[-1] > least:
            counts.append(max(counts[-1] // 2, least))
        return [max(count, least) for count in counts] if self.hardware.cuda else counts

    def _around_training(self, layout: Layout, rollout_tp: int) -> _Around:
        hardware, engine = self.hardware, self.serving(rollout_tp, layout.ranks)
        states = self.trainer.states(layout)
        resting = _resting(max(states, key=lambda s: s.parameters + s.gradients + s.optimizer))
        parameters = max(s.parameters for s in states)
        always: dict[str, float] = {"staging": self.staging(layout.ranks) * self.samples, "reserve": hardware.reserve}
        deep_ep_buffers = 0
        if uses_deep_ep(self.model, layout, self.options.dtype, hardware.ranks_per_node, hardware.kernels):
            deep_ep_buffers = DEEP_EP_BUFFER_BYTES
        always["reserve"] += deep_ep_buffers
        host = {
            "offloaded": max(s.parameters + s.optimizer for s in states) * self.offloads,
            "snapshot": max(s.saved for s in states),  # a stop saves even with --save-every 0
            "reference": parameters * (self.options.keep_reference and not self.options.lora),
            "processes": PROCESS_BYTES[True],
        }
        if not hardware.cuda:  # the host is the device
            always["host_copies"], host = host["snapshot"] + host["reference"], {}

        if self.offloads and hardware.cuda:
            cache = self.cache_bytes(rollout_tp, layout.ranks, deep_ep_buffers)
            idle_engine, idle_trainer = dict[str, float](), dict[str, float]()
        else:  # the cache and the activations share what is left
            cache = self.cache_bytes(rollout_tp, layout.ranks, deep_ep_buffers + sum(resting.values()), 0.5)
            idle_engine, idle_trainer = {"engine_weights": engine.weights, "cache": cache}, resting
        phases = {}
        if self.samples:
            awake = idle_trainer | always | {"engine_weights": engine.weights}
            phases["generate"] = awake | {"cache": cache, "activations": engine.activations}
            phases["swap"] = awake | idle_engine | {"parameters": parameters}
            phases["swap"]["staging"] += engine.reloading
        phases["train"] = resting | idle_engine | always
        # The export passes through rank 0, one float32 tensor at a time.
        exporting = self.staging(layout.ranks) + 4 * self.model.vocab * self.model.hidden * (not self.options.lora)
        phases["save"] = phases["train"] | {"staging": always["staging"] + exporting}
        ranks = min(hardware.ranks_per_node, layout.ranks)
        return _Around(phases, _whole({part: size * ranks for part, size in host.items()}), cache)

    def _training(self, choice: Choice, tokens: int, around: _Around) -> dict[str, float]:
        stages = self.trainer.stages(choice.layout, choice.recompute, self._batch(tokens, choice.layout))
        worst = max(stages, key=lambda stage: stage.peak)
        passing = {part: getattr(worst, part) for part in ("activations", "logprob_tiles", "moe_dispatch")}
        return around.phases["train"] | _resting(worst.state) | passing

    def peak_at_rest(self, layout: Layout, rollout_tp: int) -> float:
        """A quick lower bound on the plan's peak, without activations. The host counts too, scaled to the device."""
        around, hardware = self._around_training(layout, rollout_tp), self.hardware
        host = sum(around.host.values()) / (hardware.host_memory or math.inf) * hardware.memory
        return max(host, *(sum(parts.values()) for parts in around.phases.values()))

    def least_training(self, choice: Choice) -> float:
        around = self._around_training(choice.layout, choice.rollout_tp)
        return sum(self._training(choice, self._token_counts(choice.layout)[-1], around).values())

    def plan(self, choice: Choice) -> Plan:
        """With the largest micro-batch that leaves some room, or else the smallest."""
        layout, engine = choice.layout, self.serving(choice.rollout_tp, choice.layout.ranks)
        around = self._around_training(layout, choice.rollout_tp)
        for tokens in self._token_counts(layout):
            training = self._training(choice, tokens, around)
            if sum(training.values()) <= FILL * self.hardware.memory:
                break
        batch = self._batch(tokens, layout)
        return Plan(
            choice,
            self.hardware,
            micro_batch_tokens=tokens,
            rows=batch.rows,
            cache_bytes=around.cache,
            cached_sequences=engine.cached_sequences(around.cache),
            running_sequences=engine.running_sequences(around.cache),
            cache_blocks=around.cache // engine.blocks.bytes if engine.blocks else None,
            rank_parameters=max(state.numel for state in self.trainer.states(layout)),
            logprob_bytes=int(self.trainer.logprob_pass(layout, batch)),
            phases={name: _whole(parts) for name, parts in (around.phases | {"train": training}).items()},
            host=around.host,
        )

    def changed(self, **values: object) -> "Planner":
        return Planner(self.settings.changed(**values), self.model, self.hardware)

    def disk(self) -> Parts:
        """A checkpoint has float32 master weights and the optimizer's moments, and each element once."""
        whole = Trainer(self.model, self.options, replace(self.hardware.kernels, transformer_engine=False))
        one, run = int(whole.states(Layout())[0].saved), self.settings.run
        kept = 0
        if run.save_every:
            steps = 100 if run.steps is None else run.steps
            milestones = steps // math.lcm(run.keep_every, run.save_every) if run.keep_every else 0
            # The best by evaluation stays too, and an old one goes only once the new one is whole.
            kept = run.keep_last + bool(self.settings.evaluation.eval_every) + milestones + 1
            kept = min(kept, math.ceil(steps / run.save_every))
        return {"checkpoint": one, "checkpoints": one * kept, "export": self.model.parameters * self.trainer.size}
