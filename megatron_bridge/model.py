"""The one builder: an architecture and a layout -> this rank's part of a megatron-core model."""

import copy
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.activations import squared_relu
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec_for_backend
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.optimizer.layer_wise_optimizer import configure_ddp_for_layer_wise_optimizer
from megatron.core.ssm.gated_delta_net import GatedDeltaNet, GatedDeltaNetSubmodules
from megatron.core.ssm.mamba_layer import MambaLayer, MambaLayerSubmodules
from megatron.core.ssm.mamba_mixer import MambaMixer, MambaMixerSubmodules
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnBackend, AttnMaskType
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules
from torch import Tensor

from megatron_bridge.architecture import Architecture
from megatron_bridge.blocks import Attention, DeltaNet, Experts, Mamba, Mlp
from megatron_bridge.dispatch import recomputes_only_expert_activation
from megatron_bridge.errors import UserError
from megatron_bridge.kernels import Kernels
from megatron_bridge.layers.libraries import modules_of
from megatron_bridge.layers.recurrent import MambaScan
from megatron_bridge.layers.router import Router
from megatron_bridge.layout import Layout, Place, Shard
from megatron_bridge.options import Options


def _selectively_recomputed(model: Architecture, layout: Layout, options: Options, kernels: Kernels) -> list[str]:
    modules = ["core_attn"]
    if model.sizes(Experts):
        only_activation = recomputes_only_expert_activation(kernels, layout.ep * layout.etp)
        modules.append("moe_act" if only_activation else "moe")
    if model.sizes(DeltaNet):
        modules.append("gdn")
    if not (options.fp8 and model.sizes(DeltaNet)):  # in FP8, recomputing a norm needs a hook that delta nets lack
        modules.append("layernorm")
    return modules


def transformer_config(
    model: Architecture, layout: Layout, options: Options, kernels: Kernels, deep_ep: bool = False
) -> TransformerConfig:
    dtype = getattr(torch, options.dtype)
    mlp, experts = model.sizes(Mlp), model.sizes(Experts)
    gated = mlp is None or mlp.gated
    fields: dict[str, Any] = dict(
        num_layers=len(model.layers),
        is_hybrid_model=True,
        hidden_size=model.hidden,
        ffn_hidden_size=mlp.width if mlp else experts.width if experts else None,
        gated_linear_unit=gated,
        activation_func=torch.nn.functional.silu if gated else squared_relu,
        bias_activation_fusion=gated and kernels.cuda,  # SwiGLU as one Triton kernel
        normalization="RMSNorm",
        layernorm_epsilon=model.norm_eps,
        layernorm_zero_centered_gamma=model.zero_centered_norms,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        perform_initialization=False,
        tensor_model_parallel_size=layout.tp,
        sequence_parallel=layout.tp > 1,
        pipeline_model_parallel_size=layout.pp,
        context_parallel_size=layout.cp,
        expert_model_parallel_size=layout.ep,
        expert_tensor_parallel_size=layout.etp if experts else None,
        variable_seq_lengths=True,
        moe_token_dispatcher_type="flex" if deep_ep else "alltoall",
        calculate_per_token_loss=True,  # gradients are summed, never averaged: the loss brings its own denominator
        transformer_impl="transformer_engine" if kernels.transformer_engine else "local",
        gradient_accumulation_fusion=kernels.transformer_engine,
        num_attention_heads=layout.tp,  # required even of a model without attention
    )
    if kernels.transformer_engine:
        # Where cuDNN has no kernel it then raises. Left to choose, it would silently pad every span to the longest.
        fields.update(attention_backend=AttnBackend.fused)
    if attention := model.sizes(Attention):
        fields.update(
            num_attention_heads=attention.heads,
            num_query_groups=attention.kv_heads,
            kv_channels=attention.head_size,
            add_qkv_bias=attention.qkv_bias,
            qk_layernorm=attention.qk_norm,
            attention_output_gate=attention.gated,
            softmax_scale=attention.scale,
        )
    if experts:
        fields.update(
            num_moe_experts=experts.count,
            moe_ffn_hidden_size=experts.width,
            moe_router_topk=experts.top_k,
            moe_router_pre_softmax=not experts.renormalize,
            moe_router_dtype="fp32",
            moe_router_load_balancing_type="none",
            moe_shared_expert_intermediate_size=experts.shared_width or None,
            moe_shared_expert_gate=bool(experts.shared_width),
            moe_grouped_gemm=kernels.transformer_engine,
            moe_permute_fusion=kernels.transformer_engine,
        )
    if delta_net := model.sizes(DeltaNet):
        fields.update(
            linear_num_key_heads=delta_net.key_heads,
            linear_key_head_dim=delta_net.key_size,
            linear_num_value_heads=delta_net.value_heads,
            linear_value_head_dim=delta_net.value_size,
            linear_conv_kernel_dim=delta_net.kernel,
        )
    if mamba := model.sizes(Mamba):
        fields.update(
            mamba_num_heads=mamba.heads,
            mamba_head_dim=mamba.head_size,
            mamba_num_groups=mamba.groups,
            mamba_state_dim=mamba.state_size,
        )
    if options.recompute == "full":
        fields.update(recompute_granularity="full", recompute_method="uniform", recompute_num_layers=1)
    elif options.recompute == "selective":
        modules = _selectively_recomputed(model, layout, options, kernels)
        fields.update(recompute_granularity="selective", recompute_modules=modules)
    if options.fp8:
        # Cached FP8 copies of the weights would stay on the device through the engine's turn.
        fields.update(fp8="e4m3", fp8_recipe="blockwise", disable_parameter_transpose_cache=True)
    try:
        return TransformerConfig(**{**fields, **options.megatron})
    except (AssertionError, TypeError, ValueError) as error:
        if not options.megatron:
            raise
        raise UserError(f"megatron-core refuses --megatron-args {dict(options.megatron)}: {error}") from error


