"""The forward kernel."""

import triton
import triton.language as tl

from .blocks import Call, Grid, by_grid
from .e4m3 import Scale
from .geometry import Mask
from .listed import by_list
from .memory import View, aligned
from .scores import Scoring
from .sequences import Batch, Lost
from .shares import by_shares
from .softmax import Results
from .tiles import Source


@triton.jit
def hydra_attention(
    q: View,
    k: View,
    v: View,
    k_desc: tl.tensor_descriptor,
    v_desc: tl.tensor_descriptor,
    k_scale: Scale,
    v_scale: Scale,
    batch: Batch,
    mask: Mask,
    scoring: Scoring,
    results: Results,
    lost: Lost,
    grid: Grid,
    V: tl.constexpr,
) -> None:
    """Compute attention, with the work divided by a list, in equal shares or by a fixed grid."""
    call = Call(
        q=aligned(q, V.q_aligned),
        k=Source(aligned(k, V.kv_aligned), k_desc),
        v=Source(aligned(v, V.kv_aligned), v_desc),
        k_scale=k_scale,
        v_scale=v_scale,
        batch=batch,
        mask=mask,
        scoring=scoring,
        results=results,
        lost=lost,
        grid=grid,
    )
    if V.listed:
        by_list(call, V)
    elif V.shares:
        by_shares(call, V)
    else:
        by_grid(call, V)
