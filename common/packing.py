"""The launch that comes before either pass over packed sequences. `device.packing` says what it is for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from . import prepared, runtime
from .device.packing import CHUNK, Blank, begin_packed_batch
from .integers import ceil_div
from .launcher import Launcher
from .parameters import ALIGNED, INT32, INT64, per_call, pointer

# This many blocks fill the memory bus.
BLOCKS_PER_MULTIPROCESSOR = 4


@dataclass(frozen=True)
class PackingConfig:
    stages: int = 1


def begin_packed(
    inputs: Any,
    zeroed: Sequence[Tensor | None],
    lse: Tensor | None = None,
    limits: tuple[int, int] | None = None,
) -> Any:
    """Fill results for the tokens outside all sequences, and return `inputs` with offsets that never fall.

    `inputs` is a NamedTuple with the fields `cu_seqlens_q` and `cu_seqlens_k`, which may be None. The results must be
    dense and aligned. Those in `zeroed` get zeros, and `lse` gets -inf. `limits` are the highest offsets that the
    queries and the keys may have. Without them, offsets that are out of range are clamped.
    """
    cu_seqlens_q = inputs.cu_seqlens_q
    cu_seqlens_k = cu_seqlens_q if inputs.cu_seqlens_k is None else inputs.cu_seqlens_k
    fills = [(x, 0.0) for x in zeroed if x is not None]
    if lse is not None:
        fills.append((lse, -torch.inf))
    device = cu_seqlens_q.device
    kinds = tuple((x.dtype, value) for x, value in fills)
    signature = begin_packed, device, cu_seqlens_q.dtype, cu_seqlens_k.dtype, kinds, limits is None
    launcher = prepared.known.get(signature)
    if launcher is None:
        launcher = prepared.remember(signature, _launcher(cu_seqlens_q, cu_seqlens_k, kinds, limits is not None))

    results: dict[str, Any] = {}
    largest = 1
    for index, (x, _) in enumerate(fills):
        results[f"result_{index}"] = x
        results[f"size_{index}"] = x.numel()
        largest = max(largest, x.numel())
    q_limit, k_limit = limits or (None, None)
    count = len(cu_seqlens_q)
    ordered = runtime.allocate((2, count), (count, 1), torch.int32)
    launcher.run(
        min(ceil_div(largest, CHUNK.value), BLOCKS_PER_MULTIPROCESSOR * runtime.describe(device).multiprocessors),
        runtime.current_stream(device.index),
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        ordered=ordered,
        count=count,
        q_limit=q_limit,
        k_limit=k_limit,
        **results,
    )
    cu_seqlens_q, cu_seqlens_k = ordered.unbind()
    if inputs.cu_seqlens_k is None:
        return inputs._replace(cu_seqlens_q=cu_seqlens_q)
    return inputs._replace(cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)


def _launcher(
    cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, kinds: Sequence[tuple[torch.dtype, float]], limited: bool
) -> Launcher:
    limit_type = INT32 if limited else None
    blanks = tuple(
        Blank(pointer=pointer(f"result_{index}", dtype, ALIGNED), size=per_call(f"size_{index}", INT64), value=value)
        for index, (dtype, value) in enumerate(kinds)
    )
    return Launcher(
        begin_packed_batch,
        PackingConfig(),
        cu_seqlens_q.device,
        cu_seqlens_q=pointer("cu_seqlens_q", cu_seqlens_q),
        cu_seqlens_k=pointer("cu_seqlens_k", cu_seqlens_k),
        ordered=pointer("ordered", torch.int32),
        count=per_call("count", INT32),
        limits=(per_call("q_limit", limit_type), per_call("k_limit", limit_type)),
        blanks=blanks,
    )
