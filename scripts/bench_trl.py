"""Us and TRL's GRPOTrainer, with the same model, prompts, reward, precision and CPU cores.

make bench ARGS="demo|gsm8k|long|tools|slow-tools [--steps 10] [--target 0.5] [--who trl-8 trl-vllm-8 ours]"

Each trainer is a process of its own. They take one step each in turn while the others are stopped, so that a machine
whose speed drifts is the same machine for all. The ratios are to the first one. TRL generates with
transformers or with vLLM, and the number in its name is the samples of a micro-batch.
"""

import argparse
import json
import os
import signal
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import bench_tools
import psutil
from bench_trainers import EVAL_ROWS, MODEL, NEW_TOKENS, PROMPTS, TRAINERS, WITH_TOOLS

from grpo.config.schema import DataSettings
from grpo.data.row_store import ARITHMETIC, open_rows

FILLER = "The weather was mild, and the market by the river was busy all day. " * 30  # brings a prompt to 512 tokens
FASTEST_TRL = {
    "demo": "trl-8",
    "gsm8k": "trl-4",
    "long": "trl-vllm-2",
    "tools": "trl-vllm-4",
    "slow-tools": "trl-vllm-4",
}
PHASES = ("generate", "reward", "train", "swap")


def write_data(folder: Path, workload: str, gsm8k: str, steps: int) -> None:
    rows = open_rows(gsm8k if workload == "gsm8k" else ARITHMETIC, DataSettings())
    system = [] if workload == "gsm8k" else [{"role": "system", "content": "Answer briefly."}]
    lines = []
    for i in range(EVAL_ROWS + PROMPTS * steps):
        row = rows[i * 389 % len(rows)]
        # Long prompts differ from their first words on, so that only a group's samples have anything to share.
        text = f"{i:04}. {FILLER}{row.prompt}" if workload == "long" else row.prompt
        chat = [*system, {"role": "user", "content": text}]
        record = {"prompt": chat, "answer": row.columns["answer"]}
        lines.append(json.dumps(bench_tools.question_row(i) if workload in WITH_TOOLS else record) + "\n")
    (folder / "eval.jsonl").write_text("".join(lines[:EVAL_ROWS]))
    (folder / "train.jsonl").write_text("".join(lines[EVAL_ROWS:]))


class Contender:
    """A trainer's process, which stops itself before each step."""

    def __init__(self, name: str, folder: Path, workload: str, steps: int, evaluates: bool) -> None:
        self.name = name
        self.metrics = folder / name / "metrics.jsonl"
        self.log = folder / f"{name}.log"
        script = Path(__file__).with_name("bench_trainers.py")
        command = [sys.executable, *map(str, (script, name, folder, workload, steps, int(evaluates)))]
        self.delays = folder / f"{name}.delays.jsonl"
        self.longest_waits: list[float] = []  # of any episode for its tools, in each step
        variables = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        if workload == "slow-tools" and name != "ours-instant":
            variables[bench_tools.DELAYS_FILE] = str(self.delays)
        with self.log.open("w") as log:
            self.process = psutil.Popen(command, stdout=log, stderr=log, env=variables)

    def wait(self) -> None:
        if not os.WIFSTOPPED(os.waitpid(self.process.pid, os.WUNTRACED)[1]):
            sys.exit(f"{self.name} ended early. Its last words:\n{self.log.read_text()[-3000:]}")

    def step(self) -> None:
        self.delays.write_text("")
        self.process.send_signal(signal.SIGCONT)
        self.wait()
        waits = defaultdict[int | None, float](float)
        for delay in map(json.loads, self.delays.read_text().splitlines()):
            waits[delay["episode"]] += delay["seconds"]
        self.longest_waits.append(max(waits.values(), default=0))

    def family(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)] if self.process.is_running() else []

    def peak_gib(self) -> float:
        """The reward workers count too."""
        statuses = (Path(f"/proc/{process.pid}/status").read_text() for process in self.family())
        return sum(int(status.split("VmHWM:")[1].split()[0]) for status in statuses) / 2**20

    def steps(self) -> list[dict[str, float]]:
        return [line for line in map(json.loads, self.metrics.read_text().splitlines()) if "time/step" in line]

    def mean(self, key: str) -> float:
        return fmean(step.get(key, 0) for step in self.steps())

    def reached(self, target: float) -> bool:
        return any(step.get("eval/reward", 0) >= target for step in self.steps())


