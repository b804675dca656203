"""The GPU backend: allocate the results, and launch. A prepared call serves inputs that lie in memory alike."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from . import _launch_bias, _plan_hopper, _self_check
from ._binding import Binding, Tensors, problem_of
from ._device.merge import natten_merge
from ._plan import SUMMARY
from ._problem import Inputs, Outcome, Spec, ceil_div, full_axis, power_of_two
from ._tuning import Gpu, Role
from .context import are_deterministic_algorithms_enabled

# The public equivalents each add a microsecond or more to a call.
current_device = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_stream = getattr(torch._C, "_cuda_getCurrentRawStream", lambda at: torch.cuda.current_stream(at).cuda_stream)
allocate = getattr(
    torch._C._dynamo.guards,
    "_empty_strided_cuda",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
)

# A split of the additional keys' gradients is worth a block if it has this many queries.
QUERIES_PER_SPLIT = 256
MERGE_ELEMENTS = 2048  # for each block
SMALLEST_SCALE = 2.0**-126  # that is positive in fp32
FORWARD = Role.FORWARD  # An enum's attributes are slow to read.


@cache
def describe(device: torch.device) -> Gpu:
    properties: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip or properties.major < 8:
        raise NotImplementedError(
            f"query is on a {properties.name}, but natten needs an NVIDIA GPU of compute capability 8.0 or newer"
        )
    return Gpu((properties.major, properties.minor), properties.multi_processor_count)


def tf32_allowed() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def dense(shape: tuple[int, ...], dtype: torch.dtype) -> tuple[tuple[int, ...], tuple[int, ...], torch.dtype]:
    """The arguments of `allocate` for a contiguous tensor."""
    return tuple(shape), torch.empty(shape, device="meta").stride(), dtype


class Call:
    def __init__(self, spec: Spec, inputs: Inputs) -> None:
        self.spec, self.index, self.gpu = spec, inputs.q.get_device(), describe(inputs.q.device)
        self.fp32 = inputs.q.dtype is torch.float32
        self.bindings: dict[tuple[Role, bool, bool], Binding] = {}
        self.made: Any = None  # the call on Hopper's kernels

    def plan_hopper(self, inputs: Inputs, backward: bool) -> _plan_hopper.Variant | None:
        if any(x is not None for x in (inputs.extra_k, inputs.rpb, inputs.padding)) or self.spec.scale < SMALLEST_SCALE:
            return None
        given = dict(zip("qkv", inputs[:3]))
        problem = problem_of(self.spec, given, tuple(given), False, inputs.q_offsets is not None)
        return _plan_hopper.plan(problem, backward, self.gpu, inputs.q.shape, inputs.k.shape)

    def specialised(self, variant: _plan_hopper.Variant, *arguments: Any) -> bool:
        if self.made is None:
            from . import _launch_hopper

            kind = _launch_hopper.Backward if variant.transposed else _launch_hopper.Forward
            self.made = kind(self.spec, self.gpu, variant)
        self.made.run(*arguments, current_stream(self.index))
        return True

    def launch(self, role: Role, spec: Spec, tensors: Any, splits: int = 1, exact: bool = False) -> Binding:
        tf32 = self.fp32 and tf32_allowed()
        binding = self.bindings.get((role, tf32, exact))
        if binding is None:
            binding = self.bindings[role, tf32, exact] = Binding(role, spec, self.gpu, tensors, tf32, splits)
        if binding.blocks:
            if binding.table:
                *first, rpb, q_offsets, k_offsets = tensors
                copy = allocate((len(rpb) * binding.table.length,), (1,), torch.float32)
                _launch_bias.copy_table(rpb, copy, binding.table, current_stream(self.index))
                tensors = *first, copy, q_offsets, k_offsets
            rest = binding.with_tensor_maps(tensors) if binding.maps else binding.rest
            binding.launcher.launch(binding.blocks, current_stream(self.index), tensors, rest)
        return binding


class Forward(Call):
    def __init__(self, spec: Spec, inputs: Inputs, want_lse: bool) -> None:
        super().__init__(spec, inputs)
        rows = inputs.q.shape[:-1]
        self.out = dense((*rows, inputs.v.shape[-1]), inputs.q.dtype)
        self.lse = dense(rows, torch.float32) if want_lse else None
        self.hopper = self.plan_hopper(inputs, False)

    def shortcut(self) -> Callable[[int, int, int], tuple[Tensor, Tensor | None]] | None:
        """This call for the addresses of q, k and v alone, if an earlier one has left nothing to decide."""
        binding = self.bindings.get((FORWARD, False, False))
        if (
            self.fp32
            or self.hopper
            or binding is None
            or binding.maps
            or not (binding.blocks and binding.launcher.direct)
        ):
            return None
        index, out_layout, lse_layout = self.index, self.out, self.lse
        launch, blocks, rest = binding.launcher.launch_at, binding.blocks, (None, None, None, *binding.rest)

        def run(q: int, k: int, v: int) -> tuple[Tensor, Tensor | None]:
            if index != current_device():
                with torch.cuda.device(index):
                    return run(q, k, v)
            out = allocate(*out_layout)
            lse = allocate(*lse_layout) if lse_layout else None
            pointers = q, k, v, None, None, None, out.data_ptr(), None if lse is None else lse.data_ptr()
            launch(blocks, current_stream(index), pointers + rest)
            return out, lse

        return run

    def __call__(self, inputs: Tensors) -> tuple[Tensor, Tensor | None]:
        if self.index != current_device():
            with torch.cuda.device(self.index):
                return self(inputs)
        q, k, v, extra_k, extra_v, rpb, padding, q_offsets, k_offsets = inputs
        out, lse = allocate(*self.out), allocate(*self.lse) if self.lse else None
        if self.hopper and _self_check.attempt(out.device, self.specialised, self.hopper, inputs[:3], out, lse):
            return out, lse
        if q_offsets is not None:  # No block owns the padding after the last sequence.
            out.zero_()
            if lse is not None:
                lse.fill_(-math.inf)
        self.launch(FORWARD, self.spec, (q, k, v, extra_k, extra_v, padding, out, lse, rpb, q_offsets, k_offsets))
        return out, lse


class Backward(Call):
    def __init__(self, spec: Spec, inputs: Inputs) -> None:
        super().__init__(spec, inputs)
        self.grads = [dense(x.shape, x.dtype) for x in inputs[:3]]
        # Heads first in memory, so that a box of queries is a few short runs.
        batch, *grid, heads, _ = inputs.q.shape
        _, (batch_stride, head_stride, *grid_strides), _ = dense((batch, heads, *grid, SUMMARY), torch.float32)
        self.summary = (batch, *grid, heads, SUMMARY), (batch_stride, *grid_strides[:-1], head_stride, 1), torch.float32
        self.hopper = self.plan_hopper(inputs, True)
        if inputs.rpb is not None and spec.rpb_gradient:
            self.bins = [dense(*_launch_bias.bins_for(inputs.rpb, inputs.q, exact)) for exact in (False, True)]
            self.grad_rpb = dense(inputs.rpb.shape, inputs.rpb.dtype)

    def run(self, inputs: Inputs, outcome: Outcome) -> list[Tensor]:
        if self.index != current_device():
            with torch.cuda.device(self.index):
                return self.run(inputs, outcome)
        q, k, v, extra_k, extra_v, rpb, padding, q_offsets, k_offsets = inputs
        grad_q, grad_k, grad_v = grads = [allocate(*layout) for layout in self.grads]
        fused = self.hopper and not _deterministic()
        if fused and _self_check.attempt(q.device, self.specialised, self.hopper, inputs, outcome, grads):
            return grads
        if q_offsets is not None:
            torch._foreach_zero_(grads)
        summary = allocate(*self.summary)
        exact = self.spec.rpb_gradient and _deterministic()
        bins = allocate(*self.bins[exact]).zero_() if self.spec.rpb_gradient else None
        last, shared = (rpb, q_offsets, k_offsets), (outcome.grad_out, summary)
        tensors = q, k, v, extra_k, extra_v, padding, *outcome, grad_q, summary, bins, *last
        table = self.launch(Role.QUERIES, self.spec, tensors, exact=exact).table
        self.launch(Role.KEYS, self.spec, (q, k, v, padding, *shared, grad_k, grad_v, *last))
        if extra_k is not None and extra_v is not None:
            grads += self._extra_gradients(q, extra_k, extra_v, shared)
        if bins is not None and table:
            grads.append(allocate(*self.grad_rpb))
            _launch_bias.finish_gradient(bins, grads[-1], table, current_stream(self.index))
        return grads

    def _extra_gradients(self, q: Tensor, k: Tensor, v: Tensor, shared: Tensors) -> list[Tensor]:
        """Every query sees these few keys, so blocks share out the queries, and their sums are added afterwards."""
        batch, *grid, _, _ = q.shape
        extras, heads = k.shape[1:3]
        blocks = max(batch * heads * ceil_div(extras, 64), 1)
        splits = max(
            min(4 * self.gpu.multiprocessors // blocks, math.prod(grid) // max(QUERIES_PER_SPLIT, 4 * extras)), 1
        )
        line = (*(1 for _ in grid[1:]), extras)
        sums = [allocate(*dense((batch * splits, *line, *x.shape[2:]), torch.float32)) for x in (k, v)]
        spec = Spec((full_axis(),) * len(grid), self.spec.scale)
        tensors = q, k.unflatten(1, line), v.unflatten(1, line), None, *shared, *sums, None, None, None
        self.launch(Role.EXTRA_KEYS, spec, tensors, splits)
        return [total.view(batch, splits, *x.shape[1:]).sum(1).to(x.dtype) for total, x in zip(sums, (k, v))]


def _deterministic() -> bool:
    return torch.are_deterministic_algorithms_enabled() or are_deterministic_algorithms_enabled()


def prepare_forward(spec: Spec, inputs: Inputs, want_lse: bool) -> Callable[..., tuple[Tensor, Tensor | None]]:
    return Forward(spec, inputs, want_lse)


def prepare_backward(spec: Spec, inputs: Inputs) -> Callable[..., list[Tensor]]:
    return Backward(spec, inputs).run


def merge(outputs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    *shape, dim = outputs[0].shape
    out, lse = outputs[0].new_empty(*shape, dim), outputs[0].new_empty(shape, dtype=torch.float32)
    tile = min(power_of_two(dim), MERGE_ELEMENTS)
    rows = MERGE_ELEMENTS // tile
    with torch.cuda.device_of(out):
        natten_merge[ceil_div(lse.numel(), rows), max(ceil_div(dim, tile), 1)](
            tuple(outputs), tuple(x.contiguous() for x in lses), out, lse, lse.numel(), dim, rows, tile
        )
    return out, lse
