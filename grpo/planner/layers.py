"""What each kind of layer keeps for backward and allocates on the way, counted from the code that runs it.

Each list follows the layer's forward pass. `step(keeps, scratch)` is one stretch of it, and `scratch` is the most that
either pass holds there beyond what is kept.
"""

import functools

from grpo.planner.cost import Cost, Pass, chain, step
from megatron_bridge.blocks import Attention, DeltaNet, Experts, Kind, Mamba, Mlp
from megatron_bridge.dispatch import recomputes_only_expert_activation

TORCH_CHUNK, FLA_CHUNK, MAMBA_SSM_CHUNK = 32, 64, 128  # tokens that the recurrent kernels take at once


@functools.lru_cache(maxsize=4096)
def layer_cost(kind: Kind, p: Pass) -> Cost:
    """With its input. The residual's gradient waits beside the whole backward pass."""
    match kind:
        case Attention():
            mixer = _attention(kind, p)
        case Mlp():
            mixer = _mlp(kind.width / p.tp, kind.gated, p)
        case Experts():
            mixer = _experts(kind, p)
        case DeltaNet():
            mixer = _delta_net(kind, p)
        case Mamba():
            mixer = _mamba(kind, p)
    recomputes_mixer = isinstance(kind, DeltaNet | Mamba) or (isinstance(kind, Experts) and not _only_activation(p))
    if p.selective and recomputes_mixer:
        # The norm's output, which the mixer counts as its own, and the mixer's, which is made again.
        mixer = mixer.beside(p.residual).recomputed(0)
    elif p.selective:
        mixer = mixer._replace(kept=mixer.kept - p.residual)  # the norm's output is dropped
    return chain([p.norm(p.residual), mixer]).beside(p.residual)


def _only_activation(p: Pass) -> bool:
    """Whether the experts recompute their activation, and nothing else."""
    return p.selective and recomputes_only_expert_activation(p.kernels, p.ep * p.etp)


def _attention(a: Attention, p: Pass) -> Cost:
    batch, fused = p.batch, p.kernels.cuda and p.size != 4  # no fused kernel takes float32
    width, kv_heads = a.heads * a.head_size / p.tp, max(a.kv_heads / p.tp, 1)
    columns = (a.heads * (1 + a.gated) + 2 * a.kv_heads) * a.head_size / p.tp
    q, k = p.rows_of(width), p.rows_of(kv_heads * a.head_size)
    qkv = p.rows_of(columns) * (p.tp if a.kv_heads < p.tp else 1)  # ranks that share a KV head gather all of it
    q_copy = q * (kv_heads > 1 and (a.qk_norm or not p.rope))  # with one KV head, the queries are a view
    # Torch's kernels keep views of the projection's output, and so all of it. Fused ones copy what they need.
    holds_qkv = p.selective or (not fused and (a.qk_norm or not batch.keys or not (p.rope or q_copy)))
    keys = 2 * k * batch.keys / batch.rows if batch.keys else k * (2 if fused else p.rope)
    mask = 0 if p.kernels.cuda else batch.masked * p.size
    queries = q * (p.rope or fused)
    # Torch's output is kept by each span's kernel, and again, joined, by what follows.
    core = step(queries + keys + mask + q * (not fused), 2 * q + max(q, keys) + keys)
    if p.selective:
        core = core.beside(q).recomputed((q + k) if a.qk_norm else q * (kv_heads > 1 and not q_copy))
    costs = [p.project_in(columns), step(qkv * holds_qkv, qkv)]
    if a.qk_norm:
        costs += [step(q + k if fused else q_copy), p.norm(q, keeps=False)]
    else:
        costs += [step(q_copy)]
    costs += [core.beside(qkv * (not holds_qkv))]
    if a.gated:  # the output, and the gate's sigmoid in float32
        costs += [step(q + q * 4 / p.size, 3 * q * 4 / p.size)]
    return chain([*costs, p.project_out(width)])


def _activation(nbytes: float, gated: bool, fused: bool) -> Cost:
    """`nbytes` is its output's size."""
    if not gated:
        return step(nbytes, 4 * nbytes)
    if fused:  # it keeps its two inputs; backward has their gradients and the output's
        return step(2 * nbytes, 3 * nbytes)
    return step(4 * nbytes, 3 * nbytes)  # also the SiLU, and a copy of the linear half


def _mlp(width: float, gated: bool, p: Pass) -> Cost:
    activation = _activation(p.rows_of(width), gated, fused=p.kernels.cuda)
    return chain([p.project_in(width * (1 + gated)), activation, p.project_out(width)])


