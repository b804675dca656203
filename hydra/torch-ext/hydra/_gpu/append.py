"""Appending to the cache on the GPU, with a kernel that runs just before the attention."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .._call.arguments import Extras
from .._common import runtime
from .._common.dims import Dim
from .._common.integers import next_power_of_two
from .._common.launcher import Launcher
from .._common.parameters import pointer
from .._device.append import Angles, hydra_append
from .._device.memory import Strides
from . import records
from .layouts import CacheSize, ForwardCall, Placed
from .problem import Layout


@dataclass(frozen=True)
class AppendConfig:
    qk: Dim
    v: Dim
    group: int
    block_group: int
    page_size: int
    fp8: bool
    pairs: int  # The pairs of elements that are rotated.
    rotary_interleaved: bool
    queries_advance: int
    dependent_launch: bool
    tokens_first: bool = True
    stages: int = 1


class Append:
    """The appends of the calls that share a signature. All tensors have their tokens first."""

    def __init__(self, call: ForwardCall, q_shape: Sequence[int]) -> None:
        problem = call.problem
        options = problem.options
        extras = call.extras
        positions, pairs = (0, 0) if extras.rotary_cos is None else extras.rotary_cos.shape
        steps = max(extras.new_k.shape[1], problem.queries)
        self.blocks = problem.sequences * steps
        self.rotated_q = runtime.contiguous(q_shape, call.dtype) if pairs else None
        self.lost = runtime.contiguous((problem.batch, problem.queries), torch.bool)
        config = AppendConfig(
            qk=problem.qk,
            v=problem.v,
            group=problem.group,
            block_group=next_power_of_two(problem.group),
            page_size=problem.page_size,
            fp8=problem.fp8,
            pairs=pairs,
            rotary_interleaved=options.rotary_interleaved,
            queries_advance=int(options.queries_advance),
            dependent_launch=call.gpu.uses_dependent_launch,
        )
        self.launcher = Launcher(
            hydra_append,
            config,
            call.device,
            q=records.moving_view_of("q", call.dtype, Layout.UNALIGNED, "q_strides"),
            k=records.moving_view_of("k", call.kv_dtype, Layout.UNALIGNED, "k_strides"),
            v=records.moving_view_of("v", call.kv_dtype, Layout.UNALIGNED, "v_strides"),
            new_k=records.view_of("extras.new_k", call.dtype, _placed_anyhow(extras.new_k.strides)),
            new_v=records.view_of("extras.new_v", call.dtype, _placed_anyhow(extras.new_v.strides)),
            k_scale=records.scale_of(options.k_scale, extras, "k_scales"),
            v_scale=records.scale_of(options.v_scale, extras, "v_scales"),
            angles=Angles(
                cos=pointer("extras.rotary_cos", extras.rotary_cos),
                sin=pointer("extras.rotary_sin", extras.rotary_sin),
                positions=positions,
            ),
            batch=records.batch_of(problem, extras, records.moving_cache("cache")),
            mask=records.mask_of(options),
            rotated_q=pointer("rotated_q", self.rotated_q),
            lost=pointer("lost", self.lost),
            kv_heads=problem.kv_heads,
            steps=steps,
        )

    def run(
        self, q: Tensor, k: Tensor, v: Tensor, extras: Extras, cache: CacheSize, stream: int
    ) -> tuple[Tensor, Extras]:
        """Return q after its rotation, and `extras` with the queries that are `lost`."""
        lost = runtime.allocate(*self.lost)
        rotated_q = runtime.allocate(*self.rotated_q) if self.rotated_q else None
        if self.blocks:
            self.launcher.run(
                self.blocks,
                stream,
                q=q,
                k=k,
                v=v,
                q_strides=_heads_first(q.stride()),
                k_strides=_heads_first(k.stride()),
                v_strides=_heads_first(v.stride()),
                extras=extras,
                cache=cache,
                rotated_q=rotated_q,
                lost=lost,
            )
            torch.autograd.graph.increment_version((k, v))  # A backward pass that saved them must now raise.
        return q if rotated_q is None else rotated_q, extras._replace(lost=lost)


def _heads_first(strides: Sequence[int]) -> tuple[int, ...]:
    batch, token, head, dim = strides
    return batch, head, token, dim


def _placed_anyhow(strides: Sequence[int]) -> Placed:
    return Placed(Strides._make(_heads_first(strides)), Layout.UNALIGNED)
