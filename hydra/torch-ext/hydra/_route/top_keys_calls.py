"""Finding the prepared form of a call of `top_keys` by its signature. Only a new one is checked in full."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._call import scalars
from .._call.top_keys import Indexer, check_address, check_indexer, check_sizes, named_tensors
from .._common import prepared
from .._common.torch_state import SURELY_MEMORY, refuse_freed
from . import calls


def run(indexer: Indexer, count: int, max_keys: int, whole_pages: bool) -> Tensor:
    """Run a call whose tensors have memory."""
    try:
        signature = _signature(indexer, count)
    except AttributeError:
        check_indexer(indexer)  # This names the argument that is None.
        raise
    call = prepared.known.get(signature)
    if call is None:
        check_indexer(indexer)
    max_keys = scalars.count("max_keys", max_keys, 0)  # A traced one has not been checked yet.
    check_sizes(indexer, max_keys, whole_pages)
    check_address(indexer.k)
    if any(x is not None and x.data_ptr() <= SURELY_MEMORY for x in indexer):
        refuse_freed(named_tensors(indexer))
    if call is None:
        call = prepared.remember(signature, calls.backend(indexer.q).prepare_top_keys(indexer, count))
    return call(indexer, max_keys)


def _signature(indexer: Indexer, count: int) -> tuple[Any, ...]:
    """Return all that `check_indexer` and a plan depend on. It leaves out the first dim of k and k_scales."""
    q, k, weights, starts, ends, k_scales, block_table = indexer
    return (
        Indexer,
        count,
        q.data_ptr() & 15,
        k.data_ptr() & 15,
        *[x if x is None else (x.shape[1:], x.stride(), x.dtype, x.device) for x in (k, k_scales)],
        *[
            x if x is None else (x.shape, x.stride(), x.dtype, x.device)
            for x in (q, weights, starts, ends, block_table)
        ],
    )
