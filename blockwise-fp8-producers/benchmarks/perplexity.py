"""GPT-2's perplexity on Python's manual, in bf16 and with the linear layers of its blocks in FP8. Needs `transformers`.

The output layer is in fp32 throughout, since bf16 would round GPT-2's large logits to steps of 0.5.
"""

import copy
import math
import sys
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics
from types import ModuleType
from typing import Any

import torch
from _model_scripts import describe, load_kernel, make_parser, positive
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

PRODUCER_OPTIONS = {"scale_layout": "column", "round_intermediate": True}


class Call(nn.Module):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Any) -> Any:
        return self.function(x)


def fp8_layer(kernel: ModuleType, layer: Any) -> Call:
    """Return a layer that takes a tensor or a producer's result. GPT-2 stores its weights as `[K, N]`."""
    weight = kernel.quantize_weight_fp8_block128(layer.weight.T)
    bias = layer.bias

    def multiply(x: Any) -> Tensor:
        return kernel.linear(x, *weight, bias) if isinstance(x, Tensor) else kernel.fp8_linear(*x, *weight, bias)

    return Call(multiply)


def fused_norm(kernel: ModuleType, norm: Any) -> Call:
    producer = kernel.layer_norm_fp8_block128_bf16
    return Call(partial(producer, weight=norm.weight, bias=norm.bias, eps=norm.eps, **PRODUCER_OPTIONS))


def in_fp8(kernel: ModuleType, body: Any, fuses: bool) -> Any:
    body = copy.deepcopy(body)
    for block in body.h:
        for name in ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"):
            block.set_submodule(name, fp8_layer(kernel, block.get_submodule(name)))
        if fuses:
            block.ln_1 = fused_norm(kernel, block.ln_1)
            block.ln_2 = fused_norm(kernel, block.ln_2)
            block.mlp.act = Call(partial(kernel.gelu_tanh_fp8_block128_bf16, **PRODUCER_OPTIONS))
    return body


def evaluate(body: Any, head: Tensor, windows: Tensor) -> tuple[float, Tensor]:
    """Return the perplexity, and the likeliest token at each position."""
    losses = []
    choices = []
    for window in windows:
        logits = body(window[None], use_cache=False).last_hidden_state[0, :-1].float() @ head.T
        losses.append(cross_entropy(logits, window[1:]))
        choices.append(logits.argmax(1))
    return math.exp(torch.stack(losses).mean().item()), torch.cat(choices)


def load_model(name: str) -> tuple[Any, Any]:
    try:
        config = AutoConfig.from_pretrained(name)
        if config.model_type != "gpt2" or config.activation_function != "gelu_new" or config.n_embd % 128:
            sys.exit(f"error: --model must be a GPT-2 with GELU and a width that is a multiple of 128, got {name}")
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_kernels=False)
        return model, AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        sys.exit(f"error: cannot load --model {name}: {error}")


def cut_windows(tokenizer: Any, count: int, tokens: int) -> Tensor:
    """Return windows that do not overlap, evenly spread over the manual."""
    ids = torch.tensor(tokenizer("\n".join(topics[name] for name in sorted(topics)), verbose=False).input_ids)
    available = len(ids) // tokens
    if count > available:
        sys.exit(f"error: --windows must be at most {available} for {tokens} tokens each, got {count}")
    return ids[: available * tokens].view(available, tokens)[torch.arange(count) * available // count]


@torch.no_grad()
def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--model", default="openai-community/gpt2", help="a name on the Hub, or a local folder")
    parser.add_argument("--windows", type=positive, default=16)
    parser.add_argument("--tokens", type=positive, default=512, help="in each window")
    arguments = parser.parse_args()
    kernel = load_kernel(arguments)
    model, tokenizer = load_model(arguments.model)
    if not 2 <= arguments.tokens <= model.config.n_positions:
        parser.error(f"--tokens must be from 2 to {model.config.n_positions}, got {arguments.tokens}")
    windows = cut_windows(tokenizer, arguments.windows, arguments.tokens).to(arguments.device)
    model.to(arguments.device)
    body = copy.deepcopy(model.transformer).bfloat16()
    variants = {
        "bf16": body,
        "fp32": model.transformer,
        "FP8, through `linear`": in_fp8(kernel, body, fuses=False),
        "FP8, with LayerNorm and GELU fused": in_fp8(kernel, body, fuses=True),
    }
    results = {name: evaluate(variant, model.lm_head.weight, windows) for name, variant in variants.items()}

    print(f"{arguments.model}, {arguments.windows} windows of {arguments.tokens} tokens")
    print(f"{describe(arguments.device)}, the manual of Python {sys.version.split()[0]}\n")
    print("| Model | Perplexity | Over bf16 | Same likeliest token as bf16 |\n|---|--:|--:|--:|")
    bf16_perplexity, bf16_choices = results["bf16"]
    for name, (perplexity, choices) in results.items():
        same = (choices == bf16_choices).float().mean().item()
        print(f"| {name} | {perplexity:.3f} | {perplexity / bf16_perplexity - 1:+.2%} | {same:.1%} |")


if __name__ == "__main__":
    main()
