"""Time per token and peak memory of layers shaped like DeepSeek V3.2's in transformers, on hydra and on SDPA.

The layers have random weights in bf16, and a dense MLP as the model's first three do. Their static cache is filled with
random states, and each step decodes the context's last token. If SDPA runs out of memory, the context is halved until
it fits, and hydra runs at that length too. The peak memory includes the weights and the cache. The results of the
first layer's attention are compared. In later layers, rounding would make the two choose slightly different keys.
"""

import argparse
import gc
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import _tool
import torch
import transformers
from torch import Tensor

from hub_kernels.bench.machine import card

# As a share of the norm of SDPA's result. Rounding to bf16 gives about 0.01, and other keys give about 1.
MAX_DIFFERENCE = 0.1
VOCABULARY = 4096


class Result(NamedTuple):
    seconds: float
    graph_seconds: float | None  # There is none on the CPU, or if the graph cannot be captured.
    peak_bytes: int | None
    attended: Tensor  # This is the result of the first layer's attention, on the host.


def make_model(arguments: argparse.Namespace, device: torch.device) -> Any:
    full = transformers.DeepseekV32Config()
    shrunk = "hidden_size intermediate_size q_lora_rank num_attention_heads num_key_value_heads index_topk"
    config = transformers.DeepseekV32Config(
        num_hidden_layers=arguments.layers,
        first_k_dense_replace=arguments.layers,
        vocab_size=VOCABULARY,
        **{name: getattr(full, name) // arguments.shrink for name in shrunk.split()},
    )
    torch.manual_seed(arguments.seed)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa", dtype=torch.bfloat16)
    return model.eval()


def make_step(model: Any, batch: int, context: int, seed: int) -> Callable[[], None]:
    """Return a function that decodes the last token of a random context, and then takes it out of the cache again."""
    config = model.config
    past = context - 1
    torch.manual_seed(seed)

    def random(*shape: int) -> Tensor:
        return torch.randn(batch, *shape, dtype=torch.bfloat16, device=model.device)

    cache = transformers.StaticCache(config, max_cache_len=context)
    counts = torch.arange(-1, context, device=model.device).expand(batch, -1)  # This mask has one free slot.
    for layer in range(config.num_hidden_layers):
        cache.update(random(1, past, config.kv_lora_rank), random(1, past, config.qk_rope_head_dim), layer)
        cache.update_compressed_states(random(past, config.index_head_dim), layer, counts, past)
    tokens = torch.randint(VOCABULARY, (batch, 1), device=model.device)

    def step() -> None:
        model(tokens, cache=cache)
        cache.crop(-1)

    return step


def first_attention(model: Any, step: Callable[[], None]) -> Tensor:
    results = []
    with model.model.layers[0].self_attn.register_forward_hook(lambda module, inputs, out: results.append(out[0])):
        step()
    return results[0].float().cpu()


def seconds_of(step: Callable[[], Any], steps: int, device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    step()
    synchronize()
    start = time.perf_counter()
    for _ in range(steps):
        step()
    synchronize()
    return (time.perf_counter() - start) / steps


def seconds_in_a_graph(step: Callable[[], Any], steps: int, device: torch.device) -> float | None:
    graph = torch.cuda.CUDAGraph()
    try:
        with torch.cuda.graph(graph):
            step()
    except RuntimeError as error:  # The other figures are still worth their time on the GPU.
        print(f"no CUDA graph: {error}".splitlines()[0], file=sys.stderr)
        return None
    return seconds_of(graph.replay, steps, device)


@torch.no_grad()
def measure(model: Any, batch: int, context: int, arguments: argparse.Namespace) -> Result | None:
    """Return the figures of the model's present attention, or None if the memory does not suffice."""
    on_gpu = model.device.type == "cuda"
    gc.collect()
    torch.cuda.empty_cache()
    try:
        step = make_step(model, batch, context, arguments.seed)
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        attended = first_attention(model, step)
        seconds = seconds_of(step, arguments.steps, model.device)
    except torch.OutOfMemoryError:
        return None
    if not on_gpu:
        return Result(seconds, graph_seconds=None, peak_bytes=None, attended=attended)
    peak = torch.cuda.max_memory_allocated()
    return Result(seconds, seconds_in_a_graph(step, arguments.steps, model.device), peak, attended)


def run(model: Any, attention: str, batch: int, context: int, arguments: argparse.Namespace) -> Result | None:
    """Print a row of the table, and return its result."""
    result = measure(model, batch, context, arguments)
    cells = ["out of memory"] * 3
    if result is not None:
        cells = [
            f"{result.seconds * 1e3:,.2f}",
            "not measured" if result.graph_seconds is None else f"{result.graph_seconds * 1e3:,.2f}",
            "not measured" if result.peak_bytes is None else f"{result.peak_bytes / 2**30:.2f}",
        ]
    print(f"| {attention} | {batch} | {context:,} | {' | '.join(cells)} |", flush=True)
    return result


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--repo", type=Path, default=_tool.KERNEL, help="the kernel's folder, or a build of it")
    parser.add_argument("--seed", type=int, default=0, help="of the weights, the cache and the tokens")
    parser.add_argument("--tokens", type=int, default=131072, help="in the context")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16], help="the batch sizes to measure")
    parser.add_argument("--layers", type=int, default=3, help="of the model")
    parser.add_argument("--steps", type=int, default=5, help="to time")
    parser.add_argument("--shrink", type=int, default=1, choices=[1, 4, 16, 64], help="divides widths, heads and lists")
    arguments = parser.parse_args()
    if min(arguments.tokens - 1, arguments.layers, arguments.steps, *arguments.batches) < 1:
        parser.error("--tokens must be at least 2, and --batches, --layers and --steps at least 1")
    if not torch.cuda.is_available() and arguments.shrink == 1:
        parser.error("the full layers need a GPU: try --shrink 64 --tokens 200")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    kernel = _tool.load(arguments.repo)
    model = make_model(arguments, device)
    print(f"{card(device)}; torch {torch.__version__}; transformers {transformers.__version__}; bf16")
    print(f"{arguments.layers} layers, {model.num_parameters():,} parameters\n")
    print("| Attention | Batch | Context | Token, ms | In a CUDA graph, ms | Peak, GiB |")
    print("|---|--:|--:|--:|--:|--:|")
    kernel.use_in_transformers(model)
    at_full_length = {batch: run(model, "hydra", batch, arguments.tokens, arguments) for batch in arguments.batches}
    differences = {}
    for batch, ours in at_full_length.items():
        model.set_attn_implementation("sdpa")
        context = arguments.tokens
        while (theirs := run(model, "SDPA", batch, context, arguments)) is None and context >= 4:
            context //= 2
        if context != arguments.tokens:
            ours = run(kernel.use_in_transformers(model), "hydra", batch, context, arguments)
        if ours is None or theirs is None:
            sys.exit(f"error: the memory does not suffice to compare a batch of {batch}")
        differences[batch, context] = ((ours.attended - theirs.attended).norm() / theirs.attended.norm()).item()
    print()
    for (batch, context), difference in differences.items():
        print(f"Batch {batch}, {context:,} tokens: hydra's result differs from SDPA's by {difference:.2%}")
    if not all(difference <= MAX_DIFFERENCE for difference in differences.values()):
        sys.exit(f"error: hydra's results differ from SDPA's by more than {MAX_DIFFERENCE:.0%}")


if __name__ == "__main__":
    main()
