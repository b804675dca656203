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

from ._problem import Axis, Inputs, Outcome, Spec

TESTED_RELEASES = ("3.6.",)
TOLERANCE = 0.01  # of each result's norm; bf16 rounding stays below half of it

_lock, _trial = threading.Lock(), threading.local()
_verdict: bool | None = True if triton.__version__.startswith(TESTED_RELEASES) else None


@cache
def backend() -> ModuleType | None:
    try:
        from . import _launch_hopper
    except Exception as error:  # Whatever a changed Gluon raises, the portable kernels still work.
        _warn(repr(error))
        return None
    return _launch_hopper


def allows(device: torch.device, wanted: bool = True) -> bool:
    """Whether a call that has a warp-specialised kernel takes it."""
    global _verdict
    if _verdict is None:
        if hasattr(_trial, "specialised"):
            return _trial.specialised
        if wanted and not torch.cuda.is_current_stream_capturing():  # The check reads its results back.
            with _lock:
                _verdict = _agree(device) if _verdict is None else _verdict
    return wanted and bool(_verdict)


def _agree(device: torch.device) -> bool:
    try:
        results = []
        for _trial.specialised in (False, True):
            results.append([x.float() for x in _sample(device)])
        errors = [((ours - right).norm() / right.norm()).item() for right, ours in zip(*results)]
        if all(error <= TOLERANCE for error in errors):
            return True
        _warn(f"their relative errors were {errors}")
    except Exception as error:
        _warn(repr(error))
    finally:
        del _trial.specialised
    return False


def _sample(device: torch.device) -> list[Tensor]:
    """Both passes, with whole, masked and partial tiles, and several work items for each block."""
    from . import _launch

    generator = torch.Generator(device).manual_seed(0)
    q, k, v, grad_out = torch.randn(4, 1, 90, 100, 4, 128, generator=generator, dtype=torch.bfloat16, device=device)
    spec, inputs = Spec((Axis(64, 16, 1, False), Axis(70, 1, 1, False)), 0.1), Inputs(q, k, v)
    out, lse = _launch.prepare_forward(spec, inputs, True)(inputs)
    assert lse is not None
    return [out, lse, *_launch.prepare_backward(spec, inputs)(inputs, Outcome(out, lse, grad_out, None))]


def _warn(reason: str) -> None:
    warnings.warn(
        f"natten cannot use its Hopper kernels on Triton {triton.__version__} ({reason}). "
        "Results are unaffected, but large windows are slower.",
        RuntimeWarning,
        stacklevel=2,
    )
