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
    """A cache's tensors, with the two operations that each backend has: `append` and `choose`."""

    def __init__(self, shape: Shape, dtype: torch.dtype, device: torch.device, offload: bool) -> None:
        self.gpu = runtime.describe(device)
        self.device = device
        self.dtype = dtype
        self.shape = shape
        self.state = allocate(shape, dtype, device, offload)
        self.num_splits = plan.attention_splits(shape, self.gpu)
        self.appenders: dict[object, tuple[Launcher, int]] = {}
        self.choosers: dict[object, Chooser] = {}
        self.arrivals = self._zeros(shape.batch)  # The kernels leave this and `in_use` at zero.
        if self.state.pool:
            self.fetching = plan.fetching(shape, self.gpu)
            self.place, self.fetch = self._fetchers()
            self.in_use = self._zeros(shape.kv_rows * shape.frames)
            self.missed_entries = self._zeros(shape.kv_rows * shape.table_width)
            self.frames_to_fill = self._zeros(shape.kv_rows * shape.table_width)

    def append(self, k: Tensor, v: Tensor, new_lengths: Tensor | None) -> None:
        """Add tokens, and index the pages that they complete. Without tokens, index each row's last block again."""
        k_strides, k_layout = place(k)
        v_strides, v_layout = place(v)
        kind = k_layout, v_layout, None if new_lengths is None else new_lengths.dtype
        if kind not in self.appenders:
            self.appenders[kind] = self._appender(*kind)
        launcher, programs = self.appenders[kind]
        tokens = k.shape[2]
        parts = ceil_div(tokens - 1, self.shape.block) + 1  # The tokens touch at most this many blocks.
        launcher.run(
            programs * parts,
            runtime.current_stream(self.device.index),
            k=k,
            v=v,
            k_strides=k_strides,
            v_strides=v_strides,
            new_lengths=new_lengths,
            new_lengths_stride=0 if new_lengths is None else new_lengths.stride(0),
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
        partial_lse = runtime.allocate((planned.partial_lse,), (1,), torch.float32)
        ranks = runtime.allocate((planned.ranks,), (1,), torch.int16)
        histogram = runtime.allocate((planned.histogram,), (1,), torch.int32)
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
            partial_lse=partial_lse,
            histogram=histogram,
        )
        rank.run(
            planned.rank.programs,
            stream,
            state=state,
            scores=scores,
            partial_lse=partial_lse,
            ranks=ranks,
            histogram=histogram,
        )
        listing.run(planned.listing.programs, stream, state=state, ranks=ranks, histogram=histogram)
        if state.pool:
            self.place.run(
                self.fetching.place.programs,
                stream,
                state=state,
                in_use=self.in_use,
                missed_entries=self.missed_entries,
                frames_to_fill=self.frames_to_fill,
            )
            self.fetch.run(self.fetching.fetch.programs, stream, state=state, frames_to_fill=self.frames_to_fill)

    def _appender(self, k_layout: Layout, v_layout: Layout, new_lengths: torch.dtype | None) -> tuple[Launcher, int]:
        shape = self.shape
        step = plan.storing(shape, self.gpu, aligned=min(k_layout, v_layout) >= Layout.ROWS_ALIGNED)
        launcher = Launcher(
            hydra_resident_store,
            step.config,
            self.device,
            k=moving_view_of("k", self.dtype, k_layout, "k_strides"),
            v=moving_view_of("v", self.dtype, v_layout, "v_strides"),
            new_lengths=pointer("new_lengths", new_lengths),
            new_lengths_stride=per_call("new_lengths_stride", INT64),
            tokens=per_call("tokens", INT32),
            parts=per_call("parts", INT32),
            arrivals=pointer("arrivals", torch.int32),
            lengths=self._state_pointer("lengths"),
            overflowed=self._state_pointer("overflowed"),
            keys=self._state_pointer("keys", ALIGNED),
            values=self._state_pointer("values", ALIGNED),
            codes=self._state_pointer("key_index.codes", ALIGNED),
            levels=self._state_pointer("key_index.levels", ALIGNED),
            pool_keys=self._state_pointer("pool.keys", ALIGNED),
            pool_values=self._state_pointer("pool.values", ALIGNED),
            page_frames=self._state_pointer("pool.page_frames"),
            evicted=self._state_pointer("evicted"),
            kv_heads=shape.kv_heads,
            max_tokens=int64(shape.max_tokens),
            sink_tokens=shape.sink_tokens,
            window=shape.window,
            slots=shape.slots,
            blocks=shape.blocks,
        )
        return launcher, step.programs

    def _chooser(self, heads: int, queries: int) -> Chooser:
        shape = self.shape
        planned = plan.choosing(shape, self.gpu, heads, queries)
        group = heads // shape.kv_heads
        shared = {
            "lengths": self._state_pointer("lengths"),
            "histogram": pointer("histogram", torch.int32, ALIGNED),
            "padded_pages": planned.padded_pages,
            "kv_heads": shape.kv_heads,
            "budget": Budget(
                tokens=shape.budget,
                sink_tokens=shape.sink_tokens,
                recent_tokens=shape.recent_tokens,
                max_tokens=shape.max_tokens,
            ),
        }
        scored = {
            "scores": pointer("scores", torch.float32, ALIGNED),
            "partial_lse": pointer("partial_lse", torch.float32, ALIGNED),
            "query_rows": group * queries,
            "parts": planned.parts,
        }
        ranks = pointer("ranks", torch.int16, ALIGNED)
        score = Launcher(
            hydra_resident_score,
            planned.score.config,
            self.device,
            q=moving_view_of("q", self.dtype, Layout.ROWS_ALIGNED, "q_strides"),
            scale=per_call("scale", FLOAT32),
            codes=self._state_pointer("key_index.codes", ALIGNED),
            levels=self._state_pointer("key_index.levels", ALIGNED),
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
            block_table=self._state_pointer("choice.block_table"),
            kv_lengths=self._state_pointer("choice.kv_lengths"),
            pages=shape.pages,
            table_width=shape.table_width,
            **shared,
        )
        return Chooser(planned, score, rank, listing)

    def _fetchers(self) -> tuple[Launcher, Launcher]:
        placing, fetching, parts = self.fetching
        shared = {
            "frame_pages": self._state_pointer("pool.frame_pages"),
            "fetched": self._state_pointer("pool.fetched"),
            "frames_to_fill": pointer("frames_to_fill", torch.int32),
            "table_width": self.shape.table_width,
        }
        place_pages = Launcher(
            hydra_resident_place,
            placing.config,
            self.device,
            block_table=self._state_pointer("choice.block_table"),
            kv_lengths=self._state_pointer("choice.kv_lengths"),
            page_frames=self._state_pointer("pool.page_frames"),
            hands=self._state_pointer("pool.hands"),
            in_use=pointer("in_use", torch.int32),
            missed_entries=pointer("missed_entries", torch.int32),
            frames=self.shape.frames,
            **shared,
        )
        fetch_pages = Launcher(
            hydra_resident_fetch,
            fetching.config,
            self.device,
            keys=self._state_pointer("keys", ALIGNED),
            values=self._state_pointer("values", ALIGNED),
            pool_keys=self._state_pointer("pool.keys", ALIGNED),
            pool_values=self._state_pointer("pool.values", ALIGNED),
            parts=parts,
            **shared,
        )
        return place_pages, fetch_pages

    def _state_pointer(self, path: str, alignment: int = 1) -> Any:
        """Describe a tensor of the state. The kernel gets None for one that this cache lacks."""
        held: Any = self.state
        for name in path.split("."):
            held = None if held is None else getattr(held, name)
        return pointer(f"state.{path}", held, alignment)

    def _zeros(self, count: int) -> Tensor:
        return torch.zeros(count, dtype=torch.int32, device=self.device)
