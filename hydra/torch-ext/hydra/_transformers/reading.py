"""Finding the plan of any mask from its values, with one read of the device."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .plans import Band, MaskShape, Packed, Plan, Selection, WithEmptyQueries, select
from .segments import pack

# A mask is evaluated in parts within both of these limits. An entry takes about 10 bytes in passing.
ENTRIES_PER_PART = 2**25
QUERIES_PER_PART = 1024


class VisibleKeys(NamedTuple):
    """The first and last key that each query sees, and how many it sees. The tensors are on the host."""

    first: Tensor  # These three are `[B, queries]`.
    last: Tensor
    counts: Tensor
    used: Tensor  # `[B, keys]`. It tells whether any query sees the key.


def read_plan(visible: Callable[[int, int], Tensor], shape: MaskShape, device: torch.device) -> Plan | None:
    """Return a mask's plan, or None if hydra has no calls for it.

    Args:
        visible: Gives the bool mask `[B, queries, keys]` of the queries from a start to a stop.
        shape: The shape of the whole mask.
    """
    return plan_of(measure(visible, shape), device)


def read_plan_and_pattern(
    visible: Callable[[int, int], Tensor], shape: MaskShape, device: torch.device
) -> tuple[Plan | None, Callable[..., Tensor]]:
    """Return a mask's plan, and a `mask_function` that repeats the mask from what was read, if there is a plan.

    Under every plan, a query sees just the used keys from its first to its last.
    """
    seen = measure(visible, shape)
    runs = torch.cat([seen.first, seen.last.masked_fill(seen.counts == 0, -1), seen.used], 1).to(device)
    return plan_of(seen, device), partial(in_run, *runs.split([shape.queries, shape.queries, shape.keys], 1))


def in_run(first: Tensor, last: Tensor, used: Tensor, row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    return (key >= first[row, query]) & (key <= last[row, query]) & (used[row, key] > 0)


def plan_of(seen: VisibleKeys, device: torch.device) -> Plan | None:
    plan = fit(seen, device)
    empty = seen.counts == 0
    if plan is None or not empty.any():
        return plan
    return WithEmptyQueries(plan, empty[:, :, None, None].to(device))


def fit(seen: VisibleKeys, device: torch.device) -> Band | Selection | Packed | None:
    """Return the cheapest kind of plan that gives each query its keys, or None."""
    band = fit_band(seen, device)
    if band is not None and (band.starts is None or not torch.is_grad_enabled()):
        return band
    if torch.equal(seen.counts, seen.used.sum(1, keepdim=True).expand_as(seen.counts)):
        return select(seen.used.to(device))
    # Keys that nobody sees are left out, and the others numbered through all rows.
    numbers = seen.used.flatten().cumsum(0).view_as(seen.used)
    sees = seen.counts > 0
    low = (numbers.gather(1, seen.first) - 1) * sees
    high = numbers.gather(1, seen.last) * sees
    if not torch.equal(high - low, seen.counts):
        return None
    packed = pack(low.flatten(), high.flatten(), seen.used.flatten(), device)
    if packed is None:
        return fit_band_with_gaps(seen, device)
    if seen.counts.shape != seen.used.shape:
        return packed._replace(band=band)
    return packed._replace(band=band, cuts=find_cuts(seen).flatten().to(device))


def find_cuts(seen: VisibleKeys) -> Tensor:
    """Return for each token whether those before it and those from it on see nothing of each other."""
    index = torch.arange(seen.counts.shape[1], device="cpu")
    first, last = (torch.where(seen.counts > 0, x, index) for x in (seen.first, seen.last))
    later_see_from = first.flip(1).cummin(1).values.flip(1)
    earlier_see_to = pad(last.cummax(1).values[:, :-1], (1, 0), value=-1)
    return (later_see_from >= index) & (earlier_see_to < index)


def measure(visible: Callable[[int, int], Tensor], shape: MaskShape) -> VisibleKeys:
    batch, queries, keys = shape
    step = max(min(ENTRIES_PER_PART // (batch * keys), QUERIES_PER_PART), 1)
    firsts = []
    lasts = []
    counts = []
    used = None
    for start in range(0, queries, step):
        part = visible(start, min(start + step, queries))
        marks = part.view(torch.uint8)
        firsts.append(marks.argmax(2))
        lasts.append(keys - 1 - marks.flip(2).argmax(2))
        counts.append(part.sum(2))
        used = part.any(1) if used is None else used | part.any(1)
    assert used is not None
    # All four travel to the host as one tensor, so the device is read once.
    on_host = torch.cat([*firsts, *lasts, *counts, used], 1).cpu()
    first, last, count, used = on_host.split([queries, queries, queries, keys], 1)
    return VisibleKeys(first=first, last=last, counts=count, used=used.bool())


def fit_band(seen: VisibleKeys, device: torch.device) -> Band | None:
    """Return the `Band` that gives each query exactly its keys, or None."""
    first, last, counts, used = seen
    queries = counts.shape[1]
    keys = used.shape[1]
    sees = counts > 0
    if not torch.equal((last - first + 1) * sees, counts):
        return None
    ends = ((last + 1) * sees).amax(1, keepdim=True)
    starts = torch.where(sees, first, ends).amin(1, keepdim=True)
    positions = ends + torch.arange(-queries, 0, device="cpu")
    widest = max(int(((positions - first) * sees).max()), 0) + 1
    # The candidates are full, causal, sliding causal, and sliding on both sides.
    for causal, window in ((False, None), (True, None), (True, widest), (False, widest)):
        span = window or queries + keys
        low = torch.maximum(starts, positions - span + 1)
        high = torch.minimum(ends, positions + (1 if causal else span))
        if torch.equal((high - low).clamp(min=0), counts) and torch.equal(low * sees, first * sees):
            break
    else:
        return None
    padded = bool(starts.any())
    if not padded and bool((ends == keys).all()):
        return Band(causal, window)
    ends, starts = (x[:, 0].to(device, torch.int32) for x in (ends, starts))
    return Band(causal, window, ends=ends, starts=starts if padded else None)


def fit_band_with_gaps(seen: VisibleKeys, device: torch.device) -> Band | None:
    """Return the causal or sliding `Band` that hides the unused keys by a mask `[B, 1, 1, keys]`, or None."""
    first, last, counts, used = seen
    batch, queries = counts.shape
    keys = used.shape[1]
    sees = counts > 0
    before = pad(used.cumsum(1), (1, 0))
    # In a static cache, the last query sits at the last key that is used.
    for end in (keys, int(last[sees].max()) + 1):
        positions = torch.arange(end - queries, end, device="cpu").expand(batch, -1)
        ahead = int((last - positions)[sees].max())
        widest = max(int((positions - first)[sees].max()), ahead) + 1
        causal = ahead <= 0
        # No query sees a key outside this run, so it is enough to count the keys in it.
        low = (positions - widest + 1).clamp(0, end)
        high = (positions + (1 if causal else widest)).clamp(0, end)
        if torch.equal(before.gather(1, high) - before.gather(1, low), counts):
            ends = None if end == keys else torch.full((batch,), end, dtype=torch.int32, device=device)
            window = widest if low.any() or not causal else None
            return Band(causal, window, ends=ends, attn_mask=used[:, None, None].to(device))
    return None
