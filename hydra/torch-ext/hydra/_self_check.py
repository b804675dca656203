"""Whether to trust the warp-specialised kernels. Gluon is experimental, and changes between Triton's releases.

On a release that they have not been tested with, their first use compares them with the portable kernels.
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable
from typing import Any, Literal

import torch
import triton
from torch import Tensor

from . import _runtime
from ._arguments import NO_EXTRAS, Options, Outcome
from ._device.numerics import INTERPRETED
from ._plan_hopper import variant_of

TESTED = triton.__version__.startswith("3.6.")
TOLERANCE = 0.01  # of each result's norm; bf16 rounding stays below half of it

_lock = threading.Lock()
_verdict: bool | None = False if INTERPRETED else TESTED or None


class Deferred:
    """A call of `_launch_hopper`, prepared from its plan and its first arguments, where a failure is caught."""

    def __init__(self, device: torch.device, kind: Literal["Forward", "Backward"], *planned: Any) -> None:
        self.device, self.kind, self.planned = device, kind, planned
        self.call: Any = None

    def __call__(self, *arguments: Any) -> Any:
        return attempt(self.device, self._run, *arguments)

    def _run(self, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Any:
        if self.call is None:
            from . import _launch_hopper

            self.call = getattr(_launch_hopper, self.kind)(*self.planned, q, k, *rest)
        return self.call.run(q, k, v, *rest)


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
    from . import _launch, _launch_hopper

    generator, tokens = torch.Generator(device).manual_seed(0), 700
    q, k, v, d_out = (
        torch.randn(1, heads, tokens, 128, generator=generator, dtype=torch.bfloat16, device=device)
        for heads in (4, 2, 2, 4)
    )
    # Batch-invariant calls take the portable kernels.
    options = Options(500, 0, 0, 0, 0.1, 0.0, 1.0, 1.0, invariant=True, return_lse=True, train=True)
    out, lse, stats = _launch.prepare(q, k, NO_EXTRAS, options)(q, k, v, NO_EXTRAS, tokens)
    assert lse is not None and stats is not None
    outcome = Outcome(out, stats, d_out, None)
    grads = _launch.prepare_gradients(q, k, v, NO_EXTRAS, options, outcome)(q, k, v, NO_EXTRAS, outcome)

    problem, gpu = _runtime.problem_of(q, k, NO_EXTRAS, options), _runtime.describe(device)._replace(multiprocessors=3)
    results = torch.zeros_like(out), torch.zeros_like(lse), torch.zeros_like(stats)
    strides = [x.stride() for x in (q, k, v, d_out)]
    forward = _launch_hopper.Forward(problem, gpu, variant_of(problem), sum(strides[:3], ()), q, k, NO_EXTRAS, results)
    forward.run(q, k, v, NO_EXTRAS, results)
    backward = _launch_hopper.Backward(problem, gpu, variant_of(problem, 1), strides, q, k, NO_EXTRAS, outcome)
    return list(zip((*results, *backward.run(q, k, v, NO_EXTRAS, outcome)), (out, lse, stats, *grads)))


def _warn(reason: str) -> None:
    warnings.warn(
        f"hydra cannot use its Hopper kernels on Triton {triton.__version__} ({reason}). "
        "Results are unaffected, but prefill and training are slower.",
        RuntimeWarning,
        stacklevel=2,
    )
