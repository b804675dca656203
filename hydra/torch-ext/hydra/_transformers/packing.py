"""Packed sequences that only a layer's keywords tell of.

transformers puts packing into the mask only if there is neither a cache nor an `attention_mask`, and never takes it
from `cu_seq_lens_q`. Its FlashAttention keeps the sequences apart in those cases too, and so does hydra.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .graphs import recording
from .plans import Band, Packed, Plan, Sequences


def with_packing(plan: Plan, mask: Tensor, shape: tuple[int, int, int], given: Mapping[str, Any]) -> Plan:
    batch, queries, keys = shape
    if not isinstance(plan, Band) or plan.ends is not None or queries != keys or queries == 1:
        return plan
    source = given.get("cu_seq_lens_q")
    if source is None:
        source = given.get("position_ids")
        if source is None or not plan.causal or source.shape != (1, queries) or batch != 1:
            return plan
    if recording(source.device):
        return recorded_plan(plan, source, shape, given)
    remembered = getattr(mask, "hydra_packing", None)
    if remembered is None or remembered[0] is not source:
        remembered = source, read_packing(plan, source, shape, given)
        mask.hydra_packing = remembered  # type: ignore[attr-defined]
    return remembered[1]


def read_packing(band: Band, source: Tensor, shape: tuple[int, int, int], given: Mapping[str, Any]) -> Plan:
    tokens = shape[0] * shape[1]
    if source.ndim == 2:
        starts = pad(restarts(source).nonzero()[:, 0] + 1, (1, 0))
        if len(starts) == 1:
            return band
        starts = pad(starts, (0, 1), value=tokens)
    else:
        starts = source
        if not covers(starts, given.get("cu_seq_lens_k"), tokens):
            raise ValueError(f"cu_seq_lens_q and cu_seq_lens_k must be equal, and run from 0 to the {tokens} tokens")
    return Packed((Sequences(band.window_size(), starts, starts, longest=int(starts.diff().max())),))


def recorded_plan(band: Band, source: Tensor, shape: tuple[int, int, int], given: Mapping[str, Any]) -> Plan:
    """A graph cannot branch on values, so it asserts them."""
    tokens = shape[0] * shape[1]
    if source.ndim == 2:
        message = "hydra: to pack sequences by position_ids in a graph, pass use_cache=False and no attention_mask"
        torch._assert_async(~restarts(source).any(), message)
        return band
    message = "hydra: cu_seq_lens_q and cu_seq_lens_k must be equal, and run from 0 to the number of tokens"
    torch._assert_async(covers(source, given.get("cu_seq_lens_k"), tokens), message)
    return Packed((Sequences(band.window_size(), source, source, longest=tokens),))


def restarts(positions: Tensor) -> Tensor:
    """For each token but the first, whether it begins a sequence."""
    return positions[0, 1:] == positions.min()


def covers(q_starts: Tensor, k_starts: Tensor | None, tokens: int) -> Tensor:
    whole = (q_starts[0] == 0) & (q_starts.max() == tokens)
    return whole if k_starts is None else whole & (q_starts == k_starts).all()
