"""Settings -> a policy and its optimizer."""

import logging

from grpo.config import Settings
from megatron_bridge.layout import Layout
from megatron_bridge.optimizer import Optimizer
from megatron_bridge.options import Adam, Options
from megatron_bridge.policy import Policy
from megatron_bridge.source import Source
from megatron_bridge.world import World

log = logging.getLogger(__name__)


def build_trainer(settings: Settings, source: Source, world: World, layout: Layout) -> Optimizer:
    model, o, cuda = settings.model, settings.optimization, world.device.type == "cuda"
    options = Options(
        dtype="bfloat16" if model.dtype == "bfloat16" else "float32",
        recompute=settings.layout.recompute,
        micro_batch_tokens=settings.layout.micro_batch_tokens or (8192 if cuda else 1024),
        share_prompts=settings.libraries.share_prompts,
        freeze_router=model.freeze_router,
        fp8=model.fp8,
        megatron=settings.libraries.megatron_args,
    )
    policy = Policy(source, world, layout, options)
    if cuda and (missing := policy.kernels.missing_for(source.architecture)):
        log.warning("Not installed: %s. Training uses torch's kernels instead, which are slower.", ", ".join(missing))
    if options.share_prompts and not policy.shares_prompts:
        why = "recurrent layers" if source.architecture.recurrent else "context parallelism"
        log.info("With %s, a prompt goes through the trainer once a sample, not once a group.", why)
    return Optimizer(policy, Adam((o.adam_beta1, o.adam_beta2), o.adam_eps, o.weight_decay, o.max_grad_norm))
