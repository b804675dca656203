"""What a module makes of the keywords and the checkpoints of NATTEN 0.17 and before."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, NamedTuple, TypeVar, cast

from torch import Tensor

from ._call.arguments import Axis

Constructor = TypeVar("Constructor", bound=Callable[..., None])


class Legacy(NamedTuple):
    bias: bool
    bias_is_a_guess: bool
    pads: bool
    attn_drop: float


def with_depth(size: Any, depth: Any) -> Any:
    """The 3-D module up to 0.15 has one size for its last two axes, and one that ends in `_d` for the first."""
    return size if depth is None else (depth, size, size)


def read_keywords(
    kernel_size: Any, axes: tuple[Axis, ...], old_names: bool, bias: Any, rel_pos_bias: Any, attn_drop: Any
) -> Legacy | None:
    """None for a call with no legacy keyword. `old_names` is whether it has `dim`, or one that ends in `_d`.

    `bias` belongs to the releases up to 0.15, and `rel_pos_bias` to 0.17. Both have `dim` and `attn_drop`, so a call
    with only those is read as 0.15's if 0.15 had its window: a table of zeros does no harm to the other kind.
    """
    if not old_names and bias is None and rel_pos_bias is None and attn_drop is None:
        return None
    for name, flag in (("bias", bias), ("rel_pos_bias", rel_pos_bias)):
        if flag not in (None, False, True):
            raise ValueError(f"{name} must be a bool, got {flag!r}")
    if bias is not None and rel_pos_bias is not None and bias != rel_pos_bias:
        raise ValueError(f"bias and rel_pos_bias both switch the position bias, but are {bias} and {rel_pos_bias}")
    rate = 0.0 if attn_drop is None else attn_drop
    if isinstance(rate, bool) or not isinstance(rate, Real) or not 0 <= float(rate) <= 1:
        raise ValueError(f"attn_drop must be a number from 0 to 1, got {attn_drop!r}")

    plain = isinstance(kernel_size, Integral) and all(a.window % 2 and a.stride == 1 and not a.causal for a in axes)
    guess = plain and bias is None and rel_pos_bias is None
    return Legacy(bool(bias or rel_pos_bias or guess), guess, guess or bias is not None, float(rate))


def warns_of_positional_stride(constructor: Constructor) -> Constructor:
    """No release has both a stride and a legacy keyword, so such a call most likely means a dilation."""

    @functools.wraps(constructor)
    def checked(self: Any, *args: Any, **kwargs: Any) -> None:
        constructor(self, *args, **kwargs)
        if len(args) == 4 and max(self.stride) > 1 and kwargs.keys() & {"bias", "rel_pos_bias", "attn_drop"}:
            message = (
                f"the fourth positional argument, {args[3]}, is read as stride. Up to NATTEN 0.17 it was dilation: "
                "name it, as stride= or dilation="
            )
            warnings.warn(message, stacklevel=2)

    return cast(Constructor, checked)


def check_saved_bias(module: Any, key: str, saved: Any) -> None:
    """Raises at once, because some loaders only log the errors that a module hands them."""
    own = getattr(module, "rpb", None)
    if not isinstance(saved, Tensor) or (own is not None and (own.shape == saved.shape or not own.numel())):
        return  # A sharded parameter may be empty until it is gathered.
    sizes = tuple((side + 1) // 2 for side in saved.shape[1:])
    if len(sizes) not in (1, 2, 3) or not all(side % 2 for side in saved.shape[1:]):
        raise RuntimeError(f"{key} must have shape [heads, 2 x kernel_size - 1, ...], got {list(saved.shape)}")
    mine = "none" if own is None else f"one of shape {list(own.shape)}"
    raise RuntimeError(
        f"the checkpoint has a position bias, {key}, of shape {list(saved.shape)}, and this module has {mine}. "
        f"Construct it as NeighborhoodAttention{len(sizes)}D({module.embed_dim}, num_heads={saved.shape[0]}, "
        f"kernel_size={sizes}, dilation=..., rel_pos_bias=True), or with bias=True to also pad short inputs as NATTEN "
        "0.15 did. Name the dilation: the fourth positional argument is stride"
    )
