"""A latent call on the GPU: copy what the kernels cannot read in place, allocate the results, and run the kernels."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ..._call.arguments import Extras
from ..._call.latent import LatentOptions, LatentResults, LatentTensors, format_of, lse_shape, output_shape
from ..._call.latent_formats import Format
from ..._call.writing import copy_into
from ..._common import runtime
from ..._common.families import Run
from ..._common.parameters import ALIGNED
from ..packing import begin_packed
from . import choose
from .problem import is_aligned, problem_of


class Forward:
    """The calls that share a signature."""

    def __init__(self, tensors: LatentTensors, options: LatentOptions) -> None:
        q = tensors.q
        row = format_of(tensors, options)
        self.options = options
        self.device_index = q.get_device()
        self.loose = [field for field, x in tensors._asdict().items() if x is not None and _is_loose(field, x, row)]
        self.signed_bytes = tensors.cache.dtype is torch.int8
        self.packed = tensors.cu_seqlens_q is not None
        self.empty = not q.numel() or (tensors.cu_seqlens_q is not None and len(tensors.cu_seqlens_q) < 2)
        self.out = tuple(runtime.contiguous(output_shape(tensors, options), q.dtype))  # A plain tuple unpacks faster.
        rows = runtime.contiguous(lse_shape(tensors), torch.float32)
        self.lse = rows if options.return_lse else None
        self.max_logits = rows if options.return_max_logits else None
        self.launch: Run | None = None

    def run(self, tensors: LatentTensors, out: Tensor | None) -> LatentResults:
        if self.device_index != runtime.current_device():
            with torch.cuda.device(self.device_index):
                return self.run(tensors, out)
        if out is None:
            out = runtime.allocate(*self.out)
        elif out.data_ptr() & 15 or not out.is_contiguous():  # The kernels write dense rows, 16 bytes at a time.
            result, lse, max_logits = self.run(tensors, None)
            return copy_into(out, result), lse, max_logits
        lse = self.lse and runtime.allocate(*self.lse)
        max_logits = self.max_logits and runtime.allocate(*self.max_logits)
        if self.loose:
            tensors = tensors._replace(**{field: _dense_copy(getattr(tensors, field)) for field in self.loose})
        if self.signed_bytes:
            extra = tensors.extra_cache
            extra = None if extra is None else extra.view(torch.uint8)
            tensors = tensors._replace(cache=tensors.cache.view(torch.uint8), extra_cache=extra)
        if self.packed:
            tensors = _begin_packed(tensors, out, lse)
        if not self.empty:
            if self.launch is None:
                self.launch = choose.forward(problem_of(tensors, self.options))
            self.launch(tensors, out, lse, max_logits, runtime.current_stream(self.device_index))
        return out, lse, max_logits


def _is_loose(field: str, x: Tensor, row: Format) -> bool:
    """Return whether the kernels need a copy of a tensor. A cache is large, so it is copied only if it must be."""
    if field == "kv_lengths" or not x.numel():
        return False
    if x.shape[-1] > 1 and x.stride(-1) != 1:
        return True
    if field in ("cache", "cache_rope", "extra_cache"):
        return bool(row.group) and not is_aligned(x, 4, row)  # Its scales and its rotary part are wider than bytes.
    if field in ("q", "q_rope"):
        aligns = x.shape[-1] * x.element_size() % ALIGNED == 0 and not is_aligned(x, ALIGNED, row)
        return aligns or (x.ndim == 4 and not _first_dims_merge(x))
    return field in ("indices", "extra_indices") and x.ndim == 3 and not _first_dims_merge(x)


def _first_dims_merge(x: Tensor) -> bool:
    return 1 in x.shape[:2] or x.stride(0) == x.shape[1] * x.stride(1)


def _dense_copy(x: Tensor) -> Tensor:
    return x.detach().clone(memory_format=torch.contiguous_format)


def _begin_packed(tensors: LatentTensors, out: Tensor, lse: Tensor | None) -> LatentTensors:
    extras = Extras(
        kv_lengths=tensors.kv_lengths,
        block_table=tensors.block_table,
        cu_seqlens_q=tensors.cu_seqlens_q,
        cu_seqlens_k=tensors.cu_seqlens_k,
    )
    ordered = begin_packed(tensors.q, tensors.cache, extras, (out,), lse)
    return tensors._replace(cu_seqlens_q=ordered.cu_seqlens_q, cu_seqlens_k=ordered.cu_seqlens_k)


def prepare_latent(tensors: LatentTensors, options: LatentOptions) -> Callable[..., LatentResults]:
    return Forward(tensors, options).run
