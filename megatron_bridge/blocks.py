"""The kinds of layer that models are made of: their sizes, and their rows of the weight table.

A layer here is a norm, one mixer and a residual sum, so a transformer block is two layers. Each `layer` method
takes the names that the checkpoint uses.
"""

from dataclasses import dataclass
from typing import ClassVar

from megatron_bridge.table import Rows, Weight


@dataclass(frozen=True)
class Layer:
    kind: "Kind"
    weights: tuple[Weight, ...]


def _norm(name: str, prefix: str, size: int) -> Weight:
    return Weight(f"{name}.weight", (Rows.of(f"{prefix}.weight", size),))


def _projection_out(name: str, prefix: str, hidden: int, width: int) -> Weight:
    return Weight(f"{name}.weight", (Rows.of(f"{prefix}.weight", hidden, width),), "columns")


@dataclass(frozen=True)
class Attention:
    symbol: ClassVar[str] = "*"  # megatron-core's letter for this kind
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    qkv_bias: bool = False
    qk_norm: bool = False
    gated: bool = False  # q_proj also holds an output gate, head by head
    scale: float | None = None  # of the scores; head_size ** -0.5 if None

    def layer(self, norm: str, prefix: str) -> Layer:
        width = self.heads * self.head_size
        weights = [
            _norm("input_layernorm", norm, self.hidden),
            self._qkv(prefix, "weight", self.hidden),
            _projection_out("self_attention.linear_proj", f"{prefix}.o_proj", self.hidden, width),
        ]
        if self.qkv_bias:
            weights.append(self._qkv(prefix, "bias"))
        if self.qk_norm:
            weights += [_norm(f"self_attention.{x}_layernorm", f"{prefix}.{x}_norm", self.head_size) for x in "qk"]
        return Layer(self, tuple(weights))

    def _qkv(self, prefix: str, what: str, *columns: int) -> Weight:
        """megatron-core's order, for each KV head: its queries, their gates, the key, the value."""
        size, per_kv = self.head_size, self.heads // self.kv_heads
        q = Rows.of(f"{prefix}.q_proj.{what}", self.heads * size * (1 + self.gated), *columns)
        k, v = (Rows.of(f"{prefix}.{x}_proj.{what}", self.kv_heads * size, *columns) for x in "kv")
        rows = []
        for kv in range(self.kv_heads):
            if self.gated:
                heads = range(kv * per_kv, (kv + 1) * per_kv)
                rows += [q.part((2 * head + gate) * size, size) for gate in (0, 1) for head in heads]
            else:
                rows.append(q.part(kv * per_kv * size, per_kv * size))
            rows += [k.part(kv * size, size), v.part(kv * size, size)]
        return Weight(f"self_attention.linear_qkv.{what}", tuple(rows), "rows")


@dataclass(frozen=True)
class Mlp:
    symbol: ClassVar[str] = "-"
    hidden: int
    width: int
    gated: bool = True  # SwiGLU; otherwise squared ReLU

    def layer(self, norm: str, prefix: str) -> Layer:
        return Layer(self, (_norm("pre_mlp_layernorm", norm, self.hidden), *self.linears("mlp", prefix)))

    def linears(self, name: str, prefix: str, expert: int | None = None) -> tuple[Weight, Weight]:
        inputs = ("gate_proj", "up_proj") if self.gated else ("up_proj",)
        up = tuple(Rows.of(f"{prefix}.{x}.weight", self.width, self.hidden) for x in inputs)
        down = (Rows.of(f"{prefix}.down_proj.weight", self.hidden, self.width),)
        return (
            Weight(f"{name}.linear_fc1.weight", up, "each", expert),
            Weight(f"{name}.linear_fc2.weight", down, "columns", expert),
        )


