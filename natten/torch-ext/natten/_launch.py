"""The GPU backend: allocate the results, and launch. A prepared call serves inputs that lie in memory alike."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _launch_bias, _plan_hopper, _runtime, _self_check
from ._binding import Binding, Tensors, problem_of
from ._launch_packing import begin_packed
from ._plan import STATS, SUMMARY
from ._problem import Inputs, Outcome, Results, Spec, ceil_div, full_axis
from ._runtime import dense
from ._tuning import Role
from .context import are_deterministic_algorithms_enabled

# A split of the additional keys' gradients is worth a block if it has this many queries.
QUERIES_PER_SPLIT = 256
SMALLEST_SCALE = 2.0**-126  # that is positive in fp32
FORWARD = Role.FORWARD  # An enum's attributes are slow to read.


class Call:
    def __init__(self, spec: Spec, inputs: Inputs) -> None:
        self.spec, self.index, self.gpu = spec, inputs.q.get_device(), _runtime.describe(inputs.q.device)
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
        self.made.run(*arguments, _runtime.current_stream(self.index))
        return True

    def launch(self, role: Role, spec: Spec, tensors: Any, splits: int = 1, exact: bool = False) -> Binding:
        tf32 = self.fp32 and _runtime.tf32_allowed()
        binding = self.bindings.get((role, tf32, exact))
        if binding is None:
            binding = self.bindings[role, tf32, exact] = Binding(role, spec, self.gpu, tensors, tf32, splits)
        if binding.blocks:
            if binding.table:
                *first, rpb, q_offsets, k_offsets = tensors
                copy = _runtime.allocate((len(rpb) * binding.table.length,), (1,), torch.float32)
                _launch_bias.copy_table(rpb, copy, binding.table, _runtime.current_stream(self.index))
                tensors = *first, copy, q_offsets, k_offsets
            rest = binding.with_tensor_maps(tensors) if binding.maps else binding.rest
            binding.launcher.launch(binding.blocks, _runtime.current_stream(self.index), tensors, rest)
        return binding


class Forward(Call):
    def __init__(self, spec: Spec, inputs: Inputs, want_lse: bool, train: bool) -> None:
        super().__init__(spec, inputs)
        rows = inputs.q.shape[:-1]
        self.out = dense((*rows, inputs.v.shape[-1]), inputs.q.dtype)
        self.lse = dense(rows, torch.float32) if want_lse else None
        self.stats = dense((*rows, STATS), torch.float32) if train else None
        self.hopper = self.plan_hopper(inputs, False)

    def shortcut(self) -> Callable[[int, int, int], Results] | None:
        """This call for the addresses of q, k and v alone, if an earlier one has left nothing to decide."""
        binding = self.bindings.get((FORWARD, False, False))
        if (
            self.fp32
            or self.stats
            or self.hopper
            or binding is None
            or binding.maps
            or not (binding.blocks and binding.launcher.direct)
        ):
            return None
        index, out_layout, lse_layout = self.index, self.out, self.lse
        launch, blocks, rest = binding.launcher.launch_at, binding.blocks, (None,) * 4 + binding.rest

        def run(q: int, k: int, v: int) -> Results:
            if index != _runtime.current_device():
                with torch.cuda.device(index):
                    return run(q, k, v)
            out = _runtime.allocate(*out_layout)
            lse = _runtime.allocate(*lse_layout) if lse_layout else None
            pointers = q, k, v, None, None, None, out.data_ptr(), None if lse is None else lse.data_ptr()
            launch(blocks, _runtime.current_stream(index), pointers + rest)
            return out, lse, None

        return run

    def __call__(self, inputs: Tensors) -> Results:
        if self.index != _runtime.current_device():
            with torch.cuda.device(self.index):
                return self(inputs)
        q, k, v, extra_k, extra_v, rpb, padding, q_offsets, k_offsets = inputs
        out = _runtime.allocate(*self.out)
        lse = _runtime.allocate(*self.lse) if self.lse else None
        stats = _runtime.allocate(*self.stats) if self.stats else None
        results = out, lse, stats
        if self.hopper and _self_check.attempt(out.device, self.specialised, self.hopper, inputs[:3], results):
            return results
        if q_offsets is not None and k_offsets is not None:
            q_offsets, k_offsets = begin_packed(q_offsets, k_offsets, (out, stats, lse), last_value=-math.inf)
        self.launch(FORWARD, self.spec, (q, k, v, extra_k, extra_v, padding, *results, rpb, q_offsets, k_offsets))
        return results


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
        if self.index != _runtime.current_device():
            with torch.cuda.device(self.index):
                return self.run(inputs, outcome)
        q, k, v, extra_k, extra_v, rpb, padding, q_offsets, k_offsets = inputs
        grad_q, grad_k, grad_v = grads = [_runtime.allocate(*layout) for layout in self.grads]
        fused = self.hopper and not _deterministic()
        if fused and _self_check.attempt(q.device, self.specialised, self.hopper, inputs, outcome, grads):
            return grads
        if q_offsets is not None and k_offsets is not None:
            q_offsets, k_offsets = begin_packed(q_offsets, k_offsets, grads)
        summary = _runtime.allocate(*self.summary)
        exact = self.spec.rpb_gradient and _deterministic()
        bins = _runtime.allocate(*self.bins[exact]).zero_() if self.spec.rpb_gradient else None
        last, shared = (rpb, q_offsets, k_offsets), (outcome.grad_out, summary)
        tensors = q, k, v, extra_k, extra_v, padding, *outcome, grad_q, summary, bins, *last
        table = self.launch(Role.QUERIES, self.spec, tensors, exact=exact).table
        self.launch(Role.KEYS, self.spec, (q, k, v, padding, *shared, grad_k, grad_v, *last))
        if extra_k is not None and extra_v is not None:
            grads += self._extra_gradients(q, extra_k, extra_v, shared)
        if bins is not None and table:
            grads.append(_runtime.allocate(*self.grad_rpb))
            _launch_bias.finish_gradient(bins, grads[-1], table, _runtime.current_stream(self.index))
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
        sums = [_runtime.allocate(*dense((batch * splits, *line, *x.shape[2:]), torch.float32)) for x in (k, v)]
        spec = Spec((full_axis(),) * len(grid), self.spec.scale)
        tensors = q, k.unflatten(1, line), v.unflatten(1, line), None, *shared, *sums, None, None, None
        self.launch(Role.EXTRA_KEYS, spec, tensors, splits)
        return [total.view(batch, splits, *x.shape[1:]).sum(1).to(x.dtype) for total, x in zip(sums, (k, v))]


def _deterministic() -> bool:
    return torch.are_deterministic_algorithms_enabled() or are_deterministic_algorithms_enabled()


def prepare_forward(spec: Spec, inputs: Inputs, want_lse: bool, train: bool) -> Callable[..., Results]:
    return Forward(spec, inputs, want_lse, train)


def prepare_backward(spec: Spec, inputs: Inputs) -> Callable[..., list[Tensor]]:
    return Backward(spec, inputs).run
