"""Argument checks, which raise the kinds of error that NATTEN does. They read metadata only, and Dynamo traces them."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, Optional, Union

import torch
from torch import Tensor

from .._common.eight_bit import formats
from .arguments import MAX_LENGTH, PUBLIC_NAMES, Axis, Inputs, Spec, full_axis, unflatten_axes
from .schedules import check_schedule

Sizes = Union[int, Sequence[int]]
Flags = Optional[Union[bool, Sequence[bool]]]

GPU_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
INTEGER_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
BACKENDS = ("cutlass", "hopper", "blackwell", "flex")
# This is float32's range, with room for a factor of log2(e).
MIN_SCALE = 1e-37
MAX_SCALE = 1e38


def check_neighborhood(
    inputs: Inputs,
    kernel_size: Any,
    stride: Any,
    dilation: Any,
    is_causal: Any,
    circular: Any,
    scale: Any,
    backend: Any,
    kernel_schedule: Any,
    precision: Any,
) -> Spec:
    """Check a call of `na1d`, `na2d` or `na3d`, and return its spec."""
    spec = _check_grids(
        inputs, scale, kernel_size=kernel_size, stride=stride, dilation=dilation, is_causal=is_causal, circular=circular
    )
    grid = inputs.k.shape[1:-2]
    axes = _place_queries(spec.axes, inputs.q.shape[1:-2], grid)
    if inputs.grid_sizes is None:
        check_fit(axes, grid)
    else:  # The samples' own sizes count, not that of the grid which they were padded to.
        _check_reach(axes)
    # NATTEN hands a window that covers the grid to `attention`, and never looks at the backend's name.
    if backend is not None and any(axis.window < length for axis, length in zip(axes, grid)):
        _check_backend(backend, "fna")
    check_schedule(kernel_schedule)
    eight_bit = formats.is_asked_for(precision)
    if eight_bit:
        _check_eight_bit(inputs, axes)
    return Spec(axes, spec.scale, eight_bit=eight_bit)


def _check_eight_bit(inputs: Inputs, axes: tuple[Axis, ...]) -> None:
    formats.check_operands({"query": inputs.q, "value": inputs.v})
    formats.refuse_options(
        {
            "rpb": inputs.rpb is not None,
            "grid_sizes": inputs.grid_sizes is not None,
            "circular": any(axis.circular for axis in axes),
        }
    )
    formats.refuse_gradients({name: x for name, x in zip(PUBLIC_NAMES, inputs) if x is not None})


def check_slab(
    inputs: Inputs, scale: Any, kernel_size: Any, stride: Any, dilation: Any, is_causal: Any, circular: Any
) -> Spec:
    """Check one slab of a sharded grid, which the window need not fit in."""
    spec = _check_grids(
        inputs, scale, kernel_size=kernel_size, stride=stride, dilation=dilation, is_causal=is_causal, circular=circular
    )
    for index, length in enumerate(inputs.q.shape[1:-2]):
        check_same(f"the length of axis {index}", "key", inputs.k.shape[1 + index], "query", length)
    return spec


def check_patch(inputs: Inputs, axes: list[int], scale: Any) -> Spec:
    """Return the spec of a checked slab's queries against its patch of keys, given the flattened axes."""
    return Spec(unflatten_axes(axes), _scale(scale, inputs.q))


