"""Appending to the cache on the GPU, with a kernel that runs just before the attention."""

from __future__ import annotations

from dataclasses import dataclass
from operator import attrgetter

import torch
from torch import Tensor

from . import _runtime
from ._arguments import Extras
from ._device.append import hydra_append
from ._launcher import launcher_for
from ._problem import Gpu, Problem, power_of_two
from ._scales import scale_strides

USED_EXTRAS = attrgetter("lengths", "k_scales", "v_scales", "table", "cache_rows", "new_k", "new_v", "cos", "sin")


@dataclass(frozen=True)
class Variant:
    head_dim: int
    block_d: int
    group: int
    block_group: int
    page_size: int
    fp8: bool
    pairs: int  # that are rotated
    interleaved: bool
    queries_advance: int
    dependent_launch: bool
    tokens_first: bool = True
    warps: int = 4
    stages: int = 1
    registers: int | None = None


class Append:
    """For the calls that share a signature."""

    def __init__(self, problem: Problem, gpu: Gpu, q: Tensor, k: Tensor, extras: Extras) -> None:
        assert extras.new_k is not None and extras.new_v is not None
        options, appended = problem.options, extras.new_k.shape[1]
        positions, pairs = (0, 0) if extras.cos is None else extras.cos.shape
        variant = Variant(
            problem.head_dim, problem.block_d, problem.group, power_of_two(problem.group), problem.page_size,
            problem.fp8, pairs, options.interleaved, int(options.queries_advance), gpu.capability == (9, 0),
        )  # fmt: skip
        self.launcher = launcher_for(hydra_append, variant, q.device, _runtime.dtypes_of((q, k, *extras)))
        self.turned = _runtime.contiguous(q.shape, q.dtype) if pairs else None
        self.lost = _runtime.contiguous(q.shape[:2], torch.bool)
        steps = max(appended, problem.queries)
        self.blocks = problem.sequences * steps
        self.numbers = (
            *extras.new_k.stride(), *extras.new_v.stride(),
            _runtime.first_stride(extras.lengths), _runtime.first_stride(extras.table),
            *scale_strides(extras.k_scales), *scale_strides(extras.v_scales),
            problem.kv_heads, problem.queries, appended, steps, positions,
            options.behind, options.ahead, options.k_scale, options.v_scale,
        )  # fmt: skip

    def run(
        self, q: Tensor, k: Tensor, v: Tensor, extras: Extras, cache: tuple[int, ...], stream: int
    ) -> tuple[Tensor, Extras]:
        """Returns q, rotated, and `extras` with the queries that are `lost`."""
        lost = _runtime.allocate(*self.lost)
        turned = _runtime.allocate(*self.turned) if self.turned else None
        if self.blocks:
            pointers = self.launcher.pointers((q, k, v, turned, lost, *USED_EXTRAS(extras)))
            arguments = *pointers, *q.stride(), *k.stride(), *v.stride(), *cache, *self.numbers
            self.launcher.launch(self.blocks, stream, arguments)
            torch.autograd.graph.increment_version((k, v))  # A backward pass that saved them must now raise.
        return q if turned is None else turned, extras._replace(lost=lost)
