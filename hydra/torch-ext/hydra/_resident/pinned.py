"""Pinned host memory that kernels read and write directly.

torch's pinned allocator rounds each size up to a power of two, and never returns memory to the system.
"""

from __future__ import annotations

import mmap
import weakref
from contextlib import suppress
from math import prod

import torch
from torch import Tensor

PORTABLE_AND_MAPPED = 3  # These are flags of `cudaHostRegister`.

_unused: list[tuple[Tensor, torch.device]] = []


class _Mapping:
    """Pinned host memory that torch takes for GPU memory, so that its own operators on it run on the stream too."""

    def __init__(self, size: int, device: torch.device) -> None:
        memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        with suppress(AttributeError, OSError):  # Where there are huge pages, they are quicker to pin.
            memory.madvise(mmap.MADV_HUGEPAGE)
        host = torch.frombuffer(memory, dtype=torch.uint8)
        if error := int(torch.cuda.cudart().cudaHostRegister(host.data_ptr(), size, PORTABLE_AND_MAPPED)):
            with suppress(RuntimeError):  # The next launch reports the error again, and clears it.
                torch.zeros(1, device=device)
            raise MemoryError(f"offload cannot pin {size} bytes of host memory: {torch.cuda.CudaError(error)}")
        weakref.finalize(self, _release, host, device).atexit = False
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (host.data_ptr(), False),
            "version": 2,
        }


def _release(host: Tensor, device: torch.device) -> None:
    """Unpin memory once no kernel uses it. Waiting would break a graph's capture, so then the next release does it."""
    _unused.append((host, device))
    while _unused and not torch.cuda.is_current_stream_capturing():
        host, device = _unused.pop()
        torch.cuda.synchronize(device)
        torch.cuda.cudart().cudaHostUnregister(host.data_ptr())


def pinned(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return uninitialised pinned host memory, as a tensor of `device`."""
    if device.type != "cuda":
        return torch.empty(shape, dtype=dtype, device=device)
    with torch.cuda.device(device):
        mapping = _Mapping(prod(shape) * dtype.itemsize, device)
        return torch.as_tensor(mapping, device=device).view(dtype).view(shape)
