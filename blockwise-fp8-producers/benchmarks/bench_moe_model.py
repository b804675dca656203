"""Decode with a model of Qwen3-30B-A3B's widths and random weights, in bf16 and then in FP8. Needs `transformers`.

The eager rows time `generate`, with its short prompt. The others replay a CUDA graph of one step on a static cache,
which the CPU runs without a graph. The script fails if the FP8 model's logits are far from those in bf16.
"""

import gc
import sys
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
from _model_scripts import describe, load_kernel, make_parser, positive
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, FineGrainedFP8Config, Qwen3MoeConfig, StaticCache, __version__
from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

WIDTHS = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
}
SHRUNK = {
    "vocab_size": 512,
    "hidden_size": 256,
    "moe_intermediate_size": 128,
    "num_experts": 16,
    "num_experts_per_tok": 8,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
PROMPT_TOKENS = 16
CHECKED_STEPS = 8
REPEATS = 3
# This bounds the median over tokens of the logits' relative error. Unrelated logits differ by 1.4.
MAX_ERROR = 0.2


class Row(NamedTuple):
    tokens_per_second: float
    peak_gib: float | None
    logits: Tensor  # These are of the same tokens in every model.


def build(widths: dict[str, int], layers: int, device: str) -> Any:
    config = Qwen3MoeConfig(
        **widths,
        num_hidden_layers=layers,
        head_dim=128,
        norm_topk_prob=True,
        initializer_range=widths["hidden_size"] ** -0.5,
    )
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # At any depth, the layers together add about as much as the embedding. So a wrong layer shows in the logits, and
    # rounding errors do not grow from layer to layer, as they otherwise do with random weights.
    model.model.embed_tokens.weight.normal_()
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.mul_(layers**-0.5)
        layer.mlp.experts.down_proj.mul_(4 * layers**-0.5)
    return model.requires_grad_(False).eval()


def convert_to_fp8(model: Any, kernel: ModuleType) -> None:
    """Give a model the layers of a loaded FP8 checkpoint. Each bf16 weight is freed once it is quantised."""
    originals = dict(model.named_parameters())
    replace_with_fp8_linear(model, ["lm_head"], FineGrainedFP8Config())
    for name in [name for name, x in model.named_parameters() if x.dtype == torch.float8_e4m3fn]:
        owner, _, attribute = name.rpartition(".")
        module = model.get_submodule(owner)
        codes, scales = kernel.quantize_weight_fp8_block128(originals.pop(name))
        setattr(module, attribute, nn.Parameter(codes, requires_grad=False))
        setattr(module, f"{attribute}_scale_inv", nn.Parameter(scales, requires_grad=False))
    kernel.use_in_transformers(model.eval())


def best_seconds(run: Callable[[], Any], device: torch.device, before: Callable[[], Any] = lambda: None) -> float:
    backend = torch.get_device_module(device)
    times = []
    for _ in range(REPEATS):
        before()
        backend.synchronize()
        start = time.perf_counter()
        run()
        backend.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def eagerly(model: Any, ids: Tensor, new_tokens: int) -> tuple[float, Tensor]:
    prompt = ids[:, :PROMPT_TOKENS]
    cache = model(prompt).cache
    logits = [model(token, cache=cache).logits for token in ids[:, PROMPT_TOKENS:].split(1, 1)]
    options = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": new_tokens, "do_sample": False}
    return best_seconds(lambda: model.generate(prompt, **options), ids.device), torch.cat(logits, 1)


def in_a_graph(model: Any, ids: Tensor, new_tokens: int) -> tuple[float, Tensor]:
    cache = StaticCache(model.config, max_cache_len=PROMPT_TOKENS + max(new_tokens, CHECKED_STEPS))
    token = ids[:, :1].clone()
    latest = torch.empty(len(ids), 1, model.config.vocab_size, dtype=torch.bfloat16, device=ids.device)

    def prefill() -> None:
        cache.reset()
        token.copy_(model(ids[:, :PROMPT_TOKENS], cache=cache, logits_to_keep=1).logits.argmax(2))

    def step() -> None:
        latest.copy_(model(token, cache=cache).logits)
        token.copy_(latest.argmax(2))

    prefill()
    step()  # This compiles the kernels, which a capture could not.
    replay: Callable[[], None] = step
    if ids.is_cuda:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        replay = graph.replay

    prefill()
    logits = []
    for given in ids[:, PROMPT_TOKENS:].split(1, 1):
        token.copy_(given)
        replay()
        logits.append(latest.clone())

    def decode() -> None:
        for _ in range(new_tokens):
            replay()

    return best_seconds(decode, ids.device, before=prefill), torch.cat(logits, 1)


def measure(model: Any, prompts: list[Tensor], new_tokens: int) -> dict[tuple[int, str], Row]:
    rows = {}
    for ids in prompts:
        for mode, run in {"Eager": eagerly, "CUDA graph" if ids.is_cuda else "Static cache": in_a_graph}.items():
            if ids.is_cuda:
                gc.collect()
                torch.cuda.reset_peak_memory_stats()
            seconds, logits = run(model, ids, new_tokens)
            peak = torch.cuda.max_memory_allocated() / 2**30 if ids.is_cuda else None
            rows[len(ids), mode] = Row(len(ids) * new_tokens / seconds, peak, logits.cpu())
    return rows


def error_of(logits: Tensor, wanted: Tensor) -> float:
    return ((logits.float() - wanted.float()).norm(dim=2) / wanted.float().norm(dim=2)).median().item()


@torch.no_grad()
def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--layers", type=positive, default=8, help="the real model has 48, which take 57 GiB in bf16")
    parser.add_argument("--batches", type=positive, nargs="+", default=[1, 16])
    parser.add_argument("--new-tokens", type=positive, default=32)
    parser.add_argument("--shrink", action="store_true", help="use tiny widths, to try the script on a CPU")
    arguments = parser.parse_args()
    kernel = load_kernel(arguments)
    widths = SHRUNK if arguments.shrink else WIDTHS
    torch.manual_seed(0)
    lengths = PROMPT_TOKENS + CHECKED_STEPS
    prompts = [
        torch.randint(widths["vocab_size"], (batch, lengths)).to(arguments.device) for batch in arguments.batches
    ]
    model = build(widths, arguments.layers, arguments.device)
    bf16 = measure(model, prompts, arguments.new_tokens)
    convert_to_fp8(model, kernel)
    fp8 = measure(model, prompts, arguments.new_tokens)

    print(f"{describe(arguments.device)}, transformers {__version__}")
    print(f"{arguments.layers} layers of width {widths['hidden_size']}, {arguments.new_tokens} new tokens\n")
    print("| Batch | Mode | bf16 tokens/s | FP8 tokens/s | Ratio | bf16 peak GiB | FP8 peak GiB | Logits' error |")
    print("|--:|---|--:|--:|--:|--:|--:|--:|")
    errors = []
    for (batch, mode), ours in fp8.items():
        theirs = bf16[batch, mode]
        errors.append(error_of(ours.logits, bf16[batch, "Eager"].logits))
        speeds = [f"{row.tokens_per_second:,.0f}" for row in (theirs, ours)]
        ratio = f"{ours.tokens_per_second / theirs.tokens_per_second:.2f}"
        peaks = ["not measured" if row.peak_gib is None else f"{row.peak_gib:.2f}" for row in (theirs, ours)]
        print(f"| {' | '.join([str(batch), mode, *speeds, ratio, *peaks])} | {errors[-1]:.3f} |")
    if not all(error <= MAX_ERROR for error in errors):
        sys.exit(f"error: the FP8 model's logits differ from those in bf16 by more than {MAX_ERROR}")


if __name__ == "__main__":
    main()
