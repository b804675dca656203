"""Masks that a user or a model has made, which come without a plan."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .._call.checks import FLOAT_DTYPES
from .carriers import HIDDEN, Deferred
from .graphs import must_not_break, recording_calls
from .keywords import refuse
from .plans import MaskShape, Plan, WithEmptyQueries, dense
from .reading import read_plan
from .torch_private import count_writes

# In fp32, adding a score to a number this low changes nothing.
SWALLOWS_SCORES = -1e9


class Reading(NamedTuple):
    """A mask's plan, which the layers of one forward pass share."""

    plan: Plan | None  # None stands for the dense plan, whose reference would keep the mask alive.
    state: tuple[Any, ...]  # The plan holds only while this stays the same.
    layers: set[int]  # A layer that comes again has begun another forward pass, so the mask may have been refilled.


_readings = WeakIdKeyDictionary()


def foreign_plan(module: torch.nn.Module, mask: Tensor, shape: MaskShape) -> Plan:
    """Return the cheapest plan for a checked mask. It is the dense one if the mask is learned, or cannot be read."""
    # torch.compile cannot trace the question whether a stream is being captured.
    in_graph = must_not_break() if torch.compiler.is_compiling() else recording_calls(mask.device)
    if in_graph or mask.is_meta or mask.requires_grad:
        return dense(mask)
    return read_once(module, mask, shape) or dense(mask)


def checked(module: torch.nn.Module, mask: Any, shape: MaskShape, heads: int) -> Tensor:
    """Return a mask or a bias as a plain tensor, or refuse one that does not fit the scores."""
    if not isinstance(mask, Tensor):
        refuse(module, f"its attention mask is a {type(mask).__name__}")
    scores = [shape.batch, heads, shape.queries, shape.keys]
    if mask.ndim != 4 or any(size != 1 and size != wanted for size, wanted in zip(mask.shape, scores)):
        refuse(module, f"its attention mask is {list(mask.shape)}, for {scores} scores")
    if mask.dtype != torch.bool and mask.dtype not in FLOAT_DTYPES:
        refuse(module, f"its attention mask is {mask.dtype}")
    if not isinstance(mask, Deferred):
        return mask
    built = mask.in_full()
    if built.requires_grad and module.training and not torch.is_grad_enabled():
        # This is a reentrant checkpoint's first run. It tracks the stand-in, through which no gradient flows.
        refuse(
            module, "a reentrant checkpoint loses the gradient of a mask that was changed in place, unlike a clone's"
        )
    return built


@torch.compiler.disable(reason="hydra reads a 4-D mask on the host, once in a forward pass")
def read_once(module: torch.nn.Module, mask: Tensor, shape: MaskShape) -> Plan | None:
    state = (shape, torch.is_grad_enabled(), count_writes(mask))
    reading = _readings.get(mask)
    if reading is None or reading.state != state or id(module) in reading.layers:
        reading = Reading(read(mask, shape), state, layers=set())
        _readings[mask] = reading
    reading.layers.add(id(module))
    return reading.plan


def read(mask: Tensor, shape: MaskShape) -> Plan | None:
    """Return the plan of a mask that only hides keys, and the same ones for all heads. Otherwise return None."""
    visible = mask if mask.dtype == torch.bool else mask == 0
    if mask.is_floating_point() and not (visible | (mask <= HIDDEN)).all():
        return None
    if visible.shape[1] > 1 and not (visible == visible[:, :1]).all():
        return None
    rows = visible[:, 0].expand(shape)
    plan = read_plan(lambda start, stop: rows[:, start:stop], shape, mask.device)
    if isinstance(plan, WithEmptyQueries) and mask.is_floating_point() and not empty_queries_get_the_mean(mask):
        return None
    return plan


def empty_queries_get_the_mean(mask: Tensor) -> bool:
    """Return whether each query that sees no key hides all keys by one number, which swallows their scores."""
    least, most = mask.detach().aminmax(dim=3)
    swallows = most <= max(SWALLOWS_SCORES, torch.finfo(mask.dtype).min / 2)
    return bool(((most == 0) | ((least == most) & swallows)).all())
