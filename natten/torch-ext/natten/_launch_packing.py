"""The launch that comes before either pass over packed sequences. `_device.packing` says what it is for."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import _runtime
from ._device.packing import CHUNK, blank, put_in_order
from ._launcher import Launcher, Parameter, Type
from ._layouts import pointer_type
from ._problem import ceil_div

# This many blocks fill the memory bus.
BLOCKS_PER_MULTIPROCESSOR = 4


@triton.jit
def natten_begin_packed(
    q_offsets: tl.tensor, k_offsets: tl.tensor, ordered: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor,
    sizes: tl.tuple, count: tl.tensor, C_VALUE: tl.constexpr,
) -> None:  # fmt: skip
    overlap = put_in_order(q_offsets, k_offsets, ordered, count)
    blank(a, sizes[0], 0.0, overlap)
    blank(b, sizes[1], 0.0, overlap)
    blank(c, sizes[2], C_VALUE, overlap)


def begin_packed(
    q_offsets: Tensor, k_offsets: Tensor, results: Sequence[Tensor | None], last_value: float = 0.0
) -> tuple[Tensor, ...]:
    """Blank three results for the tokens outside all sequences, and return offsets that never fall.

    The results are dense and aligned, or None. They get zeros, except for the last, which gets `last_value`.
    """
    device = q_offsets.device
    count = len(q_offsets)
    ordered = _runtime.allocate((2, count), (count, 1), torch.int32)
    indices = q_offsets, k_offsets, ordered
    sizes = tuple(0 if result is None else result.numel() for result in results)
    most = BLOCKS_PER_MULTIPROCESSOR * _runtime.describe(device).multiprocessors
    blocks = min(ceil_div(max(*sizes, 1), CHUNK.value), most)
    pointers = *(pointer_type(x, 1) for x in indices), *(pointer_type(x, 16) for x in results)
    launcher = _launcher(pointers, last_value, device)
    launcher.launch(blocks, _runtime.current_stream(device.index), (*indices, *results), (sizes, count))
    return ordered.unbind()


@cache
def _launcher(pointers: tuple[Parameter, ...], last_value: float, device: torch.device) -> Launcher:
    return Launcher(natten_begin_packed, (*pointers, (Type("i64"),) * 3, Type("i32")), last_value)
