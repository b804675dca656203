"""A call after its checks, in the form that both backends take."""

from __future__ import annotations

from typing import NamedTuple, Optional

from torch import Tensor

# Positions are int32 on the device, where a position plus a window must not overflow. As a window, it means all keys.
MAX_LENGTH = 2**29
# The floats that the forward pass keeps for each query, for the backward pass: see `_device.stats`.
STATS = 2


class Axis(NamedTuple):
    """The window along one axis. Positions count within a dilation group."""

    window: int
    stride: int
    dilation: int
    causal: bool
    circular: bool = False
    offset: int = 0  # The first query lies at this token of the keys' axis. On a circular axis, all keys are queries.

    @property
    def reach(self) -> int:
        """Return the length of the shortest axis that the window fits in."""
        return self.window * self.dilation

    @property
    def period(self) -> int:
        """Return what the length of an axis that the window fits in must be a multiple of."""
        return self.stride * self.dilation if self.circular and self.stride > 1 else 1

    @property
    def lag(self) -> int:
        """Return how far before the first query of its stride group a window starts, away from the borders."""
        return self.window - self.stride if self.causal else self.window // 2 - self.stride // 2

    def keys(self, query: int, keys: int) -> range:
        """Return the positions that `query` sees among `keys` keys. On a circular axis they run past both ends."""
        start = query // self.stride * self.stride - self.lag
        if self.circular:
            return range(start, start + self.window)
        start = max(min(start, keys - self.window), 0)
        return range(start, min(query + 1 if self.causal else start + self.window, keys))


def full_axis(causal: bool = False) -> Axis:
    """Return an axis whose window holds all keys."""
    return Axis(window=MAX_LENGTH, stride=1, dilation=1, causal=causal)


def flatten_axes(axes: tuple[Axis, ...]) -> list[int]:
    """Return the axes' fields in one list, since an operator's arguments cannot nest."""
    return [int(x) if isinstance(x, bool) else x for axis in axes for x in axis]


def unflatten_axes(numbers: list[int]) -> tuple[Axis, ...]:
    fields = len(Axis._fields)
    axes = []
    for first in range(0, len(numbers), fields):
        axis = Axis._make(numbers[first : first + fields])
        axes.append(axis._replace(causal=bool(axis.causal), circular=bool(axis.circular)))
    return tuple(axes)


class Spec(NamedTuple):
    """All that a backend needs of a call, apart from its tensors."""

    axes: tuple[Axis, ...]
    scale: float
    rpb_gradient: bool = False  # Whether a backward pass computes the gradient of the bias.
    eight_bit: bool = False  # The caller asked for `precision="fp8"`.


class Inputs(NamedTuple):
    """A call's tensors. `PUBLIC_NAMES` has the names of their arguments."""

    q: Tensor
    k: Tensor
    v: Tensor
    extra_k: Tensor | None = None
    extra_v: Tensor | None = None
    rpb: Tensor | None = None
    padding: Tensor | None = None  # True for the keys that no query sees.
    cu_seqlens_q: Tensor | None = None  # The offsets of packed sequences: contiguous, and int32 or int64.
    cu_seqlens_k: Tensor | None = None
    extra_padding: Tensor | None = None  # True for the additional keys that no query sees.
    grid_sizes: Tensor | None = None  # Each sample's corner of the grid.


# What users call the fields of `Inputs`.
PUBLIC_NAMES = (
    "query",
    "key",
    "value",
    "additional_keys",
    "additional_values",
    "rpb",
    "key_padding_mask",
    "cumulative_seqlen_Q",
    "cumulative_seqlen_KV",
    "additional_padding_mask",
    "grid_sizes",
)


def differentiated(spec: Spec, inputs: Inputs) -> dict[str, Tensor]:
    """Return the inputs whose gradients a backward pass returns, in order."""
    names = "q", "k", "v", "extra_k", "extra_v", *(["rpb"] if spec.rpb_gradient else [])
    return {name: x for name in names if (x := getattr(inputs, name)) is not None}


# The output, and the lse and the stats if they are asked for.
Results = tuple[Tensor, Optional[Tensor], Optional[Tensor]]


class Outcome(NamedTuple):
    """What the backward pass needs beside the inputs."""

    out: Tensor
    stats: Tensor  # fp32 `[batch, *grid, heads, 2]`: see `_device.stats`
    grad_out: Tensor
    grad_lse: Tensor | None
