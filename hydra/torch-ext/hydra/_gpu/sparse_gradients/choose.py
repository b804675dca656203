"""The choice between the kernel families of the sparse backward pass. No other module knows that there are several."""

from __future__ import annotations

from functools import partial

from ..._common import runtime, trust
from ..._common.families import Run
from . import hopper, portable
from .problem import Problem
from .sample import sample

_SAMPLE = partial(sample, hopper, portable)


def backward(problem: Problem) -> Run:
    """Return `run(operands, scale, stream)`, which returns `SparseGradients`."""
    gpu = runtime.describe(problem.device)
    specialised = hopper.prepare(problem, gpu)
    return trust.prefer("sparse backward", specialised, portable.prepare(problem, gpu), _SAMPLE, problem.device)
