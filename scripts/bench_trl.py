"""Us and TRL's GRPOTrainer in turn, with the same model, prompts, reward, precision and cores.

python scripts/bench_trl.py demo|gsm8k|long [--steps 10] [--target 0.5] [--gsm8k FILE]
"""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import psutil

from grpo.config import Data
from grpo.data.sources import Arithmetic, open_rows

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, GROUP, LR, EVAL_ROWS, EVAL_EVERY = 4, 8, 1e-5, 64, 5
NEW_TOKENS = {"demo": 16, "gsm8k": 128, "long": 16}
FILLER = "The weather was mild, and the market by the river was busy all day. " * 32  # brings a prompt to 512 tokens
PHASES = ("generate", "train", "swap")


def write_data(args: argparse.Namespace) -> None:
    rows = open_rows(args.gsm8k if args.workload == "gsm8k" else Arithmetic.name, Data())
    system = [] if args.workload == "gsm8k" else [{"role": "system", "content": "Answer briefly."}]
    chosen = [rows[i * 389 % len(rows)] for i in range(PROMPTS * args.steps + EVAL_ROWS)]
    chats = [[*system, {"role": "user", "content": FILLER * (args.workload == "long") + str(r.prompt)}] for r in chosen]
    lines = [
        json.dumps({"prompt": c, "answer": r.columns["answer"]}) + "\n" for c, r in zip(chats, chosen, strict=True)
    ]
    (args.folder / "eval.jsonl").write_text("".join(lines[:EVAL_ROWS]))
    (args.folder / "train.jsonl").write_text("".join(lines[EVAL_ROWS:]))


def train_with_trl(args: argparse.Namespace) -> None:
    """Writes metrics.jsonl under our names."""
    import datasets
    import torch
    import transformers
    from trl import GRPOConfig, GRPOTrainer

    from grpo.rewards import math_reward

    cuda, lines, seconds = torch.cuda.is_available(), list[dict[str, float]](), {"start": 0.0, "generate": 0.0}
    if args.trl_vllm and not cuda:
        import vllm._custom_ops

        vllm._custom_ops._supports_onednn = False  # TRL's weight sync crashes on oneDNN's packed weights

    class Timed(GRPOTrainer):
        def _generate_and_score_completions(self, inputs: Any) -> Any:
            started = time.perf_counter()
            result = super()._generate_and_score_completions(inputs)
            seconds["generate"] += time.perf_counter() - started
            return result

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            seconds.update(start=time.perf_counter(), generate=0.0)

        def on_step_end(self, *_: Any, **__: Any) -> None:
            step = time.perf_counter() - seconds["start"]
            lines.append(
                {"time/step": step, "time/generate": seconds["generate"], "time/train": step - seconds["generate"]}
            )

        def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
            if "eval_reward" in logs:
                lines[-1]["eval/reward"] = logs["eval_reward"]

    at_once = PROMPTS * GROUP if args.workload == "demo" or cuda else GROUP  # more would not fit in 24 GiB
    config = GRPOConfig(
        output_dir=str(args.folder / "trl"),
        max_steps=args.steps,
        per_device_train_batch_size=at_once,
        gradient_accumulation_steps=PROMPTS * GROUP // at_once,
        num_generations=GROUP,
        max_completion_length=NEW_TOKENS[args.workload],
        learning_rate=LR,
        lr_scheduler_type="constant",
        epsilon_high=0.28,
        gradient_checkpointing=False,  # on by default, and slower
        use_vllm=args.trl_vllm,
        vllm_max_model_length=1024,
        bf16=cuda,
        use_cpu=not cuda,
        model_init_kwargs={"dtype": "float32"},
        eval_strategy="steps" if args.target else "no",
        eval_steps=EVAL_EVERY,
        per_device_eval_batch_size=32,
        num_generations_eval=1,
        save_strategy="no",
        report_to="none",
    )
    train, held_out = (datasets.Dataset.from_json(str(args.folder / f"{name}.jsonl")) for name in ("train", "eval"))
    Timed(MODEL, math_reward, config, train, held_out, callbacks=[Clock()]).train()
    (args.folder / "trl" / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def measure(name: str, command: list[Any], folder: Path, target: float | None, against: float | None) -> float:
    """Prints one row, and returns the mean seconds of a step."""
    with (folder.parent / "log").open("w+") as log:
        process, peak = psutil.Popen([sys.executable, *map(str, command)], stdout=log, stderr=subprocess.STDOUT), 0
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):  # reward workers count too
                peak = max(peak, sum(p.memory_info().rss for p in [process, *process.children(recursive=True)]))
            time.sleep(0.1)
        if process.returncode:
            sys.exit(f"{name} failed:\n{Path(log.name).read_text()[-3000:]}")
    steps = [s for s in map(json.loads, (folder / "metrics.jsonl").read_text().splitlines()) if "time/step" in s]
    mean = {phase: fmean(step.get(f"time/{phase}", 0) for step in steps) for phase in ("step", *PHASES)}
    row = f"{name:18}{mean['step']:7.2f} s a step ({(against or mean['step']) / mean['step']:.2f}x)"
    row += "".join(f"  {phase} {mean[phase]:.2f}" for phase in PHASES)
    row += f"  other {mean['step'] - sum(mean[phase] for phase in PHASES):.2f}  peak {peak / 2**30:.2f} GiB"
    if target:
        reached = next((i + 1 for i, step in enumerate(steps) if step.get("eval/reward", 0) >= target), 0)
        took = (
            f"step {reached}, {sum(step['time/step'] for step in steps[:reached]):.0f} s" if reached else "not reached"
        )
        row += f"  reward {target}: {took} {[round(s['eval/reward'], 2) for s in steps if 'eval/reward' in s]}"
    print(row, flush=True)
    return mean["step"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", choices=list(NEW_TOKENS))
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--target", type=float, help="Also report the training time until this held-out reward.")
    parser.add_argument("--gsm8k", default="openai/gsm8k:main", help="Where GSM8K is, as for --data.")
    parser.add_argument("--trl-vllm", action="store_true", help="TRL generates with vLLM, not transformers.")
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)  # given to the process that runs TRL
    args = parser.parse_args()
    if args.folder:
        return train_with_trl(args)
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.folder = Path(scratch)
        write_data(args)
        trl = measure("TRL", [*sys.argv, "--folder", folder], folder / "trl", args.target, None)
        ours = [
            Path(__file__).parent.parent / "train.py",
            "--model",
            MODEL,
            "--data",
            folder / "train.jsonl",
            "--lr",
            LR,
        ]
        ours += ["--steps", args.steps, "--prompts-per-step", PROMPTS, "--group-size", GROUP, "--save-every", 0]
        ours += [
            "--max-new-tokens",
            NEW_TOKENS[args.workload],
            "--max-prompt-tokens",
            64 if args.workload == "demo" else 576,
        ]
        evaluation = ["--eval-data", folder / "eval.jsonl", "--eval-every", EVAL_EVERY] if args.target else []
        if args.workload == "demo":
            measure("ours", [*ours, *evaluation, "--output", folder / "a"], folder / "a", args.target, trl)
        measure(
            "ours, no skipping", [*ours, "--no-skip-zero-advantages", "--output", folder / "b"], folder / "b", None, trl
        )


if __name__ == "__main__":
    main()
