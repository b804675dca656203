"""Giving an e4m3 q to kernels that read 16-bit queries, at no cost in memory.

The output is in bf16, which holds e4m3 exactly. If it has q's shape, q is widened into it, and the kernels attend in
place. That relies on two things, which a kernel that gets such a q must keep:

- A row of q is read only for its own row of the output.
- That row is written once, after every split of its keys has read it.

Each run widens for itself, because one that fails partway is followed by the other family's, on the same output.
It allocates its own scratch first, so that a lack of memory seldom raises after the caller's buffer was written.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from .._call.checks import FP8, output_dtype
from .._call.writing import copy_into
from .._common import prepared, runtime
from .._common.integers import ceil_div
from .._common.launcher import Launcher
from .._common.parameters import ALIGNED, Type, per_call, pointer
from .._device.widening import hydra_widen


@dataclass(frozen=True)
class WideningConfig:
    native_fp8: bool
    dependent_launch: bool
    elements: int = 4096  # A block converts so many.


def widened(q: Tensor, out: Tensor, in_place: bool = True) -> Tensor:
    """Return the q for the kernels. A run that blanks all of `out` before it attends cannot do that `in_place`."""
    if q.dtype is not FP8:
        return q
    wide = out if in_place and out.shape == q.shape else out.new_empty(q.shape)
    if not q.is_contiguous() or (q.data_ptr() | q.numel()) % ALIGNED:
        return copy_into(wide, q)
    key = WideningConfig, q.device
    launcher = prepared.known.get(key) or prepared.remember(key, _launcher(q.device))
    blocks = ceil_div(q.numel(), launcher.config.elements)
    launcher.run(blocks, runtime.current_stream(q.get_device()), codes=q, wide=wide, size=q.numel())
    return wide


def _launcher(device: torch.device) -> Launcher:
    gpu = runtime.describe(device)
    return Launcher(
        hydra_widen,
        WideningConfig(native_fp8=gpu.has_fp8, dependent_launch=gpu.uses_dependent_launch),
        device,
        codes=pointer("codes", FP8, ALIGNED),
        wide=pointer("wide", torch.bfloat16, ALIGNED),
        size=per_call("size", Type("i64", divisor=ALIGNED)),
    )


def as_widened(q: Tensor) -> Tensor:
    """Return a tensor without memory that is laid out as `widened` lays out an e4m3 `q`."""
    return torch.empty(q.shape, dtype=output_dtype(q), device="meta")
