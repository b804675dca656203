"""How a plan travels with its mask from the mask function to each layer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import torch_private
from .plans import MaskShape, Plan
from .torch_private import assert_async, count_writes, make_subclass, tree_map_only, without_subclass_overrides

# These describe a tensor without its values. torch.compile asks for most of them.
PROPERTIES = """
    device dtype grad grad_fn is_cuda is_leaf is_meta is_mkldnn is_nested is_quantized is_sparse layout names ndim
    requires_grad shape
"""
METHODS = """
    dim is_conj is_contiguous is_floating_point is_inference is_neg numel size storage_offset stride untyped_storage
"""
_properties = (*PROPERTIES.split(), *torch_private.METADATA_PROPERTIES)
_methods = (*METHODS.split(), *torch_private.METADATA_METHODS)
METADATA = frozenset(
    [getattr(Tensor, name).__get__ for name in _properties if hasattr(Tensor, name)]
    + [getattr(Tensor, name) for name in _methods]
)
SET_REQUIRES_GRAD = vars(Tensor.__base__)["requires_grad"].__set__
# An additive mask hides a key with the dtype's least value, with -inf, or in older code with this.
HIDDEN = -1e4


class Note(NamedTuple):
    """What the mask function attaches to a mask, as its attribute `hydra_note`."""

    plan: Plan | None
    shape: MaskShape
    visible: Tensor | None = None  # This is what the mask showed when it was made.


def attach(build: Callable[[], Tensor], plan: Plan | None, shape: MaskShape) -> Tensor:
    """Build a mask, and return it with its plan attached."""
    if torch.compiler.is_compiling():
        mask = build()
        needs_check(mask)  # This graph has made it.
    else:
        mask = counting_writes(build)
    mask.hydra_note = Note(plan, shape, visible=mask == 0)  # type: ignore[attr-defined]
    return mask


def counting_writes(build: Callable[[], Tensor]) -> Tensor:
    """Build a mask that counts the writes to it, which an inference tensor does not."""
    with torch.inference_mode(False):
        return build()


def attached_plan(mask: Tensor, shape: MaskShape) -> Plan | None:
    """Return a mask's plan, or None unless the mask is still as the mask function made it, and made for this shape."""
    note = getattr(mask, "hydra_note", None)
    # If the shapes were compared whole, torch.compile would trace each length of a growing cache anew.
    if note is None or any(made != wanted for made, wanted in zip(note.shape, shape)):
        return None
    if isinstance(mask, Deferred):
        return note.plan if mask.built is None else None
    if not torch.compiler.is_compiling():
        return note.plan if count_writes(mask) == 0 else None
    if len(needs_check(mask)):
        unchanged = torch.where(note.visible, mask == 0, mask <= HIDDEN).all()
        assert_async(unchanged, "hydra: a graph cannot follow a mask that was changed in place. Change a clone")
    return note.plan


@torch.compiler.allow_in_graph
def needs_check(mask: Tensor) -> Tensor:
    """Return an empty tensor if this graph has seen the mask and not written to it since, or else one of length 1.

    A trace can branch on a tensor's length. torch.compile calls this with its own stand-in for the mask, which lasts
    for one graph.
    """
    seen = getattr(mask, "hydra_seen", None)
    version = count_writes(mask)
    mask.hydra_seen = version  # type: ignore[attr-defined]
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
        shape: MaskShape,
        dtype: torch.dtype,
        device: torch.device,
    ) -> Deferred:
        stand_in = torch.full((), torch.nan, dtype=dtype, device=device)
        mask = make_subclass(cls, stand_in.expand(shape.batch, 1, shape.queries, shape.keys))
        mask.build = build
        mask.built = None
        mask.hydra_note = Note(plan, shape)
        return mask

    def in_full(self) -> Tensor:
        if self.built is None:
            self.built = self.build() if torch.compiler.is_compiling() else counting_writes(self.build)
        return self.built

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in METADATA:
            with without_subclass_overrides():
                return func(*args, **kwargs)
        mask = args[0] if args else None
        if isinstance(mask, Deferred) and mask.built is None:
            if func in (Tensor.contiguous, Tensor.detach):
                return mask
            if func == SET_REQUIRES_GRAD and not args[1]:  # A reentrant checkpoint does this to each input.
                return None
            if func is Tensor.to:  # A model that is spread over several GPUs moves its mask to each.
                target = torch.empty(0, dtype=mask.dtype, device=mask.device).to(*args[1:], **kwargs)
                if target.dtype == mask.dtype and not kwargs.get("copy"):
                    return mask if target.device == mask.device else mask.moved(target.device)
        args, kwargs = tree_map_only(Deferred, Deferred.in_full, (args, kwargs))
        return func(*args, **kwargs)

    def moved(self, device: torch.device) -> Deferred:
        plan, shape, _ = self.hydra_note
        return Deferred.make(lambda: self.build().to(device), plan, shape, dtype=self.dtype, device=device)
