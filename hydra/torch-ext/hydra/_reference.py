"""What `hydra()` computes, written as dense masked attention. Tests and benchmarks judge the kernels by it."""

from __future__ import annotations

import torch
from torch import Tensor

SCORES_PER_CHUNK = 2**26


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    is_causal: bool = True,
    sliding_window: int | None = None,
    sink_tokens: int = 0,
    sink_logits: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    kv_lengths: Tensor | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    attn_mask: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    attention_chunk: int = 0,
    dropout_factors: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    dtype: torch.dtype = torch.float64,
) -> tuple[Tensor, Tensor]:
    """Return `(output, lse)`, with every step rounded to `dtype`.

    `window_size` is FlashAttention's. `dropout_factors` is `[B, H, Tq, Tk]`, and multiplies the softmax's weights.
    """
    batch, heads, queries, head_dim = q.shape
    _, kv_heads, keys, _ = k.shape
    key = torch.arange(keys, device=q.device)
    length = torch.full((batch,), keys, device=q.device) if kv_lengths is None else kv_lengths.long().clamp(0, keys)
    length = length.view(batch, 1, 1, 1)
    if sink_logits is None:
        sink_logits = torch.full((heads,), -torch.inf, device=q.device)
    q = q.to(dtype) * (head_dim**-0.5 if scale is None else scale)
    q = q.unflatten(1, (kv_heads, heads // kv_heads))
    k = _scaled(k, k_scale, dtype)
    v = _scaled(v, v_scale, dtype)
    window_left, window_right = window_size

    outputs = []
    lses = []
    chunk = max(SCORES_PER_CHUNK // max(batch * heads * keys, 1), 1)
    for index in torch.arange(queries, device=q.device).split(chunk):
        position = length - queries + index[:, None]
        visible = key < length
        if is_causal:
            visible = visible & (key <= position)
        if sliding_window is not None:
            visible = visible & (((key - position).abs() < sliding_window) | (key < sink_tokens))
        if window_left >= 0:
            visible = visible & (key >= position - window_left)
        if window_right >= 0:
            visible = visible & (key <= position + window_right)
        if attention_chunk:
            visible = visible & (key // attention_chunk == position // attention_chunk)

        scores = torch.einsum("bhgqd,bhkd->bhgqk", q[:, :, :, index], k).flatten(1, 2)
        if softcap is not None:
            scores = softcap * torch.tanh(scores / softcap)
        if alibi_slopes is not None:
            scores = scores - alibi_slopes.to(dtype)[..., None, None] * (position - key).abs()
        if attn_mask is not None:
            entries = attn_mask.expand(batch, heads, queries, keys)[:, :, index]
            if entries.dtype == torch.bool:
                visible = visible & entries
            else:
                scores = scores + entries.to(dtype)
        scores = scores.masked_fill(~visible, -torch.inf)
        sink_column = sink_logits.to(dtype).view(heads, 1, 1).expand(batch, heads, len(index), 1)
        scores = torch.cat([scores, sink_column], -1)
        empty = (scores == -torch.inf).all(-1, keepdim=True)
        scores = scores.masked_fill(empty, 0)  # This keeps NaN out of the gradients.
        lse = scores.logsumexp(-1).masked_fill(empty[..., 0], -torch.inf)
        weights = scores.softmax(-1).masked_fill(empty, 0)[..., :keys]
        if dropout_factors is not None:
            weights = weights * dropout_factors[:, :, index]
        outputs.append(torch.einsum("bhgqk,bhkd->bhgqd", weights.unflatten(1, q.shape[1:3]), v).flatten(1, 2))
        lses.append(lse)
    return torch.cat(outputs, 2), torch.cat(lses, 2)


def _scaled(cache: Tensor, scale: Tensor | float | None, dtype: torch.dtype) -> Tensor:
    if isinstance(scale, Tensor):
        scale = scale.to(dtype)[..., None, None]
    return cache.to(dtype) if scale is None else cache.to(dtype) * scale


def key_scores(q: Tensor, k: Tensor, weights: Tensor, k_scales: Tensor | None = None) -> Tensor:
    """Return the fp64 scores `[T, S]` by which `top_keys` chooses, for q `[T, J, D]` and k `[S, D]`."""
    scores = (torch.einsum("tjd,sd->tjs", q.double(), k.double()).relu() * weights.double()[..., None]).sum(1)
    return scores if k_scales is None else scores * k_scales.double()


def latent_attention(
    q: Tensor, rows: Tensor, counts: Tensor, *, value_dim: int, scale: float, sink_logits: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return fp64 `(output, lse, max_logits)` for q `[T, H, D]`, where query t sees row s `counts[t, s]` times.

    `rows` is a finite `[S, D]`. The lse and the largest logits leave out the sink, and are `-inf` without keys.
    """
    logits = torch.einsum("thd,sd->ths", q.double(), rows.double()) * scale
    logits = logits.masked_fill(counts[:, None] == 0, -torch.inf)
    sink = logits.new_full(q.shape[1:2], -torch.inf) if sink_logits is None else sink_logits.double()
    weighted = logits + counts[:, None].double().log()
    lse = weighted.logsumexp(-1)
    weights = (weighted - torch.logaddexp(lse, sink)[..., None]).exp().masked_fill(counts[:, None] == 0, 0)
    max_logits = torch.nn.functional.pad(logits, (0, 1), value=-torch.inf).amax(-1)
    return weights @ rows[:, :value_dim].double(), lse, max_logits
