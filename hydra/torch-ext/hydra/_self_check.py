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

from . import _runtime
from ._arguments import NO_EXTRAS, Options, Outcome
from ._plan_hopper import variant_of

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

    generator, tokens = torch.Generator(device).manual_seed(0), 700
    q, k, v, d_out = (
        torch.randn(1, heads, tokens, 128, generator=generator, dtype=torch.bfloat16, device=device)
        for heads in (4, 2, 2, 4)
    )
    options = Options(500, 0, 0, 0, 0.1, 0.0, 1.0, 1.0, invariant=True, return_lse=True)  # which are portable
    out, lse = _launch.prepare(q, k, NO_EXTRAS, options)(q, k, v, NO_EXTRAS, tokens)
    assert lse is not None
    outcome = Outcome(out, lse, d_out, None)
    grads = _launch.prepare_gradients(q, k, v, NO_EXTRAS, options, outcome)(q, k, v, NO_EXTRAS, outcome)

    problem, gpu = _runtime.problem_of(q, k, NO_EXTRAS, options), _runtime.describe(device)._replace(multiprocessors=3)
    results, strides = (torch.zeros_like(out), torch.zeros_like(lse)), [x.stride() for x in (q, k, v, d_out)]
    forward = _launch_hopper.Forward(problem, gpu, variant_of(problem), q, k, NO_EXTRAS, sum(strides[:3], ()))
    forward.run((q, k, v), NO_EXTRAS, *results, _runtime.current_stream(q.get_device()))
    backward = _launch_hopper.Backward(problem, gpu, variant_of(problem, 1), q, k, NO_EXTRAS, outcome, strides)
    return list(zip((*results, *backward.run(q, k, v, NO_EXTRAS, outcome)), (out, lse, *grads)))


def _warn(reason: str) -> None:
    warnings.warn(
        f"hydra cannot use its Hopper kernels on Triton {triton.__version__} ({reason}). "
        "Results are unaffected, but prefill and training are slower.",
        RuntimeWarning,
        stacklevel=2,
    )
