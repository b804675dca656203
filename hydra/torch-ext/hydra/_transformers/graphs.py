"""Plans for a graph, in which the host cannot read a mask."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from .plans import Band, Packed, Sequences
from .torch_private import assert_async, assume, is_compiling_full_graph


def recording(device: torch.device) -> bool:
    return torch.compiler.is_compiling() or recording_calls(device)


def recording_calls(device: torch.device) -> bool:
    """Return whether a trace or a CUDA graph is recording. Unlike torch.compile, they leave no work to the host."""
    return torch.jit.is_tracing() or (device.type == "cuda" and torch.cuda.is_current_stream_capturing())


def refuse_recording(device: torch.device) -> None:
    if recording_calls(device):
        raise NotImplementedError("hydra must read this mask on the host, which a CUDA graph or a trace cannot record")


@torch.compiler.assume_constant_result
def must_not_break() -> bool:
    """Return whether torch.compile is tracing with `fullgraph=True`, or torch.export is."""
    return torch.compiler.is_exporting() or is_compiling_full_graph()


def presume_packing(mask: Tensor, band: Band) -> Packed:
    """Return the plan of an unpadded `[B, T, T]` mask that holds packed sequences. The graph asserts that it does.

    transformers lays packing over each such mask that it traces without a cache.
    """
    tokens = mask.shape[1]
    begins = pad(~mask.diagonal(-1, 1, 2), (1, 0), value=True)
    sequence = begins.cumsum(1)
    index = torch.arange(tokens, device=mask.device)
    distance = index[:, None] - index
    window_left, window_right = (tokens if side < 0 else side for side in band.window_size())
    same_sequence = sequence[:, :, None] == sequence[:, None]
    presumed = same_sequence & (distance <= window_left) & (distance >= -window_right)
    assert_async((presumed == mask).all(), "hydra must read this mask on the host: pass fullgraph=False")
    starts = pad(begins.flatten(), (0, 1), value=True).nonzero()[:, 0].int()
    assume(starts.shape[0] > 1)
    return Packed((Sequences(band.window_size(), starts, starts, longest=tokens),), cuts=begins.flatten())
