"""The CPU backend. Its pages are in host memory anyway, so it has no pool."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._call.page_ranks import RANKS, RANKS_PER_OCTAVE
from .._common.integers import ceil_div
from .state import Shape, allocate

SHIFTS = torch.arange(0, 8, 2, dtype=torch.uint8, device="cpu")[:, None]


class Store:
    splits = 0

    def __init__(self, shape: Shape, dtype: torch.dtype, device: torch.device, offload: bool) -> None:
        self.shape, self.state = shape, allocate(shape, dtype, device, offload=False)

    def append(self, k: Tensor, v: Tensor, counts: Tensor | None) -> None:
        """Without tokens, it indexes each row's last block again."""
        shape, state, tokens = self.shape, self.state, k.shape[2]
        for row, start in enumerate(state.lengths.tolist()):
            stop = start + (tokens if counts is None else min(max(int(counts[row]), 0), tokens))
            if stop > shape.max_tokens:
                state.overflowed[row] = True
                continue
            token = torch.arange(start, stop, device="cpu")
            slot = token + shape.pad
            if shape.ring:
                window = shape.budget - shape.sinks
                token = token[(token < shape.sinks) | (token >= stop - window)]
                slot = token.where(token < shape.sinks, shape.sinks + (token - shape.sinks) % window)
            replaced = torch.cat([state.keys[row, :, slot[:1]], state.values[row, :, slot[:1]]], 1)
            state.keys[row, :, slot], state.values[row, :, slot] = k[row, :, token - start], v[row, :, token - start]
            if state.evicted is not None and len(slot):
                state.evicted[row] = replaced
            state.lengths[row] = stop
            before, after = (max(length - shape.sinks, 0) // shape.page_size for length in (start, stop))
            block = before * shape.page_size // shape.block
            indexed = before * shape.page_size if tokens else block * shape.block
            if not shape.ring and after * shape.page_size > indexed:
                self._index(row, block, after * shape.page_size)

    def _index(self, row: int, first_block: int, stop: int) -> None:
        shape, index = self.shape, self.state.sketch
        assert index is not None
        keys = self.state.keys[row, :, shape.pad + shape.sinks :][:, first_block * shape.block : stop].float()
        keys = pad(keys, (0, 0, 0, -stop % shape.block), "replicate").unflatten(1, (-1, shape.block))
        low, high = keys.aminmax(dim=2, keepdim=True)
        step = (high - low) / 4
        codes = sum((keys >= edge).to(torch.uint8) for edge in (low + step, low + 2 * step, high - step))
        packed = (codes.view(len(keys), -1, 4, shape.head_dim) << SHIFTS).sum(2)  # type: ignore[union-attr]
        streams = slice(row * shape.kv_heads, (row + 1) * shape.kv_heads)
        index.codes[streams, first_block * shape.block // 4 :][:, : packed.shape[1]] = packed
        index.levels[streams, first_block:][:, : keys.shape[1]] = torch.cat([low + step / 2, step], 2)

    def choose(self, q: Tensor, scale: float) -> None:
        shape, choice = self.shape, self.state.choice
        assert choice is not None
        size, sink_pages = shape.page_size, ceil_div(shape.sinks, shape.page_size)
        for row, length in enumerate(self.state.lengths.tolist()):
            streams = slice(row * shape.kv_heads, (row + 1) * shape.kv_heads)
            older = max(length - shape.sinks - shape.recent, 0) // size
            dropped = max(ceil_div(length - shape.budget, size), 0)
            pages = torch.arange(shape.pages, device="cpu").expand(shape.kv_heads, -1)
            if dropped:
                ranks = self._ranks(q[row].reshape(shape.kv_heads, -1, shape.head_dim), scale, streams, older)
                chosen = ranks.argsort(stable=True)[:, dropped:].sort().values + sink_pages
                pages = torch.cat([pages[:, :sink_pages], chosen, pages[:, sink_pages + older :]], 1)
            pages = pages[:, : shape.width]
            first = torch.arange(streams.start, streams.stop, device="cpu")[:, None] * shape.pages
            choice.table[streams, : pages.shape[1]] = first + pages
            choice.ends[streams] = shape.pad + length - dropped * size

    @torch.autocast("cpu", enabled=False)
    def _ranks(self, q: Tensor, scale: float, streams: slice, older: int) -> Tensor:
        shape, index = self.shape, self.state.sketch
        assert index is not None
        blocks, q = ceil_div(older * shape.page_size, shape.block), q.float()[:, None] * scale
        codes = index.codes[streams, : blocks * shape.block // 4, None] >> SHIFTS & 3
        base, step = index.levels[streams, :blocks, :, None].float().unbind(2)
        scores = codes.view(len(q), blocks, shape.block, -1).float() @ (q * step).mT + base @ q.mT
        pages = scores.view(len(q), -1, shape.page_size, q.shape[2])[:, :older].logsumexp(2)
        ranks = pages.softmax(1).mean(2).log2() * RANKS_PER_OCTAVE + RANKS
        return ranks.nan_to_num(0.0, neginf=0.0).clamp(0, RANKS - 1).int()
