# Generated from common/launcher.py by `scripts/run sync`. Edit that file, not this one.
"""Launching a kernel with named arguments, at little more than the cost of a C call.

Triton's own launch spends longer on finding the compiled kernel than a small kernel spends on the GPU. A `Launcher`
finds it once, and writes a Python function that passes the arguments straight to Triton's C launcher. That relies on
Triton's internals, so a probe tries this route before its first use.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from operator import attrgetter
from types import CodeType, SimpleNamespace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from . import PACKAGE
from .compiler import DirectRoute, compile_kernel, direct_route
from .device.numerics import INTERPRETED
from .parameters import INT32, Fixed, PerCall, Type, int64, leaves_of, per_call, pointer, same_record, type_of


class Launcher:
    """A kernel with its arguments, which `parameters` describes. It compiles at its first launch.

    The kernel's last parameter is `config`, and its only constexpr. A launch is `run(blocks, stream, **values)`, with
    a value for each keyword that the arguments name. It must happen while `device` is the current one.
    """

    def __init__(self, kernel: Any, config: Any, device: torch.device, /, **arguments: Any) -> None:
        *names, _ = kernel.arg_names
        if set(names) != set(arguments):
            raise TypeError(f"{kernel.__name__} takes {names}, but was given {list(arguments)}")
        self.config = config
        self.run: Callable[..., None] = self._run_through_triton
        self._kernel = kernel
        self._device = device
        self._arguments = tuple(arguments[name] for name in names)
        self._types = type_of(self._arguments)
        self._has_maps = any(isinstance(kind, Type) and kind.name.startswith("tensordesc") for kind in self._types)
        self._leaves = list(leaves_of(self._arguments))
        self._keywords = {leaf.path.partition(".")[0] for leaf in self._leaves if isinstance(leaf, PerCall)}
        self._compiled: Any = None
        self._is_direct = False
        self._settled = False  # The route is final.

    def load(self) -> None:
        """Do now all that would make the first launch slow: compile and load the kernel, and find its direct route."""
        if self._settled or INTERPRETED:
            return
        self._compiled = compile_kernel(self._kernel, self._types, self.config, self._device)
        if direct_route_works() and (route := self.find_direct_route()):
            self.go_direct(route)
        self._settled = self._is_direct or _verdict is not None

    def find_direct_route(self) -> DirectRoute | None:
        """Return None if the kernel is instrumented, and so must take Triton's route."""
        return direct_route(compile_kernel(self._kernel, self._types, self.config, self._device), self._types)

    def _run_through_triton(self, blocks: int, stream: int, **values: Any) -> None:
        if values.keys() != self._keywords:  # The direct route would refuse them too.
            raise TypeError(f"a launch of {self._kernel.__name__} takes {sorted(self._keywords)}, got {sorted(values)}")
        self.load()
        if self._is_direct:
            self.run(blocks, stream, **values)
            return
        arguments = _fill(self._arguments, SimpleNamespace(**values))
        if INTERPRETED:
            self._kernel[(blocks,)](*arguments, self.config)
            return
        if self._has_maps:
            _bind_context()
        self._compiled[blocks, 1, 1](*arguments, self.config, stream=stream)

    def go_direct(self, route: DirectRoute) -> None:
        """Replace `run` by a function that calls the C launcher."""
        self.run = self._write(route, f"*, {', '.join(sorted(self._keywords))}", addresses={})
        self._is_direct = True

    def by_address(self, *paths: str) -> Callable[..., None] | None:
        """Return `launch(blocks, stream, *addresses)` for these pointers, or None if a launch needs more than that.

        Reading a tensor's address takes a tenth of a microsecond, which a caller that already has it can save.
        """
        self.load()
        route = self.find_direct_route() if self._is_direct else None
        needed = {leaf.path for leaf in self._leaves if isinstance(leaf, PerCall) and leaf.type is not None}
        if route is None or self._has_maps or not needed <= set(paths):
            return None
        addresses = {path: f"address_{index}" for index, path in enumerate(paths)}
        return self._write(route, ", ".join(addresses.values()), addresses)

    def _write(self, route: DirectRoute, parameters: str, addresses: dict[str, str]) -> Callable[..., None]:
        """Return a function like `lambda blocks, stream, *, q: launch(blocks, ..., q.data_ptr(), *_3)`.

        `addresses` has, by their paths, the pointers that one of the `parameters` gives as a number.
        """
        scope: dict[str, Any] = {"_launch": route.launch, "_bind_context": _bind_context}

        def name_of(value: Any) -> str:
            name = f"_{len(scope)}"
            scope[name] = value
            return name

        def source_of(argument: PerCall) -> str:
            if argument.path in addresses:
                return addresses[argument.path]
            if argument.convert:
                return f"{name_of(argument.convert)}({argument.path})"
            if isinstance(argument.type, tuple):
                return f"*{argument.path}"
            # Given a tensor, the C launcher would ask the driver about its address.
            return f"{argument.path}.data_ptr()" if argument.is_pointer else argument.path

        present = [leaf for leaf in self._leaves if type_of(leaf) is not None]
        sources: list[str] = []
        for varying, group in groupby(present, key=lambda leaf: isinstance(leaf, PerCall)):
            stretch = tuple(group)
            sources += map(source_of, stretch) if varying else [f"*{name_of(_fill(stretch, None))}"]
        arguments = f"({', '.join(sources)},)" if route.takes_tuple else ", ".join(sources)
        call = f"_launch(blocks, 1, 1, stream, *{name_of(route.leading)}, {arguments})"
        if self._has_maps:
            call = f"_bind_context() or {call}"
        return eval(_compile(f"lambda blocks, stream, {parameters}: {call}"), scope)