def _residual_sum(scale: float) -> Callable[[bool, bool], Any]:
    def add(output_and_bias: tuple[Tensor, None], residual: Tensor, dropout: float) -> Tensor:
        return torch.add(residual, output_and_bias[0], alpha=scale)

    return lambda training, fused: add


class _MambaLayer(MambaLayer):
    """Adds selective recomputation, which megatron-core has for every other kind of layer."""

    def forward(self, hidden: Tensor, /, **kwargs: Any) -> Any:
        run = partial(super().forward, **kwargs)
        if self.config.recompute_granularity == "selective" and self.training:
            if self.config.fp8:  # only Transformer Engine's checkpoint recomputes in FP8
                from megatron.core.extensions.transformer_engine import te_checkpoint

                return te_checkpoint(run, False, tensor_parallel.get_cuda_rng_tracker, self.tp_group, hidden)
            return tensor_parallel.checkpoint(run, False, hidden)
        return run(hidden)


def _stack_spec(model: Architecture, kernels: Kernels) -> ModuleSpec:
    """Norms stay modules of their own under Transformer Engine too, so one weight table serves both."""
    backend, norm, core_attention = modules_of(kernels)
    column, row = backend.column_parallel_linear(), backend.row_parallel_linear()
    residual_sum = _residual_sum(model.residual_scale)
    attention, mamba = model.sizes(Attention), model.sizes(Mamba)

    class PlainNorm:
        """A delta net's inner norm is not zero-centered, even where the model's others are."""

        def __new__(cls, config: TransformerConfig, **kwargs: Any) -> Any:
            config = copy.copy(config)
            config.layernorm_zero_centered_gamma = False
            return norm(config=config, **kwargs)

    def mixer_layer(mixer: ModuleSpec) -> ModuleSpec:
        parts = TransformerLayerSubmodules(input_layernorm=norm, self_attention=mixer, self_attn_bda=residual_sum)
        return ModuleSpec(TransformerLayer, submodules=parts)

    def mlp_layer(mlp: Any) -> ModuleSpec:
        parts = TransformerLayerSubmodules(pre_mlp_layernorm=norm, mlp=mlp, mlp_bda=residual_sum)
        return ModuleSpec(TransformerLayer, submodules=parts)

    qk_norm = norm if attention and attention.qk_norm else None
    self_attention = SelfAttentionSubmodules(column, core_attention, row, qk_norm, qk_norm)
    delta_net = GatedDeltaNetSubmodules(column, PlainNorm, row)
    moe = get_moe_module_spec_for_backend(backend, num_experts=1)
    moe.keywords["submodules"].router = Router
    mamba_mixer = ModuleSpec(
        MambaMixer,
        params={"d_conv": mamba.kernel} if mamba else {},
        submodules=MambaMixerSubmodules(column, row, None if kernels.mamba_ssm else MambaScan),
    )
    layers = HybridStackSubmodules(
        attention_layer=mixer_layer(ModuleSpec(SelfAttention, {"attn_mask_type": AttnMaskType.causal}, self_attention)),
        gdn_layer=mixer_layer(ModuleSpec(GatedDeltaNet, submodules=delta_net)),
        mamba_layer=ModuleSpec(_MambaLayer, submodules=MambaLayerSubmodules(norm, mamba_mixer, residual_sum)),
        mlp_layer=mlp_layer(partial(MLP.as_mlp_submodule, submodules=MLPSubmodules(linear_fc1=column, linear_fc2=row))),
        moe_layer=mlp_layer(moe),
        final_norm=norm,
    )
    return ModuleSpec(HybridStack, submodules=layers)


