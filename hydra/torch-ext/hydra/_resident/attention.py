"""Handing the tokens that a cache holds to hydra's attention: all its slots, or the pages that the queries choose."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._call.arguments import Extras, Options
from .._call.checks import Names
from .._route import dispatch
from .._route.calls import checked
from . import history
from .state import Shape


class Attention:
    """The attention over one store. It keeps the views that a call with one query needs, since each is slow to make."""

    def __init__(self, shape: Shape, store: Any) -> None:
        state = store.state
        self._shape = shape
        self._store = store
        self._slot_extras = Extras(kv_lengths=state.lengths, lost=state.overflowed[:, :1])
        if state.choice is not None:
            self._page_extras = Extras(
                kv_lengths=state.choice.kv_lengths,
                block_table=state.choice.block_table,
                cache_leftpad=state.choice.cache_leftpad,
                lost=state.overflowed.view(-1, 1),
            )
            held = state.pool or state
            paged_shape = (-1, shape.page_size, 1, shape.head_dim)
            self._paged_keys = held.keys.view(paged_shape)
            self._paged_values = held.values.view(paged_shape)

    def attend(self, q: Tensor, scale: float, softcap: float | None, return_lse: bool) -> Any:
        """Return the output, or the output and the lse, for checked arguments."""
        if self._store.state.choice is None or not q.numel():
            out, lse = self._to_slots(q, scale, softcap, return_lse)
        else:
            out, lse = self._to_pages(q, scale, softcap, return_lse)
        return (out, lse) if return_lse else out

    def _to_slots(self, q: Tensor, scale: float, softcap: float | None, return_lse: bool) -> tuple[Tensor, Any]:
        shape = self._shape
        state = self._store.state
        tokens = q.shape[2]
        if shape.ring and tokens > 1:
            k, v = history.held(shape, state, shape.slots)
        else:  # One query sees all of a ring, so it needs no order.
            k = state.keys
            v = state.values
        extras = self._slot_extras if tokens == 1 else _for_queries(self._slot_extras, tokens)
        out, lse, _ = dispatch.attend(_parse, q, k, v, extras, (scale, softcap, return_lse))
        return out, lse

    def _to_pages(self, q: Tensor, scale: float, softcap: float | None, return_lse: bool) -> tuple[Tensor, Any]:
        """Choose pages, and attend to them. Each KV head has its own, so each is a batch row of the paged attention."""
        batch, heads, tokens, dim = q.shape
        # More queries than these come only while no page is dropped, so they would take scratch memory for nothing.
        choosing_queries = q if tokens <= self._shape.recent_tokens else q[:, :, :1]
        self._store.choose(choosing_queries.resolve_neg(), scale)
        if tokens == 1:  # The heads and the tokens then have the same order either way.
            rows = q.reshape(self._shape.kv_rows, 1, -1, dim)
            extras = self._page_extras
        else:
            rows = q.reshape(self._shape.kv_rows, -1, tokens, dim).transpose(1, 2)
            extras = _for_queries(self._page_extras, tokens)
        scalars = scale, softcap, return_lse, self._store.num_splits
        out, lse, _ = dispatch.attend(_parse, rows, self._paged_keys, self._paged_values, extras, scalars)
        if tokens > 1:
            out = out.transpose(1, 2).contiguous()
        return out.view(batch, heads, tokens, dim), None if lse is None else lse.view(batch, heads, tokens)


def _for_queries(extras: Any, tokens: int) -> Extras:
    """Return the extras for this many queries, given those for one."""
    return extras._replace(lost=extras.lost.expand(-1, tokens))


def _parse(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    extras: Extras,
    scale: float,
    softcap: float | None,
    return_lse: bool,
    num_splits: int = 0,
) -> tuple[Options, Names]:
    """Return the options of the cache's attention. This runs only for a signature that is new."""
    options = Options(
        softmax_scale=scale,
        window_right=0,
        softcap=softcap or 0.0,
        return_lse=return_lse,
        tokens_first=extras.block_table is not None,
        num_splits=num_splits,
    )
    return checked(q, k, v, extras, options)
