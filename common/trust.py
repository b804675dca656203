"""Whether to trust the kernels for Hopper. They are in Gluon, which is experimental and changes between releases.

On a Triton that they have not been tested with, their first use compares them with the portable kernels. Each
sample vouches only for the kernels that it runs, but one failure ends the use of all.
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from . import PACKAGE
from .device.numerics import INTERPRETED
from .families import Accepted, Declined, Run, report

TESTED = triton.__version__.startswith("3.6.")
# The usual limit of an error, relative to a result's norm. Rounding to bf16 stays below half of it.
TOLERANCE = 0.01

# Runs one problem on both families, and returns each result of the specialised kernels with the portable kernels'.
Sample = Callable[[torch.device], Sequence[tuple[Tensor, Tensor]]]

_lock = threading.Lock()
# The verdict on all kernels. While there is none, only those of the samples that have passed are trusted.
_verdict: bool | None = False if INTERPRETED else TESTED or None
_passed: set[Sample] = set()


def prefer(
    operation: str,
    specialised: Accepted | Declined,
    portable: Accepted,
    sample: Sample,
    device: torch.device,
    tolerance: float = TOLERANCE,
) -> Run:
    """Return a function that runs `specialised` if it accepted the call, can be trusted and finds the memory."""
    if isinstance(specialised, Declined):
        report(operation, portable, specialised)
        return portable.run
    report(operation, specialised)
    run_specialised = specialised.run

    def run(*arguments: Any) -> Any:
        try:
            if _verdict or _passes(sample, device, tolerance):
                return run_specialised(*arguments)
        except torch.OutOfMemoryError:
            pass  # The portable kernels need less.
        except Exception as error:  # Whatever a changed Gluon raises, for any config, the portable kernels still work.
            if TESTED:
                raise
            _distrust(error)
        return portable.run(*arguments)

    return run


def _passes(sample: Sample, device: torch.device, tolerance: float = TOLERANCE) -> bool:
    # The comparison reads its results back, which a stream that is being captured cannot do.
    if _verdict is None and sample not in _passed and not torch.cuda.is_current_stream_capturing():
        with _lock:
            if _verdict is None and sample not in _passed:
                errors = [_relative_error(result, expected) for result, expected in sample(device)]
                if not all(error <= tolerance for error in errors):
                    raise ArithmeticError(f"their relative errors were {errors}")
                _passed.add(sample)
    return sample in _passed if _verdict is None else _verdict


def _relative_error(result: Tensor, expected: Tensor) -> float:
    return ((result.float() - expected).norm() / expected.float().norm()).item()


def _distrust(error: Exception) -> None:
    global _verdict
    _verdict = False
    warnings.warn(
        f"{PACKAGE} cannot use its Hopper kernels on Triton {triton.__version__} ({error!r}). "
        "Results stay right, but some calls are slower.",
        RuntimeWarning,
        stacklevel=2,
    )
