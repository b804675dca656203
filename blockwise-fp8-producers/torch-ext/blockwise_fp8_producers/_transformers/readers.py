"""The children to which a module hands a value. If it ends in our linear layers alone, it can go as `Quantised`."""

from __future__ import annotations

from collections.abc import Container, Iterable
from typing import NamedTuple

from torch import nn

from .flow import Flow, Handover
from .linears import LinearForward
from .modules import Code, code_of, has_hooks, is_run_of
from .report import Unfit
from .source import parse


class Reader(NamedTuple):
    name: str
    code: Code
    by_keyword: bool
    readers: tuple[Reader, ...] | None  # These are the children that it hands the value on to. A linear layer has None.


def find_readers(module: nn.Module, handovers: Iterable[Handover], served: Container[nn.Module]) -> tuple[Reader, ...]:
    """`served` holds the linear layers that get a `LinearForward`."""
    return tuple(_find_reader(module, handover, served) for handover in dict.fromkeys(handovers))


def _find_reader(module: nn.Module, handover: Handover, served: Container[nn.Module]) -> Reader:
    name, argument = handover
    by_keyword = isinstance(argument, str)
    child = getattr(module, name, None)
    if child is None:  # This configuration never takes the branch that calls it.
        return Reader(name, code_of(None), by_keyword, readers=())
    if not isinstance(child, nn.Module) or type(child).__call__ is not nn.Module.__call__:
        raise Unfit(f"it is read by {name}, which is no plain module")
    code = code_of(child, "forward")
    if not code.describes(child):
        raise Unfit(f"it is read by {name}, whose forward other code has replaced or wrapped")
    if child in served:
        return Reader(name, code, by_keyword, readers=None)
    if not any(inner in served for inner in child.modules()):
        raise Unfit(f"it is read by {name}, which needs its unquantised values")
    try:
        handovers = Flow(parse(type(child).forward)).of_parameter(argument)
        return Reader(name, code, by_keyword, readers=find_readers(child, handovers, served))
    except Unfit as reason:
        raise Unfit(f"in {name}, {reason}") from None


def linears_among(readers: Iterable[Reader]) -> list[str]:
    names = []
    for reader in readers:
        names += [reader.name] if reader.readers is None else linears_among(reader.readers)
    return names


def take_quantised(module: nn.Module, readers: tuple[Reader, ...]) -> bool:
    """Return whether these are still the readers, and no hook would see what they are given."""
    for reader in readers:
        child = getattr(module, reader.name, None)
        if not reader.code.describes(child):
            return False
        if child is None:
            continue
        if has_hooks(child, that_see_keywords=reader.by_keyword):
            return False
        if reader.readers is None:
            if not is_run_of(LinearForward, child.__dict__.get("forward")):
                return False
        elif not take_quantised(child, reader.readers):
            return False
    return True
