"""The producers as a user would write them in PyTorch, eager and compiled.

They know nothing of `counts`, and compute every row: to leave rows out, the host would have to read the counts.
"""

from collections.abc import Callable
from types import CodeType, FunctionType

import torch
from torch import Tensor
from torch.nn import functional

EPS = 1e-6
Producer = Callable[..., tuple[Tensor, ...]]


def _rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return functional.rms_norm(x.float(), x.shape[-1:], weight.float(), EPS)


def _adaptive_layer_norm(x: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
    return (
        functional.layer_norm(x.float(), x.shape[-1:], eps=EPS) * (1 + gain.float()[:, None]) + shift.float()[:, None]
    )


VALUES: dict[str, Callable[..., Tensor]] = {
    "quantize": lambda x: x.float(),
    "layer_norm": lambda x, w, b: functional.layer_norm(x.float(), x.shape[-1:], w.float(), b.float(), EPS),
    "adaptive_layer_norm": _adaptive_layer_norm,
    "rms_norm": _rms_norm,
    "gelu_tanh_bias": lambda x, bias: functional.gelu(x.float() + bias.float(), approximate="tanh"),
    "silu_mul": lambda gate, up: functional.silu(gate.float()) * up.float(),
}


def _quantize(values: Tensor, layout: str) -> tuple[Tensor, Tensor]:
    groups = values.flatten(0, -2).unflatten(-1, (-1, 128))
    scales = (groups.abs().amax(-1) / 448).clamp(min=1e-12)
    if layout == "packed_ue8m0":
        exponents = (scales.view(torch.int32) + 0x7FFFFF) >> 23
        scales = (exponents << 23).view(torch.float32)
    # Cast before flattening, or Inductor does not fuse this with the maximum.
    codes = (groups / scales[..., None]).clamp(-448, 448).to(torch.float8_e4m3fn).flatten(-2)
    if layout == "packed_ue8m0":
        fours = functional.pad(exponents, (0, -exponents.shape[1] % 4)).unflatten(-1, (-1, 4))
        scales = fours[..., 0] | fours[..., 1] << 8 | fours[..., 2] << 16 | fours[..., 3] << 24
    if layout != "row":
        rows = len(scales)
        scales = scales.new_empty_strided(scales.shape, (1, rows + -rows % 4)).copy_(scales)
    return codes, scales


def eager(op: str, layout: str) -> Producer:
    def produce(*tensors: Tensor) -> tuple[Tensor, ...]:
        if op != "residual_add_rms_norm":
            return _quantize(VALUES[op](*tensors), layout)
        total = tensors[0] + tensors[1]
        return total, *_quantize(_rms_norm(total, tensors[2]), layout)

    return produce


def compiled(op: str, layout: str) -> Producer:
    # With a code object of its own, a call does not try the guards of every other workload first.
    shared = eager(op, layout)
    assert isinstance(shared, FunctionType)
    code: CodeType = shared.__code__.replace()
    function = FunctionType(code, shared.__globals__, closure=shared.__closure__)
    # The residual's norm must see the rounded sum, and Inductor would drop that rounding.
    options = {"emulate_precision_casts": op == "residual_add_rms_norm"}
    return torch.compile(function, dynamic=False, fullgraph=True, options=options)  # type: ignore[arg-type]
