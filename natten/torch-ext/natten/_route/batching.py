"""The rule for `torch.vmap`: the mapped dim joins the batch, or else each sample gets a call of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

# All rows of a batch share these tensors, which have no batch dim.
SHARED = ("rpb", "cu_seqlens_q", "cu_seqlens_k")


def map_call(
    function: Callable[..., Sequence[Tensor]],
    size: int,
    names: Sequence[str],
    tensors: Sequence[Tensor | None],
    dims: Sequence[int | None],
    shared_result: bool = False,
) -> tuple[tuple[Tensor, ...], int]:
    """Return `function(*tensors)` for each of `size` samples, stacked, and the dim of the samples.

    Each tensor has a name, and its samples along its entry of `dims`, or None if they share it. The first has a batch
    dim. `shared_result` says that some result has none, so that one call would sum it over the samples.
    """
    stacks = [_samples_first(x, dim, size) for x, dim in zip(tensors, dims)]
    if shared_result or any(name in SHARED and dim is not None for name, dim in zip(names, dims)):
        if not size:
            raise NotImplementedError("natten cannot vmap over 0 samples of rpb, its derivatives, or packed lengths")
        results = [function(*(x if x is None else x[index] for x in stacks)) for index in range(size)]
        return tuple(map(torch.stack, zip(*results))), 0
    folded = [
        x if x is None or name in SHARED else stack.flatten(0, 1) for name, x, stack in zip(names, tensors, stacks)
    ]
    batch = stacks[0].shape[1]
    return tuple(x.unflatten(0, (size, batch)) for x in function(*folded)), 0


def _samples_first(x: Tensor | None, dim: int | None, size: int) -> Any:
    if x is None:
        return None
    return x.expand(size, *x.shape) if dim is None else x.movedim(dim, 0)
