"""Cutting a mask in which each query sees one run of keys into packed sequences. All of this runs on the host.

From one query to the next, each end of the run stays or moves on by one key. As long as that step repeats, the queries
form a sequence with one of FlashAttention's windows. Padding, packing, chunks and blocks of image tokens are all so.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from .plans import Packed, Sequences

# A step is twice the move of the run's start, plus the move of its end. It is 0 if the run stays.
GROW = 1
SHRINK = 2
SLIDE = 3
JUMP = -1  # Any other move begins a new sequence.
# Each sequence takes its own copy of its keys. A mask is refused if the copies exceed both of these.
MAX_COPIES_OF_A_KEY = 32
MAX_COPIED_KEYS = 2**16


def pack(low: Tensor, high: Tensor, used: Tensor, device: torch.device) -> Packed | None:
    """Return the packed calls for a mask, or None if they would copy too many keys.

    Query `i` sees the keys from `low[i]` up to `high[i]`, counted among the `used` ones.
    """
    steps, causal_window_left = find_steps(low, high)
    previous = steps.roll(1)
    # A sequence begins at a jump, or where the step changes. Its second query may take any step.
    begins = (steps == JUMP) | ((steps != previous) & (previous != JUMP))
    first = begins.nonzero()[:, 0]
    queries = pad(first, (0, 1), value=len(low)).diff()
    last = first + queries - 1
    keys = high[last] - low[first]
    if int(keys.sum()) > max(MAX_COPIES_OF_A_KEY * len(used), MAX_COPIED_KEYS):
        return None

    kinds = torch.where((queries == 1) | (keys == 0), GROW, steps[last])
    window_left = torch.where(kinds == SLIDE, (high - low)[last] - 1, -1)
    window_left = window_left.masked_fill(kinds == GROW, causal_window_left).masked_fill(kinds == SHRINK, 0)
    window_right = torch.where((kinds == GROW) | (kinds == SLIDE), 0, -1)
    # A shrinking run is continued down to its last key, by spare queries, so that all of them share one window.
    slots = torch.where(kinds == SHRINK, keys, queries)

    calls = []
    places = torch.empty_like(low)
    done = 0
    key_places = used.nonzero()[:, 0]
    for left, right in sorted(set(zip(window_left.tolist(), window_right.tolist()))):
        chosen = (window_left == left) & (window_right == right)
        q_starts, k_starts = (pad(x[chosen].cumsum(0), (1, 0)) for x in (slots, keys))
        places[ranges(first[chosen], queries[chosen])] = done + ranges(q_starts[:-1], queries[chosen])
        done += int(q_starts[-1])
        query_index = ranges(first[chosen], slots[chosen]).clamp(max=len(low) - 1)
        key_index = key_places[ranges(low[first][chosen], keys[chosen])]
        call = Sequences(
            window_size=(left, right),
            q_starts=q_starts.to(device, torch.int32),
            k_starts=k_starts.to(device, torch.int32),
            longest=int(slots[chosen].max()),
            queries=unless_in_order(query_index, len(low), device),
            keys=unless_in_order(key_index, len(used), device),
        )
        calls.append(call)
    return Packed(tuple(calls), unless_in_order(places, done, device))


def find_steps(low: Tensor, high: Tensor) -> tuple[Tensor, int]:
    """Return each query's step from the one before it, and how far back the sequences that grow may see."""
    moves = torch.stack([low, high]).diff()
    steps = torch.where(((moves == 0) | (moves == 1)).all(0), 2 * moves[0] + moves[1], JUMP)
    steps = pad(steps, (1, 0), value=JUMP)
    # A run that grows to the greatest width and then slides is a single sequence with a sliding window.
    widest = int((high - low).max())
    full = (steps == SLIDE) & (high - low == widest)
    return steps.masked_fill(full, GROW), widest - 1 if full.any() else -1


def ranges(starts: Tensor, counts: Tensor) -> Tensor:
    """Return `counts[i]` consecutive numbers from each `starts[i]` on, all in one vector."""
    offsets = (starts - counts.cumsum(0) + counts).repeat_interleave(counts)
    return offsets + torch.arange(len(offsets), device="cpu")


def unless_in_order(index: Tensor, total: int, device: torch.device) -> Tensor | None:
    return None if torch.equal(index, torch.arange(total, device="cpu")) else index.to(device)
