"""Windows and memory layouts to try."""

import torch
from hypothesis import strategies as st

WINDOW = ("kernel_size", "stride", "dilation", "is_causal", "circular")
LONGEST = {1: 70, 2: 13, 3: 7}


@st.composite
def geometries(draw, rank, wrap=False):
    axes = []
    for _ in range(rank):
        length = draw(st.integers(2, LONGEST[rank]))
        dilation = draw(st.just(1) | st.integers(1, min(length // 2, 4 if rank == 1 else 2)))
        window = draw(st.integers(2, length // dilation))
        stride, causal = draw(st.just(1) | st.integers(1, window)), draw(st.booleans())
        circular = wrap and not causal and draw(st.sampled_from([True, True, False]))
        length += -length % (stride * dilation) if circular and stride > 1 else 0
        axes.append((length, window, stride, dilation, causal, circular))
    grid, *window = zip(*axes, strict=True)
    return grid, dict(zip(WINDOW, window, strict=True))


def embedded(x):
    """The same values, with NaN on every side."""
    padding = [8, 8] + [1, 1] * (x.ndim - 1)
    return torch.nn.functional.pad(x, padding, value=torch.nan)[(*[slice(1, -1)] * (x.ndim - 1), slice(8, -8))]


VIEWS = {
    "packed": lambda x: torch.stack([x * torch.nan, x, x * torch.nan], -3).select(-3, 1),
    "heads first": lambda x: x.movedim(-2, 1).contiguous().movedim(1, -2),
    "axes swapped": lambda x: x.transpose(1, -3).contiguous().transpose(1, -3),
    "channels first": lambda x: x.movedim((-2, -1), (1, 2)).contiguous().movedim((1, 2), (-2, -1)),
    "shifted": lambda x: torch.cat([x.new_full((1,), torch.nan), x.flatten()])[1:].view(x.shape),
    "embedded": embedded,
}