def report_steps(contenders: list[Contender]) -> None:
    headings = (*PHASES, "other", "peak GiB", "length", "calls")
    print(f"{'':14}{'step, s':>9}{'ratio':>9}", *(f"{heading:>8}" for heading in headings))
    for contender in contenders:
        step = contender.mean("time/step")
        phases = [contender.mean(f"time/{phase}") for phase in PHASES]
        results = [step, contenders[0].mean("time/step") / step, *phases, step - sum(phases), contender.peak_gib()]
        results += [contender.mean("train/completion_length"), contender.mean("train/tool_calls")]
        print(f"{contender.name:14}", *(f"{x:8.2f}" for x in results), flush=True)


def report_waiting(slow: Contender, instant: Contender) -> None:
    """With no lockstep, slow tools add no more to generation than the slowest episode's own waiting."""
    steps = zip(slow.steps(), slow.longest_waits, instant.steps(), strict=True)
    for number, (step, waited, instant_step) in enumerate(steps, 1):
        print(
            f"step {number}: generation took {step['time/generate']:.1f} s. The slowest episode waited "
            f"{waited:.1f} s for its tools, and with instant tools it took {instant_step['time/generate']:.1f} s"
        )


def report_learning(contender: Contender, target: float) -> None:
    steps = contender.steps()
    seconds = 0.0
    for number, step in enumerate(steps, 1):
        seconds += step["time/step"]
        if "eval/reward" in step:
            print(f"{contender.name:14} step {number:3}, {seconds:5.0f} s: held-out reward {step['eval/reward']:.3f}")
        if step.get("eval/reward", 0) >= target:
            return
    print(f"{contender.name:14} did not reach {target} in {len(steps)} steps")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", choices=list(NEW_TOKENS))
    parser.add_argument("--steps", type=int, default=10, help="How many are timed. Default: 10.")
    parser.add_argument("--who", nargs="+", choices=TRAINERS, metavar="TRAINER", help=f"Of {TRAINERS}.")
    parser.add_argument("--target", type=float, help="Go on to this held-out reward, for at most 3 times the steps.")
    parser.add_argument("--gsm8k", default="openai/gsm8k:main", help="Where GSM8K is, as for --data.")
    args = parser.parse_args()
    third = "ours-instant" if args.workload == "slow-tools" else "ours"
    args.who = args.who or [FASTEST_TRL[args.workload], "ours-no-skip", third]
    if args.steps < 1 or len(set(args.who)) < len(args.who):
        parser.error("--steps must be 1 or more, and --who must name each trainer once")
    most = args.steps * (3 if args.target else 1)
    contenders = []
    with tempfile.TemporaryDirectory() as scratch:
        write_data(Path(scratch), args.workload, args.gsm8k, most + 1)
        if args.workload in WITH_TOOLS:
            bench_tools.teach(MODEL, Path(scratch))
        try:
            contenders += [
                Contender(name, Path(scratch), args.workload, most + 1, bool(args.target)) for name in args.who
            ]
            for contender in contenders:
                contender.wait()
            for step in range(1, most + 1):
                for contender in contenders:
                    if step <= args.steps or not contender.reached(args.target):
                        contender.step()
                if step == args.steps:
                    report_steps(contenders)
                    named = {contender.name: contender for contender in contenders}
                    if {"ours-no-skip", "ours-instant"} <= named.keys():
                        report_waiting(named["ours-no-skip"], named["ours-instant"])
            for contender in contenders if args.target else ():
                report_learning(contender, args.target)
        finally:
            for process in [process for contender in contenders for process in contender.family()]:
                process.kill()


if __name__ == "__main__":
    main()
