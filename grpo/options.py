"""Settings -> the options of a policy. Needs no torch."""

from grpo.config import Settings
from megatron_bridge.lora import Lora
from megatron_bridge.options import Adam, Options


def policy_options(settings: Settings, cuda: bool) -> Options:
    """The settings' dtype must be resolved."""
    model = settings.model
    alpha = model.lora_alpha or 2 * model.lora_rank
    return Options(
        dtype="bfloat16" if model.dtype == "bfloat16" else "float32",
        recompute=settings.layout.recompute,
        micro_batch_tokens=settings.layout.micro_batch_tokens or (8192 if cuda else 768),
        share_prompts=settings.libraries.share_prompts,
        freeze_router=model.freeze_router,
        fp8=model.fp8,
        lora=Lora(model.lora_rank, alpha, settings.sampling.seed) if model.lora_rank else None,
        quantize=model.quantize,
        muon=settings.optimization.optimizer == "muon",
        entropy_gradient=settings.objective.entropy_coef > 0,
        keep_reference=settings.objective.kl_coef > 0,
        megatron=settings.libraries.megatron_args,
    )


def adam_options(settings: Settings) -> Adam:
    o = settings.optimization
    return Adam((o.adam_beta1, o.adam_beta2), o.adam_eps, o.weight_decay, o.max_grad_norm)
