"""Settings -> a policy and its optimizer."""

import logging

from grpo.config import Settings
from grpo.options import adam_options, policy_options
from megatron_bridge.layout import Layout
from megatron_bridge.optimizer import Optimizer
from megatron_bridge.policy import Policy
from megatron_bridge.source import Source
from megatron_bridge.world import World

log = logging.getLogger(__name__)


def build_trainer(settings: Settings, source: Source, world: World, layout: Layout) -> Optimizer:
    cuda = world.device.type == "cuda"
    options = policy_options(settings, cuda)
    policy = Policy(source, world, layout, options)
    if cuda and (missing := policy.kernels.missing_for(source.architecture)):
        log.warning("Not installed: %s. Training uses torch's kernels instead, which are slower.", ", ".join(missing))
    if cuda and layout.ep * layout.etp > len(world.nodes[0]) and "moe_token_dispatcher_type" not in options.megatron:
        if policy.deep_ep:
            log.info("Tokens reach other nodes' experts through DeepEP.")
        else:
            log.info("Tokens reach other nodes' experts through NCCL. docs/cluster.md#deepep says what DeepEP needs.")
    if options.share_prompts and not policy.shares_prompts:
        why = "recurrent layers" if source.architecture.recurrent else "context parallelism"
        log.info("With %s, a prompt goes through the trainer once a sample, not once a group.", why)
    return Optimizer(policy, adam_options(settings))
