"""The trainers that bench_trl.py starts. Each stops its own process before every step, and writes metrics.jsonl."""

import functools
import json
import os
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import bench_tools

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = 4
GROUP = 8
LR = 1e-5
EVAL_ROWS = 64
EVAL_EVERY = 5
PROMPT_TOKENS = {"demo": 64, "gsm8k": 320, "long": 512, "tools": 256, "slow-tools": 256}
NEW_TOKENS = {"demo": 16, "gsm8k": 128, "long": 16, "tools": 48, "slow-tools": 48}  # of a turn
WITH_TOOLS = ("tools", "slow-tools")
TURNS = 4
EPISODE_TOKENS = 256  # after the prompt
OURS = ("ours", "ours-no-skip", "ours-instant")  # the last skips nothing either, and its tools are never slow
TRAINERS = (*OURS, *(f"{mode}-{n}" for mode in ("trl", "trl-vllm") for n in (1, 2, 4, 8, 16, 32)))


def model_for(workload: str) -> str:
    return str(bench_tools.TAUGHT / "hf") if workload in WITH_TOOLS else MODEL


def wait_for_turn() -> None:
    signal.raise_signal(signal.SIGSTOP)


def ours(name: str, folder: Path, workload: str, steps: int, evaluates: bool) -> None:
    from grpo.cli.train import main
    from grpo.run.progress import RunProgress

    numbers = RunProgress.remaining_steps

    def in_turns(run: RunProgress) -> Iterator[int]:
        wait_for_turn()
        for step in numbers(run):
            yield step
            wait_for_turn()

    RunProgress.remaining_steps = in_turns  # type: ignore[method-assign, assignment]
    flags = f"--steps {steps} --lr {LR} --prompts-per-step {PROMPTS} --group-size {GROUP} --save-every 0"
    flags += f" --max-prompt-tokens {PROMPT_TOKENS[workload]} --max-new-tokens {NEW_TOKENS[workload]} --seed 0"
    flags += f" --eval-every {EVAL_EVERY * evaluates}" + " --no-skip-zero-advantages" * (name != "ours")
    paths = {"--data": "train.jsonl", "--eval-data": "eval.jsonl", "--output": name}
    arguments = [f"--model={model_for(workload)}", *(f"{flag}={folder / path}" for flag, path in paths.items())]
    if workload in WITH_TOOLS:
        flags += f" --max-turns {TURNS} --max-total-tokens {PROMPT_TOKENS[workload] + EPISODE_TOKENS}"
        arguments.append(f"--tools={bench_tools.__file__}:multiply")
    main([*flags.split(), *arguments])


def trl(name: str, folder: Path, workload: str, steps: int, evaluates: bool) -> None:
    """`name` ends in the samples of a micro-batch. Rewards count as generation. With vLLM, so does its weight sync."""
    import datasets
    import numpy as np
    import transformers
    from trl import GRPOConfig, GRPOTrainer
    from trl.chat_template_utils import qwen3_template

    from grpo.rewards import math_reward

    uses_vllm = "vllm" in name
    at_once = int(name.rpartition("-")[2])
    if uses_vllm:
        _make_vllm_work_for_trl()
    lines: list[dict[str, float]] = []
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_for(workload), padding_side="left")
    completion_tokens = NEW_TOKENS[workload]
    tools = None
    if workload in WITH_TOOLS:
        tokenizer.response_template = qwen3_template  # our template writes calls as Qwen3's does
        completion_tokens = EPISODE_TOKENS
        tools = [bench_tools.multiply]

    class Timed(GRPOTrainer):
        def _generate_and_score_completions(self, inputs: Any) -> Any:
            started = time.perf_counter()
            result = super()._generate_and_score_completions(inputs)
            if self.model.training:
                length = (result["completion_mask"] * result.get("tool_mask", 1)).sum(1).float().mean().item()
                calls = self._metrics["train"].get("tools/call_frequency", [0])[-1]
                lines[-1]["train/tool_calls"] = calls
                lines[-1].update({"time/generate": time.perf_counter() - started, "train/completion_length": length})
            return result

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            (folder / name / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
            wait_for_turn()
            lines.append({})
            self.started = time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            step = time.perf_counter() - self.started
            lines[-1].update({"time/step": step, "time/train": step - lines[-1]["time/generate"]})

        def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
            if "eval_reward" in logs:
                lines[-1]["eval/reward"] = logs["eval_reward"]

    config = GRPOConfig(
        output_dir=str(folder / name),
        max_steps=steps,
        per_device_train_batch_size=at_once,
        gradient_accumulation_steps=PROMPTS * GROUP // at_once,
        num_generations=GROUP,
        max_completion_length=completion_tokens,
        max_tool_calling_iterations=TURNS - 1,
        learning_rate=LR,
        lr_scheduler_type="constant",
        epsilon_high=0.28,
        shuffle_dataset=False,
        gradient_checkpointing=False,  # on by default, and slower
        use_vllm=uses_vllm,
        vllm_max_model_length=PROMPT_TOKENS[workload] + completion_tokens,
        vllm_importance_sampling_correction=False,  # on by default, and a second forward pass
        bf16=False,
        use_cpu=True,
        model_init_kwargs={"dtype": "float32"},
        eval_strategy="steps" if evaluates else "no",
        eval_steps=EVAL_EVERY,
        per_device_eval_batch_size=max(at_once, GROUP),
        num_generations_eval=1,
        save_strategy="no",
        report_to="none",
    )
    train, held_out = (datasets.Dataset.from_json(str(folder / f"{part}.jsonl")) for part in ("train", "eval"))
    train = train.select(np.random.default_rng([0, 0]).permutation(len(train)))  # the order of our first epoch
    model = model_for(workload)
    Timed(model, math_reward, config, train, held_out, tokenizer, callbacks=[Clock()], tools=tools).train()


def _make_vllm_work_for_trl() -> None:
    """The engine settings that a CPU needs, for which TRL has no options."""
    os.environ.update(GLOO_SOCKET_IFNAME="lo", VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1")
    import torch
    import vllm._custom_ops
    from trl.generation import vllm_generation

    vllm._custom_ops._supports_onednn = False  # TRL's weight sync crashes on packed weights
    torch.compiler.set_stance("force_eager")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    settings = dict(dtype="float32", enforce_eager=True, kv_cache_memory_bytes=1 << 30, block_size=32)
    vllm_generation.LLM = functools.partial(vllm_generation.LLM, **settings)


if __name__ == "__main__":
    name, folder, workload, steps, evaluates = sys.argv[1:]
    (ours if name.startswith("ours") else trl)(name, Path(folder), workload, int(steps), evaluates == "1")
