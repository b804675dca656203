"""The steps of a call. Each is a function to time, which does what an earlier step does and one thing more."""

from collections.abc import Callable, Iterator
from importlib.util import find_spec
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

PYTHON = "An empty Python function"
GRAPH_LENGTH = 100


class Step(NamedTuple):
    name: str
    base: str | None
    """The step that it adds to."""
    run: Callable[[], object]
    calls: int = 1
    """How many calls one run stands for."""


def all_steps(mre: ModuleType, device: torch.device) -> list[Step]:
    x = torch.zeros(1024, device=device)
    parts = mre.Part.GUARD | mre.Part.ALLOCATE | (mre.Part.STREAM | mre.Part.LAUNCH if x.is_cuda else 0)
    steps = [Step(PYTHON, None, lambda: None), *_inside_an_op(mre, x, parts)]
    whole = steps[-1].name
    steps += [*_around_an_op(mre.ops, x, int(parts), whole), *_in_python(x)]
    if x.is_cuda:
        steps += [*_triton(x), *_graphs(lambda: mre.empty_call(x, parts))]
    return steps


def _inside_an_op(mre: ModuleType, x: Tensor, wanted: int) -> Iterator[Step]:
    op, base, parts = mre.ops.empty_call.default, PYTHON, 0

    def call_with(parts: int) -> Callable[[], object]:
        return lambda: op(x, parts)

    for name, part in (
        ("Python to the dispatcher, and back", 0),
        ("Device guard", mre.Part.GUARD),
        ("Stream lookup", mre.Part.STREAM),
        ("Output allocation", mre.Part.ALLOCATE),
        ("Empty CUDA launch", mre.Part.LAUNCH),
    ):
        if part & wanted == part:
            parts |= int(part)
            yield Step(name, base, call_with(parts))
            base = name


def _around_an_op(ops: Any, x: Tensor, parts: int, whole: str) -> Iterator[Step]:
    op = ops.empty_call.default
    tracked = x.clone().requires_grad_()

    @torch.library.custom_op("overhead_steps::wrapped", mutates_args=())
    def wrapped(x: Tensor) -> Tensor:
        return op(x, parts)

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            return op(x, parts)

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> Tensor:
            return grad

    wrapped.register_autograd(Function.backward)
    custom, recording = "`custom_op` around the op", "`autograd.Function` around the op, recording"
    yield Step("Calling it as `ops.name`, without `.default`", whole, lambda: ops.empty_call(x, parts))
    yield Step(custom, whole, lambda: wrapped(x))
    yield Step("`custom_op`, recording for autograd", custom, lambda: wrapped(tracked))
    yield Step(recording, whole, lambda: Function.apply(tracked))
    yield Step("An empty backward pass", recording, lambda: torch.autograd.grad(Function.apply(tracked), tracked, x))


def _in_python(x: Tensor) -> Iterator[Step]:
    def guard() -> None:
        with torch.cuda.device(x.device):
            pass

    if x.is_cuda:
        yield Step("Device guard in Python", PYTHON, guard)
        yield Step("Stream lookup in Python", PYTHON, lambda: torch.cuda.current_stream().cuda_stream)
    yield Step("`torch.empty_like`", PYTHON, lambda: torch.empty_like(x))
    yield Step("`torch.add`, for comparison", PYTHON, lambda: torch.add(x, x))


def _triton(x: Tensor) -> Iterator[Step]:
    if find_spec("triton"):
        from triton_launches import launches

        normal, cached, direct = launches(x)
        steps = [Step("Triton's C launcher", PYTHON, direct)] if direct else []
        steps.append(Step("Triton's cached launch", steps[-1].name if steps else PYTHON, cached))
        yield from (*steps, Step("Triton's normal launch", steps[-1].name, normal))


def _graphs(call: Callable[[], object]) -> Iterator[Step]:
    call()
    for name, length in (
        ("Graph replay, of one op", 1),
        (f"Graph replay, for each of {GRAPH_LENGTH} ops", GRAPH_LENGTH),
    ):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for _ in range(length):
                call()
        yield Step(name, None, graph.replay, length)
