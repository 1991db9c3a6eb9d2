"""Settings that are each valid, but not together, or not for this model or machine."""

import importlib.util
from pathlib import Path

from grpo.config import Settings
from grpo.flags import flag
from grpo.machine import Machine, rollout_tp
from grpo.rollout.options import broken_engine_rules, check_engine_arguments, engine_dtype
from grpo.run.folder import Folder
from grpo.run.stop import seconds_of
from megatron_bridge.architecture import Architecture
from megatron_bridge.blocks import Experts
from megatron_bridge.checkpoint.format import MANIFEST
from megatron_bridge.errors import UserError
from megatron_bridge.formats import check_fp8
from megatron_bridge.layout import Layout
from megatron_bridge.lora import factors_of
from megatron_bridge.options import check_dispatcher, check_megatron_fields


def check_training(settings: Settings, model: Architecture, layout: Layout, machine: Machine) -> None:
    run = settings.run
    if not run.rollouts and settings.sampling.group_size < 2:
        raise UserError(
            "--group-size must be 2 or more: an advantage compares a completion with the others of its prompt."
        )
    if not settings.sampling.temperature:
        raise UserError("--temperature must be above 0 to train. --eval-temperature 0 evaluates greedily.")
    for key in ("freeze_router", "router_replay"):
        if getattr(settings.model, key) and not model.sizes(Experts):
            raise UserError(f"{flag(key)} is for models with experts, and this one has none. Leave it out.")
    if settings.model.fp8 and not (machine.cuda and importlib.util.find_spec("transformer_engine")):
        raise UserError("--fp8 needs a GPU and Transformer Engine. Use the Docker image, or leave it out.")
    if (
        run.resume_from
        and not Path(run.resume_from, MANIFEST).exists()
        and not (run.output and Folder(Path(run.output)).saved())
    ):
        raise UserError(
            f"--resume-from {run.resume_from} is not a checkpoint. Give a folder such as RUN/checkpoints/step_000010."
        )
    if settings.model.quantize and (settings.model.lora_rank or settings.optimization.optimizer != "adam"):
        raise UserError("--quantize trains the whole model with Adam. Leave out --lora-rank and --optimizer muon.")
    if settings.model.lora_rank and not factors_of(model):
        raise UserError("This model has no attention or MLP for --lora-rank to adapt. Leave it out.")
    for key, library in (("quantize", "modelopt"), ("wandb_project", "wandb")):
        if settings.flat()[key] and not importlib.util.find_spec(library):
            raise UserError(f"{flag(key)} needs the library {library}. Install it, or run make setup.")
    if run.steps is not None and run.epochs is not None:
        raise UserError("Both --steps and --epochs are given. Keep one.")
    objective = settings.objective
    if not run.rollouts and objective.updates_per_step > settings.sampling.prompts_per_step:
        raise UserError(
            "An update takes whole groups, so --updates-per-step can't exceed --prompts-per-step. Lower it."
        )
    if objective.correction_min > objective.correction_max:
        raise UserError("--correction-min is above --correction-max. Swap them.")
    if objective.overlong_tokens > (settings.sampling.max_new_tokens or 0):
        raise UserError("--overlong-tokens is more than --max-new-tokens. Lower it.")
    if objective.dual_clip and objective.loss in ("cispo", "sapo"):
        raise UserError(f"--loss {objective.loss} has no clipped surrogate for --dual-clip to change. Leave it out.")
    if run.time_limit:
        seconds_of(run.time_limit)
    if settings.model.fp8:
        check_fp8(model, layout)
    check_megatron_fields(settings.libraries.megatron_args)
    check_dispatcher(settings.libraries.megatron_args)


def check_engine(settings: Settings, model: Architecture, machine: Machine) -> None:
    def broken(tp: int) -> str | None:
        rules = broken_engine_rules(
            model, tp, machine.ranks_per_node, machine.ranks, machine.cuda, fp8=settings.libraries.rollout_fp8
        )
        return next(rules, None)

    tp, libraries = rollout_tp(settings, machine), settings.libraries
    if libraries.rollout_fp8 and not machine.cuda:
        raise UserError("--rollout-fp8 needs a GPU. Leave it out.")
    if libraries.rollout_fp8 and engine_dtype(model, settings.model.dtype) != "bfloat16":
        raise UserError("--rollout-fp8 quantizes bfloat16 weights. Use --dtype bfloat16, or leave it out.")
    if rule := broken(tp):
        working = ", ".join(str(n) for n in range(1, machine.ranks + 1) if not broken(n))
        raise UserError(
            f"The engine's layout can't work: {rule}. Values of --rollout-tp that work: {working or 'none'}."
        )
    check_engine_arguments(libraries.vllm_args)
    if settings.model.router_replay and machine.cuda and libraries.vllm_args.get("enable_prefix_caching") is False:
        raise UserError("vLLM reports its routes only with prefix caching. Turn it on, or leave out --router-replay.")
