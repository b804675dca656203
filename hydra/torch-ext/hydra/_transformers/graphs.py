"""Plans for a graph, in which the host cannot read a mask."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from .plans import Band, Packed, Sequences


def recording(device: torch.device) -> bool:
    return torch.compiler.is_compiling() or recording_calls(device)


def recording_calls(device: torch.device) -> bool:
    """Unlike torch.compile, these recorders cannot leave a step to the host."""
    return torch.jit.is_tracing() or (device.type == "cuda" and torch.cuda.is_current_stream_capturing())


def refuse_recording(device: torch.device) -> None:
    if recording_calls(device):
        raise NotImplementedError("hydra must read this mask on the host, which a CUDA graph or a trace cannot record")


@torch.compiler.assume_constant_result
def must_not_break() -> bool:
    """Whether torch.compile is tracing with `fullgraph=True`, or torch.export is."""
    if torch.compiler.is_exporting():
        return True
    try:
        from torch._dynamo.symbolic_convert import InstructionTranslator

        return bool(InstructionTranslator.current_tx().one_graph)
    except (AttributeError, ImportError):
        return False


def presume_packing(mask: Tensor, band: Band) -> Packed:
    """For an unpadded `[B, T, T]` mask. transformers lays packing over each one that it traces without a cache."""
    tokens = mask.shape[1]
    begins = pad(~mask.diagonal(-1, 1, 2), (1, 0), value=True)
    sequence = begins.cumsum(1)
    index = torch.arange(tokens, device=mask.device)
    distance = index[:, None] - index
    behind, ahead = (tokens if side < 0 else side for side in band.window_size())
    presumed = (sequence[:, :, None] == sequence[:, None]) & (distance <= behind) & (distance >= -ahead)
    torch._assert_async((presumed == mask).all(), "hydra must read this mask on the host: pass fullgraph=False")
    starts = pad(begins.flatten(), (0, 1), value=True).nonzero()[:, 0].int()
    torch._check(starts.shape[0] > 1)
    return Packed((Sequences(band.window_size(), starts, starts, longest=tokens),), cuts=begins.flatten())
