"""A model as data: what a family makes of a config.json."""

import math
from dataclasses import dataclass
from functools import cached_property

from megatron_bridge.blocks import DeltaNet, Experts, Kind, Layer, Mamba
from megatron_bridge.table import Rows, Shape, Weight

HEAD = "lm_head.weight"


@dataclass(frozen=True)
class Architecture:
    hidden: int
    vocab: int
    context: int  # the longest sequence, in tokens
    norm_eps: float
    tied: bool  # the head is the embedding
    blocks: tuple[tuple[Layer, ...], ...]  # the checkpoint's layers; a pipeline stage takes whole ones
    embedding: str = "model.embed_tokens.weight"
    final_norm: str = "model.norm.weight"
    carried: tuple[str, ...] = ()  # prefixes of tensors that are not trained, and go to the export as they are
    rope: bool = True
    zero_centered_norms: bool = False  # a norm multiplies by 1 + weight
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_divisor: float = 1.0

    @cached_property
    def layers(self) -> tuple[Layer, ...]:
        return tuple(layer for block in self.blocks for layer in block)

    def sizes[K: Kind](self, kind: type[K]) -> K | None:
        """The sizes of this kind of layer, or None if the model has no such layer."""
        return next((layer.kind for layer in self.layers if isinstance(layer.kind, kind)), None)

    @property
    def recurrent(self) -> bool:
        return bool(self.sizes(DeltaNet) or self.sizes(Mamba))

    @property
    def expert_layers(self) -> int:
        return sum(isinstance(layer.kind, Experts) for layer in self.layers)

    @property
    def embedding_weight(self) -> Weight:
        return Weight("embedding.word_embeddings.weight", (Rows.of(self.embedding, self.vocab, self.hidden),), "rows")

    @property
    def final_norm_weight(self) -> Weight:
        return Weight("decoder.final_norm.weight", (Rows.of(self.final_norm, self.hidden),))

    @property
    def head_weight(self) -> Weight:
        rows = Rows.of(self.embedding if self.tied else HEAD, self.vocab, self.hidden)
        return Weight("output_layer.weight", (rows,), "rows")

    @cached_property
    def tensors(self) -> dict[str, Shape]:
        """Every tensor of the policy, by its name in the checkpoint, layer by layer."""
        weights = [self.embedding_weight, *(weight for layer in self.layers for weight in layer.weights)]
        weights += [self.final_norm_weight, self.head_weight]
        return {rows.tensor: rows.shape for weight in weights for rows in weight.rows}

    @cached_property
    def float32_tensors(self) -> set[str]:
        return {rows.tensor for layer in self.layers for w in layer.weights if w.float32 for rows in w.rows}

    @property
    def parameters(self) -> int:
        return sum(math.prod(shape) for shape in self.tensors.values())
