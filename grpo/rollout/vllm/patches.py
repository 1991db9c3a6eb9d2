"""Our changes to vLLM. Each has a test that fails once it is no longer needed."""

import sys
from types import ModuleType, SimpleNamespace

from megatron_bridge import patch


class _VllmsOwnModules:
    @property
    def modules(self) -> dict[str, ModuleType]:
        return {name: module for name, module in sys.modules.copy().items() if name.partition(".")[0] == "vllm"}


KERNELS_ARE_SOUGHT_IN_VLLM_ALONE = patch.Patch(
    "vllm.triton_utils.dispatcher",
    "sys",
    _VllmsOwnModules(),
    "on a CPU it searches every imported module for its kernels, and raises if numba is among them",
)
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
EXPERTS_IGNORE_OTHER_REPLICAS = patch.Patch(
    "vllm.model_executor.models.gpt_oss",
    "dist",
    SimpleNamespace(is_initialized=lambda: False),
    "it asserts that the job's number of ranks divides the experts' width, though only a replica's ranks cut them",
)
