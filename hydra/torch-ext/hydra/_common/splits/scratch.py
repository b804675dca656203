# Generated from common/splits/scratch.py by `scripts/run sync`. Edit that file, not this one.
"""Memory for merging splits in place: partial states, and counters that are zero before and after a launch.

Launches that can overlap must not share either. Launches on one stream run in order, so each stream keeps one set. A
captured launch can be replayed on any stream, beside any other graph, so it takes its states from the graph's pool and
counters of its own. Those come from a reserve that is already zero, because a memset in the graph would add a node to
every call. Nothing tells us when a graph dies, so the reserve is never refilled; past its end, graphs get the memset.
"""

from __future__ import annotations

import threading

import torch
from torch import Tensor

STREAM_FLOATS = 2**18
STREAM_COUNTERS = 2**12
RESERVE_COUNTERS = 2**20

_lock = threading.Lock()
_reserves: dict[torch.device, Tensor] = {}
_by_stream: dict[tuple[torch.device, int], tuple[Tensor, Tensor]] = {}


def borrow(device: torch.device, stream: int, floats: int, counters: int) -> tuple[Tensor, Tensor]:
    """Return at least this many fp32 values and zero int32 counters, for one call on `stream`, the current stream."""
    if stream and torch.cuda.is_current_stream_capturing():  # The default stream, 0, cannot be captured.
        return torch.empty(floats, dtype=torch.float32, device=device), _take_from_reserve(device, counters)
    partials, zeros = _by_stream.get((device, stream)) or _allocate_for_stream(device, stream)
    if floats > STREAM_FLOATS:
        partials = torch.empty(floats, dtype=torch.float32, device=device)
    if counters > STREAM_COUNTERS:
        zeros = torch.zeros(counters, dtype=torch.int32, device=device)
    return partials, zeros


def _take_from_reserve(device: torch.device, count: int) -> Tensor:
    """Take zero counters out of the reserve for good, or make new ones if it is used up."""
    with _lock:
        reserve = _reserves.get(device)
        if reserve is None or len(reserve) < count:
            return torch.zeros(count, dtype=torch.int32, device=device)
        _reserves[device] = reserve[count:]
        return reserve[:count]


def _allocate_for_stream(device: torch.device, stream: int) -> tuple[Tensor, Tensor]:
    """Allocate the set that a stream keeps, and with the device's first set its reserve."""
    current = torch.cuda.current_stream(device) if device.type == "cuda" else None
    errors: list[Exception] = []

    def allocate() -> None:
        try:
            if current is not None:
                # The thread's old stream is never restored, because that would open a context on GPU 0.
                torch.cuda.set_stream(current)
                if device not in _reserves:
                    _reserves[device] = torch.zeros(RESERVE_COUNTERS, dtype=torch.int32, device=device)
                    current.synchronize()  # Graphs will use it on other streams.
            partials = torch.empty(STREAM_FLOATS, dtype=torch.float32, device=device)
            zeros = torch.zeros(STREAM_COUNTERS, dtype=torch.int32, device=device)
            _by_stream[device, stream] = (partials, zeros)
        except Exception as error:
            errors.append(error)

    # A fresh thread allocates, because the caller's may be allocating from a private pool, as `torch.compile` does
    # while it warms up for CUDA graphs. Such a pool reuses memory that it does not know to be alive.
    with _lock:
        if (device, stream) not in _by_stream:
            thread = threading.Thread(target=allocate)
            thread.start()
            thread.join()
    if errors:
        raise errors[0]
    return _by_stream[device, stream]