@cache
def _compile(source: str) -> CodeType:
    return compile(source, "<launch>", "eval")


def _bind_context() -> None:
    """Give a new thread its CUDA context, as any call of the runtime does. Encoding a tensor map needs one."""
    torch.cuda.is_current_stream_capturing()


def _fill(argument: Any, values: SimpleNamespace | None) -> Any:
    """Return an argument as Triton takes it."""
    if isinstance(argument, tuple):
        return same_record(argument, (_fill(field, values) for field in argument))
    if isinstance(argument, Fixed):
        return argument.value
    if not isinstance(argument, PerCall):
        return argument
    if argument.type is None:
        return None
    value = attrgetter(argument.path)(values)
    if argument.convert:
        return argument.convert(value)
    if isinstance(argument.type, tuple):
        return same_record(argument.type, value)
    return value.view(torch.uint8) if argument.is_pointer and value.dtype is torch.float8_e4m3fn else value


class _Terms(NamedTuple):
    absent: tl.tensor
    wide: tl.tensor
    small: tl.tensor
    real: tl.tensor


@dataclass(frozen=True)
class _ProbeConfig:
    factor: int


@triton.jit
def _probe(out: tl.tensor, terms: _Terms, V: tl.constexpr) -> None:
    tl.store(out + tl.program_id(0), terms.wide + terms.small * tl.program_id(0) + (terms.real * V.factor).to(tl.int64))


_verdict: bool | None = None


def direct_route_works() -> bool:
    """Return whether the probe has passed. One that cannot run now decides nothing, so a later launch tries again."""
    global _verdict
    # The probe reads its result back, which a stream that is being captured cannot do.
    if _verdict is None and not torch.cuda.is_current_stream_capturing():
        try:
            _run_probe()
            _verdict = True
        except Exception as error:  # Whatever a changed launcher raises, Triton's own route still works.
            # torch may lack the memory, or the driver may, to load the kernel.
            if isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error):
                return False
            _verdict = False
            warnings.warn(
                f"{PACKAGE} cannot launch kernels directly on Triton {triton.__version__} ({error!r}). "
                "Results are unaffected, but each eager call takes longer on the host.",
                RuntimeWarning,
                stacklevel=2,
            )
    return bool(_verdict)


def _run_probe() -> None:
    out = torch.zeros(2, dtype=torch.int64, device="cuda")
    terms = _Terms(absent=None, wide=int64(2**40), small=per_call("small", INT32), real=2.5)
    launcher = Launcher(_probe, _ProbeConfig(factor=4), out.device, out=pointer("out", out), terms=terms)
    route = launcher.find_direct_route()
    if route is None:  # Every kernel is instrumented then, so none takes this route.
        return
    launcher.go_direct(route)
    launcher.run(2, torch.cuda.current_stream().cuda_stream, out=out, small=1)
    if out.tolist() != [2**40 + 10, 2**40 + 11]:
        raise ArithmeticError(f"the probe returned {out.tolist()}")
