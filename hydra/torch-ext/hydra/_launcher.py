"""Launching a compiled Triton kernel directly.

An ordinary launch spends longer on finding the compiled kernel than a short decode spends on the GPU. `Launcher` finds
it once. That relies on Triton's internals, so a probe tries the route before its first use.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ._device.numerics import INTERPRETED

ADDRESS = Tensor.data_ptr


def _as_triton_takes_it(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8) if tensor.dtype is torch.float8_e4m3fn else tensor


class Launcher:
    """One compilation of a kernel whose last parameter is its only constexpr.

    The caller keeps one launcher for each combination of device, dtypes and 16-byte alignment of the pointers, and the
    kernel must not specialise on its integers.
    """

    def __init__(self, kernel: triton.JITFunction, constant: object, **options: Any) -> None:
        self._kernel, self._constant = kernel, constant
        self._options = {**options, "enable_fp_fusion": True}  # Triton's default is due to change.
        self._direct: tuple[Callable[..., None], tuple[object, ...], bool] | None = None
        # Makes a pointer argument. The direct route takes an address; given a tensor, it would ask the driver about it.
        self.pointer: Callable[[Tensor], object] = _as_triton_takes_it

    def pointers(self, tensors: Sequence[Tensor | None]) -> list[object]:
        at = self.pointer
        return [None if tensor is None else at(tensor) for tensor in tensors]

    def compile(self, arguments: Sequence[object]) -> None:
        """Compile and load the kernel for arguments like these, without launching it."""
        if self._direct is None and not INTERPRETED:
            compiled = self._kernel.warmup(*arguments, self._constant, grid=(1,), **self._options)
            compiled[1, 1, 1]  # Asking for a runner loads the binary.
            self._adopt(compiled)

    def launch(self, blocks: int, stream: int, arguments: Sequence[object]) -> None:
        if self._direct is None:
            self._adopt(self._kernel[(blocks,)](*arguments, self._constant, **self._options))
            return
        launch, fixed, packed = self._direct
        if packed:
            launch(blocks, 1, 1, stream, *fixed, (*arguments, self._constant))
        else:
            launch(blocks, 1, 1, stream, *fixed, *arguments, self._constant)

    def _adopt(self, compiled: Any) -> None:
        # The probe reads its result back, which a stream that is being captured cannot do.
        if not INTERPRETED and not torch.cuda.is_current_stream_capturing() and direct_route_works():
            self.go_direct(compiled)

    def go_direct(self, compiled: Any) -> None:
        """Call the C launcher as Triton's Python wrapper would, without launch hooks."""
        wrapper, metadata = compiled.run, compiled.packed_metadata
        if wrapper.global_scratch_size or wrapper.profile_scratch_size or getattr(wrapper, "gsan_enabled", False):
            return  # An instrumented kernel needs memory that only the wrapper provides.
        head = compiled.function, wrapper.launch_cooperative_grid, wrapper.launch_pdl
        if hasattr(wrapper, "kernel_signature"):  # Since Triton 3.7, the kernel's arguments are one tuple.
            types = wrapper.arg_annotations, wrapper.kernel_signature
            self._direct = wrapper.launch, (*head, metadata, None, None, None, None, None, *types), True
        else:
            self._direct = wrapper.launch, (*head, None, None, metadata, None, None, None), False
        self.pointer = ADDRESS


@cache
def launcher_for(kernel: triton.JITFunction, variant: Any, *specialisation: object) -> Launcher:
    """`variant` is a dataclass. `specialisation` is all else that Triton compiles for, which keeps launchers apart."""
    constants = replace(variant, **{name: tl.constexpr(value) for name, value in vars(variant).items()})
    options = {"num_warps": variant.warps, "num_stages": variant.stages, "launch_pdl": variant.dependent_launch}
    return Launcher(kernel, constants, maxnreg=variant.registers, **options)


@triton.jit(do_not_specialize=["wide", "small"])
def _probe(
    out: tl.tensor, absent: tl.tensor, wide: tl.int64, small: tl.int32, real: tl.float32, N: tl.constexpr
) -> None:
    tl.store(out + tl.program_id(0), wide + small * tl.program_id(0) + (real * N).to(tl.int64))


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
        launcher = Launcher(_probe, 4)
        launcher.go_direct(_probe[(1,)](out, None, 0, 0, 0.0, 4, enable_fp_fusion=True))
        launcher.launch(2, torch.cuda.current_stream().cuda_stream, (launcher.pointer(out), None, 2**40, 1, 2.5))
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
        f"hydra cannot launch kernels directly on Triton {triton.__version__} ({reason}). "
        "Results are unaffected, but each eager call takes longer on the host.",
        RuntimeWarning,
        stacklevel=2,
    )
    return False