def _experts(e: Experts, p: Pass) -> Cost:
    tokens, local, width = p.batch.rows / p.tp, e.count // p.ep, e.width / p.etp
    sent = p.residual * e.top_k
    rows = tokens * e.top_k * p.etp * p.batch.skew
    received, inner = rows * p.hidden * p.size, rows * width * p.size
    costs = [step(p.residual)]  # the router keeps the norm's output
    if e.shared_width:  # its gate keeps its output
        shared = _mlp(e.shared_width / p.tp, True, p)
        costs = [chain([shared, step(p.residual, p.residual)])]
    # Scores in float32, the routing map, and the order of the rows in int64.
    costs += [step(tokens * (e.count * (9 + 4 * (not e.renormalize)) + e.top_k * 32))]

    # The permuted rows, and what the all-to-all made of them, stay alive until the experts are done.
    sorts = local > 1 or p.etp > 1
    in_flight = sent * (sorts or p.ep > 1) + received / p.etp * (sorts and p.ep > 1)
    # Fused, the activation keeps its two inputs. Unfused, it keeps 4, and its output for the router's weight.
    keeps = 2 * inner if p.kernels.cuda else 5 * inner
    if not p.lora:  # the two projections' inputs, which frozen ones don't keep
        keeps += received if _only_activation(p) else received + inner
    at_once = 1 if p.kernels.transformer_engine else local  # torch runs the experts one after the other
    forward = in_flight + received * (bool(p.lora) + 1 + (local > 1))
    if p.etp > 1:  # the partial outputs are summed in float32
        forward += received / p.etp + received * 4 / p.size * (p.size != 4)
    activation_gradients = 3 * inner if p.kernels.cuda else 3 * inner * 4 / p.size  # unfused, they are float32
    backward = received + (activation_gradients + p.weight_gradient(2 * width) * local) / at_once
    if _only_activation(p):  # the recomputed output, and its copy in the place of the discarded one
        backward += 2 * inner
    return chain([*costs, step(keeps, max(forward, backward)).routed()])


def _delta_net(d: DeltaNet, p: Pass) -> Cost:
    keys, values = d.key_heads * d.key_size / p.tp, d.value_heads * d.value_size / p.tp
    columns = 2 * keys + 2 * values + 2 * d.value_heads / p.tp
    projected, conv, out = p.rows_of(columns), p.rows_of(2 * keys + values), p.rows_of(values)
    wide, heads = 4 / p.size, d.value_heads / p.tp / p.cp
    chunk = FLA_CHUNK if p.kernels.fla else TORCH_CHUNK
    tokens = p.padded_tokens(chunk) * heads
    k, v, square, states = (tokens * n for n in (d.key_size, d.value_size, chunk, d.key_size * d.value_size / chunk))
    inputs = (2 * k + v) * p.size  # with the keys repeated for each value head
    if p.kernels.fla:
        convolution = step(projected + p.rows_of(2 * keys), 2 * conv)
        # It keeps its inputs and one matrix a chunk. Backward makes w, u, the states, and a gradient of each.
        rule = step(inputs + square * p.size, (2 * states + 5 * k + 4 * v) * p.size)
        waiting = conv
    else:
        # Its padded input, its sum in float32, and the normalized queries and keys.
        convolution = step(conv * (not p.lora) + conv * wide + p.rows_of(2 * keys), 3 * conv * wide)
        # Inverting a chunk's triangle keeps a copy of each leading block and row: (chunk + 1) / 3 - 1/2 + 1/2 squares.
        triangle = (chunk * chunk - 1) / 3 / chunk
        one = 4 / p.batch.sequences  # sequences run one by one, in float32
        rule = step(4 * (6 * k + 3 * v + (6 + triangle) * square + states), one * (4 * k + 2 * v + square) + out)
        waiting = projected + conv + inputs  # the forward pass holds these until the layer ends
    # The gate and its SiLU in float32, and the norm's input and output.
    gate = chain([p.norm(out), step(out + 2 * out * wide, 3 * out * wide)])
    tail = chain([gate, p.project_out(values)])
    tail = tail._replace(peak=max(tail.peak, tail.kept + waiting + p.gathered))
    return chain([p.project_in(columns), convolution.beside(projected), rule, tail])


def _mamba(m: Mamba, p: Pass) -> Cost:
    width, heads = m.heads * m.head_size / p.tp, m.heads / p.tp / p.cp
    groups = max(m.groups / p.tp / p.cp, 1)
    columns = 2 * width + (2 * m.groups * m.state_size + m.heads) / p.tp
    tokens, out = p.batch.rows * p.cp, p.rows_of(width)
    x, bc = tokens * heads * m.head_size, tokens * 2 * groups * m.state_size
    chunk = MAMBA_SSM_CHUNK if p.kernels.mamba_ssm else TORCH_CHUNK
    states = p.padded_tokens(chunk) / chunk * heads * m.head_size * m.state_size
    if p.kernels.mamba_ssm:
        # It keeps its input and its ungated output. Backward convolves again, and makes the states and their gradient.
        given = (2 * x + bc) * p.size
        scan = step(given + out, given + 2 * (x + bc) * p.size + 2 * out + 4 * (2 * states + tokens * groups * chunk))
        norm = step(out, 2 * out)
    else:
        convolution = (2 * x + bc) + (3 - bool(p.lora)) * (x + bc)  # the input; then padded, summed, and after SiLU
        # x dt, the state's share of the output, x decayed to the chunk's end, the output, and the gate's SiLU.
        scan = step(4 * (convolution + 5 * x + tokens * chunk * (2 * heads + groups) + states), 4 * 3 * x)
        norm = p.norm(out)
    return chain([p.project_in(columns, adapted=False), scan, norm, p.project_out(width, adapted=False)])
