"""The one form into which every public function brings its arguments: q, k, v, `Extras` and `Options`."""

from __future__ import annotations

from typing import NamedTuple, Optional

from torch import Tensor

# Positions are int32 on the device, where a position plus a window must not overflow.
MAX_TOKENS = 2**29
UNBOUNDED = 2 * MAX_TOKENS


class Extras(NamedTuple):
    """The optional tensors of a call."""

    kv_lengths: Tensor | None = None  # These count the left padding, but not `new_k`.
    sink_logits: Tensor | None = None
    k_scales: Tensor | None = None
    v_scales: Tensor | None = None
    block_table: Tensor | None = None  # With it, the first dim of k and v counts pages.
    cache_batch_idx: Tensor | None = None
    cache_leftpad: Tensor | None = None
    cu_seqlens_q: Tensor | None = None  # With it, the queries are packed along the token dim.
    cu_seqlens_k: Tensor | None = None  # With it, so are the keys, unless they lie in pages.
    lost: Tensor | None = None  # Bools `[batch, tokens]` for the queries that lack a token of theirs, and get NaN.
    new_k: Tensor | None = None
    new_v: Tensor | None = None
    rotary_cos: Tensor | None = None
    rotary_sin: Tensor | None = None
    attn_mask: Tensor | None = None  # Bools or a bias. It broadcasts to `[batch, heads, queries, slots of a row]`.
    mask_cells: Tensor | None = None  # The GPU backend makes them from `attn_mask`: see `_device.cells`.
    alibi_slopes: Tensor | None = None
    dropout_seed: Tensor | None = None  # The route draws it, once the call has passed its checks.
    out: Tensor | None = None  # The caller's buffer for the output.

    @property
    def on_cache(self) -> bool:
        """Whether k and v are a cache, of which index tensors select a part."""
        indices = self.kv_lengths, self.block_table, self.cache_batch_idx, self.cache_leftpad
        return any(x is not None for x in indices)

    @property
    def offsets_bound_keys(self) -> bool:
        """Whether each entry of `cu_seqlens_k` is where in k a sequence ends, so that it must lie within k."""
        return self.cu_seqlens_k is not None and self.block_table is None and self.kv_lengths is None

    @property
    def indirect(self) -> bool:
        """Whether it takes a read on the device to know where a sequence lies."""
        return self.on_cache or self.cu_seqlens_q is not None


NO_EXTRAS = Extras()


class Options(NamedTuple):
    """The scalar arguments of a call. A query sees the keys from `window_left` before it to `window_right` after it."""

    softmax_scale: float
    window_left: int = UNBOUNDED
    window_right: int = UNBOUNDED
    sink_tokens: int = 0  # This many first keys stay visible when they are left of the window.
    sink_tokens_ahead: int = 0  # This many are visible even when they are right of it.
    softcap: float = 0.0  # 0 means no cap.
    k_scale: float = 1.0
    v_scale: float = 1.0
    batch_invariant: bool = False
    return_lse: bool = False
    tokens_first: bool = False  # The dims have FlashAttention's order.
    max_seqlen_q: int = 0  # This is a hint for packed batches, and 0 means unknown.
    num_splits: int = 0  # 0 leaves it to the plan.
    rotary_interleaved: bool = False  # The elements of a rotary pair are neighbours.
    deterministic: bool = False  # Gradients must repeat bit for bit.
    train: bool = False  # A backward pass may follow, which needs the softmax's stats.
    attention_chunk: int = 0  # Unless this is 0, a query sees only its own chunk of so many keys.
    dropout_p: float = 0.0
    differentiate_mask: bool = False  # The backward pass returns the gradient of `attn_mask` too.
    eight_bit: bool = False  # The caller asked for `precision="fp8"`.

    @property
    def queries_advance(self) -> bool:
        """Whether each query is rotated to its own position. FlashAttention does so only if a mask tells them apart."""
        return self.window_left < UNBOUNDED or self.window_right < UNBOUNDED or self.attention_chunk > 0

    def for_training(self, extras: Extras) -> Options:
        """Return the options of a call that a backward pass follows. The sink logits' gradient needs the lse."""
        return self._replace(train=True, return_lse=self.return_lse or extras.sink_logits is not None)


# The output, and the lse and the stats where the options ask for them. A NamedTuple would slow every eager call.
Results = tuple[Tensor, Optional[Tensor], Optional[Tensor]]


class Outcome(NamedTuple):
    """What the backward pass gets, beside the forward pass's arguments."""

    out: Tensor
    stats: Tensor  # Two fp32 numbers for each entry of the lse: see `_device.softmax`.
    grad_out: Tensor
    grad_lse: Tensor | None


class Gradients(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    delta: Tensor  # `sum(grad_out * out) - grad_lse` for each query and head, which the sink logits' gradient needs.
    attn_mask: Tensor | None = None


def heads_first(x: Tensor, options: Options) -> Tensor:
    """Return a view as `[batch, heads, tokens, dim]`. A packed tensor is a batch of 1."""
    if not options.tokens_first:
        return x
    return (x if x.ndim == 4 else x[None]).transpose(1, 2)


def four_dims(attn_mask: Tensor) -> Tensor:
    """Return a view of a mask as `[batch, heads, queries, keys]`, where each dim may be 1."""
    return attn_mask[(None,) * (4 - attn_mask.ndim)]


def output_shape(q: Tensor, v: Tensor) -> tuple[int, ...]:
    return *q.shape[:-1], v.shape[-1]


def lse_shape(q: Tensor, options: Options) -> tuple[int, ...]:
    if not options.tokens_first:
        return tuple(q.shape[:3])
    *batch, tokens, heads, _ = q.shape
    return *batch, heads, tokens


def growing_dim(k: Tensor, extras: Extras, options: Options) -> int:
    """Return the dim of k and v that may grow without a new plan: that of the tokens, or of the pages."""
    if not options.tokens_first:
        return 2
    return k.ndim - 3 if extras.block_table is None else 0
