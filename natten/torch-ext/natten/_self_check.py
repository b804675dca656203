"""Whether to trust the warp-specialised kernels. Gluon is experimental, and changes between Triton's releases.

On a release that they have not been tested with, their first use compares them with the portable kernels.
"""

from __future__ import annotations

import threading
import warnings
from functools import cache
from types import ModuleType

import torch
import triton
from torch import Tensor

from ._plan_hopper import variant_of
from ._problem import Axis, Inputs, Outcome, Spec

TESTED_RELEASES = ("3.6.",)
TOLERANCE = 0.01  # of each result's norm; bf16 rounding stays below half of it

_lock = threading.Lock()
_verdict: bool | None = True if triton.__version__.startswith(TESTED_RELEASES) else None


@cache
def backend() -> ModuleType | None:
    try:
        from . import _launch_hopper
    except Exception as error:  # Whatever a changed Gluon raises, the portable kernels still work.
        _warn(repr(error))
        return None
    return _launch_hopper


def passes(device: torch.device) -> bool:
    global _verdict
    if _verdict is None and not torch.cuda.is_current_stream_capturing():  # The check reads its results back.
        with _lock:
            _verdict = _agree(device) if _verdict is None else _verdict
    return bool(_verdict)


def _agree(device: torch.device) -> bool:
    try:
        errors = [((ours.float() - right).norm() / right.float().norm()).item() for ours, right in _sample(device)]
        if all(error <= TOLERANCE for error in errors):
            return True
        _warn(f"their relative errors were {errors}")
    except Exception as error:
        _warn(repr(error))
    return False


def _sample(device: torch.device) -> list[tuple[Tensor, Tensor]]:
    """Both kinds' results for both passes, with whole, masked and partial tiles, and many work items for a block."""
    from . import _launch, _launch_hopper

    generator, spec = torch.Generator(device).manual_seed(0), Spec((Axis(32, 16, 1, False), Axis(31, 1, 1, False)), 0.1)
    q, k, v, grad_out = torch.randn(4, 1, 37, 42, 2, 128, generator=generator, dtype=torch.bfloat16, device=device)
    inputs = Inputs(q, k, v)
    forward, backward = _launch.Forward(spec, inputs, True), _launch.Backward(spec, inputs)
    forward.hopper = backward.hopper = None
    out, lse = forward(inputs)
    assert lse is not None
    outcome = Outcome(out, lse, grad_out, None)
    expected = [out, lse, *backward.run(inputs, outcome)]

    gpu, stream = forward.gpu._replace(multiprocessors=3), _launch.current_stream(forward.index)
    results = [torch.zeros_like(x) for x in expected]
    variants = [variant_of(spec.axes, 1, 128, transposed) for transposed in (False, True)]
    _launch_hopper.Forward(spec, gpu, variants[0]).run(inputs[:3], results[0], results[1], stream)
    _launch_hopper.Backward(spec, gpu, variants[1]).run(inputs, outcome, results[2:], stream)
    return list(zip(results, expected))


def _warn(reason: str) -> None:
    warnings.warn(
        f"natten cannot use its Hopper kernels on Triton {triton.__version__} ({reason}). "
        "Results are unaffected, but large windows are slower.",
        RuntimeWarning,
        stacklevel=2,
    )