def _check_grids(
    inputs: Inputs, scale: Any, kernel_size: Any, stride: Any, dilation: Any, is_causal: Any, circular: Any
) -> Spec:
    """Check all but how the window, the queries' grid and the keys' grid fit together."""
    _check_qkv(inputs, (4, 5, 6), "[batch, *grid, heads, head_dim] with 1 to 3 grid axes")
    _check_additional(inputs)
    axes = check_window(inputs.q.ndim - 3, kernel_size, stride, dilation, is_causal, circular)
    if inputs.rpb is not None:
        check_bias("rpb", inputs.rpb, inputs.q, inputs.q.shape[-2], axes)
    if inputs.padding is not None:
        _check_padding("key_padding_mask", inputs.padding, inputs.k, "[batch, *grid]")
    if inputs.extra_padding is not None:
        if inputs.extra_k is None:
            raise ValueError("additional_padding_mask needs additional_keys and additional_values")
        _check_padding("additional_padding_mask", inputs.extra_padding, inputs.extra_k, "[batch, additional tokens]")
    if inputs.grid_sizes is not None:
        check_grid_sizes(inputs.grid_sizes, "query", inputs.q, len(axes))
    return Spec(axes, _scale(scale, inputs.q))


def _place_queries(axes: tuple[Axis, ...], q_grid: Sequence[int], k_grid: Sequence[int]) -> tuple[Axis, ...]:
    """Return the axes with the offsets that make the queries the last positions of the keys' grid."""
    placed = []
    for index, axis in enumerate(axes):
        queries = q_grid[index]
        keys = k_grid[index]
        if queries == keys:
            placed.append(axis)
        elif queries < keys and axis.causal:
            placed.append(Axis(axis.window, axis.stride, axis.dilation, causal=True, offset=keys - queries))
        else:
            raise ValueError(
                f"key and query must agree in the length of axis {index}, got {keys} and {queries}. "
                "query may be shorter than key only along an axis that is_causal marks, and never longer"
            )
    return tuple(placed)


def check_attention(inputs: Inputs, is_causal: Any, scale: Any, backend: Any, kernel_schedule: Any) -> Spec:
    """Check a call of `attention`, and return its spec."""
    _check_qkv(inputs, (4,), "[batch, tokens, heads, head_dim]")
    if not isinstance(is_causal, bool):
        raise ValueError(f"is_causal must be a bool, got {is_causal!r}")
    if backend is not None:
        _check_backend(backend, "fmha")
    check_schedule(kernel_schedule)
    return Spec((full_axis(is_causal),), _scale(scale, inputs.q))


def check_window(
    rank: int, kernel_size: Any, stride: Any, dilation: Any, is_causal: Any, circular: Any = False
) -> tuple[Axis, ...]:
    """Check the window's arguments, each a single value or one for each axis, and return the axes."""
    windows = _sizes("kernel_size", kernel_size, rank)
    strides = _sizes("stride", 1 if stride is None else stride, rank)
    dilations = _sizes("dilation", 1 if dilation is None else dilation, rank)
    causal = _flags("is_causal", is_causal, rank)
    wraps = _flags("circular", circular, rank)
    for index in range(rank):
        if causal[index] and wraps[index]:
            raise ValueError(f"circular and is_causal exclude each other, but axis {index} has both")
        if strides[index] > windows[index]:
            raise ValueError(
                f"stride must not exceed kernel_size, but axis {index} has "
                f"stride {strides[index]} and kernel_size {windows[index]}"
            )
    return tuple(
        Axis(window=windows[i], stride=strides[i], dilation=dilations[i], causal=causal[i], circular=wraps[i])
        for i in range(rank)
    )


def check_fit(axes: tuple[Axis, ...], grid: Sequence[int], hint: str = "") -> None:
    """Check that each window fits in the grid. `hint` ends the message if one is too large."""
    for index, axis in enumerate(axes):
        if axis.window * axis.dilation > grid[index]:
            raise ValueError(
                f"kernel_size x dilation must fit in the grid, but axis {index} has length {grid[index]} and "
                f"kernel_size {axis.window} x dilation {axis.dilation} is {axis.window * axis.dilation}{hint}"
            )
        if axis.circular and axis.stride > 1 and grid[index] % (axis.stride * axis.dilation):
            raise ValueError(
                f"a circular axis with a stride must be a multiple of stride x dilation long, but axis {index} has "
                f"length {grid[index]}, stride {axis.stride} and dilation {axis.dilation}"
            )


