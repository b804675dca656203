"""Checks of a cache's arguments. They read metadata only."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._call.arguments import MAX_TOKENS
from .._call.checks import FLOAT_DTYPES, INDEX_DTYPES, check_dense, check_shape, refuse_gradients
from .._call.scalars import count
from .._common.torch_state import has_memory, in_forward_mode, is_freed, make_guard, refuse_freed
from .state import NO_LIMIT, Shape

PAGE_SIZES = (4, 8, 16, 32, 64, 128, 256)  # A byte of the index holds four tokens.
MAX_HEAD_DIM = 256


class BudgetSizes(NamedTuple):
    """The fields of `Shape` that do not depend on the model or the batch."""

    max_tokens: int
    budget: int
    sink_tokens: int
    recent_tokens: int
    page_size: int


def check_size(name: str, value: int, least: int) -> int:
    number = count(name, value, least)
    if number > MAX_TOKENS:
        raise ValueError(f"{name} must be at most {MAX_TOKENS}, got {value}")
    return number


def check_budget(
    max_tokens: int | None, budget: int, sink_tokens: int, recent_tokens: int, page_size: int
) -> BudgetSizes:
    sink_tokens = check_size("sink_tokens", sink_tokens, 0)
    recent_tokens = check_size("recent_tokens", recent_tokens, 1)
    always_read = sink_tokens + recent_tokens
    budget = check_size("budget", budget, 1) if max_tokens is None else count("budget", budget, 1)
    if budget < always_read:
        raise ValueError(f"budget must be at least sink_tokens + recent_tokens = {always_read}, got {budget}")
    page_size = count("page_size", page_size, 1)
    if budget > always_read and page_size not in PAGE_SIZES:
        raise ValueError(f"page_size must be one of {PAGE_SIZES}, got {page_size}")
    if max_tokens is None and budget > always_read:
        raise ValueError("max_tokens may be None only for a ring, whose budget is sink_tokens + recent_tokens")
    return BudgetSizes(
        max_tokens=NO_LIMIT if max_tokens is None else check_size("max_tokens", max_tokens, 1),
        budget=budget,
        sink_tokens=sink_tokens,
        recent_tokens=recent_tokens,
        page_size=page_size,
    )


def check_head_dim(head_dim: int) -> int:
    head_dim = count("head_dim", head_dim, 1)
    if head_dim % 8 or head_dim > MAX_HEAD_DIM:
        raise ValueError(f"head_dim must be a multiple of 8 up to {MAX_HEAD_DIM}, got {head_dim}")
    return head_dim


def check_dtype(dtype: torch.dtype) -> torch.dtype:
    if dtype not in FLOAT_DTYPES:
        raise TypeError(f"dtype must be bfloat16, float16 or float32, got {dtype}")
    return dtype


def check_device(device: Any) -> torch.device:
    """Return the device, with its index if it is a GPU."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"device must be a CUDA device or the CPU, got {device!r}") from error
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda" or (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device must be one of this machine's CUDA devices or the CPU, got {device}")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


class TensorChecks:
    """The checks of a call's tensors against a cache, whose keys are `like`.

    They take longer than a launch. So a decoding step skips them if its tensors match a guard of the step before.
    """

    def __init__(self, shape: Shape, like: Tensor) -> None:
        self._shape = shape
        self._like = like
        self._guards: dict[tuple[str, ...], Any] = {}

    def count_tokens(self, lengths: Tensor | None = None, **tensors: Tensor) -> int:
        """Check some of q, k and v, and return their number of tokens."""
        names = tuple(tensors)
        given = tuple(tensors.values())
        matches = self._guards.get(names) if lengths is None else None
        if matches and matches(*given) and not in_forward_mode() and not any(map(is_freed, given)):
            return 1
        tokens = _check_tensors(self._shape, self._like, lengths, tensors)
        # Tensors that require grad pass only while gradients are off, which a guard does not see.
        if tokens == 1 and lengths is None and not any(x.requires_grad for x in given):
            any_strides = [[None] * x.ndim for x in given]
            self._guards[names] = make_guard(given, sizes=[list(x.shape) for x in given], strides=any_strides)
        return tokens


def _check_tensors(shape: Shape, like: Tensor, lengths: Tensor | None, tensors: dict[str, Tensor]) -> int:
    named = list(tensors.items())
    if lengths is not None:
        named.append(("lengths", lengths))
    for name, x in named:
        check_dense(name, x)
        if x.device != like.device:
            raise ValueError(f"{name} must be on the cache's device {like.device}, got {x.device}")
    first = next(iter(tensors.values()))
    tokens = min(first.shape[2], MAX_TOKENS) if first.ndim == 4 else 1
    for name, x in tensors.items():
        heads = x.shape[1] if name == "q" and x.ndim == 4 else shape.kv_heads
        if heads % shape.kv_heads:
            raise ValueError(f"q has {heads} heads, which is not a multiple of the cache's {shape.kv_heads} kv_heads")
        check_shape(name, x, (like.dtype,), (shape.batch, heads, tokens, shape.head_dim), "[batch, heads, tokens, dim]")
    if lengths is not None:
        check_shape("lengths", lengths, INDEX_DTYPES, (shape.batch,), "one value per batch row")
    for name, x in named:
        if not has_memory(x):
            raise TypeError(f"{name} must be a plain tensor with memory of its own, got a {type(x).__name__}")
    refuse_freed(named)
    refuse_gradients(named, "a ResidentCache")
    return tokens


def check_rows(rows: Any, batch: int) -> list[int]:
    rows = rows.tolist() if hasattr(rows, "tolist") else rows
    if not isinstance(rows, (list, tuple, range, set)):
        rows = [rows]
    rows = [count("rows", row, 0) for row in rows]
    if any(row >= batch for row in rows):
        raise ValueError(f"rows must be below the batch size {batch}, got {rows}")
    return rows
