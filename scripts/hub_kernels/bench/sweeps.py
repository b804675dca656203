"""Timing a kernel's tuning rules against their alternatives. Its `benchmarks/sweep.py` declares the sweeps."""

import importlib
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from types import ModuleType
from typing import Any, Protocol
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..errors import ToolError
from . import clocks
from .workload import Inputs

# Two correct results differ by their rounding. In fp32, the order of the sums matters more than that.
TOLERANCE_IN_EPS = 2
MIN_TOLERANCE = 1e-4


class Case(Protocol):
    """One problem of a sweep."""

    @property
    def description(self) -> str: ...

    def inputs(self, device: torch.device) -> Inputs:
        """Make one set of inputs, which shares no memory with another."""

    def run(self, kernel: ModuleType, *inputs: Any) -> Any: ...


@dataclass(frozen=True)
class Sweep:
    """A rule is a function inside the kernel. A sweep replaces what it returns by each candidate in turn."""

    name: str
    summary: str
    rule: str
    """The rule's dotted path within the package, in the module where its caller looks it up."""
    cases: Sequence[Case]
    candidates: Callable[..., Iterable[Any]]
    """Takes the kernel, the rule's choice and the rule's arguments, and yields other values that it could return."""
    describe: Callable[[Any], str] = str
    applies: Callable[..., bool] = lambda *arguments: True
    """Takes the rule's arguments, and picks out the call to vary if a case makes several."""
    held: Mapping[str, Any] = field(default_factory=dict)
    """What other rules return throughout, by their paths."""


@dataclass
class Result:
    """The candidates of one case, by their descriptions."""

    chosen: str
    us: dict[str, float] = field(default_factory=dict)
    unfit: list[str] = field(default_factory=list)
    wrong: list[str] = field(default_factory=list)

    @property
    def best(self) -> str:
        return min(self.us, key=self.us.__getitem__)

    @property
    def loss(self) -> float:
        """The share by which the rule's choice is slower than the best candidate."""
        return self.us[self.chosen] / self.us[self.best] - 1


def internal(kernel: ModuleType, path: str) -> ModuleType:
    return importlib.import_module(f"{kernel.__name__}.{path}")


def the_opposite(kernel: ModuleType, choice: bool, *arguments: Any) -> list[bool]:
    """Return the one alternative to a rule that says yes or no."""
    return [not choice]


def describe_family(hopper: bool) -> str:
    return "Hopper" if hopper else "portable"


def with_gradients(function: Callable[..., Tensor], *tensors: Tensor) -> tuple[Tensor, ...]:
    """Return the function's result and its inputs' gradients. The last tensor is the result's gradient."""
    *inputs, grad_out = tensors
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = function(*leaves)
    return out.detach(), *torch.autograd.grad(out, leaves, grad_out)


def measure(
    sweep: Sweep, case: Case, kernel: ModuleType, device: torch.device, heat_seconds: float | None = None
) -> Result | None:
    """Check and time each candidate on one case. Return None if the case never comes to the rule on this GPU."""
    torch.manual_seed(0)
    run = partial(case.run, kernel)
    first = case.inputs(device)
    expected, candidates = _consult(sweep, kernel, partial(run, *first))
    if not candidates:
        return None
    set_bytes = sum(x.nbytes for x in first if isinstance(x, Tensor))
    sets = [first, *(case.inputs(device) for _ in range(clocks.cold_sets(device, set_bytes) - 1))]

    result = Result(chosen=next(iter(candidates)))
    samplers = {}
    for name, candidate in candidates.items():
        try:
            # A captured graph keeps its candidate's kernels, so it can be timed after the rule is restored.
            with _steered(sweep, kernel, _always(candidate)):
                sampler, output = clocks.device_sampler(run, sets)
        except _errors_of_unfit():
            if name == result.chosen:
                raise
            result.unfit.append(name)
            continue
        if agree(output, expected):
            samplers[name] = sampler
        elif name == result.chosen:
            raise ToolError(f"{case.description}: the rule's own choice, {name}, gave two different results")
        else:
            result.wrong.append(name)
    result.us = clocks.medians(samplers, clocks.DEVICE_ROUNDS, heat_seconds)
    return result


def compile_share(sweeps: Sequence[Sweep], kernel: ModuleType, device: torch.device, share: int, shares: int) -> None:
    """Run each candidate once on one share of the cases, which leaves its kernels in Triton's cache on disk."""
    pairs = [(sweep, case) for sweep in sweeps for case in sweep.cases]
    for sweep, case in pairs[share::shares]:
        run = partial(case.run, kernel, *case.inputs(device))
        candidates = list(_consult(sweep, kernel, run)[1].values())
        random.Random(share).shuffle(candidates)  # Cases have kernels in common, which one process should compile.
        for candidate in candidates:
            with suppress(*_errors_of_unfit()), _steered(sweep, kernel, _always(candidate)):
                run()


def _consult(sweep: Sweep, kernel: ModuleType, run: Callable[[], Any]) -> tuple[Any, dict[str, Any]]:
    """Return a case's result under the rule, and its candidates by their descriptions, with the rule's choice first."""
    with _steered(sweep, kernel, lambda choice: choice) as calls:
        result = run()
    if not calls:
        return result, {}
    choice, *arguments = calls[-1]
    return result, {sweep.describe(each): each for each in [choice, *sweep.candidates(kernel, choice, *arguments)]}


def _errors_of_unfit() -> tuple[type[Exception], ...]:
    from triton.runtime.errors import OutOfResources, PTXASError  # The rest of the tool works without Triton.

    return OutOfResources, PTXASError, torch.OutOfMemoryError


def agree(output: Any, expected: Any) -> bool:
    """Return whether each tensor is within rounding of the expected one, by the norm of their difference."""
    for actual, wanted in zip(tree_leaves(output), tree_leaves(expected), strict=True):
        tolerance = max(TOLERANCE_IN_EPS * torch.finfo(wanted.dtype).eps, MIN_TOLERANCE)
        error = (actual.float() - wanted.float()).norm()
        if not error <= tolerance * wanted.float().norm():  # A NaN fails this too.
            return False
    return True


def _always(value: Any) -> Callable[..., Any]:
    return lambda *arguments: value


@contextmanager
def _steered(sweep: Sweep, kernel: ModuleType, steer: Callable[[Any], Any]) -> Iterator[list[tuple[Any, ...]]]:
    """Pass the rule's choices through `steer`, and yield a list that gets each choice followed by its arguments."""
    calls = []
    module, _, name = sweep.rule.rpartition(".")
    original = getattr(internal(kernel, module), name)

    def rule(*arguments: Any, **keywords: Any) -> Any:
        choice = original(*arguments, **keywords)
        given = *arguments, *keywords.values()
        if not sweep.applies(*given):
            return choice
        calls.append((choice, *given))
        return steer(choice)

    replacements = {path: _always(value) for path, value in sweep.held.items()} | {sweep.rule: rule}
    with ExitStack() as stack:
        for path, function in replacements.items():
            module, _, name = path.rpartition(".")
            stack.enter_context(patch.object(internal(kernel, module), name, function))
        _forget_plans(kernel)
        stack.callback(_forget_plans, kernel)
        yield calls


def _forget_plans(kernel: ModuleType) -> None:
    """Make the next call ask the rules again."""
    internal(kernel, "_common.prepared").known.clear()
    plan = internal(kernel, "_gpu.portable.plan").plan
    if hasattr(plan, "cache_clear"):
        plan.cache_clear()
