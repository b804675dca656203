"""What a module runs when it is called. A fusion asks in each call, since hooks and adapters can come at any time."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple, NoReturn

from torch import nn
from torch.nn.modules import module as every_module


class Forward:
    """Its method `run` becomes the `forward` of one module, and is deep-copied and pickled along with that.

    The object itself is not what is called, since torch.compile would then compile each layer of a model anew.
    """

    run: Callable[..., Any]

    def __init__(self, module: Any) -> None:
        # The module holds this object. In a cycle, its weights would outlive it until the garbage collector's next run.
        self._module = weakref.ref(module)

    @property
    def module(self) -> Any:
        module = self._module()
        if module is None:
            raise ReferenceError("this forward's FP8 module is gone: keep the module, and not only its forward")
        return module

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_module": self.module}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _module=weakref.ref(state["_module"]))


def is_run_of(kind: type[Forward], function: Any) -> bool:
    return isinstance(function, MethodType) and isinstance(function.__self__, kind)


class Code(NamedTuple):
    """A class, with the methods that it had when they were examined."""

    kind: type
    methods: tuple[tuple[str, Any], ...]

    def describes(self, module: Any) -> bool:
        """Return whether a module has these methods, or a `Forward` in their place that gives the same results."""
        return self._is_run_by(module, stands_in=lambda method: is_run_of(Forward, method))

    def is_computed_by(self, module: Any) -> bool:
        """Return whether a module has these methods, or the Hub layer that `kernelize` has chosen in their place."""
        return self._is_run_by(module, stands_in=lambda method: _is_hub_layer(module, method))

    def allows_skipping(self, module: Any) -> bool:
        """Return whether a call of this module would compute what these methods do, and nothing else."""
        return self.is_computed_by(module) and not has_hooks(module)

    def _is_run_by(self, module: Any, stands_in: Callable[[Any], bool]) -> bool:
        if type(module) is not self.kind:
            return False
        for name, method in self.methods:
            if getattr(self.kind, name) is not method:
                return False
            replacement = module.__dict__.get(name)
            if not (replacement is None or _is_bound(method, module, replacement) or stands_in(replacement)):
                return False
        return True


def _is_bound(function: Any, module: object, method: Any) -> bool:
    """A module that was kernelized and then pickled has its class's own method as an attribute."""
    return isinstance(method, MethodType) and method.__func__ is function and method.__self__ is module


def _is_hub_layer(module: nn.Module, method: Any) -> bool:
    """transformers kernelizes norms and activations as it loads a model. Its note stays if other code follows it."""
    layer = getattr(module.__dict__.get("_kernel_repo"), "layer_name", None)
    return isinstance(method, MethodType) and getattr(method.__func__, "__qualname__", None) == f"{layer}.forward"


def code_of(module: Any, *methods: str) -> Code:
    kind = type(module)
    return Code(kind, tuple((name, getattr(kind, name)) for name in methods))


def has_hooks(module: nn.Module, that_see_keywords: bool = False) -> bool:
    """Return whether a hook sees the forward pass of this module. Most hooks see only its positional arguments."""
    if every_module._global_forward_hooks or every_module._global_forward_pre_hooks:
        return True
    if that_see_keywords:
        return bool(module._forward_hooks_with_kwargs or module._forward_pre_hooks_with_kwargs)
    return bool(module._forward_hooks or module._forward_pre_hooks)


def forward_slot(module: nn.Module) -> str | None:
    """Return the attribute in which a module can take a `Forward`, or None if other code has replaced its own.

    On several GPUs, accelerate gives each module a `forward` that moves the arguments and then calls `_old_forward`.
    """
    attributes = module.__dict__
    slot = "_old_forward" if type(attributes.get("_hf_hook")).__name__ == "AlignDevicesHook" else "forward"
    current = attributes.get(slot)
    is_own = current is None or getattr(current, "__func__", None) is type(module).forward
    return slot if is_own or is_run_of(Forward, current) else None


def _refuse_replicas() -> NoReturn:
    """A replica would keep its original's `Forward`, and with it the original's weights."""
    raise NotImplementedError("nn.DataParallel cannot copy a switched FP8 model: use DistributedDataParallel")


def set_forward(module: nn.Module, forward: Forward | None) -> None:
    """Put a `Forward` in a module's slot. With None, take away the one that an earlier plan has put there."""
    slot = forward_slot(module)
    if slot is None:
        return
    if forward is not None:
        module.__dict__[slot] = forward.run
        module.__dict__["_replicate_for_data_parallel"] = _refuse_replicas
    elif is_run_of(Forward, module.__dict__.get(slot)):
        del module.__dict__[slot]
        del module.__dict__["_replicate_for_data_parallel"]
        if slot != "forward":
            module.__dict__[slot] = MethodType(type(module).forward, module)
