"""Quantising a module's input once for all the linear layers that read it, such as those of q, k and v."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

from torch import nn

from .flow import Flow
from .linears import is_inferring, is_quantised_as_it_is, quantise
from .modules import Forward, code_of
from .readers import find_readers, take_quantised
from .source import parse


class SharingForward(Forward):
    """Calls the module's own `forward`, with its first argument quantised."""

    def __init__(self, module: nn.Module, served: Container[nn.Module]) -> None:
        super().__init__(module)
        flow = Flow(parse(type(module).forward))
        self.code = code_of(module, "forward")
        self.parameter = flow.parameter(0)
        self.readers = find_readers(module, flow.of_parameter(0), served)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module
        x = args[0] if args else kwargs.get(self.parameter)
        if is_quantised_as_it_is(x) and self._can_share():
            if args:
                args = (quantise(args[0]), *args[1:])
            else:
                kwargs[self.parameter] = quantise(kwargs[self.parameter])
        return type(module).forward(module, *args, **kwargs)

    def _can_share(self) -> bool:
        module = self.module
        return is_inferring(module) and self.code.describes(module) and take_quantised(module, self.readers)
