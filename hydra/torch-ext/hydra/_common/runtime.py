# Generated from common/runtime.py by `scripts/run sync`. Edit that file, not this one.
"""What a launch needs of torch's CUDA runtime: the GPU, the stream and memory.

Callers write `runtime.allocate(...)` and so on, because the tests replace these functions to run without a GPU.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch

from . import PACKAGE
from .gpu import Gpu

# The public equivalents each add a microsecond or more to a call.
current_device = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_stream = getattr(torch._C, "_cuda_getCurrentRawStream", lambda at: torch.cuda.current_stream(at).cuda_stream)
allocate = getattr(
    torch._C._dynamo.guards,
    "_empty_strided_cuda",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
)
zero_all = torch._foreach_zero_  # One launch clears several tensors.


class TensorLayout(NamedTuple):
    """A tensor without its memory. The fields are the arguments of `allocate`."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


def contiguous(shape: Sequence[int], dtype: torch.dtype) -> TensorLayout:
    strides = [1]
    for size in reversed(shape[1:]):
        strides.insert(0, strides[0] * max(size, 1))
    return TensorLayout(tuple(shape), tuple(strides), dtype)


@cache
def describe(device: torch.device) -> Gpu:
    properties: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip or properties.major < 8:
        raise NotImplementedError(
            f"{device} is a {properties.name}, but {PACKAGE} needs an NVIDIA GPU of compute capability 8.0 or newer"
        )
    transfers_per_second = 2e3 * getattr(properties, "memory_clock_rate", 0)
    return Gpu(
        capability=(properties.major, properties.minor),
        multiprocessors=properties.multi_processor_count,
        shared_memory=properties.shared_memory_per_block_optin,
        bandwidth=transfers_per_second * getattr(properties, "memory_bus_width", 0) / 8,
    )
