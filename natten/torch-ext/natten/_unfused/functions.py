"""The score and aggregation ops, with the signatures of NATTEN 0.14 to 0.17."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._call.checks import Flags, Sizes
from .operations import aggregate, scores


def na1d_qk(
    query: Tensor, key: Tensor, kernel_size: Sizes, dilation: Sizes = 1,
    additional_keys: Tensor | None = None, is_causal: Flags = False, rpb: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Each query's products with the keys of its window, with no scale and no softmax.

    Args:
        query: Heads first: `[B, H, *grid, D]` with any strides, in bf16, fp16, fp32 or, on the CPU, fp64.
        key: The same shape.
        kernel_size: Odd. It, `dilation` and `is_causal` are otherwise those of `na1d`.
        additional_keys: `[B, H, N, D]`, which every query sees.
        rpb: `[H, 2 * K1 - 1, ...]`, added to the products within the window, as in `na1d`.

    Returns:
        `[B, H, *grid, prod(K) + N]`: the window's slots, row-major from its start, and then the additional keys. Slots
        after the query on a causal axis are `-inf`.
    """
    return scores(1, query, key, additional_keys, rpb, "rpb", kernel_size, dilation, is_causal)


def na2d_qk(
    query: Tensor, key: Tensor, kernel_size: Sizes, dilation: Sizes = 1,
    additional_keys: Tensor | None = None, is_causal: Flags = False, rpb: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """`na1d_qk` on a grid of 2 axes."""
    return scores(2, query, key, additional_keys, rpb, "rpb", kernel_size, dilation, is_causal)


def na3d_qk(
    query: Tensor, key: Tensor, kernel_size: Sizes, dilation: Sizes = 1,
    additional_keys: Tensor | None = None, is_causal: Flags = False, rpb: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """`na1d_qk` on a grid of 3 axes."""
    return scores(3, query, key, additional_keys, rpb, "rpb", kernel_size, dilation, is_causal)


def na1d_av(
    attn: Tensor, value: Tensor, kernel_size: Sizes, dilation: Sizes = 1,
    additional_values: Tensor | None = None, is_causal: Flags = False,
) -> Tensor:  # fmt: skip
    """Each query's sum of the values in its window, with any weights.

    Args:
        attn: Weights, laid out as the result of `na1d_qk`. They are cast to the dtype of `value`. Slots after the query
            on a causal axis are ignored.
        value: `[B, H, *grid, Dv]`.
        additional_values: `[B, H, N, Dv]`.

    Returns:
        A contiguous `[B, H, *grid, Dv]`.
    """
    return aggregate(1, attn, value, additional_values, kernel_size, dilation, is_causal)


def na2d_av(
    attn: Tensor, value: Tensor, kernel_size: Sizes, dilation: Sizes = 1,
    additional_values: Tensor | None = None, is_causal: Flags = False,
) -> Tensor:  # fmt: skip
    """`na1d_av` on a grid of 2 axes."""
    return aggregate(2, attn, value, additional_values, kernel_size, dilation, is_causal)


def na3d_av(
    attn: Tensor, value: Tensor, kernel_size: Sizes, dilation: Sizes = 1,
    additional_values: Tensor | None = None, is_causal: Flags = False,
) -> Tensor:  # fmt: skip
    """`na1d_av` on a grid of 3 axes."""
    return aggregate(3, attn, value, additional_values, kernel_size, dilation, is_causal)


def na1d_qk_with_bias(
    query: Tensor, key: Tensor, bias: Tensor | None, kernel_size: Sizes, dilation: Sizes = 1,
    additional_keys: Tensor | None = None,
) -> Tensor:  # fmt: skip
    return scores(1, query, key, additional_keys, bias, "bias", kernel_size, dilation, False)


def na2d_qk_with_bias(
    query: Tensor, key: Tensor, bias: Tensor | None, kernel_size: Sizes, dilation: Sizes = 1,
    additional_keys: Tensor | None = None,
) -> Tensor:  # fmt: skip
    return scores(2, query, key, additional_keys, bias, "bias", kernel_size, dilation, False)


def natten1dqkrpb(query: Tensor, key: Tensor, rpb: Tensor | None, *window: Sizes, **named: Sizes) -> Tensor:
    """Then `kernel_size, dilation` or, as in 0.14.4, `dilation` alone."""
    return na1d_qk(query, key, *_window(_size_of_table, 1, rpb, window, named), rpb=rpb)


def natten1dqk(query: Tensor, key: Tensor, kernel_size: Sizes, dilation: Sizes) -> Tensor:
    return na1d_qk(query, key, kernel_size, dilation)


def natten1dav(attn: Tensor, value: Tensor, *window: Sizes, **named: Sizes) -> Tensor:
    """Then `kernel_size, dilation` or, as in 0.14.4, `dilation` alone."""
    return na1d_av(attn, value, *_window(_size_of_weights, 1, attn, window, named))


def natten2dqkrpb(query: Tensor, key: Tensor, rpb: Tensor | None, *window: Sizes, **named: Sizes) -> Tensor:
    """Then `kernel_size, dilation` or, as in 0.14.4, `dilation` alone."""
    return na2d_qk(query, key, *_window(_size_of_table, 2, rpb, window, named), rpb=rpb)


def natten2dqk(query: Tensor, key: Tensor, kernel_size: Sizes, dilation: Sizes) -> Tensor:
    return na2d_qk(query, key, kernel_size, dilation)


def natten2dav(attn: Tensor, value: Tensor, *window: Sizes, **named: Sizes) -> Tensor:
    """Then `kernel_size, dilation` or, as in 0.14.4, `dilation` alone."""
    return na2d_av(attn, value, *_window(_size_of_weights, 2, attn, window, named))


def natten3dqkrpb(
    query: Tensor, key: Tensor, rpb: Tensor | None, kernel_size_d: int, kernel_size: int, dilation_d: int, dilation: int
) -> Tensor:
    """The arguments that end in `_d` are for the first axis, and the others for the last two."""
    return na3d_qk(query, key, (kernel_size_d, kernel_size, kernel_size), (dilation_d, dilation, dilation), rpb=rpb)


def natten3dqk(
    query: Tensor, key: Tensor, kernel_size_d: int, kernel_size: int, dilation_d: int, dilation: int
) -> Tensor:
    return natten3dqkrpb(query, key, None, kernel_size_d, kernel_size, dilation_d, dilation)


def natten3dav(
    attn: Tensor, value: Tensor, kernel_size_d: int, kernel_size: int, dilation_d: int, dilation: int
) -> Tensor:
    return na3d_av(attn, value, (kernel_size_d, kernel_size, kernel_size), (dilation_d, dilation, dilation))


def _window(
    infer: Callable[[int, Tensor], int], rank: int, source: Any, window: tuple[Sizes, ...], named: dict[str, Sizes]
) -> tuple[Sizes, Sizes]:
    """`(kernel_size, dilation)`, the first of which `infer` reads from `source` if it is left out."""
    names = [name for name in ("kernel_size", "dilation") if name not in named]
    given = dict(zip(reversed(names), reversed(window))) | named
    if len(window) > len(names) or len(names) + len(named) > 2 or "dilation" not in given:
        raise TypeError(f"expected kernel_size and dilation, or dilation alone; got {window} and {named}")
    if window and "dilation" in names and "kernel_size" in named:
        raise TypeError("kernel_size was given both by position and by name")
    if "kernel_size" not in given and not (isinstance(source, Tensor) and source.ndim):
        raise TypeError("kernel_size is required where no tensor's shape gives it")
    return given["kernel_size"] if "kernel_size" in given else infer(rank, source), given["dilation"]


def _size_of_table(rank: int, rpb: Tensor) -> int:
    return (rpb.shape[-1] + 1) // 2


def _size_of_weights(rank: int, attn: Tensor) -> int:
    return round(int(attn.shape[-1]) ** (1 / rank))
