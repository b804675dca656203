"""What a launch needs of torch: the GPU, the stream and memory."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch

from ._tuning import Gpu

# The public equivalents each add a microsecond or more to a call.
current_device = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_stream = getattr(torch._C, "_cuda_getCurrentRawStream", lambda at: torch.cuda.current_stream(at).cuda_stream)
allocate = getattr(
    torch._C._dynamo.guards,
    "_empty_strided_cuda",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
)


@cache
def describe(device: torch.device) -> Gpu:
    properties: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip or properties.major < 8:
        raise NotImplementedError(
            f"query is on a {properties.name}, but natten needs an NVIDIA GPU of compute capability 8.0 or newer"
        )
    return Gpu((properties.major, properties.minor), properties.multi_processor_count)


def tf32_allowed() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def dense(shape: tuple[int, ...], dtype: torch.dtype) -> tuple[tuple[int, ...], tuple[int, ...], torch.dtype]:
    """The arguments of `allocate` for a contiguous tensor."""
    return tuple(shape), torch.empty(shape, device="meta").stride(), dtype
