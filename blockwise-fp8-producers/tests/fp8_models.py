"""Tiny transformers models with random FP8 weights, and a reference for them that shares no code with the kernel.

The reference is transformers' own model code, unfused, over a product that dequantises in plain PyTorch. A module that
imports this one is skipped without transformers.
"""

import copy
from collections import Counter
from contextlib import contextmanager
from importlib import import_module
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

transformers = pytest.importorskip("transformers", minversion="5.27")
finegrained_fp8 = import_module("transformers.integrations.finegrained_fp8")

FP8Linear = finegrained_fp8.FP8Linear
FP8Experts = finegrained_fp8.FP8Experts
FP8 = torch.float8_e4m3fn
VOCABULARY = 96

DENSE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 128,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
EXPERTS = {"moe_intermediate_size": 128, "num_experts_per_tok": 2}
# As in DeepSeek V3, the projection to the latent and the rotary key has 576 rows.
LATENT = EXPERTS | {
    "num_hidden_layers": 2,
    "num_key_value_heads": 4,
    "q_lora_rank": 128,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "n_routed_experts": 4,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}
SETTINGS = {
    "deepseek_v3": LATENT,
    "deepseek_v32": LATENT | {"index_n_heads": 2, "index_head_dim": 128, "index_topk": 64},
    "glm4_moe": EXPERTS | {"n_routed_experts": 4, "first_k_dense_replace": 0},
    "mixtral": {"num_local_experts": 4},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "qwen2_moe": EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 128},
    "qwen3_moe": EXPERTS | {"num_experts": 4, "norm_topk_prob": True},
}


def make_config(family, **settings):
    return transformers.AutoConfig.for_model(family, **DENSE | SETTINGS.get(family, {}) | settings)


def make_model(family="llama", device="cpu", dtype=torch.bfloat16, quantization=None, **settings):
    """Return a frozen model whose layers transformers has converted, as it does before it loads a checkpoint."""
    model = transformers.AutoModelForCausalLM.from_config(make_config(family, **settings), dtype=dtype)
    quantization = transformers.FineGrainedFP8Config(**quantization or {})
    finegrained_fp8.replace_with_fp8_linear(model, ["lm_head"], quantization)
    model.config.quantization_config = quantization
    model.config._experts_implementation = "eager"
    for module in model.modules():
        randomise(module, dtype)
    return model.requires_grad_(False).eval().to(device)


def randomise(module, dtype=torch.bfloat16):
    """Make each branch as large as the residual, and scales, norms and biases uneven, so that a mistake shows."""
    for name, old in list(module.named_parameters(recurse=False)):
        if old.dtype == FP8:
            new = (torch.randn(old.shape) * 64).to(FP8)
        elif name.endswith("_scale_inv"):
            width = getattr(module, name.removesuffix("_scale_inv")).shape[-1]
            new = (2 ** (2 * torch.rand(old.shape) - 1) / 64 / width**0.5).to(old.dtype)
        elif not old.is_floating_point():
            new = torch.zeros(old.shape, dtype=old.dtype)
        elif old.dim() == 0:
            new = torch.tensor(0.02)
        elif old.dim() == 1:
            new = (torch.rand(old.shape) + 0.25).to(dtype)
        else:
            new = (torch.randn(old.shape) / (1 if "Embedding" in type(module).__name__ else 16)).to(dtype)
        setattr(module, name, torch.nn.Parameter(new, requires_grad=False))
    return module


def make_ids(device="cpu", batch=2, tokens=24):
    return torch.randint(2, VOCABULARY, (batch, tokens)).to(device)


def dequantise(codes, scales, block_size=(128, 128)):
    if block_size is None:
        return codes.float() * scales
    rows = torch.arange(codes.shape[-2], device=codes.device) // block_size[0]
    columns = torch.arange(codes.shape[-1], device=codes.device) // block_size[1]
    return codes.float() * scales.float()[..., rows, :][..., columns]


def rounded_to_fp8(x, static_scale):
    if static_scale is not None:
        return (x / static_scale).clamp(-448, 448).to(FP8).float() * static_scale
    groups = []
    for group in x.split(128, -1):
        peak = group.abs().amax(-1, keepdim=True)
        scale = (peak / torch.full_like(peak, 448)).clamp(min=1e-12)
        groups.append((group / scale).clamp(-448, 448).to(FP8).float() * scale)
    return torch.cat(groups, -1)


@contextmanager
def reference_kernels(rounds_inputs=True):
    """Stand in for the kernels that transformers would download. The mock that this yields counts their calls."""

    def product(input, weight, scales, block_size, bias, activation_scale):
        x = rounded_to_fp8(input.float(), activation_scale) if rounds_inputs else input.float()
        with torch.autocast(x.device.type, enabled=False):
            result = x @ dequantise(weight, scales, block_size).T
        return (result if bias is None else result + bias).to(input.dtype)

    with (
        mock.patch.object(finegrained_fp8, "is_deepgemm_loadable", return_value=False),
        mock.patch.object(finegrained_fp8, "finegrained_fp8_linear", side_effect=product) as calls,
    ):
        yield calls


@pytest.fixture(autouse=True)
def no_downloaded_kernels(monkeypatch):
    """A layer that falls to transformers' own kernels fails the test, unless it is under `reference_kernels`."""
    monkeypatch.setattr(finegrained_fp8, "is_deepgemm_loadable", lambda: False)
    monkeypatch.setattr(finegrained_fp8, "load_finegrained_fp8_kernel", lambda: pytest.fail("not on our kernel"))


def switched_and_plain(kernel, model):
    plain = copy.deepcopy(model)
    return kernel.use_in_transformers(model), plain


@torch.no_grad()
def logits_of(model, ids):
    return model(ids, use_cache=False).logits


def row_errors(result, wanted):
    assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
    return ((result.float() - wanted.float()).norm(dim=-1) / wanted.float().norm(dim=-1)).flatten()


def assert_as_accurate(result, run_plain):
    """A result may be little further from the model with unrounded inputs than the unfused FP8 model is.

    The median passes over the few tokens that a rounding sends to another expert.
    """
    with reference_kernels(rounds_inputs=False):
        exact = run_plain()
    with reference_kernels():
        unfused = run_plain()
    assert result.isfinite().all()
    assert row_errors(result, exact).median() <= 1.25 * row_errors(unfused, exact).median()


def assert_right(model, plain, ids):
    assert_as_accurate(logits_of(model, ids), lambda: logits_of(plain, ids))


class Operators(TorchDispatchMode):
    """Counts the calls of operators by name. Inside ours, it sees nothing."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.counts[operator._schema.name.partition("::")[2]] += 1
        return operator(*args, **kwargs or {})


def quantisings(model, ids):
    """Return how often a forward pass quantises in each way. `linear` stands for a layer that does so by itself."""
    with Operators() as operators:
        logits_of(model, ids)
    ways = ("linear", "quantize", "rms_norm", "silu_mul", "silu_mul_merged")
    return {way: operators.counts[way] for way in ways if operators.counts[way]}
