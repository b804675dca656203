"""The mask function. It returns eager attention's mask, with the plan that stands for it attached.

The mask is built only if a model adds to it, slices it or applies it itself. Such a model gets what it expects, and a
tensor that it derives from the mask has no plan, so the attention function reads it anew.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import bidirectional_mask_function, causal_mask_function, eager_mask, sdpa_mask

from .carriers import Deferred, attach
from .graphs import must_not_break, presume_packing, recording, refuse_recording
from .plans import Band, MaskShape, Plan, select
from .reading import read_plan, read_plan_and_pattern

NO_SKIPS = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}


def make_mask(**given: Any) -> Tensor:
    """Return the mask with its plan. The keywords are those of transformers' `sdpa_mask`."""
    given = {"q_offset": 0, "kv_offset": 0, "mask_function": causal_mask_function, "attention_mask": None, **given}
    given["device"] = torch.device(given.get("device", "cpu"))
    shape = MaskShape(batch=given["batch_size"], queries=given["q_length"], keys=given["kv_length"])
    plan = known_plan(given)
    if plan is None:
        plan = plan_on_device(given, shape)
    return read_mask(given, shape) if plan is None else carry(plan, given, shape)


def carry(plan: Plan | None, given: dict[str, Any], shape: MaskShape) -> Tensor:
    """Return the mask with this plan.

    A compiler drops an unused mask by itself, that of one query is small, and one without a plan is needed whole.
    """
    given = {**given, **NO_SKIPS}
    if torch.compiler.is_compiling() or shape.queries == 1 or plan is None:
        return attach(partial(eager_mask, **given), plan, shape)
    for name in ("q_offset", "attention_mask"):  # A static cache advances the one, and a caller may refill the other.
        if isinstance(given[name], Tensor):
            given[name] = given[name].clone()
    build = partial(eager_mask, **given)
    return Deferred.make(build, plan, shape, dtype=given.get("dtype", torch.float32), device=given["device"])


def known_plan(given: dict[str, Any]) -> Plan | None:
    """Return the plan of an unpadded causal, sliding or full mask without a look at its values, or else None."""
    if given["attention_mask"] is not None:
        return None
    function = given["mask_function"]
    window = given.get("local_size")
    config = given.get("config")
    if function is bidirectional_mask_function:
        return Band(causal=False)
    # transformers allows a skip only while nothing is laid over the pattern, and gives a chunk's size as a window's.
    sliding = window is not None and window != getattr(config, "attention_chunk_size", None)
    end = given["q_offset"] + given["q_length"] - given["kv_offset"]
    if function is causal_mask_function:
        band = Band(causal=True)
    elif sliding and given.get("allow_is_causal_skip"):
        band = Band(causal=True, window=window)
    elif sliding and given.get("allow_is_bidirectional_skip") and not isinstance(end, Tensor):
        return Band(causal=False, window=given["local_size"] + 1) if end == given["kv_length"] else None
    else:
        return step_in_a_chunk(given, end)
    if isinstance(end, Tensor):
        return Band(band.causal, band.window, ends=end.int().expand(given["batch_size"]).contiguous())
    if end >= given["kv_length"]:
        return band if end == given["kv_length"] else None
    ends = torch.full((given["batch_size"],), end, dtype=torch.int32, device=given["device"])
    return Band(band.causal, band.window, ends=ends)


def step_in_a_chunk(given: dict[str, Any], end: int | Tensor) -> Band | None:
    """Return the plan of one query under an unpadded chunked mask, or None if the mask is another."""
    config = given.get("config")
    chunk = given.get("local_size")
    chunked = chunk == getattr(config, "attention_chunk_size", 0) and chunk != getattr(config, "sliding_window", None)
    if chunk is None or not chunked or not given.get("allow_is_causal_skip") or given["q_length"] != 1:
        return None
    if recording(given["device"]) or torch.is_grad_enabled() or isinstance(end, Tensor) or end != given["kv_length"]:
        return None
    start = max(end - 1 - given["q_offset"] % chunk, 0)
    starts, ends = (
        torch.full((given["batch_size"],), x, dtype=torch.int32, device=given["device"]) for x in (start, end)
    )
    return Band(causal=False, ends=ends, starts=starts)


def plan_on_device(given: dict[str, Any], shape: MaskShape) -> Plan | None:
    """Return the plan of another mask where the host cannot read it, as in a graph. Otherwise return None."""
    if 0 in shape or given["device"].type == "meta":
        return Band(causal=False)
    if recording(given["device"]) and (shape.queries == 1 or given["mask_function"] is bidirectional_mask_function):
        return select(visible(given, 0, 1)[:, 0])
    if (
        torch.compiler.is_compiling()
        and must_not_break()
        and given["attention_mask"] is None
        and shape.queries == shape.keys
    ):
        causal = "allow_is_bidirectional_skip" not in given
        window = given.get("local_size")
        band = Band(causal, window if causal or window is None else window + 1)
        return presume_packing(visible(given, 0, shape.queries), band)
    return None


@torch.compiler.disable(reason="hydra reads a padded, packed or custom mask on the host, once in a forward pass")
def read_mask(given: dict[str, Any], shape: MaskShape) -> Tensor:
    """Return any mask with the plan that its values show. As the result of a graph, the mask would be built."""
    refuse_recording(given["device"])
    if shape.queries == 1:
        return carry(read_plan(partial(visible, given), shape, given["device"]), given, shape)
    plan, pattern = read_plan_and_pattern(partial(visible, given), shape, given["device"])
    if plan is not None:
        # The given function refers to the caller's tensors, which may have changed by the time that the mask is built.
        given = {**given, "mask_function": pattern, "attention_mask": None, "q_offset": 0, "kv_offset": 0}
        given["use_vmap"] = False
    return carry(plan, given, shape)


def visible(given: dict[str, Any], start: int, stop: int) -> Tensor:
    """Return the bool mask `[B, queries, keys]` of the queries from `start` to `stop`."""
    queries = {"q_length": stop - start, "q_offset": given["q_offset"] + start}
    return sdpa_mask(**{**given, **NO_SKIPS, **queries})[:, 0]
