"""What all launches share: the GPU, its memory, and how tensors lie in it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ._arguments import Extras, Options, heads_first
from ._checks import FP8
from ._problem import Gpu, Layout, Problem

# The public equivalents each add a microsecond or more to a call.
current_device = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_stream = getattr(torch._C, "_cuda_getCurrentRawStream", lambda at: torch.cuda.current_stream(at).cuda_stream)
allocate = getattr(
    torch._C._dynamo.guards,
    "_empty_strided_cuda",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
)

Strides = tuple[int, ...]


@cache
def describe(device: torch.device) -> Gpu:
    properties: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip or properties.major < 8:
        raise ValueError(
            f"q is on a {properties.name}, but hydra needs an NVIDIA GPU of compute capability 8.0 or newer"
        )
    capability = properties.major, properties.minor
    transfers, bits = 2e3 * getattr(properties, "memory_clock_rate", 0), getattr(properties, "memory_bus_width", 0)
    return Gpu(
        capability, properties.multi_processor_count, properties.shared_memory_per_block_optin, transfers * bits / 8
    )


def layout_of(tensor: Tensor, fixed_dims: Sequence[int]) -> tuple[Strides, Layout]:
    """Of a tensor that is heads first. A dim of size 1 that cannot grow may have any stride, so it gets a good one."""
    b, h, t, d = strides = tensor.stride()
    spare = 15 if tensor.dtype is FP8 else 7
    if (b | h | t) & spare or not (b and h and t):
        b, h, t, d = (16 if dim in fixed_dims and tensor.shape[dim] == 1 else strides[dim] for dim in range(4))
    if tensor.data_ptr() & 15:
        layout = Layout.UNALIGNED
    elif (b | h | t) & spare or d != 1:
        layout = Layout.BASE_ALIGNED
    else:
        layout = Layout.MAPPABLE if b and h and t else Layout.ROWS_ALIGNED
    return (b, h, t, d), layout


def boxes(tensor: Tensor, shape: Sequence[int], strides: Strides, tile: tuple[int, int], spare: Tensor) -> Any:
    """A tensor map for one head's tiles of tokens by dims. `shape` and `strides` are heads first."""
    if 0 in shape:  # A tensor map cannot be empty. With no tokens, nothing reads through it.
        tensor, shape, strides = spare, (1, 1, 1, 8), (8, 8, 8, 1)
    return tensor_map(TensorDescriptor, _map_defaults(tile), base=tensor, shape=shape, strides=strides)


def tensor_map(kind: type, defaults: dict[str, Any], **fields: Any) -> Any:
    """Made without its constructor, whose checks take longer than a launch. `layout_of` has made them."""
    made: Any = object.__new__(kind)
    vars(made).update(defaults, **fields)
    return made


@cache
def _map_defaults(tile: tuple[int, int]) -> dict[str, Any]:
    return vars(TensorDescriptor.from_tensor(torch.empty(1, 1, *tile, device="meta"), [1, 1, *tile]))


def wants_tf32(dtype: torch.dtype) -> bool:
    return dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"


def problem_of(q: Tensor, k: Tensor, extras: Extras, options: Options) -> Problem:
    """With the best layouts, which the caller corrects."""
    batch, heads, tokens, head_dim = heads_first(q, options).shape
    queries, packed = tokens, 0
    if extras.q_starts is not None:
        batch, packed = len(extras.q_starts) - 1, tokens
        # The longest sequence is a property of the batch, so a batch-invariant plan assumes a middling one.
        queries = 1024 if options.invariant else options.max_queries if 0 < options.max_queries < tokens else tokens
    return Problem(
        batch, heads, queries, head_dim, heads_first(k, options).shape[1], q.dtype.itemsize, wants_tf32(q.dtype),
        Layout.MAPPABLE, Layout.MAPPABLE, options, extras.indirect, packed,
        page_size=0 if extras.table is None else k.shape[1], fp8=k.dtype is FP8,
    )  # fmt: skip


def dtypes_of(tensors: Sequence[Tensor | None]) -> tuple[torch.dtype | None, ...]:
    return tuple(None if tensor is None else tensor.dtype for tensor in tensors)


def first_stride(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.stride(0)


def lost_strides(extras: Extras) -> Strides:
    return (0, 0) if extras.lost is None else extras.lost.stride()


def contiguous(shape: Sequence[int], dtype: torch.dtype) -> tuple[tuple[int, ...], Strides, torch.dtype]:
    """The arguments of `allocate`."""
    strides = [1]
    for size in reversed(shape[1:]):
        strides.insert(0, strides[0] * max(size, 1))
    return tuple(shape), tuple(strides), dtype