def _check_reach(axes: tuple[Axis, ...]) -> None:
    for index, axis in enumerate(axes):
        if axis.window * axis.dilation >= MAX_LENGTH:
            raise ValueError(
                f"kernel_size x dilation must be below {MAX_LENGTH}, but axis {index} has "
                f"kernel_size {axis.window} and dilation {axis.dilation}"
            )


def check_grid_sizes(sizes: Any, name: str, x: Tensor, rank: int) -> None:
    """Check all but the entries of the sizes for a batch `x`, which errors call `name`."""
    check_dense("grid_sizes", sizes)
    if sizes.dtype not in INTEGER_DTYPES:
        raise ValueError(f"grid_sizes must be an integer tensor, such as int32 or int64; got {sizes.dtype}")
    if list(sizes.shape) != [x.shape[0], rank]:
        raise ValueError(
            f"grid_sizes must have shape [batch, grid axes], here {[x.shape[0], rank]}, got {list(sizes.shape)}"
        )
    check_same("the device", "grid_sizes", sizes.device, name, x.device)


def check_bias(name: str, bias: Any, q: Tensor, heads: int, axes: tuple[Axis, ...]) -> None:
    check_dense(name, bias)
    shape = [heads, *[2 * axis.window - 1 for axis in axes]]
    if list(bias.shape) != shape:
        raise ValueError(
            f"{name} must have shape {shape}: the query's heads, then 2 x kernel_size - 1 for each axis; "
            f"got {list(bias.shape)}"
        )
    if bias.dtype not in (*GPU_DTYPES, torch.float64):
        raise ValueError(f"{name} must be bfloat16, float16, float32 or float64, got {bias.dtype}")
    check_same("the device", name, bias.device, "query", q.device)


def check_dense(name: str, x: Any) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    if x.layout is not torch.strided or x.is_nested:
        raise NotImplementedError(f"{name} must be a dense tensor, not a sparse or nested one")


def check_supported(name: str, x: Tensor) -> None:
    """Check that a backend takes this tensor's dtype and device, which the call's other tensors must share."""
    if not (x.is_cuda or x.is_cpu or x.is_meta):
        raise NotImplementedError(f"{name} must be on a CUDA device or the CPU, got {x.device}")
    if x.dtype not in GPU_DTYPES and (x.is_cuda or x.dtype is not torch.float64):
        raise NotImplementedError(f"{name} must be bfloat16, float16, float32 or, on the CPU, float64; got {x.dtype}")


def _check_qkv(inputs: Inputs, ranks: tuple[int, ...], form: str) -> None:
    q = inputs.q
    k = inputs.k
    v = inputs.v
    for name, x in (("query", q), ("key", k), ("value", v)):
        check_dense(name, x)
        if x.ndim not in ranks:
            raise ValueError(f"{name} must have shape {form}, got {list(x.shape)}")
        check_same("the rank", name, x.ndim, "query", q.ndim)
        _check_like_query(name, x, q)
        if x.shape[-2] == 0 or x.shape[-1] == 0:
            raise ValueError(f"{name} must have at least one head and one dim, got shape {list(x.shape)}")
    check_supported("query", q)
    check_same("the head dim", "key", k.shape[-1], "query", q.shape[-1])
    check_same("the number of heads", "value", v.shape[-2], "key", k.shape[-2])
    for index in range(q.ndim - 3):
        check_same(f"the length of axis {index}", "value", v.shape[1 + index], "key", k.shape[1 + index])
    if q.shape[-2] % k.shape[-2]:
        raise ValueError(f"query has {q.shape[-2]} heads, which is not a multiple of key's {k.shape[-2]}")


