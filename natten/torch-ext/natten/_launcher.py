"""Compiling a Triton kernel for types that we state, and launching it directly.

An ordinary launch compiles again whenever an integer becomes 1 or a multiple of 16, so for most new grid sizes, and it
spends longer on finding the compiled kernel than a small window spends on the GPU. The direct launch relies on Triton's
internals, so a probe tries it before its first use.
"""

from __future__ import annotations

import warnings
from dataclasses import is_dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ._device.numerics import INTERPRETED


class Type(NamedTuple):
    """Of one argument, in Triton's notation."""

    name: str
    divisor: int = 1  # of an integer, or of an address in bytes


# One parameter: a type, a tuple of such parameters, or None for an argument that is None.
Parameter = Any


class Launcher:
    """One compilation, on the current device, of a kernel whose last parameter is its only constexpr."""

    def __init__(
        self, kernel: triton.JITFunction, parameters: tuple[Parameter, ...], constant: object, **options: Any
    ) -> None:
        self._kernel, self._constant = kernel, constant
        self.direct: Any = None  # the C launcher, its fixed arguments, and whether it takes the others as a tuple
        self._compiled = None if INTERPRETED else _compile(kernel, parameters, constant, options)

    def launch(self, blocks: int, stream: int, tensors: tuple[Tensor | None, ...], rest: tuple[object, ...]) -> None:
        if self.direct is not None:
            self.launch_at(blocks, stream, tuple([x if x is None else x.data_ptr() for x in tensors]) + rest)
        elif self._compiled is None:
            self._kernel[(blocks,)](*tensors, *rest, self._constant)
        else:
            self._compiled[blocks, 1, 1](*tensors, *rest, self._constant, stream=stream)
            # The probe reads its result back, which a stream that is being captured cannot do.
            if not torch.cuda.is_current_stream_capturing() and self._kernel is not _probe and direct_route_works():
                self.go_direct()

    def launch_at(self, blocks: int, stream: int, arguments: tuple[object, ...]) -> None:
        """Only once `direct` is set. It takes addresses, since given a tensor Triton would ask the driver about it."""
        launch, fixed, packed = self.direct
        if packed:
            launch(blocks, 1, 1, stream, *fixed, (*arguments, self._constant))
        else:
            launch(*((blocks, 1, 1, stream) + fixed + arguments + (self._constant,)))  # noqa: RUF005  faster than stars

    def go_direct(self) -> None:
        """From now on, call the C launcher as Triton's Python wrapper would, without launch hooks."""
        compiled: Any = self._compiled
        wrapper, metadata = compiled.run, compiled.packed_metadata
        if wrapper.global_scratch_size or wrapper.profile_scratch_size or getattr(wrapper, "gsan_enabled", False):
            return  # An instrumented kernel needs memory that only the wrapper provides.
        head = compiled.function, wrapper.launch_cooperative_grid, wrapper.launch_pdl
        if hasattr(wrapper, "kernel_signature"):  # Since Triton 3.7, the kernel's arguments are one tuple.
            types = wrapper.arg_annotations, wrapper.kernel_signature
            self.direct = wrapper.launch, (*head, metadata, None, None, None, None, None, *types), True
        else:
            self.direct = wrapper.launch, (*head, None, None, metadata, None, None, None), False


@cache
def launcher_for(kernel: Any, parameters: tuple[Parameter, ...], variant: Any, device: torch.device) -> Launcher:
    options = {"num_warps": variant.warps, "num_stages": variant.stages, "maxnreg": variant.registers}
    return Launcher(kernel, parameters, constants_of(variant), launch_pdl=variant.dependent_launch, **options)


def constants_of(value: Any) -> Any:
    """The compiler takes a field for a constant only if it is wrapped."""
    if INTERPRETED or not is_dataclass(value) or isinstance(value, type):
        return value
    return replace(value, **{name: tl.constexpr(constants_of(field)) for name, field in vars(value).items()})


def _compile(
    kernel: triton.JITFunction, parameters: tuple[Parameter, ...], constant: object, options: dict[str, Any]
) -> Any:
    constants: dict[tuple[int, ...], object] = {(len(parameters),): constant}
    attributes = {}

    def declare(parameter: Parameter, path: tuple[int, ...]) -> Any:
        if parameter is None:
            constants[path] = None
            return "constexpr"
        if not isinstance(parameter, Type):
            return tuple(declare(each, (*path, index)) for index, each in enumerate(parameter))
        if parameter.divisor > 1:
            attributes[path] = [["tt.divisibility", parameter.divisor]]
        return parameter.name

    signature = dict(zip(kernel.arg_names, (*declare(parameters, ()), "constexpr")))
    kernel.create_binder()  # sets `ASTSource`, which differs between Triton and Gluon
    source = kernel.ASTSource(kernel, signature, constants, attributes)
    # Fusion's default is due to change, and offsets may wrap around where a mask hides them.
    return triton.compile(source, options={**options, "enable_fp_fusion": True, "sanitize_overflow": False})


@triton.jit
def _probe(out: tl.tensor, absent: tl.tensor, numbers: tl.tuple, real: tl.tensor, N: tl.constexpr) -> None:
    tl.store(out + tl.program_id(0), numbers[0] + numbers[1][0] * tl.program_id(0) + (real * N).to(tl.int64))


def direct_route_works() -> bool:
    """A probe that finds no memory decides nothing, so a later launch tries again."""
    try:
        return _probe_passes()
    except torch.OutOfMemoryError:
        return False


@cache
def _probe_passes() -> bool:
    try:
        out = torch.zeros(2, dtype=torch.int64, device="cuda")
        launcher = Launcher(_probe, (Type("*i64"), None, (Type("i64"), (Type("i32"),)), Type("fp32")), 4)
        stream = torch.cuda.current_stream().cuda_stream
        launcher.launch(1, stream, (out, None), ((0, (0,)), 0.0))
        launcher.go_direct()
        launcher.launch(2, stream, (out, None), ((2**40, (1,)), 2.5))
        if (got := out.tolist()) == [2**40 + 10, 2**40 + 11]:
            return True
        reason = f"the probe returned {got}"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Whatever a changed launcher raises, the ordinary route still works.
        if "out of memory" in str(error):  # The driver, too, may lack it, to load the kernel.
            raise torch.OutOfMemoryError(str(error)) from error
        reason = repr(error)
    warnings.warn(
        f"natten cannot launch kernels directly on Triton {triton.__version__} ({reason}). "
        "Results are unaffected, but each eager call takes longer on the host.",
        RuntimeWarning,
        stacklevel=2,
    )
    return False
