"""The GPU backend."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _runtime
from .._device.resident.choose import hydra_resident_list, hydra_resident_rank
from .._device.resident.pool import hydra_resident_fetch, hydra_resident_place
from .._device.resident.score import hydra_resident_score
from .._device.resident.store import hydra_resident_store
from .._launcher import launcher_for
from .._problem import Layout, ceil_div
from . import plan
from .state import Shape, allocate

Launch = Callable[..., None]
SCRATCH = torch.float32, torch.float32, torch.int16, torch.int32


class Store:
    def __init__(self, shape: Shape, dtype: torch.dtype, device: torch.device, offload: bool) -> None:
        self.gpu, self.device, self.dtype = _runtime.describe(device), device, dtype
        self.shape, self.state = shape, allocate(shape, dtype, device, offload)
        self.splits = plan.attention_splits(shape, self.gpu)
        self.appends: dict[object, Launch] = {}
        self.choices: dict[object, tuple[Launch, Launch, Launch, tuple[int, ...]]] = {}
        self.arrivals = self._zeros(shape.batch)  # The kernel leaves them at zero, like `kept`.
        if self.state.pool:
            place, fetch = plan.fetching(shape, self.gpu)
            self.place, self.fetch = self._bind(hydra_resident_place, place), self._bind(hydra_resident_fetch, fetch)
            self.kept = self._zeros(shape.streams * shape.frames)
            self.wanted, self.moves = (self._zeros(shape.streams * shape.width) for _ in range(2))

    def append(self, k: Tensor, v: Tensor, counts: Tensor | None) -> None:
        state, tokens = self.state, k.shape[2]
        (k_strides, k_layout), (v_strides, v_layout) = (_runtime.layout_of(x, (0, 1, 2)) for x in (k, v))
        given = k_layout, v_layout, None if counts is None else counts.dtype
        if (launch := self.appends.get(given)) is None:
            step = plan.storing(self.shape, self.gpu, aligned=min(k_layout, v_layout) >= Layout.ROWS_ALIGNED)
            launch = self.appends[given] = self._bind(hydra_resident_store, step, *given, state.pool is None)
        parts = ceil_div(tokens - 1, self.shape.block) + 1
        index, pool = state.sketch or (None, None), state.pool[:3] if state.pool else (None, None, None)
        tensors = k, v, counts, state.lengths, state.overflowed, self.arrivals, state.keys, state.values, *index, *pool
        numbers = *k_strides, *v_strides, _runtime.first_stride(counts), tokens, parts
        launch((*tensors, state.evicted), *numbers, times=parts)
        torch.autograd.graph.increment_version(state.lengths)  # A backward pass that saved them must now raise.

    def choose(self, q: Tensor, scale: float) -> None:
        """Fills the state's `choice`."""
        lengths, _, keys, values, index, choice, pool, _ = self.state
        assert index is not None and choice is not None
        strides, layout = _runtime.layout_of(q, (0, 1, 2))
        if layout < Layout.ROWS_ALIGNED:
            return self.choose(q.clone(memory_format=torch.contiguous_format), scale)
        if q.shape not in self.choices:
            *steps, sizes = plan.choosing(self.shape, self.gpu, *q.shape[1:3])
            kernels = hydra_resident_score, hydra_resident_rank, hydra_resident_list
            self.choices[q.shape] = *map(self._bind, kernels, steps), sizes  # type: ignore[assignment]
        score, rank, listing, sizes = self.choices[q.shape]
        scores, totals, ranks, counts = (_runtime.allocate((size,), (1,), kind) for size, kind in zip(sizes, SCRATCH))
        score((q, lengths, *index, scores, totals, counts), *strides[:3], scale)
        rank((lengths, scores, totals, ranks, counts))
        listing((lengths, ranks, counts, choice.table, choice.ends))
        if pool:
            self.place((choice.table, choice.ends, *pool[2:], self.kept, self.wanted, self.moves))
            self.fetch((keys, values, pool.keys, pool.values, pool.holders, pool.fetched, self.moves))

    def _bind(self, kernel: Any, step: plan.Step, *specialisation: object) -> Launch:
        launcher = launcher_for(kernel, step.variant, self.device, self.dtype, *specialisation)
        index = self.device.index

        def launch(tensors: Sequence[Tensor | None], *numbers: float, times: int = 1) -> None:
            arguments = *launcher.pointers(tensors), *numbers, *step.numbers
            launcher.launch(step.programs * times, _runtime.current_stream(index), arguments)

        return launch

    def _zeros(self, count: int) -> Tensor:
        return torch.zeros(count, dtype=torch.int32, device=self.device)
