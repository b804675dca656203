"""The GPU backend of the resident cache. A launch gives the cache's tensors as `state`."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._common import runtime
from .._common.integers import ceil_div
from .._common.launcher import Launcher
from .._common.parameters import ALIGNED, FLOAT32, INT32, INT64, int64, per_call, pointer
from .._device.resident.choose import hydra_resident_list, hydra_resident_rank
from .._device.resident.layout import Budget
from .._device.resident.pool import hydra_resident_fetch, hydra_resident_place
from .._device.resident.score import hydra_resident_score
from .._device.resident.store import hydra_resident_store
from .._gpu.layouts import place
from .._gpu.problem import Layout
from .._gpu.records import moving_view_of
from . import plan
from .state import Shape, allocate


class Chooser(NamedTuple):
    """The three kernels that choose pages for one shape of q."""

    plan: plan.Choosing
    score: Launcher
    rank: Launcher
    listing: Launcher


class Store:
    def __init__(self, shape: Shape, dtype: torch.dtype, device: torch.device, offload: bool) -> None:
        self.gpu = runtime.describe(device)
        self.device = device
        self.dtype = dtype
        self.shape = shape
        self.state = allocate(shape, dtype, device, offload)
        self.splits = plan.attention_splits(shape, self.gpu)
        self.appenders: dict[object, tuple[Launcher, int]] = {}
        self.choosers: dict[object, Chooser] = {}
        self.arrivals = self._zeros(shape.batch)  # The kernel leaves them at zero, like `kept`.
        if self.state.pool:
            self.fetching = plan.fetching(shape, self.gpu)
            self.place, self.fetch = self._fetchers()
            self.kept = self._zeros(shape.streams * shape.frames)
            self.wanted = self._zeros(shape.streams * shape.width)
            self.moves = self._zeros(shape.streams * shape.width)

    def append(self, k: Tensor, v: Tensor, counts: Tensor | None) -> None:
        k_strides, k_layout = place(k)
        v_strides, v_layout = place(v)
        kind = k_layout, v_layout, None if counts is None else counts.dtype
        if kind not in self.appenders:
            self.appenders[kind] = self._appender(*kind)
        launcher, programs = self.appenders[kind]
        tokens = k.shape[2]
        parts = ceil_div(tokens - 1, self.shape.block) + 1
        launcher.run(
            programs * parts,
            runtime.current_stream(self.device.index),
            k=k,
            v=v,
            k_strides=k_strides,
            v_strides=v_strides,
            counts=counts,
            counts_stride=0 if counts is None else counts.stride(0),
            tokens=tokens,
            parts=parts,
            arrivals=self.arrivals,
            state=self.state,
        )
        torch.autograd.graph.increment_version(self.state.lengths)  # A backward pass that saved them must now raise.

    def choose(self, q: Tensor, scale: float) -> None:
        """Fill the state's `choice` with the pages that these queries attend to."""
        strides, layout = place(q)
        if layout < Layout.ROWS_ALIGNED:
            return self.choose(q.clone(memory_format=torch.contiguous_format), scale)
        if q.shape not in self.choosers:
            self.choosers[q.shape] = self._chooser(heads=q.shape[1], queries=q.shape[2])
        planned, score, rank, listing = self.choosers[q.shape]
        scores = runtime.allocate((planned.scores,), (1,), torch.float32)
        totals = runtime.allocate((planned.totals,), (1,), torch.float32)
        ranks = runtime.allocate((planned.ranks,), (1,), torch.int16)
        counts = runtime.allocate((planned.counts,), (1,), torch.int32)
        stream = runtime.current_stream(self.device.index)
        state = self.state
        score.run(
            planned.score.programs,
            stream,
            q=q,
            q_strides=strides,
            scale=scale,
            state=state,
            scores=scores,
            totals=totals,
            counts=counts,
        )
        rank.run(planned.rank.programs, stream, state=state, scores=scores, totals=totals, ranks=ranks, counts=counts)
        listing.run(planned.listing.programs, stream, state=state, ranks=ranks, counts=counts)
        if state.pool:
            placing, fetching, _ = self.fetching
            self.place.run(placing.programs, stream, state=state, kept=self.kept, wanted=self.wanted, moves=self.moves)
            self.fetch.run(fetching.programs, stream, state=state, moves=self.moves)

    def _appender(self, k_layout: Layout, v_layout: Layout, counts: torch.dtype | None) -> tuple[Launcher, int]:
        shape = self.shape
        step = plan.storing(shape, self.gpu, aligned=min(k_layout, v_layout) >= Layout.ROWS_ALIGNED)
        launcher = Launcher(
            hydra_resident_store,
            step.config,
            self.device,
            k=moving_view_of("k", self.dtype, k_layout, "k_strides"),
            v=moving_view_of("v", self.dtype, v_layout, "v_strides"),
            counts=pointer("counts", counts),
            counts_stride=per_call("counts_stride", INT64),
            tokens=per_call("tokens", INT32),
            parts=per_call("parts", INT32),
            arrivals=pointer("arrivals", torch.int32),
            lengths=self._held("lengths"),
            overflowed=self._held("overflowed"),
            keys=self._held("keys", ALIGNED),
            values=self._held("values", ALIGNED),
            codes=self._held("sketch.codes", ALIGNED),
            levels=self._held("sketch.levels", ALIGNED),
            pool_keys=self._held("pool.keys", ALIGNED),
            pool_values=self._held("pool.values", ALIGNED),
            frames=self._held("pool.frames"),
            evicted=self._held("evicted"),
            kv_heads=shape.kv_heads,
            max_tokens=int64(shape.max_tokens),
            sinks=shape.sinks,
            window=shape.budget - shape.sinks,
            slots=shape.slots,
            blocks=shape.blocks,
        )
        return launcher, step.programs

    def _chooser(self, heads: int, queries: int) -> Chooser:
        shape = self.shape
        planned = plan.choosing(shape, self.gpu, heads, queries)
        group = heads // shape.kv_heads
        shared = {
            "lengths": self._held("lengths"),
            "counts": pointer("counts", torch.int32, ALIGNED),
            "room": planned.room,
            "kv_heads": shape.kv_heads,
            "budget": Budget(tokens=shape.budget, sinks=shape.sinks, recent=shape.recent, max_tokens=shape.max_tokens),
        }
        scored = {
            "scores": pointer("scores", torch.float32, ALIGNED),
            "totals": pointer("totals", torch.float32, ALIGNED),
            "count": group * queries,
            "parts": planned.parts,
        }
        ranks = pointer("ranks", torch.int16, ALIGNED)
        score = Launcher(
            hydra_resident_score,
            planned.score.config,
            self.device,
            q=moving_view_of("q", self.dtype, Layout.ROWS_ALIGNED, "q_strides"),
            scale=per_call("scale", FLOAT32),
            codes=self._held("sketch.codes", ALIGNED),
            levels=self._held("sketch.levels", ALIGNED),
            group=group,
            blocks=shape.blocks,
            **scored,
            **shared,
        )
        rank = Launcher(hydra_resident_rank, planned.rank.config, self.device, ranks=ranks, **scored, **shared)
        listing = Launcher(
            hydra_resident_list,
            planned.listing.config,
            self.device,
            ranks=ranks,
            table=self._held("choice.table"),
            ends=self._held("choice.ends"),
            pages=shape.pages,
            width=shape.width,
            **shared,
        )
        return Chooser(planned, score, rank, listing)

    def _fetchers(self) -> tuple[Launcher, Launcher]:
        placing, fetching, parts = self.fetching
        shared = {
            "holders": self._held("pool.holders"),
            "fetched": self._held("pool.fetched"),
            "moves": pointer("moves", torch.int32),
            "width": self.shape.width,
        }
        place_pages = Launcher(
            hydra_resident_place,
            placing.config,
            self.device,
            table=self._held("choice.table"),
            ends=self._held("choice.ends"),
            frames=self._held("pool.frames"),
            hands=self._held("pool.hands"),
            kept=pointer("kept", torch.int32),
            wanted=pointer("wanted", torch.int32),
            room=self.shape.frames,
            **shared,
        )
        fetch_pages = Launcher(
            hydra_resident_fetch,
            fetching.config,
            self.device,
            keys=self._held("keys", ALIGNED),
            values=self._held("values", ALIGNED),
            pool_keys=self._held("pool.keys", ALIGNED),
            pool_values=self._held("pool.values", ALIGNED),
            parts=parts,
            **shared,
        )
        return place_pages, fetch_pages

    def _held(self, path: str, alignment: int = 1) -> Any:
        """Describe a tensor of the state. The kernel gets None for one that this cache lacks."""
        held: Any = self.state
        for name in path.split("."):
            held = None if held is None else getattr(held, name)
        return pointer(f"state.{path}", held, alignment)

    def _zeros(self, count: int) -> Tensor:
        return torch.zeros(count, dtype=torch.int32, device=self.device)
