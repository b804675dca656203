"""The private parts of torch that this folder uses, so that a new release needs changes in one place."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.utils import _pytree

# These describe a tensor without its values, and torch.compile asks for them.
METADATA_PROPERTIES = ("_base",)
METADATA_METHODS = ("_is_view",)

assert_async = torch._assert_async  # It checks a bool tensor without reading it on the host, so a graph can hold it.
assume = torch._check  # It tells a tracer a fact about a size that depends on values.
make_subclass = Tensor._make_subclass
tree_map_only = _pytree.tree_map_only
without_subclass_overrides = torch._C.DisableTorchFunctionSubclass


def count_writes(x: Tensor) -> int | None:
    """Return how often a tensor was changed in place, or None for an inference tensor, which does not count that."""
    return None if x.is_inference() else x._version


def in_backward_pass() -> bool:
    """Return whether autograd is running a backward pass, as it is when a checkpoint runs a layer again."""
    return torch._C._current_graph_task_id() != -1


def is_compiling_full_graph() -> bool:
    """Return whether torch.compile is tracing with `fullgraph=True`."""
    try:
        from torch._dynamo.symbolic_convert import InstructionTranslator

        return bool(InstructionTranslator.current_tx().one_graph)
    except (AttributeError, ImportError):
        return False


def has_hooks(module: torch.nn.Module) -> bool:
    """Return whether any hook sees a call of this module, or its gradients."""
    everywhere = torch.nn.modules.module
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or everywhere._global_forward_hooks
        or everywhere._global_forward_pre_hooks
        or everywhere._global_backward_hooks
        or everywhere._global_backward_pre_hooks
    )
