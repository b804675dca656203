# Generated from common/tests/test_launcher.py by `scripts/run sync`. Edit that file, not this one.
"""The launcher's named arguments. The offline tests compare both of its routes for the real kernels."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch

from .loading import internal

pytest.importorskip("triton")

KERNEL = SimpleNamespace(arg_names=["x", "sizes", "scale", "V"], __name__="toy")


class Sizes(NamedTuple):
    rows: object
    stride: object
    lengths: object


@dataclass(frozen=True)
class Config:
    warps: int = 4


@pytest.fixture
def make(kernel):
    return lambda **arguments: internal(kernel, "_common.launcher").Launcher(KERNEL, Config(), "cpu", **arguments)


@pytest.mark.parametrize("takes_tuple", [False, True])
def test_arguments_reach_the_c_launcher_in_the_kernels_order(kernel, make, takes_tuple):
    types = internal(kernel, "_common.parameters")
    x = torch.zeros(3)
    lengths = types.pointer("extras.lengths", None)
    sizes = Sizes(rows=types.per_call("shape.rows", types.INT32), stride=types.int64(2**40), lengths=lengths)
    launcher = make(scale=0.5, sizes=sizes, x=types.pointer("x", x))
    with pytest.raises(TypeError, match=r"takes \['extras', 'shape', 'x'\]"):
        launcher.run(7, 99, extras=None, shape=None, x=x, surplus=1)
    calls = []
    route = internal(kernel, "_common.compiler").DirectRoute(lambda *given: calls.append(given), ("f",), takes_tuple)
    launcher.go_direct(route)
    launcher.run(7, 99, extras=None, shape=SimpleNamespace(rows=5), x=x)
    arguments = x.data_ptr(), 5, 2**40, 0.5
    assert calls == [(7, 1, 1, 99, "f", arguments) if takes_tuple else (7, 1, 1, 99, "f", *arguments)]
    with pytest.raises(TypeError, match="shape"):
        launcher.run(7, 99, extras=None, x=x)


def test_a_missing_or_unknown_parameter_is_an_error(make):
    with pytest.raises(TypeError, match=r"toy takes \['x', 'sizes', 'scale'\]"):
        make(x=None, sizes=None)
    with pytest.raises(TypeError, match="'scael'"):
        make(x=None, sizes=None, scael=1.0)


def test_an_integer_that_would_wrap_around_is_an_error(make):
    with pytest.raises(OverflowError, match="32-bit"):
        make(x=None, sizes=Sizes(rows=2**31, stride=0, lengths=None), scale=1.0)