def build_model(
    model: Architecture, layout: Layout, place: Place, config: TransformerConfig, kernels: Kernels
) -> HybridModel:
    """Parameters are left unfilled. megatron-core's process groups must exist."""
    stages = layout.stages(model)
    built = HybridModel(
        config,
        _stack_spec(model, kernels),
        vocab_size=model.embedding_weight.shard_shape(layout.tp)[0] * layout.tp,
        max_sequence_length=model.context,
        hybrid_layer_pattern="|".join("".join(layer.kind.symbol for layer in stage) for stage in stages),
        pre_process=place.pp == 0,
        post_process=place.pp == layout.pp - 1,
        share_embeddings_and_output_weights=model.tied,
        position_embedding_type="none",  # PackedAttention rotates, by each row's own position
    )
    if place.pp == 0 and model.embedding_scale != 1:
        built.embedding.register_forward_hook(lambda _module, _inputs, output: output * model.embedding_scale)
    earlier = sum(isinstance(layer.kind, Experts) for stage in stages[: place.pp] for layer in stage)
    for index, router in enumerate((m for m in built.modules() if isinstance(m, Router)), earlier):
        router.index = index
    for mixer in (m for m in built.modules() if isinstance(m, MambaMixer)):
        mixer.norm.eps = model.norm_eps  # megatron-core fixes it at 1e-5
    return built


def wrap_in_ddp(built: HybridModel, config: TransformerConfig, muon: bool, overlap: bool) -> DistributedDataParallel:
    """Moves the trained parameters into flat buffers, which the optimizer divides among the data-parallel ranks."""
    ddp = DistributedDataParallelConfig(
        use_distributed_optimizer=True, grad_reduce_in_fp32=True, overlap_grad_reduce=overlap
    )
    buffers = None
    if muon:  # it needs whole matrices, so the buffers are laid out to be divided between them
        lay_out = configure_ddp_for_layer_wise_optimizer([built], ddp, use_layer_wise_distributed_optimizer=True)
        buffers = lay_out(
            [parameter for parameter in built.parameters() if parameter.requires_grad],
            None,
            parallel_state.get_data_parallel_world_size(with_context_parallel=True),
            ddp,
            parallel_state.get_expert_data_parallel_world_size(),
        )
    model = DistributedDataParallel(config, ddp, built, full_param_layout=buffers)
    config.finalize_model_grads_func = lambda chunks, _tokens, **kwargs: finalize_model_grads(chunks, None, **kwargs)
    config.no_sync_func = model.no_sync
    return model


def match_parameters(built: HybridModel, shards: list[Shard]) -> list[tuple[Shard, torch.nn.Parameter]]:
    """Pair each row of the weight table with its parameter, and hold the two against each other."""
    # Transformer Engine keeps a rank's experts in one module, as weight0, weight1 and so on.
    grouped = re.compile(r"experts\.(linear_fc\d)\.weight(\d+)$")
    found = {grouped.sub(r"experts.local_experts.\2.\1.weight", name): p for name, p in built.named_parameters()}
    expected = {(shard.name, shard.shape) for shard in shards}
    if differ := expected ^ {(name, tuple(parameter.shape)) for name, parameter in found.items()}:
        raise RuntimeError(f"The weight table and megatron-core's model differ in: {sorted(differ)}")
    return [(shard, found[shard.name]) for shard in shards]
