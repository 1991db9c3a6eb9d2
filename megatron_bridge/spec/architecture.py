"""A model as data: what a family makes of a config.json."""

import itertools
import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from megatron_bridge.spec.layers.base import LayerSpec
from megatron_bridge.spec.table import RowRange, Shape, Weight

HEAD = "lm_head.weight"


@dataclass(frozen=True, kw_only=True)
class Architecture:
    hidden: int
    vocab: int
    context: int  # the longest sequence, in tokens
    norm_eps: float
    tied: bool  # the head is the embedding
    blocks: tuple[tuple[LayerSpec, ...], ...]  # the checkpoint's layers; a pipeline stage takes whole ones
    embedding: str = "model.embed_tokens.weight"
    final_norm: str = "model.norm.weight"
    carried: tuple[str, ...] = ()  # prefixes of tensors that are not trained, and go to the export as they are
    rope: bool = True
    zero_centered_norms: bool = False  # a norm multiplies by 1 + weight
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_divisor: float = 1.0
    engine_error: str = ""  # why an engine would build another model from the same config, if it would

    @cached_property
    def layers(self) -> tuple[LayerSpec, ...]:
        return tuple(itertools.chain.from_iterable(self.blocks))

    @cached_property
    def distinct_layers(self) -> Counter[LayerSpec]:
        """The first layer of each kind and size, and how many there are like it."""
        return Counter(self.layers)

    def first[Kind: LayerSpec](self, kind: type[Kind]) -> Kind | None:
        """The first layer of this kind, if the model has one."""
        return next((layer for layer in self.distinct_layers if isinstance(layer, kind)), None)

    @property
    def recurrent(self) -> bool:
        return any(layer.is_recurrent for layer in self.distinct_layers)

    @cached_property
    def expert_layers(self) -> int:
        return sum(layer.expert_count > 0 for layer in self.layers)

    @property
    def layer_weights(self) -> list[Weight]:
        return list(itertools.chain.from_iterable(layer.weights for layer in self.layers))

    @property
    def embedding_weight(self) -> Weight:
        return Weight(
            "embedding.word_embeddings.weight", (RowRange.of(self.embedding, self.vocab, self.hidden),), "rows"
        )

    @property
    def final_norm_weight(self) -> Weight:
        return Weight("decoder.final_norm.weight", (RowRange.of(self.final_norm, self.hidden),))

    @property
    def head_weight(self) -> Weight:
        rows = RowRange.of(self.embedding if self.tied else HEAD, self.vocab, self.hidden)
        return Weight("output_layer.weight", (rows,), "rows")

    @cached_property
    def tensors(self) -> dict[str, Shape]:
        """Every tensor of the policy, by its name in the checkpoint, layer by layer."""
        shapes = {}
        for weight in (self.embedding_weight, *self.layer_weights, self.final_norm_weight, self.head_weight):
            shapes.update(weight.tensors)
        return shapes

    @cached_property
    def float32_tensors(self) -> set[str]:
        return set().union(*(weight.tensors for weight in self.layer_weights if weight.float32))

    @property
    def parameters(self) -> int:
        return sum(math.prod(shape) for shape in self.tensors.values())
