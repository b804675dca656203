"""The `forward` of a mixture's experts: two grouped products, on rows that are sorted by expert on the device."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._common.torch_state import autocast
from .._linear import fp8_grouped_linear
from .._linear_checks import HALVES, INDICES, check_dtype
from .._producers import quantize_fp8_block128_bf16, silu_mul_merged_fp8_block128_bf16
from .grouped_training import grouped_linear
from .linears import LAYOUT, is_inferring
from .mlps import silu_code
from .modules import Forward, code_of
from .source import digest

GATE = "5a39152d5473"  # This is the digest of the `_apply_gate` that `fuses_gate` was written for.


class ExpertsForward(Forward):
    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.code = code_of(module, "_apply_gate")
        self.silu = silu_code(module.act_fn) if digest(type(module)._apply_gate) == GATE else None

    def fuses_gate(self) -> bool:
        """Return whether the gate is `silu(gate) * up`, at most with the producer's `limit`."""
        experts = self.module
        return (
            self.silu is not None
            and experts.has_gate
            and experts.gate_softcap is None
            and experts.swiglu_alpha is None
            and (experts.limit is None or (experts.limit > 0 and not experts.limit_after_act))
            and self.code.describes(experts)
            and self.silu.allows_skipping(experts.act_fn)
        )

    def run(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        experts = self.module
        x = hidden_states if hidden_states.dtype in HALVES else autocast(hidden_states)
        if x.dtype not in HALVES:
            return type(experts).forward(experts, hidden_states, top_k_index, top_k_weights)
        _check_routing(x, top_k_index, top_k_weights)
        tokens, top_k = top_k_index.shape

        # The index after the last expert's marks an unused slot. Its row sorts beyond the last offset, and gets zeros.
        valid = torch.arange(experts.down_proj.shape[0] + 1, dtype=torch.int32, device=x.device)
        # The lookup fails on any other index, without the host reading it. The sort alone would give -1 to expert 0.
        chosen, slots = valid.gather(0, top_k_index.reshape(-1)).sort()
        if torch.compiler.is_compiling():  # Inductor's lookup counts a negative index from the end.
            torch._assert_async((top_k_index >= 0).all(), "top_k_index must not be negative")
        offsets = torch.searchsorted(chosen, valid[:-1], right=True, out_int32=True)
        rows = x.index_select(0, slots // top_k)

        results = self._infer(rows, offsets) if is_inferring(experts) else self._train(rows, offsets)

        # Each token sums its own slots, in their order, so the result does not depend on the order of atomic additions.
        by_slot = torch.empty_like(results).index_copy_(0, slots, results).unflatten(0, (tokens, top_k))
        mixed = torch.bmm(top_k_weights.to(x.dtype).unsqueeze(1), by_slot)
        return mixed.squeeze(1).to(hidden_states.dtype)

    def _infer(self, rows: Tensor, offsets: Tensor) -> Tensor:
        experts = self.module
        produced = quantize_fp8_block128_bf16(rows, scale_layout=LAYOUT)
        inner = fp8_grouped_linear(*produced, *_first_weight(experts), offsets=offsets, out_dtype=rows.dtype)
        if self.fuses_gate():
            produced = silu_mul_merged_fp8_block128_bf16(
                inner, limit=experts.limit, scale_layout=LAYOUT, round_intermediate=True
            )
        else:
            produced = quantize_fp8_block128_bf16(_activate(experts, inner), scale_layout=LAYOUT)
        weight = experts.down_proj, experts.down_proj_scale_inv
        return fp8_grouped_linear(*produced, *weight, offsets=offsets, out_dtype=rows.dtype)

    def _train(self, rows: Tensor, offsets: Tensor) -> Tensor:
        experts = self.module
        inner = grouped_linear(rows, *_first_weight(experts), offsets)
        return grouped_linear(_activate(experts, inner), experts.down_proj, experts.down_proj_scale_inv, offsets)


def _first_weight(experts: Any) -> tuple[Tensor, Tensor]:
    if experts.has_gate:
        return experts.gate_up_proj, experts.gate_up_proj_scale_inv
    return experts.up_proj, experts.up_proj_scale_inv


def _activate(experts: Any, inner: Tensor) -> Tensor:
    """Apply the module's own activation. Under autocast, that may return fp32."""
    return (experts._apply_gate(inner) if experts.has_gate else experts.act_fn(inner)).to(inner.dtype)


def _check_routing(x: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> None:
    check_dtype("top_k_index", top_k_index, INDICES)
    if x.dim() != 2:
        raise ValueError(f"hidden_states must be [tokens, width], got {list(x.shape)}")
    if top_k_index.dim() != 2 or top_k_index.shape[0] != x.shape[0]:
        raise ValueError(f"top_k_index must be [{x.shape[0]}, top_k], got {list(top_k_index.shape)}")
    if top_k_weights.shape != top_k_index.shape:
        raise ValueError(f"top_k_weights must be {list(top_k_index.shape)}, got {list(top_k_weights.shape)}")
