"""`precision="fp8"` on the CPU. It rounds as the kernels do, but its tiles are runs of tokens, and theirs boxes."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .._call.arguments import Inputs, Spec
from .._common.eight_bit import emulation
from .attention import add, boxes


def forward(spec: Spec, inputs: Inputs) -> tuple[Tensor, Tensor]:
    q = inputs.q
    out = q.new_zeros(*q.shape[:-1], inputs.v.shape[-1])
    lse = q.new_full(q.shape[:-1], -math.inf, dtype=torch.float32)
    if not q.numel():
        return out, lse
    keys, present = _heads_first(inputs.k, inputs.padding)
    positions = emulation.sample_positions(0, keys.shape[2], keys.device)
    centre = emulation.centre_of(keys[:, :, positions].where(present[:, :, positions], 0))
    k, v = _rounded(inputs.k, inputs.v, inputs.padding, centre)
    own_centre = centre[:, None, :, 0].repeat_interleave(q.shape[-2] // k.shape[-2], 2)
    queries = emulation.round_queries(q.flatten(1, -3), own_centre, spec.scale).unflatten(1, q.shape[1:-2])
    rounded = inputs._replace(q=queries, k=k, v=v)
    if inputs.extra_k is not None and inputs.extra_v is not None:
        extra_k, extra_v = _rounded(inputs.extra_k, inputs.extra_v, inputs.extra_padding, centre)
        rounded = rounded._replace(extra_k=extra_k, extra_v=extra_v)

    for box in boxes(rounded, spec._replace(scale=1.0)):
        sums = emulation.weighted_values(box.weights, box.scores.isneginf(), box.v[..., :-1], box.v[..., -1:])
        add(out[box.queries], sums)
        add(lse[box.queries].zero_(), box.scores.logsumexp(-1, keepdim=True))
    return out, lse


def _heads_first(x: Tensor, padding: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return `[batch, heads, tokens, dim]`, and bools `[batch, 1, tokens, 1]` for the tokens that are no padding."""
    present = x.new_ones(x.shape[:-2], dtype=torch.bool) if padding is None else ~padding
    return x.flatten(1, -3).transpose(1, 2), present.flatten(1)[:, None, :, None]


def _rounded(k: Tensor, v: Tensor, padding: Tensor | None, centre: Tensor) -> tuple[Tensor, Tensor]:
    """Return the keys and the values in their own shapes. A value has its codes, and then its scale."""
    keys, present = _heads_first(k, padding)
    values, _ = _heads_first(v, padding)
    keys = emulation.round_keys(keys, centre, present, hidden=~present)
    values = torch.cat(emulation.round_values(values, present), -1)
    return keys.transpose(1, 2).unflatten(1, k.shape[1:-2]), values.transpose(1, 2).unflatten(1, k.shape[1:-2])
