"""Calls in forward mode and under `torch.func`: attention, its gradients and its tangents, each with a rule for vmap.

torch takes off one transform after another, and calls `forward` when none is left. It unwraps only the tensors that
are arguments themselves, so each function takes a `Spec` and then the fields of its records, one by one.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._call.arguments import Inputs, Outcome, Results, Spec
from .._call.tangents import Tangents
from .._common.torch_state import needs_operator, records_tangents, refuse_second_order
from . import calls
from .batching import map_call
from .gradients import differentiate, refuse_rounded, save

INPUTS = len(Inputs._fields)


def attend(spec: Spec, inputs: Inputs) -> Results:
    # Later releases of torch leave inference mode inside a transform.
    if records_tangents() and torch.is_inference_mode_enabled():
        raise RuntimeError(
            "in this release of torch, jvp gives tangents of zero under inference_mode: use torch.no_grad() instead"
        )
    if spec.eight_bit:
        _NoDerivatives.apply(torch.is_grad_enabled(), *inputs)
    tensors: Sequence[Any] = inputs
    # `torch.func.jvp` turns gradients back on inside a function, which would tie its results to a parameter.
    if not torch.is_grad_enabled():
        tensors = [x.clone() if x is not None and x.requires_grad else x for x in inputs]
    return _Attention.apply(spec, *tensors)


class _NoDerivatives(torch.autograd.Function):
    """Takes the caller's grad mode and `Inputs`, computes nothing, and raises if any transform differentiates it.

    A transform hides the tangents and gradients of those outside it, and torch shows them to a function only after its
    forward pass. So this one goes first, and meets them before attention has launched anything.
    """

    @staticmethod
    def forward(grad_enabled: bool, q: Tensor, *tensors: Any) -> Tensor:
        return q.new_empty(0)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        grad_enabled, *_ = inputs
        if grad_enabled and ctx.next_functions:  # Autograd has recorded the call.
            refuse_rounded()

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        refuse_rounded()

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], *arguments: Any) -> tuple[Tensor, None]:
        return _NoDerivatives.apply(*arguments), None


class _Attention(torch.autograd.Function):
    """Takes `Inputs`, and returns the output, the lse and the stats.

    It always keeps the stats, since a transform hides whether the tensors that it wraps need gradients.
    """

    @staticmethod
    def forward(spec: Spec, *tensors: Any) -> Any:
        inputs = _inputs(tensors)
        if needs_operator(inputs):
            from . import operators  # This needs a build.

            return operators.attend(inputs, spec, train=True)
        return calls.forward(spec, inputs, train=True)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
        spec, *tensors = inputs
        out, _, stats = output
        save(ctx, spec, Inputs._make(tensors), out, stats)
        ctx.save_for_forward(*tensors, out)
        ctx.mark_non_differentiable(stats)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, _: Any) -> tuple[Tensor | None, ...]:
        return None, *differentiate(ctx, ctx.needs_input_grad[1:], grad_out, grad_lse, gradients)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        # Forward mode is off here, so an operator of torch would silently drop the tangents of an outer `jvp`.
        return *_Tangents.apply(ctx.spec, *ctx.saved_tensors, *tangents[: len(Tangents._fields)]), None

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], spec: Spec, *tensors: Any) -> Any:
        return map_call(
            partial(_Attention.apply, spec),
            size=info.batch_size,
            names=Inputs._fields,
            tensors=tensors,
            dims=in_dims[1:],
        )


def gradients(spec: Spec, inputs: Inputs, outcome: Outcome) -> Sequence[Tensor]:
    """Return gradients that may be mapped, and that raise if they are differentiated."""
    return _Gradients.apply(spec, *inputs, *outcome)


class _Derivative(torch.autograd.Function):
    """A first derivative. It takes the inputs too, so that a second one raises even if its direction is a constant."""

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> NoReturn:
        refuse_second_order()

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        refuse_second_order()


class _Gradients(_Derivative):
    """Takes `Inputs` and `Outcome`, and returns the gradients that `differentiated` names."""

    @staticmethod
    def forward(spec: Spec, *tensors: Any) -> tuple[Tensor, ...]:
        inputs = _inputs(tensors)
        out, stats, grad_out, grad_lse = tensors[INPUTS:]
        # The kernels expect these as the forward pass wrote them, and vmap may have expanded them.
        outcome = Outcome(out=out.contiguous(), stats=stats.contiguous(), grad_out=grad_out, grad_lse=grad_lse)
        if needs_operator((*inputs, *outcome)):
            from . import operators  # This needs a build.

            return tuple(operators.gradients(spec, inputs, outcome))
        return tuple(calls.backward(spec, inputs, outcome))

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        raise NotImplementedError(
            "natten has no second-order derivatives, so its gradients have no forward-mode derivatives: "
            "run the backward pass after `jvp` or `dual_level` has ended"
        )

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], spec: Spec, *tensors: Any) -> Any:
        return map_call(
            partial(_Gradients.apply, spec),
            size=info.batch_size,
            names=(*Inputs._fields, *Outcome._fields),
            tensors=tensors,
            dims=in_dims[1:],
            shared_result=spec.rpb_gradient,
        )


class _Tangents(_Derivative):
    """Takes `Inputs`, the output and `Tangents`, and returns the tangents of the output and the lse."""

    @staticmethod
    def forward(spec: Spec, *tensors: Any) -> tuple[Tensor, Tensor]:
        inputs = _inputs(tensors)
        out, *given = tensors[INPUTS:]
        # torch lets a tangent have another dtype than its primal.
        tangents = Tangents._make(x if x is None else x.to(primal.dtype) for x, primal in zip(given, tensors))
        if needs_operator((*inputs, out, *tangents)):
            from . import operators  # This needs a build.

            return operators.tangents(spec, inputs, out, tangents)
        return calls.tangent(spec, inputs, out, tangents)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> NoReturn:
        raise NotImplementedError(
            "natten has no second-order derivatives, so its tangents have no gradients: detach the tangent, "
            "and under torch.compile do that inside the compiled function"
        )

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], spec: Spec, *tensors: Any) -> Any:
        return map_call(
            partial(_Tangents.apply, spec),
            size=info.batch_size,
            names=(*Inputs._fields, "out", *Tangents._fields),
            tensors=tensors,
            dims=in_dims[1:],
        )


def _inputs(tensors: Sequence[Any]) -> Inputs:
    """Return the inputs among a function's tensors. Offsets that were contiguous under vmap may not be any longer."""
    inputs = Inputs._make(tensors[:INPUTS])
    if inputs.cu_seqlens_q is None or inputs.cu_seqlens_k is None:
        return inputs
    return inputs._replace(cu_seqlens_q=inputs.cu_seqlens_q.contiguous(), cu_seqlens_k=inputs.cu_seqlens_k.contiguous())
