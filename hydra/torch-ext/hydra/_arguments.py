"""The one form into which every public function brings its arguments: q, k, v, `Extras` and `Options`."""

from __future__ import annotations

from typing import NamedTuple, Optional

from torch import Tensor

# Positions are int32 on the device, where a position plus a window must not overflow.
MAX_TOKENS = 2**29
UNBOUNDED = 2 * MAX_TOKENS


class Extras(NamedTuple):
    """The optional tensors."""

    lengths: Tensor | None = None  # before `new_k` is appended, and with the left padding
    sinks: Tensor | None = None
    k_scales: Tensor | None = None
    v_scales: Tensor | None = None
    table: Tensor | None = None  # With it, the first dim of k and v counts pages.
    cache_rows: Tensor | None = None
    leftpad: Tensor | None = None
    q_starts: Tensor | None = None  # With these two, the sequences are packed along the token dim.
    k_starts: Tensor | None = None
    lost: Tensor | None = None  # bool `[batch, tokens]`: queries that lack a token of theirs, and get NaN
    new_k: Tensor | None = None
    new_v: Tensor | None = None
    cos: Tensor | None = None
    sin: Tensor | None = None

    @property
    def indirect(self) -> bool:
        """Whether it takes a read on the device to know where a sequence lies."""
        return any(x is not None for x in (self.lengths, self.table, self.cache_rows, self.leftpad, self.q_starts))


NO_EXTRAS = Extras()


class Options(NamedTuple):
    """The scalar arguments. A query sees the keys from `behind` before its position to `ahead` after it."""

    behind: int
    ahead: int
    pinned: int  # first keys that are seen from beyond `behind`
    pinned_ahead: int  # and from before `ahead`
    scale: float
    softcap: float  # 0: none
    k_scale: float
    v_scale: float
    invariant: bool
    return_lse: bool
    tokens_first: bool = False  # FlashAttention's order of dims
    max_queries: int = 0  # in one sequence of a packed batch, as a hint; 0: unknown
    splits: int = 0  # 0: automatic
    interleaved: bool = False  # rotary pairs are neighbours
    deterministic: bool = False  # gradients must repeat bit for bit
    train: bool = False  # A backward pass may follow, which needs the rows' stats.

    @property
    def queries_advance(self) -> bool:
        """FlashAttention rotates all of a call's queries alike, unless the mask tells them apart."""
        return self.behind < UNBOUNDED or self.ahead < UNBOUNDED

    def for_training(self, extras: Extras) -> Options:
        """The sink logits' gradient takes the lse."""
        return self._replace(train=True, return_lse=self.return_lse or extras.sinks is not None)


# The output, and the lse and the stats where the options ask for them.
Results = tuple[Tensor, Optional[Tensor], Optional[Tensor]]


class Outcome(NamedTuple):
    """What the backward pass gets, beside the forward pass's arguments."""

    out: Tensor
    stats: Tensor  # fp32, shaped like the lse and then 2: see `_device.softmax`
    d_out: Tensor
    d_lse: Tensor | None


def heads_first(x: Tensor, options: Options) -> Tensor:
    """A view as `[batch, heads, tokens, dim]`. A packed tensor is a batch of 1."""
    if not options.tokens_first:
        return x
    return (x if x.ndim == 4 else x[None]).transpose(1, 2)


def lse_shape(q: Tensor, options: Options) -> tuple[int, ...]:
    if not options.tokens_first:
        return tuple(q.shape[:3])
    return (*q.shape[:-3], q.shape[-2], q.shape[-3])


def growing_dim(k: Tensor, extras: Extras, tokens_first: bool) -> int:
    """The dim of k and v that may grow without a new plan: tokens, or pages."""
    if not tokens_first:
        return 2
    return k.ndim - 3 if extras.table is None else 0
