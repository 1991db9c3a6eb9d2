"""Imported once, by the process that ranks are forked from."""

import importlib
import importlib.util
import os

os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1")
modules = ["grpo.job", "grpo.commands.train", "transformers.models.auto.tokenization_auto", "torch.utils.tensorboard"]
if importlib.util.find_spec("vllm"):
    modules += ["vllm.entrypoints.llm", "vllm.v1.worker.cpu_worker", "vllm.model_executor.models.llama"]
for module in modules:
    importlib.import_module(module)
