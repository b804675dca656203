"""The forward pass on the GPU: allocate the results, append to the cache, and run the chosen kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._call.arguments import Extras, Options, Results, lse_shape, output_shape
from .._call.checks import FP8
from .._call.writing import copy_into
from .._common import runtime
from .._common.families import Run
from .._common.torch_state import tf32_allowed
from . import choose
from .append import Append
from .cells import Cells
from .layouts import CacheSize, Extent, ForwardCall, cache_size_of, forward_call, place_forward
from .packing import begin_packed
from .widening import as_widened


class Latest(NamedTuple):
    """The latest call. Most lie in memory like the one before, and a model's layers all have as many keys."""

    placement: Any  # The strides and the alignment of q, k and v, and whether TF32 is allowed.
    size: int
    run: Run
    call: ForwardCall
    extent: Extent


class Forward:
    """The calls that share a signature. q, k and v may differ in their strides, addresses and growing dim."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, extras: Extras, options: Options) -> None:
        call = forward_call(q, k, v, extras, options)
        self.append = None if extras.new_k is None else Append(call, q.shape)
        if self.append:
            call = call._replace(extras=call.extras._replace(lost=self.append.lost))
        self.cells = None if extras.attn_mask is None else Cells(call)
        self.call = call
        self.cache = cache_size_of(k, extras, options)
        self.device_index = q.get_device()
        self.fp32 = q.dtype is torch.float32
        self.fp8_q = q.dtype is FP8
        self.packed = extras.cu_seqlens_q is not None
        self.empty = not (q.numel() and call.problem.batch)
        rows = lse_shape(q, options)
        self.out = tuple(runtime.contiguous(output_shape(q, v), call.dtype))  # A plain tuple unpacks faster.
        self.lse = runtime.contiguous(rows, torch.float32) if options.return_lse else None
        self.stats = runtime.contiguous((*rows, 2), torch.float32) if options.train else None
        self.latest: Latest | None = None

    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        extras: Extras,
        size: int,
        addresses: tuple[int, int, int] | None = None,
    ) -> Results:
        """`size` is that of the growing dim. A caller that has read the `addresses` of q, k and v may pass them."""
        if self.device_index != runtime.current_device():
            with torch.cuda.device(self.device_index):
                return self.run(q, k, v, extras, size)
        stream = runtime.current_stream(self.device_index)
        out = extras.out
        if out is None:
            out = runtime.allocate(*self.out)
        elif out.data_ptr() & 15 or not out.is_contiguous():  # The kernels write dense rows, 16 bytes at a time.
            result, lse, stats = self.run(q, k, v, extras._replace(out=None), size)
            return copy_into(out, result), lse, stats
        lse = self.lse and runtime.allocate(*self.lse)
        stats = self.stats and runtime.allocate(*self.stats)
        if self.append:
            q, extras = self.append.run(q, k, v, extras, self._cache_at(size), stream)
            addresses = None
        if self.empty:
            if self.packed:
                begin_packed(q, k, extras, (out, stats), lse)
            return out, lse, stats
        if self.cells:
            extras = self.cells.mark(extras, stream)

        q_at, k_at, v_at = addresses or (q.data_ptr(), k.data_ptr(), v.data_ptr())
        misaligned = (q_at | k_at | v_at) & 15 and (q_at & 15, k_at & 15, v_at & 15)
        placement = q.stride(), k.stride(), v.stride(), misaligned, self.fp32 and tf32_allowed()
        latest = self.latest
        if latest is None or latest.size != size or latest.placement != placement:
            latest = self.latest = self._choose(as_widened(q) if self.fp8_q else q, k, v, placement, size)
        latest.run(q, k, v, extras, out, lse, stats, stream)
        return out, lse, stats

    def _choose(self, q: Tensor, k: Tensor, v: Tensor, placement: Any, size: int) -> Latest:
        latest = self.latest
        if latest and latest.placement == placement:
            call = latest.call
            extent = latest.extent._replace(cache=self._cache_at(size))
        else:
            call, extent = place_forward(self.call, q, k, v, self._cache_at(size))
        return Latest(placement, size, choose.forward(call, extent), call, extent)

    def _cache_at(self, size: int) -> CacheSize:
        keys, cache_batch, _ = self.cache
        if self.call.problem.page_size:
            return CacheSize(keys, cache_batch, num_pages=size)
        return CacheSize(size, cache_batch, num_pages=0)


def prepare_forward(q: Tensor, k: Tensor, v: Tensor, extras: Extras, options: Options) -> Callable[..., Results]:
    return Forward(q, k, v, extras, options).run
