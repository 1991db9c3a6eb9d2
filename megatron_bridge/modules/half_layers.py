"""megatron-core's transformer layer is a mixer and then an MLP. Each of ours is one of the two, and skips the other.

The empty half would compute nothing, but it costs a GPU as much Python as a linear layer does.
"""

from typing import Any

from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor


class MixerLayer(TransformerLayer):
    """A norm, attention or a delta net, and the residual sum."""

    def forward(self, hidden_states: Tensor, /, **kwargs: Any) -> Any:
        return self._forward_attention(hidden_states, **kwargs)

    def _run_cross_attention(self, hidden_states: Tensor, context: Any, *_: Any, **__: Any) -> tuple[Tensor, Any]:
        return hidden_states, context


class MlpLayer(TransformerLayer):
    """A norm, an MLP or experts, and the residual sum."""

    def forward(self, hidden_states: Tensor, /, packed_seq_params: Any, **_: Any) -> tuple[Tensor, None]:
        return self._forward_mlp(hidden_states, packed_seq_params=packed_seq_params), None
