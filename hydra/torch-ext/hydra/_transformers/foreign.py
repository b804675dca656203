"""Masks that a user or a model has made, which come without a plan."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .carriers import HIDDEN, Deferred
from .graphs import refuse_recording
from .keywords import refuse
from .plans import MaskShape, Plan
from .reading import read_plan
from .torch_private import count_writes

NO_PLAN = "its attention mask does not come down to a few runs of neighbouring keys"


class Reading(NamedTuple):
    """A mask's plan, which the layers of one forward pass share."""

    plan: Plan
    state: tuple[Any, ...]  # The plan holds only while this stays the same.
    layers: set[int]  # A layer that comes again has begun another forward pass, so the mask may have been refilled.


_readings = WeakIdKeyDictionary()


@torch.compiler.disable(reason="hydra reads a 4-D mask on the host, once in a forward pass")
def foreign_plan(module: torch.nn.Module, mask: Any, shape: MaskShape) -> Plan:
    if not isinstance(mask, Tensor):
        refuse(module, f"its attention mask is a {type(mask).__name__}")
    refuse_recording(mask.device)
    if isinstance(mask, Deferred):
        if mask.built is None and mask.hydra_note.shape == shape:
            refuse(module, NO_PLAN)
        mask = mask.in_full()
    state = (shape, torch.is_grad_enabled(), count_writes(mask))
    reading = _readings.get(mask)
    if reading is None or reading.state != state or id(module) in reading.layers:
        visible = visibility(module, mask, shape)
        plan = read_plan(lambda start, stop: visible[:, start:stop], shape, mask.device)
        if plan is None:
            refuse(module, NO_PLAN)
        reading = Reading(plan, state, layers=set())
        _readings[mask] = reading
    reading.layers.add(id(module))
    return reading.plan


def visibility(module: torch.nn.Module, mask: Tensor, shape: MaskShape) -> Tensor:
    """Return which keys each query sees, as a bool tensor of `shape`, or refuse a mask that says more than that."""
    sizes = (mask.shape[0], *mask.shape[2:]) if mask.ndim == 4 else None
    if sizes is None or any(size not in (1, wanted) for size, wanted in zip(sizes, shape)):
        batch, queries, keys = shape
        refuse(module, f"its attention mask is {list(mask.shape)}, for [{batch}, 1, {queries}, {keys}] scores")
    if mask.requires_grad and torch.is_grad_enabled():
        refuse(module, "its attention mask is a bias that needs a gradient")
    if mask.dtype == torch.bool:
        visible = mask
    else:
        visible = mask == 0
        if not mask.is_floating_point() or not (visible | (mask <= HIDDEN)).all():
            refuse(module, "its attention mask adds a bias to the scores")
    if visible.shape[1] > 1 and not (visible == visible[:, :1]).all():
        refuse(module, "its attention mask differs between heads")
    return visible[:, 0].expand(shape)
