"""Packed sequences that only a layer's keywords tell of.

transformers puts packing into the mask only if there is neither a cache nor an `attention_mask`, and never takes it
from `cu_seq_lens_q`. Its FlashAttention keeps the sequences apart in those cases too, and so does hydra.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .carriers import HIDDEN
from .graphs import recording
from .plans import Band, MaskShape, Packed, Plan, Sequences, WithEmptyQueries, is_plain
from .torch_private import assert_async

IN_THE_MASK = "pass position_ids, use_cache=False and no attention_mask"
MIXED = f"hydra: this mask lets the sequences of cu_seq_lens_q see each other. To keep them apart, {IN_THE_MASK}"
MIXED_DENSELY = "hydra: this mask or bias may let packed sequences see each other. Give each a row of the batch"


class Remembered(NamedTuple):
    """What the first layer found. It stays on the mask, so that the other layers need not read the device."""

    source: Tensor
    mask_plan: Plan
    packed_plan: Plan


def with_packing(module: torch.nn.Module, plan: Plan, mask: Tensor, shape: MaskShape, given: Mapping[str, Any]) -> Plan:
    """Return the mask's plan, changed to keep apart the sequences that `cu_seq_lens_q` or `position_ids` mark."""
    batch, queries, keys = shape
    if queries == 1 or mask.is_meta:
        return plan
    if isinstance(plan, Band) and plan.attn_mask is not None:
        check_dense_packing(module, plan.attn_mask, shape, given)
        return plan
    band = plan if isinstance(plan, Band) and is_plain(plan) and queries == keys else None
    source = given.get("cu_seq_lens_q")
    if source is None:
        source = given.get("position_ids")
        if source is None or band is None or not band.causal or source.shape != (1, queries) or batch != 1:
            return plan
    elif band is None and len(source) <= batch + 1:
        return plan
    if recording(source.device):
        if band is not None:
            return recorded_plan(band, source, shape, given)
        assert_async(keeps_apart(plan, source), MIXED)
        return plan
    remembered = getattr(mask, "hydra_packing", None)
    if remembered is None or remembered.source is not source or remembered.mask_plan is not plan:
        if band is None and not keeps_apart(plan, source):
            raise NotImplementedError(MIXED)
        packed_plan = plan if band is None else read_packing(band, source, shape, given)
        remembered = Remembered(source=source, mask_plan=plan, packed_plan=packed_plan)
        mask.hydra_packing = remembered  # type: ignore[attr-defined]
    return remembered.packed_plan


def check_dense_packing(module: torch.nn.Module, mask: Tensor, shape: MaskShape, given: Mapping[str, Any]) -> None:
    """Refuse packed sequences unless a mask that goes to the kernels whole hides them from each other."""

    def hides_others(sequence: Tensor) -> Tensor:
        hidden = ~mask if mask.dtype == torch.bool else mask <= HIDDEN
        return (hidden | (sequence[:, None, :, None] == sequence[:, None, None]).to(mask.device)).all()

    check_sequences(module, hides_others, shape, given, mask.device)


def check_listed_packing(module: torch.nn.Module, indices: Tensor, shape: MaskShape, given: Mapping[str, Any]) -> None:
    """Refuse packed sequences unless each query lists keys of its own only. The lists are filled up with -1."""

    def hides_others(sequence: Tensor) -> Tensor:
        # A sequence is a run of tokens, so a list's least and greatest key tell.
        sequence = sequence.to(indices.device)
        last = indices.amax(2)
        first = indices.masked_fill(indices < 0, shape.keys - 1).amin(2)
        first_own, last_own = (sequence.gather(1, key.clamp(min=0).long()) == sequence for key in (first, last))
        return ((first_own & last_own) | (last < 0)).all()

    if shape.queries > 1:
        check_sequences(module, hides_others, shape, given, indices.device)


