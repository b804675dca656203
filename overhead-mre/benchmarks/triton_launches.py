"""Three ways to launch an empty Triton kernel."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def empty_kernel(x: tl.tensor, out: tl.tensor) -> None:
    pass


def launches(x: Tensor) -> tuple[Callable[[], object], Callable[[], object], Callable[[], object] | None]:
    """Normal, cached and direct. The last uses Triton's internals, and is None if they have changed."""
    out = torch.empty_like(x)
    compiled = empty_kernel[(1,)](x, out, num_warps=1)
    runner = compiled[1, 1, 1]
    try:
        wrapper, metadata = compiled.run, compiled.packed_metadata
        launch, stream = wrapper.launch, torch.cuda.current_stream().cuda_stream
        head: tuple[object, ...] = 1, 1, 1, stream, compiled.function, False, False
        if hasattr(wrapper, "kernel_signature"):  # since Triton 3.7
            head += metadata, *[None] * 5, wrapper.arg_annotations, wrapper.kernel_signature
            direct = lambda: launch(*head, (x.data_ptr(), out.data_ptr()))  # noqa: E731
        else:
            head += None, None, metadata, None, None, None
            direct = lambda: launch(*head, x.data_ptr(), out.data_ptr())  # noqa: E731
        direct()
    except (AttributeError, TypeError):
        direct = None
    return lambda: empty_kernel[(1,)](x, out, num_warps=1), lambda: runner(x, out), direct