def _check_additional(inputs: Inputs) -> None:
    extra_k = inputs.extra_k
    extra_v = inputs.extra_v
    if extra_k is None and extra_v is None:
        return
    if extra_k is None or extra_v is None:
        raise ValueError("additional_keys and additional_values must be given together")
    for name, x, model_name, model in (
        ("additional_keys", extra_k, "key", inputs.k),
        ("additional_values", extra_v, "value", inputs.v),
    ):
        check_dense(name, x)
        if x.ndim != 4:
            raise ValueError(f"{name} must have shape [batch, tokens, heads, head_dim], got {list(x.shape)}")
        _check_like_query(name, x, inputs.q)
        check_same("the number of heads", name, x.shape[-2], model_name, model.shape[-2])
        check_same("the head dim", name, x.shape[-1], model_name, model.shape[-1])
    check_same("the number of tokens", "additional_values", extra_v.shape[1], "additional_keys", extra_k.shape[1])


def _check_padding(name: str, padding: Any, keys: Tensor, form: str) -> None:
    check_dense(name, padding)
    if padding.dtype is not torch.bool:
        raise ValueError(f"{name} must be a bool tensor, True for the keys to ignore; got {padding.dtype}")
    if list(padding.shape) != list(keys.shape[:-2]):
        raise ValueError(f"{name} must have shape {form}, here {list(keys.shape[:-2])}, got {list(padding.shape)}")
    check_same("the device", name, padding.device, "query", keys.device)


def _check_like_query(name: str, x: Tensor, q: Tensor) -> None:
    check_same("the dtype", name, x.dtype, "query", q.dtype)
    check_same("the device", name, x.device, "query", q.device)
    check_same("the batch size", name, x.shape[0], "query", q.shape[0])
    for index, length in enumerate(x.shape[1:-2]):
        if length > MAX_LENGTH:
            raise ValueError(f"{name} has length {length} along axis {index}, and the limit is {MAX_LENGTH}")


def check_same(what: str, name: str, value: object, other_name: str, other: object) -> None:
    if value != other:
        raise ValueError(f"{name} and {other_name} must agree in {what}, got {value} and {other}")


def _per_axis(name: str, value: Any, rank: int) -> Sequence[Any]:
    if isinstance(value, (str, bytes)) or not isinstance(value, Sequence):
        return (value,) * rank
    if len(value) != rank:
        raise ValueError(f"{name} must have one entry for each of the {rank} grid axes, got {len(value)}: {value!r}")
    return value


def _flags(name: str, value: Any, rank: int) -> Sequence[bool]:
    flags = _per_axis(name, False if value is None else value, rank)
    for index, flag in enumerate(flags):
        if not isinstance(flag, bool):
            raise ValueError(f"{name} must be a bool or {rank} of them, but axis {index} has {flag!r}")
    return flags


def _sizes(name: str, value: Any, rank: int) -> list[int]:
    sizes: list[Any] = []
    for index, size in enumerate(_per_axis(name, value, rank)):
        if isinstance(size, bool) or not isinstance(size, (int, torch.SymInt, Integral)):
            raise ValueError(f"{name} must be an int or {rank} of them, but axis {index} has {size!r}")
        if size < 1:
            raise ValueError(f"{name} must be at least 1, but axis {index} has {size}")
        sizes.append(size if isinstance(size, (int, torch.SymInt)) else int(size))
    return sizes


def _scale(scale: Any, q: Tensor) -> float:
    """Return the softmax scale. Both None and 0 mean the default."""
    if scale is not None and (isinstance(scale, bool) or not isinstance(scale, (float, int, Real))):
        raise TypeError(f"scale must be a number, got {type(scale).__name__}")
    if not scale:
        return float(q.shape[-1]) ** -0.5
    if not MIN_SCALE < abs(float(scale)) < MAX_SCALE:
        raise ValueError(f"scale must be within the range of float32, got {scale}")
    return float(scale)


def _check_backend(backend: Any, suffix: str) -> None:
    names = [f"{name}-{suffix}" for name in BACKENDS]
    if backend not in names:
        raise NotImplementedError(f"backend must be None or one of {names}, got {backend!r}")