@dataclass(frozen=True)
class Experts:
    symbol: ClassVar[str] = "E"
    hidden: int
    width: int  # of one expert
    count: int
    top_k: int
    renormalize: bool = True  # the chosen experts' weights sum to 1
    shared_width: int = 0  # of a gated expert that sees every token

    def layer(self, norm: str, prefix: str, router: str, stacked: tuple[str, str] | None) -> Layer:
        """`stacked` names the two tensors that hold all experts, if the checkpoint does not keep them apart."""
        weights = [_norm("pre_mlp_layernorm", norm, self.hidden)]
        weights.append(Weight("mlp.router.weight", (Rows.of(f"{prefix}.{router}", self.count, self.hidden),)))
        name = "mlp.experts.local_experts.{}"
        for e in range(self.count):
            if stacked is None:
                weights += Mlp(self.hidden, self.width).linears(name, f"{prefix}.experts.{e}", e)
            else:
                up = Rows.of_expert(f"{prefix}.{stacked[0]}", e, self.count, 2 * self.width, self.hidden)
                down = Rows.of_expert(f"{prefix}.{stacked[1]}", e, self.count, self.hidden, self.width)
                weights.append(Weight(f"{name}.linear_fc1.weight", up.split(self.width, self.width), "each", e))
                weights.append(Weight(f"{name}.linear_fc2.weight", (down,), "columns", e))
        if self.shared_width:
            weights += Mlp(self.hidden, self.shared_width).linears("mlp.shared_experts", f"{prefix}.shared_expert")
            gate = Rows.of(f"{prefix}.shared_expert_gate.weight", 1, self.hidden)
            weights.append(Weight("mlp.shared_experts.gate_weight", (gate,)))
        return Layer(self, tuple(weights))


@dataclass(frozen=True)
class DeltaNet:
    symbol: ClassVar[str] = "G"
    hidden: int
    key_heads: int
    key_size: int
    value_heads: int
    value_size: int
    kernel: int  # of the causal convolution

    def layer(self, norm: str, prefix: str) -> Layer:
        keys, values, heads = self.key_heads * self.key_size, self.value_heads * self.value_size, self.value_heads
        qkv = Rows.of(f"{prefix}.in_proj_qkv.weight", 2 * keys + values, self.hidden).split(keys, keys, values)
        widths = {"z": values, "b": heads, "a": heads}
        gates = tuple(Rows.of(f"{prefix}.in_proj_{x}.weight", width, self.hidden) for x, width in widths.items())
        conv = Rows.of(f"{prefix}.conv1d.weight", 2 * keys + values, 1, self.kernel).split(keys, keys, values)
        weights = (
            _norm("input_layernorm", norm, self.hidden),
            Weight("self_attention.in_proj.weight", qkv + gates, "each"),
            Weight("self_attention.conv1d.weight", conv, "each"),
            Weight("self_attention.dt_bias", (Rows.of(f"{prefix}.dt_bias", heads),), "each"),
            Weight("self_attention.A_log", (Rows.of(f"{prefix}.A_log", heads),), "each", float32=True),
            _norm("self_attention.out_norm", f"{prefix}.norm", self.value_size),
            _projection_out("self_attention.out_proj", f"{prefix}.out_proj", self.hidden, values),
        )
        return Layer(self, weights)


@dataclass(frozen=True)
class Mamba:
    symbol: ClassVar[str] = "M"
    hidden: int
    heads: int
    head_size: int
    groups: int
    state_size: int
    kernel: int

    def layer(self, norm: str, prefix: str) -> Layer:
        inner, state, heads = self.heads * self.head_size, self.groups * self.state_size, self.heads
        xbc = (inner, state, state)
        z_xbc_dt = Rows.of(f"{prefix}.in_proj.weight", inner + sum(xbc) + heads, self.hidden)
        conv = Rows.of(f"{prefix}.conv1d.weight", sum(xbc), 1, self.kernel)
        weights = (
            _norm("norm", norm, self.hidden),
            Weight("mixer.in_proj.weight", z_xbc_dt.split(inner, *xbc, heads), "each"),
            Weight("mixer.conv1d_weight", conv.split(*xbc), "each"),
            Weight("mixer.conv1d_bias", Rows.of(f"{prefix}.conv1d.bias", sum(xbc)).split(*xbc), "each"),
            Weight("mixer.dt_bias", (Rows.of(f"{prefix}.dt_bias", heads),), "each"),
            Weight("mixer.A_log", (Rows.of(f"{prefix}.A_log", heads),), "each", float32=True),
            Weight("mixer.D", (Rows.of(f"{prefix}.D", heads),), "each", float32=True),
            Weight("mixer.norm.weight", (Rows.of(f"{prefix}.norm.weight", inner),), "each"),
            _projection_out("mixer.out_proj", f"{prefix}.out_proj", self.hidden, inner),
        )
        return Layer(self, weights)


Kind = Attention | Mlp | Experts | DeltaNet | Mamba
