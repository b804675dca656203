"""The route of `top_keys`: to its operator, or to a prepared call. Its result is integers, so it has no gradient."""

from __future__ import annotations

from torch import Tensor

from .._call.top_keys import Indexer, check_indexer, check_sizes
from .._common.torch_state import needs_operator, refuse_transforms
from .top_keys_calls import run


def choose_keys(indexer: Indexer, count: int, max_keys: int, whole_pages: bool) -> Tensor:
    refuse_transforms()
    if not needs_operator(indexer):
        return run(indexer, count, max_keys, whole_pages)
    check_indexer(indexer)
    check_sizes(indexer, max_keys, whole_pages)
    from . import top_keys_operator  # This needs a build.

    return top_keys_operator.top_keys(*[x if x is None else x.detach() for x in indexer], count, max_keys, whole_pages)
