"""How a plan travels with its mask from the mask function to each layer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .plans import Plan

# What describes a tensor without its values. torch.compile asks for most of it.
PROPERTIES = """
    _base device dtype grad grad_fn is_cuda is_leaf is_meta is_mkldnn is_nested is_quantized is_sparse layout names ndim
    requires_grad shape
"""
METHODS = """
    _is_view dim is_conj is_contiguous is_floating_point is_inference is_neg numel size storage_offset stride
    untyped_storage
"""
METADATA = frozenset(
    [getattr(Tensor, name).__get__ for name in PROPERTIES.split() if hasattr(Tensor, name)]
    + [getattr(Tensor, name) for name in METHODS.split()]
)
# An additive mask hides a key with the dtype's least value, with -inf, or in older code with this.
HIDDEN = -1e4


class Note(NamedTuple):
    plan: Plan | None
    shape: tuple[int, int, int]  # rows, queries and keys
    visible: Tensor | None = None  # what the mask showed when it was made


def attach(build: Callable[[], Tensor], plan: Plan | None, shape: tuple[int, int, int]) -> Tensor:
    if torch.compiler.is_compiling():
        mask = build()
        needs_check(mask)  # This graph has made it.
    else:
        with torch.inference_mode(False):  # Inference tensors do not count the writes to them.
            mask = build()
    mask.hydra_note = Note(plan, shape, visible=mask == 0)  # type: ignore[attr-defined]
    return mask


def attached_plan(mask: Tensor, shape: tuple[int, int, int]) -> Plan | None:
    """None unless the mask is still as the mask function made it, and made for this shape."""
    note = getattr(mask, "hydra_note", None)
    if note is None or note.shape != shape:
        return None
    if isinstance(mask, Deferred):
        return note.plan if mask.built is None else None
    if not torch.compiler.is_compiling():
        return None if mask.is_inference() or mask._version else note.plan
    if len(needs_check(mask)):
        unchanged = torch.where(note.visible, mask == 0, mask <= HIDDEN).all()
        torch._assert_async(unchanged, "hydra: a graph cannot follow a mask that was changed in place. Change a clone")
    return note.plan


@torch.compiler.allow_in_graph
def needs_check(mask: Tensor) -> Tensor:
    """Empty if this graph has seen the mask and not written to it since. A trace can branch on a tensor's length.

    torch.compile calls this with its own stand-in for the mask, which lasts for one graph.
    """
    seen = getattr(mask, "hydra_seen", None)
    version = mask.hydra_seen = None if mask.is_inference() else mask._version  # type: ignore[attr-defined]
    return mask.new_empty(int(seen is None or seen != version))


class Deferred(Tensor):
    """A mask that takes no memory until somebody computes with it."""

    build: Callable[[], Tensor]
    built: Tensor | None
    hydra_note: Note

    @classmethod
    def make(
        cls,
        build: Callable[[], Tensor],
        plan: Plan | None,
        shape: tuple[int, int, int],
        dtype: torch.dtype,
        device: torch.device,
    ) -> Deferred:
        stand_in = torch.full((), torch.nan, dtype=dtype, device=device)
        mask = Tensor._make_subclass(cls, stand_in.expand(shape[0], 1, *shape[1:]))
        mask.build, mask.built, mask.hydra_note = build, None, Note(plan, shape)
        return mask

    def in_full(self) -> Tensor:
        if self.built is None:
            self.built = self.build()
        return self.built

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        mask = args[0] if args else None
        if isinstance(mask, Deferred) and mask.built is None:
            if func in (Tensor.contiguous, Tensor.detach):
                return mask
            if func is Tensor.to:  # A model that is spread over several GPUs moves its mask to each.
                target = torch.empty(0, dtype=mask.dtype, device=mask.device).to(*args[1:], **kwargs)
                if target.dtype == mask.dtype and not kwargs.get("copy"):
                    return mask if target.device == mask.device else mask.moved(target.device)
        args, kwargs = tree_map_only(Deferred, Deferred.in_full, (args, kwargs))
        return func(*args, **kwargs)

    def moved(self, device: torch.device) -> Deferred:
        plan, shape, _ = self.hydra_note
        return Deferred.make(lambda: self.build().to(device), plan, shape, dtype=self.dtype, device=device)
