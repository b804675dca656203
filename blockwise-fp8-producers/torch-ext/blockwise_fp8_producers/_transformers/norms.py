"""Fusing RMSNorm into the quantising, where a module hands the norm's result to FP8 linear layers alone.

The norm itself is not changed, so it still returns a tensor to any other caller. Its parent runs its own `forward`,
with a `self` in which the norm's name leads to the producer.
"""

from __future__ import annotations

from collections.abc import Container
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._producers import rms_norm_fp8_block128_bf16
from .flow import Flow
from .linears import LAYOUT, Quantised, is_inferring, is_quantised_as_it_is
from .modules import Code, Forward, code_of
from .readers import Reader, find_readers, linears_among, take_quantised
from .report import Unfit
from .source import digest, parse

MAX_WIDTH = 65536


class Formula(NamedTuple):
    eps: str  # This is the name of the attribute.
    weight_offset: float
    takes_fp32_weight: bool  # Otherwise such a weight makes the result fp32.


# Llama rounds before it multiplies by the weight, and after.
LLAMA = Formula("variance_epsilon", weight_offset=0.0, takes_fp32_weight=False)
# Gemma multiplies by 1 + weight, and rounds only the product.
GEMMA = Formula("eps", weight_offset=1.0, takes_fp32_weight=True)
# OLMo 2 also rounds only the product, as the producer does with any offset. This one is too small to change a code.
OLMO = Formula("variance_epsilon", weight_offset=1e-30, takes_fp32_weight=True)

# A key has the digest of `forward`, and that of `_norm` if there is one. Read a norm's code before you add it.
FORMULAS: dict[tuple[str | None, ...], Formula] = {
    ("b69c74533bfd",): LLAMA,
    ("1e6eabbf85a3", "83efce45f4e8"): GEMMA,
    ("a8f00dc7c7cc",): OLMO,
    ("a3cb890157e5",): OLMO,
}


class FusedNorm(NamedTuple):
    name: str
    code: Code
    formula: Formula
    readers: tuple[Reader, ...]


def plan_norm(parent: nn.Module, name: str, served: Container[nn.Module]) -> FusedNorm:
    norm = getattr(parent, name)
    code = code_of(norm, "forward", "_norm") if hasattr(type(norm), "_norm") else code_of(norm, "forward")
    formula = FORMULAS.get(tuple(digest(method) for _, method in code.methods))
    if formula is None or type(norm).__call__ is not nn.Module.__call__:
        raise Unfit(f"the code of {type(norm).__name__} is not that of a known RMSNorm")
    if not code.is_computed_by(norm):
        raise Unfit("other code has replaced or wrapped its forward")
    flow = Flow(parse(type(parent).forward))
    readers = find_readers(parent, flow.of_result(name), served)
    if not linears_among(readers):
        raise Unfit("its parent's forward hands it to no FP8 layer")
    if not flow.only_reads_self():
        raise Unfit("its parent's forward does more with `self` than read its attributes")
    return FusedNorm(name, code, formula, readers)


class NormsForward(Forward):
    def __init__(self, module: nn.Module, norms: list[FusedNorm]) -> None:
        super().__init__(module)
        self.code = code_of(module, "forward")
        self.norms = {norm.name: norm for norm in norms}

    def run(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module
        fuses = is_inferring(module) and self.code.describes(module)
        return type(module).forward(_WithFusedNorms(module, self.norms) if fuses else module, *args, **kwargs)


class _WithFusedNorms:
    forward = None  # transformers' wrapper for checkpointing looks this up in the type of `self`.

    def __init__(self, module: nn.Module, norms: dict[str, FusedNorm]) -> None:
        self._fp8_module = module
        self._fp8_norms = norms

    def __getattr__(self, name: str) -> Any:
        if name in self._fp8_norms:
            return partial(_normalise, self._fp8_module, self._fp8_norms[name])
        return getattr(self._fp8_module, name)


def _normalise(parent: nn.Module, fused: FusedNorm, x: Tensor) -> Tensor | Quantised:
    norm = getattr(parent, fused.name)
    if not (fused.code.allows_skipping(norm) and is_quantised_as_it_is(x) and take_quantised(parent, fused.readers)):
        return norm(x)
    formula = fused.formula
    weight = norm.weight
    has_usable_dtype = weight.dtype == x.dtype or (formula.takes_fp32_weight and weight.dtype == torch.float32)
    if not has_usable_dtype or weight.shape != x.shape[-1:] or x.shape[-1] > MAX_WIDTH:
        return norm(x)
    produced = rms_norm_fp8_block128_bf16(
        x,
        weight,
        eps=getattr(norm, formula.eps),
        weight_offset=formula.weight_offset,
        scale_layout=LAYOUT,
        round_intermediate=True,
    )
    return Quantised(produced, x.dtype)
