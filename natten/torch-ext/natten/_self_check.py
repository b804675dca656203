"""Whether to trust the warp-specialised kernels. Gluon is experimental, and changes between Triton's releases.

On a release that they have not been tested with, their first use compares them with the portable kernels.
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor

from ._device.numerics import INTERPRETED
from ._plan_hopper import variant_of
from ._problem import Axis, Inputs, Outcome, Spec

TESTED = triton.__version__.startswith("3.6.")
TOLERANCE = 0.01  # of each result's norm; bf16 rounding stays below half of it

_lock = threading.Lock()
_verdict: bool | None = False if INTERPRETED else TESTED or None


def attempt(device: torch.device, launch: Callable[..., Any], *arguments: Any) -> Any:
    """What `launch` returns, or None if the portable kernels must do the work. They also need less memory."""
    global _verdict
    try:
        if _verdict is None and not torch.cuda.is_current_stream_capturing():  # The check reads its results back.
            with _lock:
                if _verdict is None:
                    _compare(device)
                    _verdict = True
        return launch(*arguments) if _verdict else None
    except torch.cuda.OutOfMemoryError:
        return None
    except Exception as error:  # Whatever a changed Gluon raises, for any variant, the portable kernels still work.
        if TESTED:
            raise
        _verdict = False
        _warn(repr(error))
        return None


def _compare(device: torch.device) -> None:
    errors = [((ours.float() - right).norm() / right.float().norm()).item() for ours, right in _sample(device)]
    if not all(error <= TOLERANCE for error in errors):
        raise ArithmeticError(f"their relative errors were {errors}")


def _sample(device: torch.device) -> list[tuple[Tensor, Tensor]]:
    """Both kinds' results for both passes, with whole, masked and partial tiles, and many work items for a block."""
    from . import _launch, _launch_hopper, _runtime

    generator, spec = torch.Generator(device).manual_seed(0), Spec((Axis(32, 16, 1, False), Axis(31, 1, 1, False)), 0.1)
    q, k, v, grad_out = torch.randn(4, 1, 37, 42, 2, 128, generator=generator, dtype=torch.bfloat16, device=device)
    inputs = Inputs(q, k, v)
    forward, backward = _launch.Forward(spec, inputs, True, True), _launch.Backward(spec, inputs)
    forward.hopper = backward.hopper = None
    out, lse, stats = forward(inputs)
    assert lse is not None and stats is not None
    outcome = Outcome(out, stats, grad_out, None)
    expected = [out, lse, stats, *backward.run(inputs, outcome)]

    gpu, stream = forward.gpu._replace(multiprocessors=3), _runtime.current_stream(forward.index)
    results = [torch.zeros_like(x) for x in expected]
    variants = [variant_of(spec.axes, 1, 128, transposed) for transposed in (False, True)]
    _launch_hopper.Forward(spec, gpu, variants[0]).run(inputs[:3], (results[0], results[1], results[2]), stream)
    _launch_hopper.Backward(spec, gpu, variants[1]).run(inputs, outcome, results[3:], stream)
    return list(zip(results, expected))


def _warn(reason: str) -> None:
    warnings.warn(
        f"natten cannot use its Hopper kernels on Triton {triton.__version__} ({reason}). "
        "Results are unaffected, but large windows are slower.",
        RuntimeWarning,
        stacklevel=2,
    )
