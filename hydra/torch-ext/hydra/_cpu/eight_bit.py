"""`precision="fp8"` on the CPU, which rounds as the kernels do. All tensors are heads first."""

from __future__ import annotations

from itertools import groupby
from operator import attrgetter

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._call.arguments import Extras, Options
from .._common.eight_bit import emulation
from .._common.eight_bit.formats import TILE
from .layout import Block, Span, blocks, visible_keys
from .scores import exponentiate, grouped


def attend(
    q: Tensor, k: Tensor, v: Tensor, extras: Extras, options: Options, sink_logits: Tensor, out: Tensor, lse: Tensor
) -> None:
    """Write the output and the lse. `sink_logits` is `[heads, 1]`."""
    for span, own_blocks in groupby(blocks(q, k, extras, options), attrgetter("span")):
        sequence = None
        for block in own_blocks:
            if not len(block.keys):
                lse[block.queries] = sink_logits
                continue
            sequence = sequence or _Sequence(k, v, span, options)
            out[block.queries], lse[block.queries] = sequence.attend(q[block.queries], block, sink_logits)


class _Sequence:
    """A span's rounded keys and values, from the first tile on that one of its queries sees."""

    def __init__(self, k: Tensor, v: Tensor, span: Span, options: Options) -> None:
        positions = range(span.first_position, span.first_position + len(span.queries))
        seen = visible_keys(positions, span.length, options)
        start = int(seen[0])
        stop = int(seen[-1]) + 1
        k, v = (x[span.cache_rows, :, span.first_key : span.first_key + stop] for x in (k, v))
        self.scale = options.softmax_scale
        self.first = start // TILE * TILE
        self.centre = emulation.centre_of(k[:, :, emulation.sample_positions(start, stop, k.device)])
        present = torch.arange(self.first, stop, device=k.device)[:, None] >= start
        keys = emulation.round_keys(k[:, :, self.first :], self.centre, present)
        self.rounded = keys, *emulation.round_values(v[:, :, self.first :], present)

    def attend(self, q: Tensor, block: Block, sink_logits: Tensor) -> tuple[Tensor, Tensor]:
        start = int(block.keys[0]) - self.first
        before = start % TILE
        keys, value_codes, value_scales = (x[:, :, start - before : start + len(block.keys)] for x in self.rounded)
        queries = emulation.round_queries(grouped(q, keys), self.centre, self.scale)
        scores = (queries @ keys.mT).view(*q.shape[:3], -1)
        scores.masked_fill_(pad(block.hidden, (before, 0), value=True), -torch.inf)
        hidden = grouped(scores.isneginf(), keys)  # As in the kernel, a score that overflows to -inf hides its key too.
        weights, row_max, row_sum = exponentiate(scores, sink_logits)
        sums = emulation.weighted_values(grouped(weights, keys), hidden, value_codes, value_scales)
        sums = sums.view(*q.shape[:3], -1)
        return sums / row_sum.masked_fill(row_sum == 0, 1)[..., None], row_max + row_sum.log()
