"""What a block does with its rows' sums, under the call's conventions.

A *score* is a query's product with a key, before the scale. A row's weights are `exp((score - row_max) * scale)`, where
`row_max` may lag behind the largest score, the *peak*. Both are -inf for a row that has seen no key.

The memory for partial results holds each slot's rows of weighted sums, and then their `SUMMARY`s.
"""

import triton
import triton.language as tl

from ..softmax import normalise
from .records import Call
from .schedule import Piece, Rows

# A row's `row_max`, its sum of weights and its peak, and one number to spare.
SUMMARY = tl.constexpr(4)
INF = tl.constexpr(float("inf"))


@triton.jit
def finish_rows(
    call: Call,
    piece: Piece,
    rows: Rows,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    peak: tl.tensor,
    WRITE: tl.constexpr,
    V: tl.constexpr,
) -> tl.tensor:
    """Return the factor for each row's weighted sums, and if `WRITE`, store all its results but those.

    The products then go to `out_rows` if `piece.slot` is negative, and otherwise to `partial_rows`. Only a call with
    `max_logits` needs the true `peak`.
    """
    row_sum = tl.where(piece.faulty, float("nan"), row_sum)
    final = piece.slot < 0
    factor = conclude(call, rows.token, rows.head, rows.live & final, row_max, row_sum, peak, WRITE)
    if V.planned:
        if WRITE:
            summary = summaries_at(call, piece.slot * V.block_m + rows.offset, V)
            kept = rows.live & (piece.slot >= 0)
            tl.store(summary, row_max, kept)
            tl.store(summary + 1, row_sum, kept)
            if call.results.max_logits is not None:
                tl.store(summary + 2, peak, kept)
        factor = tl.where(final, factor, 1.0)
    return factor


@triton.jit
def conclude(
    call: Call,
    token: tl.tensor,
    head: tl.tensor,
    written: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    peak: tl.tensor,
    WRITE: tl.constexpr,
) -> tl.tensor:
    """Return the factor that turns the sums of whole rows into outputs, and store the lse of the `written` ones."""
    results = call.results
    logit = row_max * call.scale
    factor, keys_lse = normalise(logit, row_sum, None)
    lse = keys_lse
    if results.sink_logits is not None:
        factor, lse = normalise(logit, row_sum, tl.load(results.sink_logits + head).to(tl.float32))
    if WRITE:
        outer = token // results.lse_span
        index = (outer * (call.q.heads - 1) + head) * results.lse_span + token
        if results.lse is not None:
            keys_lse = tl.where(row_sum == 0, INF, keys_lse)
            tl.store(results.lse + index, tl.where(results.keys_only != 0, keys_lse, lse), written)
        if results.max_logits is not None:
            tl.store(results.max_logits + index, peak * call.scale, written)
    return factor


@triton.jit
def out_rows(call: Call, piece: Piece, rows: Rows, V: tl.constexpr) -> tl.tensor:
    """Return where each live row's output starts."""
    return call.results.out + (piece.first_row + rows.offset).to(tl.int64) * V.row.value_dim


@triton.jit
def partial_rows(call: Call, piece: Piece, rows: Rows, V: tl.constexpr) -> tl.tensor:
    """Return where each live row's fp32 sums start. Only a kernel with `V.planned` may call this."""
    return sums_at(call, piece.slot * V.block_m + rows.offset, V)


@triton.jit
def sums_at(call: Call, slot_row: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return call.results.partials + slot_row * V.row.value_dim


@triton.jit
def summaries_at(call: Call, slot_row: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return sums_at(call, 2 * call.plan.teams * call.plan.members * V.block_m, V) + slot_row * SUMMARY
