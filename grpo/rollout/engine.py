"""vLLM inside this process. Each block of `tp` ranks is a replica, and its ranks make the same calls."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from grpo.rollout.arguments import engine_arguments
from grpo.rollout.options import EngineOptions
from megatron_bridge import patch
from megatron_bridge.architecture import HEAD
from megatron_bridge.errors import UserError
from megatron_bridge.packing import Ids
from megatron_bridge.source import Source
from megatron_bridge.world import World

HEAP_BYTES = 32 << 20  # malloc reuses smaller blocks; larger ones would cost page faults at every step
STOP_POLL = 8  # engine steps between a replica's looks at the stop flag

NO_CHAT_WARM_UP = patch.Patch(
    "vllm.renderers.base:BaseRenderer",
    "warmup",
    lambda _renderer, _parameters: None,
    "it renders a chat, and logs a traceback for the lack of a tokenizer; this engine is given only token ids",
)
EVERY_PEER_REPORTS_ROUTES = patch.Patch(
    "vllm.distributed.aux_output_connector.worker",
    "get_tp_group",
    lambda: SimpleNamespace(is_first_rank=True),
    "only a replica's first rank reports its routes, and here every rank has a scheduler that waits for them",
)
NO_NAMED_SHARED_MEMORY = patch.Patch(
    "vllm.distributed.device_communicators.cpu_communicator:CpuCommunicator",
    "_all_group_ranks_share_shm_group_name",
    lambda _communicator: False,
    "on some CPUs, TP peers would meet in a file that has one name in every job and outlives it; they use gloo instead",
)


@dataclass(frozen=True)
class Request:
    prompt: Ids
    seed: int  # without one it would draw from the global RNG, and TP peers would silently diverge
    max_tokens: int
    temperature: float
    top_p: float = 1.0
    top_k: int = 0


class Completion(NamedTuple):
    ids: Ids
    logprobs: NDArray[np.float32]
    finish_reason: str
    routes: Ids | None


class Engine:
    def __init__(
        self, source: Source, world: World, options: EngineOptions, end_tokens: list[int], vocab: int | None
    ) -> None:
        """Ids from `vocab` on are never sampled. vLLM is imported here, so that a replay runs without it."""
        os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1")
        try:
            from vllm import LLM, ModelRegistry
        except ModuleNotFoundError as error:
            raise UserError(f"vLLM can't be imported ({error}). docs/install.md shows how to install it.") from error
        from vllm.distributed import get_tp_group
        from vllm.model_executor.layers.logits_processor import LogitsProcessor

        from grpo.rollout.cpu_weights import choose_packing
        from grpo.rollout.routes import RouteRecorder

        self.source, self.options, self.end_tokens = source, options, end_tokens
        self.cuda = world.device.type == "cuda"
        self.replica, self.peer = divmod(world.rank, options.tp)
        self.replicas = world.size // options.tp
        for name in set(source.config.get("architectures") or ()) & ModelRegistry.models.keys():
            # Given the class itself, vLLM does not start a second interpreter on every rank to inspect it.
            ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
        patch.apply([NO_CHAT_WARM_UP])
        if not self.cuda:
            patch.apply([NO_NAMED_SHARED_MEMORY])
            choose_packing(options.packs)
            torch.compiler.set_stance("force_eager")
        elif options.routes:
            patch.apply([EVERY_PEER_REPORTS_ROUTES])
        environment = dict(os.environ)
        with source.as_folder() as folder:
            self.llm = LLM(str(folder), **engine_arguments(source.architecture, options, self.cuda))
        if not self.cuda:  # these are meant for vLLM's own child processes, and would reach the reward workers
            for name in ("LOCAL_WORLD_SIZE", "LD_PRELOAD"):
                os.environ.pop(name, None)
                os.environ.update({name: environment[name]} if name in environment else {})

        # Once collected, vLLM would destroy the default process group, and unmap memory that is already asleep.
        self.llm.llm_engine.engine_core._finalizer.detach()

        self.runner = self.llm.collective_rpc(lambda worker: worker.model_runner)[0]
        self.model: torch.nn.Module = self.runner.get_model()
        self.peers = get_tp_group().cpu_group
        self.recorder = RouteRecorder(self.runner) if options.routes and not self.cuda else None

        def mask_padding(_module: Any, _inputs: Any, logits: Tensor | None) -> None:
            if logits is not None:
                logits[..., vocab:] = -torch.inf

        for module in self.model.modules():
            if vocab is not None and isinstance(module, LogitsProcessor):
                module.register_forward_hook(mask_padding)

    def load_weights(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        from grpo.rollout.reload import reload

        model = self.source.architecture

        def with_head() -> Iterator[tuple[str, Tensor]]:
            for name, tensor in tensors:
                yield name, tensor
                if model.tied and name == model.embedding:
                    yield HEAD, tensor  # a layer that is built anew is no longer tied

        reload(self.model, self.llm.llm_engine.vllm_config, with_head())
        if not self.llm.reset_prefix_cache():
            raise RuntimeError("vLLM kept cached prefixes that were computed with the old weights.")

    def sleep(self) -> None:
        """Give the device's memory back. The weights are lost."""
        self.llm.sleep(level=2)

    def wake(self, part: str) -> None:
        """`part` is "weights" or "kv_cache"."""
        self.llm.wake_up([part])

    def spare_memory(self) -> list[Tensor]:
        """Weights that a CPU engine can free between its turns. vLLM's own sleep frees nothing there."""
        from grpo.rollout.reload import is_plain

        weights = (p for layer in self.model.modules() if is_plain(layer) for p in layer.parameters(recurse=False))
        return [] if self.cuda else [weight for weight in weights if weight.nbytes < HEAP_BYTES]

    def generate(self, requests: Sequence[Request], stopping: Callable[[], bool]) -> Iterator[tuple[int, Completion]]:
        """Completions as they finish, by their request's position. Ends early once `stopping` says so."""
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

        engine, internal = self.llm.llm_engine, []
        for i, request in enumerate(requests):
            parameters = SamplingParams(
                seed=request.seed,
                max_tokens=request.max_tokens,
                temperature=request.temperature,
                stop_token_ids=self.end_tokens,
                logprobs=0,
                flat_logprobs=True,
                top_p=request.top_p,
                top_k=request.top_k,
                stop=list(self.options.stop),
                detokenize=bool(self.options.stop),
                skip_special_tokens=False,
                output_kind=RequestOutputKind.FINAL_ONLY,
            )
            internal.append(engine.add_request(str(i), {"prompt_token_ids": request.prompt.tolist()}, parameters))

        steps = 0
        while engine.has_unfinished_requests():
            steps += 1
            if steps % STOP_POLL == 0 and self._any_peer(stopping()):
                engine.abort_request([str(i) for i in range(len(requests))])
                break
            for output in engine.step():
                i, result = int(output.request_id), output.outputs[0]
                ids, routes = np.array(result.token_ids, np.int32), None
                if self.options.routes:
                    every = self.recorder.take(internal[i]) if self.recorder else result.routed_experts
                    routes = every[len(requests[i].prompt) :][: len(ids) - 1].astype(np.int16)
                logprobs = [result.logprobs.logprobs[start] for start in result.logprobs.start_indices]
                yield i, Completion(ids, np.array(logprobs, np.float32), result.finish_reason, routes)
        self._finish_batches_in_flight()

    def _finish_batches_in_flight(self) -> None:
        """On a GPU, vLLM starts a batch before it has read the last one's tokens.

        So one is still under way when the last completion ends on an end token or a stop string, or is aborted. It
        must not meet a sleep, new weights or an emptied prefix cache.
        """
        engine = self.llm.llm_engine
        while engine.engine_core.engine_core.batch_queue:
            engine.step()

    def _any_peer(self, flag: bool) -> bool:
        if self.options.tp == 1:
            return flag
        flags = torch.tensor(int(flag))
        dist.all_reduce(flags, group=self.peers)
        return bool(flags)
