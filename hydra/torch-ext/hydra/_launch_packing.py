"""The launch that comes before either pass over a packed batch. `_device.packing` says what it is for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton.language as tl
from torch import Tensor

from . import _runtime
from ._arguments import Extras
from ._device.packing import CHUNK, blank, put_in_order
from ._device.specialisation import specialised_on
from ._launcher import launcher_for
from ._problem import ceil_div

# This many blocks fill the memory bus.
BLOCKS_PER_MULTIPROCESSOR = 4


@dataclass(frozen=True)
class Variant:
    warps: int = 4
    stages: int = 1
    registers: int | None = None
    dependent_launch: bool = False


VARIANT = Variant()


@specialised_on("a", "b", "c", "d")
def hydra_begin_packed(
    q_starts: tl.tensor, k_starts: tl.tensor, ordered: tl.tensor,
    a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor,
    a_size: tl.int64, b_size: tl.int64, c_size: tl.int64, d_size: tl.int64,
    d_value: tl.float32, count: tl.int32,
    V: tl.constexpr,
) -> None:  # fmt: skip
    overlap = put_in_order(q_starts, k_starts, ordered, count)
    blank(a, a_size, 0.0, overlap)
    blank(b, b_size, 0.0, overlap)
    blank(c, c_size, 0.0, overlap)
    blank(d, d_size, d_value, overlap)


def begin_packed(extras: Extras, results: Sequence[Tensor | None], last_value: float = 0.0) -> Extras:
    """Blank four results for the tokens outside all sequences, and return `extras` with starts that never fall.

    The results are dense and aligned, or None. They get zeros, except for the last, which gets `last_value`.
    """
    assert extras.q_starts is not None
    device = extras.q_starts.device
    count = len(extras.q_starts)
    ordered = _runtime.allocate((2, count), (count, 1), torch.int32)
    tensors = extras.q_starts, extras.k_starts, ordered, *results
    sizes = [0 if result is None else result.numel() for result in results]
    most = BLOCKS_PER_MULTIPROCESSOR * _runtime.describe(device).multiprocessors
    blocks = min(ceil_div(max(*sizes, 1), CHUNK.value), most)
    launcher = launcher_for(hydra_begin_packed, VARIANT, device, _runtime.dtypes_of(tensors))
    arguments = *launcher.pointers(tensors), *sizes, last_value, count
    launcher.launch(blocks, _runtime.current_stream(device.index), arguments)
    q_starts, k_starts = ordered.unbind()
    return extras._replace(q_starts=q_starts, k_starts=k_starts)
