"""Fusing `silu(gate) * up` into the quantising for the down projection."""

from __future__ import annotations

from collections.abc import Container
from typing import Any, NamedTuple

from torch import nn
from transformers.activations import SiLUActivation

from .._producers import silu_mul_fp8_block128_bf16, silu_mul_merged_fp8_block128_bf16
from .flow import Handover
from .linears import LAYOUT, Quantised, is_inferring, is_quantised_as_it_is, quantise
from .modules import Code, Forward, code_of
from .readers import find_readers, take_quantised
from .report import Unfit
from .source import digest, is_stock


class Layout(NamedTuple):
    """The names of an MLP's children. A single projection gives the gate in its first half."""

    activation: str
    projections: tuple[str, ...]


# A key is the digest of `forward`. Read an MLP's code before you add it.
LAYOUTS: dict[str | None, Layout] = {
    "ac61903c4b78": Layout("act_fn", projections=("gate_proj", "up_proj")),  # Llama
    "c7ba90dcbdd5": Layout("activation_fn", projections=("gate_up_proj",)),  # Phi-3
}


def silu_code(activation: Any) -> Code | None:
    """Return the code of an activation if it is SiLU."""
    is_silu = type(activation) in (nn.SiLU, SiLUActivation) and is_stock(type(activation).forward)
    return code_of(activation, "forward") if is_silu else None


class GatedForward(Forward):
    def __init__(self, module: nn.Module, served: Container[nn.Module]) -> None:
        super().__init__(module)
        layout = LAYOUTS.get(digest(type(module).forward))
        if layout is None:
            raise Unfit(f"the code of {type(module).__name__} is not that of a known gated MLP")
        activation = getattr(module, layout.activation)
        silu = silu_code(activation)
        if silu is None or not silu.is_computed_by(activation):
            raise Unfit("its activation is not transformers' or torch's own SiLU")
        names = (*layout.projections, "down_proj")
        self.code = code_of(module, "forward")
        self.layout = layout
        self.silu = silu
        self.readers = find_readers(module, [Handover(name, 0) for name in names], served)
        if any(reader.readers is not None for reader in self.readers):
            raise Unfit("one of its projections is wrapped in another module")

    def run(self, *args: Any, **kwargs: Any) -> Any:
        mlp = self.module
        if kwargs or len(args) != 1 or not self._can_fuse(args[0]):
            return type(mlp).forward(mlp, *args, **kwargs)
        x = args[0] if isinstance(args[0], Quantised) else quantise(args[0])
        if len(self.layout.projections) == 1:
            gate_up = mlp.gate_up_proj(x)
            produced = silu_mul_merged_fp8_block128_bf16(gate_up, scale_layout=LAYOUT, round_intermediate=True)
        else:
            gate = mlp.gate_proj(x)
            up = mlp.up_proj(x)
            produced = silu_mul_fp8_block128_bf16(gate, up, scale_layout=LAYOUT, round_intermediate=True)
        return mlp.down_proj(Quantised(produced, x.dtype))

    def _can_fuse(self, x: Any) -> bool:
        mlp = self.module
        return (
            (isinstance(x, Quantised) or is_quantised_as_it_is(x))
            and is_inferring(mlp)
            and self.code.describes(mlp)
            and self.silu.allows_skipping(getattr(mlp, self.layout.activation))
            and take_quantised(mlp, self.readers)
        )
