"""The GPU backend. Grids follow from the cache's shape, never from its lengths, so one graph serves them all."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .. import _runtime
from .._device.resident.choose import hydra_resident_choose
from .._device.resident.pool import hydra_resident_fetch, hydra_resident_place
from .._device.resident.score import hydra_resident_score
from .._device.resident.store import hydra_resident_store
from .._launcher import Launcher, launcher_for
from .._problem import Layout, ceil_div, power_of_two
from .state import INDEX_BLOCK, RANKS, Shape, allocate

SCORING_WARPS_PER_MULTIPROCESSOR = 16
SCORING_STAGES = 3
MAX_SCORING_PARTS = 1024  # for one stream, whose totals every ranking program reads
RANKED_PAGES, RANKING_WARPS = 512, 16  # by one program
MAX_SCAN = 8192
FETCHING_PROGRAMS = 256  # with 8 KB in flight each, which is more than the bus needs


@dataclass(frozen=True)
class Variant:
    head_dim: int
    block_d: int
    page_size: int
    block: int
    dependent_launch: bool
    aligned: bool = False  # the new keys and values
    rows: int = 1  # of q, in a tile
    parts: int = 1
    chunk: int = 1
    scan: int = 1
    warps: int = 4
    stages: int = 1
    registers: int | None = None


class Store:
    def __init__(self, shape: Shape, dtype: torch.dtype, device: torch.device, offload: bool) -> None:
        self.gpu, self.device = _runtime.describe(device), device
        self.shape, self.state = shape, allocate(shape, dtype, device, offload)
        page_size = INDEX_BLOCK if shape.ring else shape.page_size
        block_d, block = max(power_of_two(shape.head_dim), 16), max(page_size, INDEX_BLOCK)
        self.variant = Variant(shape.head_dim, block_d, page_size, block, self.gpu.capability == (9, 0))
        self.launchers: dict[object, Launcher] = {}
        # Kernels leave these at zero.
        self.arrivals = self._zeros(shape.streams)
        self.counts = self._zeros(0 if shape.ring else shape.streams * RANKS)
        self.kept = self._zeros(self.state.pool.holders.numel() if self.state.pool else 0)

    def append(self, k: Tensor, v: Tensor, counts: Tensor | None) -> None:
        shape, state, tokens, block = self.shape, self.state, k.shape[2], self.variant.block
        (k_strides, k_layout), (v_strides, v_layout) = (_runtime.layout_of(x, (0, 1, 2)) for x in (k, v))
        parts = ceil_div(tokens - 1, block) + 1
        index, pool = state.sketch or (None, None), state.pool[:3] if state.pool else (None,) * 3
        self._launch(
            hydra_resident_store, shape.streams * parts,
            (k, v, counts, state.lengths, state.overflowed, self.arrivals, state.keys, state.values, *index, *pool),
            (*k_strides, *v_strides, _runtime.first_stride(counts), tokens, parts, shape.kv_heads, shape.max_tokens,
             shape.sinks, shape.budget - shape.sinks, shape.slots, 0 if shape.ring else shape.blocks),
            (k_layout > Layout.UNALIGNED, v_layout > Layout.UNALIGNED, None if counts is None else counts.dtype),
            aligned=min(k_layout, v_layout) >= Layout.ROWS_ALIGNED, warps=8 if block * self.variant.block_d <= 8192 else 16,
        )  # fmt: skip

    def choose(self, q: Tensor, scale: float) -> None:
        shape, (lengths, *_, index, choice, pool) = self.shape, self.state
        assert index is not None and choice is not None
        strides, layout = _runtime.layout_of(q, (0, 1, 2))
        if layout < Layout.ROWS_ALIGNED:
            return self.choose(q.clone(memory_format=torch.contiguous_format), scale)
        group = q.shape[1] // shape.kv_heads
        count = group * q.shape[2]
        rows, warps = min(power_of_two(count), 16), shape.block // INDEX_BLOCK
        items, room = shape.streams * ceil_div(count, rows), shape.blocks * shape.block // shape.page_size
        most = SCORING_WARPS_PER_MULTIPROCESSOR * self.gpu.multiprocessors // warps // items
        most = max(min(most, MAX_SCORING_PARTS * 4 // max(rows, 4)), 1)
        parts = ceil_div(shape.blocks, ceil_div(shape.blocks, most))
        chunks = ceil_div(room, RANKED_PAGES)
        scores, totals = self._empty(items * room * rows, torch.float32), self._empty(items * parts * rows, torch.float32)
        ranks = self._empty(shape.streams * chunks * RANKED_PAGES, torch.int16)
        sizes = shape.kv_heads, shape.max_tokens, shape.budget, shape.sinks, shape.recent, shape.blocks
        self._launch(
            hydra_resident_score, items * parts, (q, lengths, *index, scores, totals),
            (*strides[:3], scale, group, count, parts, *sizes), None,
            rows=rows, warps=warps, stages=SCORING_STAGES,
        )  # fmt: skip
        self._launch(
            hydra_resident_choose, shape.streams * chunks,
            (lengths, scores, totals, ranks, self.counts, self.arrivals, choice.table, choice.ends),
            (count, parts, *sizes, shape.pages, shape.width), None,
            rows=rows, parts=power_of_two(most), chunk=RANKED_PAGES, scan=MAX_SCAN if chunks > 4 else min(4 * RANKED_PAGES, MAX_SCAN), warps=RANKING_WARPS,
        )  # fmt: skip
        if pool:
            wanted, moves = (self._empty(choice.table.numel(), torch.int32) for _ in range(2))
            self._launch(
                hydra_resident_place, shape.streams, (choice.table, choice.ends, *pool[2:], self.kept, wanted, moves),
                (shape.width, pool.holders.shape[1]), None, chunk=512, warps=16,
            )  # fmt: skip
            parts = min(ceil_div(FETCHING_PROGRAMS, shape.streams), shape.width)
            self._launch(
                hydra_resident_fetch, shape.streams * parts,
                (self.state.keys, self.state.values, pool.keys, pool.values, pool.holders, pool.fetched, moves),
                (shape.width, parts), None, chunk=2048,
            )  # fmt: skip

    def _launch(
        self, kernel: Any, programs: int, tensors: tuple[Tensor | None, ...], numbers: tuple[float, ...], given: object,
        **changes: Any,
    ) -> None:  # fmt: skip
        """`given` is what Triton specialises on in the caller's tensors."""
        key = kernel.__name__, given, *changes.values()
        if (launcher := self.launchers.get(key)) is None:
            variant, dtypes = replace(self.variant, **changes), _runtime.dtypes_of(tensors)
            launcher = self.launchers[key] = launcher_for(kernel, variant, self.device, dtypes, given)
        launcher.launch(programs, _runtime.current_stream(self.device.index), (*launcher.pointers(tensors), *numbers))

    def _zeros(self, count: int) -> Tensor:
        return torch.zeros(count, dtype=torch.int32, device=self.device)

    def _empty(self, count: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(count, dtype=dtype, device=self.device)
