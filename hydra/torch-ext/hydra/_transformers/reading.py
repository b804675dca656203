"""Finding the plan of any mask from its values, with one read of the device."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .plans import Band, Packed, Plan, Selection, WithBlind, select
from .segments import pack

# A long mask is evaluated in parts of this many entries, each of which takes about 10 bytes in passing.
ENTRIES_PER_PART = 2**25


class Reach(NamedTuple):
    """What the queries see, on the host."""

    first: Tensor  # [B, queries]
    last: Tensor
    counts: Tensor
    used: Tensor  # [B, keys]: whether any query sees the key


def read_plan(visible: Callable[[int, int], Tensor], shape: tuple[int, int, int], device: torch.device) -> Plan | None:
    """None if hydra has no calls for the mask.

    Args:
        visible: Gives the bool mask `[B, queries, keys]` of the queries from a start to a stop.
        shape: Of the whole mask.
    """
    reach = measure(visible, shape)
    plan, blind = fit(reach, device), reach.counts == 0
    return WithBlind(plan, blind[:, :, None, None].to(device)) if plan is not None and blind.any() else plan


def fit(reach: Reach, device: torch.device) -> Band | Selection | Packed | None:
    band = fit_band(reach, device)
    if band is not None and (band.starts is None or not torch.is_grad_enabled()):
        return band
    if torch.equal(reach.counts, reach.used.sum(1, keepdim=True).expand_as(reach.counts)):
        return select(reach.used.to(device))
    # Keys that nobody sees are left out, and the others numbered through all rows.
    ranks = reach.used.flatten().cumsum(0).view_as(reach.used)
    sees = reach.counts > 0
    low = (ranks.gather(1, reach.first) - 1) * sees
    high = ranks.gather(1, reach.last) * sees
    if not torch.equal(high - low, reach.counts):
        return None
    packed = pack(low.flatten(), high.flatten(), reach.used.flatten(), device)
    if packed is None or reach.counts.shape != reach.used.shape:
        return packed
    return packed._replace(cuts=find_cuts(reach).flatten().to(device))


def find_cuts(reach: Reach) -> Tensor:
    """For each token, whether those before it and those from it on see nothing of each other."""
    index = torch.arange(reach.counts.shape[1], device="cpu")
    first, last = (torch.where(reach.counts > 0, x, index) for x in (reach.first, reach.last))
    later_see_from = first.flip(1).cummin(1).values.flip(1)
    earlier_see_to = pad(last.cummax(1).values[:, :-1], (1, 0), value=-1)
    return (later_see_from >= index) & (earlier_see_to < index)


def measure(visible: Callable[[int, int], Tensor], shape: tuple[int, int, int]) -> Reach:
    batch, queries, keys = shape
    step = max(ENTRIES_PER_PART // (batch * keys), 1)
    firsts, lasts, counts, used = [], [], [], None
    for start in range(0, queries, step):
        part = visible(start, min(start + step, queries))
        marks = part.view(torch.uint8)
        firsts.append(marks.argmax(2))
        lasts.append(keys - 1 - marks.flip(2).argmax(2))
        counts.append(part.sum(2))
        used = part.any(1) if used is None else used | part.any(1)
    assert used is not None
    first, last, count, seen = torch.cat([*firsts, *lasts, *counts, used], 1).cpu().split([queries] * 3 + [keys], 1)
    return Reach(first, last, count, seen.bool())


def fit_band(reach: Reach, device: torch.device) -> Band | None:
    first, last, counts, used = reach
    queries, keys, sees = counts.shape[1], used.shape[1], counts > 0
    if not torch.equal((last - first + 1) * sees, counts):
        return None
    ends = ((last + 1) * sees).amax(1, keepdim=True)
    starts = torch.where(sees, first, ends).amin(1, keepdim=True)
    positions = ends + torch.arange(-queries, 0, device="cpu")
    widest = max(int(((positions - first) * sees).max()), 0) + 1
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
