"""The CPU backend of the resident cache. Its pages are in host memory anyway, so it has no pool."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._call.page_ranks import RANKS, RANKS_PER_OCTAVE
from .._common.integers import ceil_div
from .history import ring_slots
from .state import Shape, allocate

# These are the places of four tokens' codes in their byte.
SHIFTS = torch.arange(0, 8, 2, dtype=torch.uint8, device="cpu")[:, None]


class Store:
    """A cache's tensors, with the two operations that each backend has: `append` and `choose`."""

    num_splits = 0

    def __init__(self, shape: Shape, dtype: torch.dtype, device: torch.device, offload: bool) -> None:
        self.shape = shape
        self.state = allocate(shape, dtype, device, offload=False)

    def append(self, k: Tensor, v: Tensor, new_lengths: Tensor | None) -> None:
        """Add tokens, and index the pages that they complete. Without tokens, index each row's last block again."""
        shape = self.shape
        tokens = k.shape[2]
        for row, start in enumerate(self.state.lengths.tolist()):
            added = tokens if new_lengths is None else min(max(int(new_lengths[row]), 0), tokens)
            stop = start + added
            if stop > shape.max_tokens:
                self.state.overflowed[row] = True
                continue
            self._write(row, k[row], v[row], start, stop)
            if shape.ring:
                continue
            old_pages_end = self._whole_pages_end(start)
            new_pages_end = self._whole_pages_end(stop)
            first_block = old_pages_end // shape.block
            indexed = old_pages_end if tokens else first_block * shape.block
            if new_pages_end > indexed:
                self._index(row, first_block, new_pages_end)

    def choose(self, q: Tensor, scale: float) -> None:
        """Fill the state's `choice` with the pages that these queries attend to."""
        shape = self.shape
        choice = self.state.choice
        assert choice is not None
        sink_pages = ceil_div(shape.sink_tokens, shape.page_size)
        for row, length in enumerate(self.state.lengths.tolist()):
            kv_rows = self._kv_rows(row)
            older = max(length - shape.sink_tokens - shape.recent_tokens, 0) // shape.page_size
            dropped = max(ceil_div(length - shape.budget, shape.page_size), 0)
            pages = torch.arange(shape.pages, device="cpu").expand(shape.kv_heads, -1)
            if dropped:
                ranks = self._ranks(q[row].reshape(shape.kv_heads, -1, shape.head_dim), scale, kv_rows, older)
                chosen = ranks.argsort(stable=True)[:, dropped:].sort().values + sink_pages
                pages = torch.cat([pages[:, :sink_pages], chosen, pages[:, sink_pages + older :]], 1)
            pages = pages[:, : shape.table_width]
            first_page = torch.arange(kv_rows.start, kv_rows.stop, device="cpu")[:, None] * shape.pages
            choice.block_table[kv_rows, : pages.shape[1]] = first_page + pages
            choice.kv_lengths[kv_rows] = shape.leftpad + length - dropped * shape.page_size

    def _kv_rows(self, row: int) -> slice:
        return slice(row * self.shape.kv_heads, (row + 1) * self.shape.kv_heads)

    def _whole_pages_end(self, length: int) -> int:
        """Return where a row's whole pages end, counting from the end of its sink tokens."""
        return max(length - self.shape.sink_tokens, 0) // self.shape.page_size * self.shape.page_size

    def _write(self, row: int, k: Tensor, v: Tensor, start: int, stop: int) -> None:
        """Store one row's new tokens at the positions from `start` to `stop`."""
        shape = self.shape
        state = self.state
        token = torch.arange(start, stop, device="cpu")
        slot = token + shape.leftpad
        if shape.ring:
            token = token[(token < shape.sink_tokens) | (token >= stop - shape.window)]
            slot = ring_slots(shape, token)
        replaced = torch.cat([state.keys[row, :, slot[:1]], state.values[row, :, slot[:1]]], 1)
        new_k = k[:, token - start]
        new_v = v[:, token - start]
        state.keys[row, :, slot] = new_k
        state.values[row, :, slot] = new_v
        if state.evicted is not None and len(slot):
            state.evicted[row] = replaced
        state.lengths[row] = stop

    def _index(self, row: int, first_block: int, stop: int) -> None:
        """Code a row's keys from `first_block` up to `stop`, which counts from the end of the sink tokens."""
        shape = self.shape
        index = self.state.key_index
        assert index is not None
        after_sinks = self.state.keys[row, :, shape.leftpad + shape.sink_tokens :]
        keys = after_sinks[:, first_block * shape.block : stop].float()
        # Repeating the last key fills the last block without changing its ranges.
        keys = pad(keys, (0, 0, 0, -stop % shape.block), "replicate").unflatten(1, (-1, shape.block))
        low, high = keys.aminmax(dim=2, keepdim=True)
        step = (high - low) / 4
        codes = (keys >= low + step).to(torch.uint8) + (keys >= low + 2 * step) + (keys >= high - step)
        packed = (codes.view(len(keys), -1, 4, shape.head_dim) << SHIFTS).sum(2)
        kv_rows = self._kv_rows(row)
        index.codes[kv_rows, first_block * shape.block // 4 :][:, : packed.shape[1]] = packed
        index.levels[kv_rows, first_block:][:, : keys.shape[1]] = torch.cat([low + step / 2, step], 2)

    @torch.autocast("cpu", enabled=False)
    def _ranks(self, q: Tensor, scale: float, kv_rows: slice, older: int) -> Tensor:
        """Return the ranks of one row's `older` pages, as `[kv_heads, older]`. q is `[kv_heads, query_rows, D]`."""
        shape = self.shape
        index = self.state.key_index
        assert index is not None
        kv_heads, query_rows, _ = q.shape
        blocks = ceil_div(older * shape.page_size, shape.block)
        q = q.float()[:, None] * scale
        codes = (index.codes[kv_rows, : blocks * shape.block // 4, None] >> SHIFTS) & 3
        base, step = index.levels[kv_rows, :blocks, :, None].float().unbind(2)
        scores = codes.view(kv_heads, blocks, shape.block, -1).float() @ (q * step).mT + base @ q.mT
        page_lse = scores.view(kv_heads, -1, shape.page_size, query_rows)[:, :older].logsumexp(2)
        mean_share = page_lse.softmax(1).mean(2)
        ranks = mean_share.log2() * RANKS_PER_OCTAVE + RANKS
        return ranks.nan_to_num(0.0, neginf=0.0).clamp(0, RANKS - 1).int()
