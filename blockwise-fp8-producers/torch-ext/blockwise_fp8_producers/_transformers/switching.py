"""Planning a `forward` for each module of a model. The model is changed only once the whole plan stands."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.integrations.finegrained_fp8 import FP8Experts, FP8Linear

from . import latent, vetting
from .experts import ExpertsForward
from .linears import LinearForward
from .mlps import GatedForward
from .modules import Forward, forward_slot, set_forward
from .norms import NormsForward, plan_norm
from .readers import linears_among
from .report import Report, Unfit, summary
from .sharing import SharingForward


def switch(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    plan = Plan(model)
    if plan.report.left_alone:
        lines = summary(plan.report.left_alone)
        warnings.warn(f"these FP8 layers stay on transformers' own kernels:\n{lines}", stacklevel=3)
    for module in model.modules():
        set_forward(module, plan.forwards.get(module))
        latent.stop_serving(module)
    for projection in plan.in_place:
        latent.serve_in_place(projection)
    model.__dict__["fp8_report"] = plan.report


class Plan:
    def __init__(self, model: nn.Module) -> None:
        self.report = Report()
        self.forwards: dict[nn.Module, Forward] = {}
        self.in_place: list[nn.Module] = []
        self.served: set[nn.Module] = set()  # These linear layers take quantised inputs.

        modules = dict(model.named_modules())
        layers = {name: x for name, x in modules.items() if isinstance(x, (FP8Linear, FP8Experts))}
        if not layers:
            raise ValueError(
                "model has none of transformers' FP8 layers: load a checkpoint with a FineGrainedFP8Config. "
                "transformers dequantises it if there is no GPU with compute capability 8.9 or later"
            )
        self.expansions = {getattr(x, "kv_b_proj", None) for x in modules.values() if latent.is_latent_attention(x)}
        # The layers of a model in fp32 would be given inputs that the producers do not take.
        self.is_fp32 = getattr(model, "dtype", None) in (torch.float32, torch.float64)
        for name, layer in layers.items():
            try:
                self.report.replaced[name] = self._replace(layer)
            except Unfit as reason:
                self.report.left_alone[name] = str(reason)
        for name, module in modules.items():
            # transformers reads the signature of a whole model's `forward`, so only its parts get another one.
            is_part = name not in layers and not isinstance(module, PreTrainedModel)
            if is_part and any(inner in self.served for inner in module.modules()):
                self._fuse(name, module)

    def _replace(self, layer: Any) -> str:
        if self.is_fp32:
            raise Unfit("the model's dtype is neither bf16 nor fp16")
        if isinstance(layer, FP8Experts):
            vetting.check_experts(layer)
            forward = ExpertsForward(layer)
            self.forwards[layer] = forward
            return "fp8_grouped_linear, with SiLU fused" if forward.fuses_gate() else "fp8_grouped_linear"
        vetting.check_linear(layer)
        if layer in self.expansions and layer.bias is None and latent.can_serve_in_place():
            self.in_place.append(layer)
            return "fp8_linear, under transformers' own forward"
        self.forwards[layer] = LinearForward(layer)
        self.served.add(layer)
        return "fp8_linear"

    def _fuse(self, name: str, module: nn.Module) -> None:
        """Give a module the first of these fusions that it allows."""
        norms = [child for child, x in module.named_children() if "Norm" in type(x).__name__]
        if latent.is_latent_attention(module):
            self.report.not_fused[name] = "latent attention keeps its own forward, so that hydra can take it over"
        elif forward_slot(module) != "forward":
            self.report.not_fused[name] = "other code has replaced or wrapped its forward"
        elif forward := self._gate(name, module) or self._norms(name, module, norms) or self._share(name, module):
            self.forwards[module] = forward

    def _gate(self, name: str, module: nn.Module) -> Forward | None:
        if not hasattr(module, "down_proj"):
            return None
        try:
            forward = GatedForward(module, self.served)
        except Unfit as reason:
            self.report.not_fused[_joined(name, "down_proj")] = str(reason)
            return None
        self.report.fused[_joined(name, "down_proj")] = "SiLU is fused into its quantising"
        if len(forward.layout.projections) > 1:
            self.report.fused[name] = f"one quantising for {', '.join(forward.layout.projections)}"
        return forward

    def _norms(self, name: str, module: nn.Module, children: list[str]) -> Forward | None:
        norms = []
        for child in children:
            try:
                norm = plan_norm(module, child, self.served)
            except Unfit as reason:
                self.report.not_fused[_joined(name, child)] = str(reason)
                continue
            norms.append(norm)
            self.report.fused[_joined(name, child)] = f"RMSNorm for {', '.join(linears_among(norm.readers))}"
        return NormsForward(module, norms) if norms else None

    def _share(self, name: str, module: nn.Module) -> Forward | None:
        if sum(child in self.served for child in module.children()) < 2:
            return None
        try:
            forward = SharingForward(module, self.served)
        except Unfit as reason:
            self.report.not_fused[name] = f"each projection quantises its input, since {reason}"
            return None
        linears = linears_among(forward.readers)
        if len(linears) < 2:
            return None
        self.report.fused[name] = f"one quantising for {', '.join(linears)}"
        return forward


def _joined(parent: str, child: str) -> str:
    return f"{parent}.{child}" if parent else child
