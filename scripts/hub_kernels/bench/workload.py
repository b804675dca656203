"""What a kernel declares to the harness."""

import runpy
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, Literal

import torch

from ..errors import ToolError
from ..project import Project

Inputs = tuple[Any, ...]
Clock = Literal["device", "call"]


class WrongResult(Exception):
    """Raised by a workload's judge."""


@dataclass(frozen=True)
class Workload:
    """One problem. `run`, the peers and the floor all take one set of inputs as their positional arguments."""

    name: str
    shape: str
    """The problem in a few words."""
    inputs: Callable[[int], Sequence[Inputs]]
    """Makes that many sets of inputs. The bytes that one set's run reads are read by no other."""
    run: Callable[..., Any]
    judge: Callable[..., Callable[[Any], float]]
    """Given a set of inputs, makes a function that returns an output's error or raises `WrongResult`."""
    bytes: int
    """The least that one run must read and write."""
    clocks: Sequence[Clock] = ("device",)
    peers: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    floor: Callable[..., Any] | None = None
    """Only moves the bytes."""
    flops: int | None = None
    """Useful operations, for a workload that is bound by them."""
    unjudged: Collection[str] = ()
    """Names of peers that solve another problem, which users would fall back on."""
    peer_judge: Callable[..., Callable[[Any], float]] | None = None
    """In place of `judge`, where the kernel promises more than its peers do."""
    floor_flops: int = 0
    """Operations whose time at the rate of a large matmul is added to the time of `floor`, if there is one."""


def deterministically(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, under `torch.use_deterministic_algorithms(True)`."""

    def run(*inputs: torch.Tensor) -> Any:
        before = torch.are_deterministic_algorithms_enabled()
        torch.use_deterministic_algorithms(True)
        try:
            return function(*inputs)
        finally:
            torch.use_deterministic_algorithms(before)

    return run


def declared_workloads(project: Project, kernel: ModuleType, device: torch.device, suite: str) -> list[Workload]:
    """Calls `workloads(kernel, device, suite)` in `benchmarks/workloads.py`, which may import its siblings."""
    folder = project.path / "benchmarks"
    if not (folder / "workloads.py").is_file():
        raise ToolError(f"{project.name} declares no workloads: {folder / 'workloads.py'} is missing")
    sys.path.insert(0, str(folder))
    try:
        return list(runpy.run_path(str(folder / "workloads.py"))["workloads"](kernel, device, suite))
    finally:
        sys.path.remove(str(folder))
        # The next kernel's siblings may have the same names, and `torch.compile` finds a module again by its name.
        for sibling in folder.glob("*.py"):
            if getattr(sys.modules.get(sibling.stem), "__file__", None) == str(sibling):
                module = sys.modules.pop(sibling.stem)
                module.__name__ = f"{sibling.stem}_{id(module)}"
                sys.modules[module.__name__] = module
