"""Plans under attention dropout.

Which weights are dropped depends on how a plan numbers the rows and the tokens. A checkpoint runs a layer twice, with
or without gradients, and with the mask or a copy that has lost its plan. So here the numbering must follow from the
mask's values alone.
"""

from __future__ import annotations

import torch
from torch import Tensor

from .carriers import Deferred
from .foreign import read
from .graphs import must_not_break, recording
from .keywords import refuse
from .plans import Band, MaskShape, Packed, Plan, WithEmptyQueries, is_plain, select
from .torch_private import in_backward_pass


def for_dropout(plan: Plan, keys: int) -> Plan:
    """Return a plan for the same mask that is the same with and without gradients.

    Only padding on the left is read in two ways: as a band with `starts`, or as calls that have gradients.
    """
    if isinstance(plan, WithEmptyQueries):
        inner = for_dropout(plan.plan, keys)
        assert not isinstance(inner, WithEmptyQueries)
        return plan._replace(plan=inner)
    band = plan.band if isinstance(plan, Packed) else plan
    if not isinstance(band, Band) or band.starts is None or band.ends is None:
        return plan
    key = torch.arange(keys, device=band.starts.device)
    real = (key >= band.starts[:, None]) & (key < band.ends[:, None])
    if not band.causal and band.window is None:
        return select(real)
    return band._replace(starts=None, attn_mask=real[:, None, None])


def drops_densely(plan: Plan, mask: Tensor) -> bool:
    """Return whether a graph must drop weights as the dense plan does, because it could not read a copy of this mask.

    A stand-in comes from outside the graph, where a checkpoint may offload it.
    """
    unbuilt = isinstance(mask, Deferred) and mask.built is None
    return unbuilt and torch.compiler.is_compiling() and must_not_break() and not is_plain(plan)


def check_learned_mask(module: torch.nn.Module, mask: Tensor, shape: MaskShape) -> None:
    """Refuse a checkpoint's second run if its first may have taken a learned bias for a plain mask.

    A bias that a layer computes requires no grad in the first run of a reentrant checkpoint. If it is zero wherever it
    does not hide a key, that run finds a plan for it, whereas its gradient takes the dense one.
    """
    if isinstance(mask, Deferred) or not mask.requires_grad or recording(mask.device):
        return
    if mask.grad_fn is None or not in_backward_pass():
        return
    plan = read(mask, shape)
    if plan is not None and not is_plain(plan):
        refuse(module, "a checkpoint may not repeat its dropout, since its learned mask holds no bias other than 0")