def check_sequences(
    module: torch.nn.Module,
    hides_others: Callable[[Tensor], Tensor],
    shape: MaskShape,
    given: Mapping[str, Any],
    device: torch.device,
) -> None:
    """Refuse packed sequences unless `hides_others` holds for `[B, tokens]`, the number of each token's sequence."""
    batch, queries, keys = shape
    starts = given.get("cu_seq_lens_q")
    positions = given.get("position_ids")
    if starts is not None:
        tokens = torch.arange(batch * queries, device=starts.device).view(batch, queries)
        sequence = torch.bucketize(tokens, starts, right=True)
    elif getattr(module, "is_causal", True) and batch == 1 and getattr(positions, "shape", None) == (1, queries):
        assert positions is not None
        sequence = pad(restarts(positions) & (positions.diff() < 0), (1, 0)).cumsum(1)
    else:
        return
    apart = (sequence == sequence[:, :1]).all()
    in_graph = recording(device)
    if queries == keys and (in_graph or not apart):
        apart = hides_others(sequence)
    if in_graph:
        assert_async(apart, MIXED_DENSELY)
    elif not apart:
        raise NotImplementedError(MIXED_DENSELY)


def keeps_apart(plan: Plan, starts: Tensor) -> Tensor:
    """Return whether a mask that is padded, chunked or packed already hides these sequences from each other."""
    if isinstance(plan, WithEmptyQueries):
        plan = plan.plan
    if not isinstance(plan, Packed) or plan.cuts is None:
        return torch.zeros((), dtype=torch.bool, device=starts.device)
    cuts = pad(plan.cuts.to(starts.device), (0, 1), value=True)
    return cuts[starts.clamp(0, len(plan.cuts))].all()


def read_packing(band: Band, source: Tensor, shape: MaskShape, given: Mapping[str, Any]) -> Plan:
    """Return the plan for the sequences in `source`, which is 2-D `position_ids` or 1-D `cu_seq_lens_q`."""
    tokens = shape.batch * shape.queries
    if source.ndim == 2:
        starts = pad(restarts(source).nonzero()[:, 0] + 1, (1, 0))
        if len(starts) == 1:
            return band
        if not (source.diff() < 0).any():
            raise ValueError(
                "position_ids repeat their first value and never fall, so they may or may not mark packed sequences. "
                "Pass cu_seq_lens_q to say where sequences begin"
            )
        starts = pad(starts, (0, 1), value=tokens)
    else:
        starts = source
        if not covers(starts, given.get("cu_seq_lens_k"), tokens):
            raise ValueError(f"cu_seq_lens_q and cu_seq_lens_k must be equal, and run from 0 to the {tokens} tokens")
    return Packed((Sequences(band.window_size(), starts, starts, longest=int(starts.diff().max())),))


def recorded_plan(band: Band, source: Tensor, shape: MaskShape, given: Mapping[str, Any]) -> Plan:
    """Do the work of `read_packing` in a graph, which cannot branch on values and so asserts them."""
    tokens = shape.batch * shape.queries
    if source.ndim == 2:
        message = "hydra: to pack sequences by position_ids in a graph, pass use_cache=False and no attention_mask"
        assert_async(~restarts(source).any(), message)
        return band
    message = "hydra: cu_seq_lens_q and cu_seq_lens_k must be equal, and run from 0 to the number of tokens"
    assert_async(covers(source, given.get("cu_seq_lens_k"), tokens), message)
    return Packed((Sequences(band.window_size(), source, source, longest=tokens),))


def restarts(positions: Tensor) -> Tensor:
    """Return for each token but the first whether it begins a sequence."""
    return positions[0, 1:] == positions.min()


def covers(q_starts: Tensor, k_starts: Tensor | None, tokens: int) -> Tensor:
    """Return whether the starts run from 0 to `tokens`, and are the same for queries and keys."""
    whole = (q_starts[0] == 0) & (q_starts.max() == tokens)
    return whole if k_starts is None else whole & (q_starts == k_starts).all()
