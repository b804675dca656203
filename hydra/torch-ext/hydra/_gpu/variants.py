"""Which sizes of a call on pages need kernels of their own."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from itertools import product

from torch import Tensor

from .._call.arguments import Extras, Options
from . import choose
from .layouts import cache_size_of, forward_call, place_forward

# The plans of larger batches repeat those of smaller ones.
MAX_DISTINCT_BATCH = 1024


def sizes_to_compile(
    q: Tensor, k: Tensor, v: Tensor, extras: Extras, options: Options, queries: Sequence[int]
) -> list[tuple[int, int]]:
    """Return the first batch size and number of queries that need each set of kernels, for calls like this one."""
    call = forward_call(q, k, v, extras, options)
    call, _ = place_forward(call, q, k, v, cache_size_of(k, extras, options))
    first: dict[Hashable, tuple[int, int]] = {}
    for batch, count in product(range(1, MAX_DISTINCT_BATCH + 1), queries):
        problem = call.problem._replace(batch=batch, queries=count)
        first.setdefault(choose.paged_config(problem, call.gpu), (batch, count))
    return list(first.values())
