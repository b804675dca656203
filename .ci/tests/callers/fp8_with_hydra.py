"""Switch FP8 models to both kernels, in either order.

The argument is hydra's build. The FP8 kernel's `tests` must be on the path.
"""

import copy
import sys
from pathlib import Path

import torch
from fp8_models import FP8Linear, Operators, assert_as_accurate, logits_of, make_ids, make_model
from kernels import get_local_kernel
from loading import load_kernel

# How often a decoding step fuses a norm, and how many layers quantise by themselves. Those of DeepSeek are `q_b_proj`
# and `o_proj`, twice each. A step that expanded the latent cache would add two calls of `kv_b_proj`.
CALLS = {"deepseek_v3": (3, 4), "qwen3_moe": (1, 1)}


@torch.no_grad()
def check(family, kernels):
    torch.manual_seed(0)
    model = make_model(family)
    plain = copy.deepcopy(model)
    for kernel in kernels:
        kernel.use_in_transformers(model)
    assert model.config._attn_implementation.startswith("hydra")
    assert all(name in model.fp8_report.replaced for name, x in model.named_modules() if isinstance(x, FP8Linear))

    ids = make_ids(batch=16, tokens=9)
    prompt = model(ids[:, :-1])
    with Operators() as operators:
        step = model(ids[:, -1:], cache=prompt.cache)
    assert (operators.counts["rms_norm"], operators.counts["linear"]) == CALLS[family], operators.counts
    assert_as_accurate(prompt.logits, lambda: logits_of(plain, ids[:, :-1]))
    assert_as_accurate(step.logits, lambda: logits_of(plain, ids)[:, -1:])
    print(f"{family} is right")


fp8 = load_kernel()
hydra = get_local_kernel(Path(sys.argv[1]))
for family in CALLS:
    check(family, [fp8, hydra])
    check(family, [hydra, fp8])
