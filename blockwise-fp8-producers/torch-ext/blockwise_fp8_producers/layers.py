"""A stateless layer for `kernels.kernelize`, which lends its `forward` to a module of the model.

The producers have none: they return codes and scales where a model's norm or activation returns one tensor.
"""

from __future__ import annotations

from torch import Tensor, nn

from ._linear import fp8_linear
from ._producers import quantize_fp8_block128_bf16

_TENSORS = ("weight", "weight_scale_inv", "bias")


class FP8Linear(nn.Module):
    """For a linear layer whose weight is e4m3, with fp32 scales for blocks of 128x128. It quantises its input."""

    has_backward = False
    can_torch_compile = True

    weight: Tensor
    weight_scale_inv: Tensor
    bias: Tensor | None

    def forward(self, input: Tensor) -> Tensor:
        if objection := _objection(self):
            raise ValueError(f"layers.FP8Linear cannot stand in for {type(self).__name__}: {objection}")
        codes, scales = quantize_fp8_block128_bf16(input, scale_layout="column")
        return fp8_linear(codes, scales, self.weight, self.weight_scale_inv, self.bias, out_dtype=input.dtype)


def _objection(module: nn.Module) -> str | None:
    """Why a module computes something else than this layer, although its weight and scales may look right."""
    if hasattr(module, "n_groups"):
        return "it has n_groups, so each group has a weight of its own"
    block_size = getattr(module, "block_size", (128, 128))
    if block_size not in (128, (128, 128), [128, 128]):
        return f"its block_size is {block_size}, not (128, 128)"
    if getattr(module, "activation_scale", None) is not None:
        return "it has a static activation_scale"
    for held in (module._parameters, module._buffers, module._modules):
        for name, value in held.items():
            if value is not None and name not in _TENSORS:
                return f"its {name} would be ignored"
    # A subclass inherits the mark for `kernelize`, even if its `forward` does another job.
    marked = [kind for kind in type(module).__mro__ if "kernel_layer_name" in kind.__dict__]
    if marked and marked[0].forward is not type(module).forward:  # type: ignore[attr-defined]
        return f"it overrides the forward of {marked[0].__name__}, which is the class that was marked for kernelize"
    return None
