"""Time and peak memory of a long context in transformers, on models shaped like Gemma 4 and Llama 4, beside SDPA.

The models have random weights, the widths of transformers' default configs, and one period of their pattern of layers.
Each generates after a long prompt, and takes a training step on that prompt with plain SGD. Both run once before they
are timed. The peak memory includes the weights. At the end, hydra's logits and gradients are compared with SDPA's.
"""

import argparse
import gc
import itertools
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import _tool
import torch
import transformers
from torch import Tensor

from hub_kernels.bench.machine import card

# As a share of the norm of SDPA's result. Rounding to bf16 gives a few hundredths, and a wrong mask several tenths.
MAX_DIFFERENCE = 0.1
# This holds for each step's logits and each projection's gradient, of which the smaller ones vanish in the whole.
MAX_DIFFERENCE_OF_A_PART = 0.5
# Of the gradients of the queries', keys' and values' projections, one row in this many is compared.
ROW_STEP = 16
LEARNING_RATE = 1e-4
CONTENDERS = ("hydra", "SDPA")


class Result(NamedTuple):
    seconds: tuple[float, ...]  # There is one figure for each phase of the task.
    peak_bytes: int | None
    values: dict[str, Tensor]  # These are on the host, and are what the contenders must agree on.


def gemma4(arguments: argparse.Namespace) -> Any:
    """Five layers with a sliding window and a head dim of 256, then a global one with a head dim of 512."""
    return transformers.Gemma4TextConfig(
        num_hidden_layers=6 * arguments.periods,
        hidden_size=2304 // arguments.shrink,
        intermediate_size=9216 // arguments.shrink,
        sliding_window=512 // arguments.shrink,
        vocab_size=arguments.vocabulary,
        vocab_size_per_layer_input=arguments.vocabulary,
    )


def llama4(arguments: argparse.Namespace) -> Any:
    """Three layers with chunks, then a global one. All have 40 query heads and 8 KV heads with a head dim of 128."""
    return transformers.Llama4TextConfig(
        num_hidden_layers=4 * arguments.periods,
        hidden_size=5120 // arguments.shrink,
        intermediate_size=8192 // arguments.shrink,
        attention_chunk_size=8192 // arguments.shrink,
        vocab_size=arguments.vocabulary,
        num_local_experts=arguments.experts,
        # transformers runs every expert on every token anyway. With a choice, rounding would send some tokens astray.
        num_experts_per_tok=arguments.experts,
    )


MODELS = {"gemma4": gemma4, "llama4": llama4}


def make_model(config: Any, seed: int, device: torch.device) -> Any:
    torch.manual_seed(seed)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa", dtype=torch.bfloat16)
    # Gemma 4 leaves the scale of its scores to this weight. At 1, each layer would multiply the rounding errors.
    for name, weight in model.named_parameters():
        if name.endswith("q_norm.weight"):
            torch.nn.init.constant_(weight, len(weight) ** -0.5)
    return model


def now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def peak_bytes(device: torch.device) -> int | None:
    return torch.cuda.max_memory_allocated() if device.type == "cuda" else None


def generate(model: Any, prompt: Tensor, answer: Tensor) -> Result:
    """Time the first token, and each later one. The answer is dictated, so that all logits can be compared."""
    prompt_done = []

    def dictate(tokens: Tensor, scores: Tensor) -> Tensor:
        step = tokens.shape[1] - prompt.shape[1]
        if step == 0:
            prompt_done.append(now(model.device))
        return torch.full_like(scores, -torch.inf).scatter(1, answer[:, step : step + 1], 0.0)

    model.eval()
    start = now(model.device)
    output = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=answer.shape[1],
        do_sample=False,
        logits_processor=[dictate],
        output_logits=True,
        return_dict_in_generate=True,
    )
    per_token = (now(model.device) - prompt_done[0]) / (answer.shape[1] - 1)
    seconds = (prompt_done[0] - start, per_token)
    peak = peak_bytes(model.device)
    values = {f"step {step}": logits.flatten().float().cpu() for step, logits in enumerate(output.logits)}
    return Result(seconds, peak, values)


def train(model: Any, prompt: Tensor, _: Tensor) -> Result:
    """Time a forward pass, a backward pass and an update."""
    optimizer = torch.optim.SGD(model.train().parameters(), lr=LEARNING_RATE)
    start = now(model.device)
    model(prompt, labels=prompt, use_cache=False).loss.backward()
    optimizer.step()
    seconds = (now(model.device) - start,)
    peak = peak_bytes(model.device)
    projections = ("q_proj.weight", "k_proj.weight", "v_proj.weight")
    weights = {name: weight for name, weight in model.named_parameters() if name.endswith(projections)}
    values = {name: weight.grad[::ROW_STEP].flatten().float().cpu() for name, weight in weights.items()}
    return Result(seconds, peak, values)


def measure(task: Callable[..., Result], model: Any, prompt: Tensor, answer: Tensor) -> Result | None:
    """Return the second run's figures with the first run's values, or None if the memory does not suffice."""
    runs = []
    for _ in range(2):
        model.zero_grad()
        gc.collect()
        if model.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        try:
            runs.append(task(model, prompt, answer))
        except torch.OutOfMemoryError:
            return None
    return runs[1]._replace(values=runs[0].values)


def cells(result: Result | None, phases: int) -> str:
    if result is None:
        return " | ".join(["out of memory"] * (phases + 1))
    memory = "not measured" if result.peak_bytes is None else f"{result.peak_bytes / 2**30:.2f}"
    return " | ".join([*(f"{seconds * 1e3:,.1f}" for seconds in result.seconds), memory])


def run_contender(
    name: str, contender: str, kernel: ModuleType, arguments: argparse.Namespace, device: torch.device
) -> list[Result | None]:
    """Print a row of the table, and return the results of generation and of training."""
    model = make_model(MODELS[name](arguments), arguments.seed, device)
    if contender == "hydra":
        kernel.use_in_transformers(model)
    sizes = [arguments.tokens, arguments.new_tokens]
    # The first three tokens stand for padding, a beginning and an end.
    prompt, answer = torch.randint(3, arguments.vocabulary, (1, sum(sizes)), device=device).split(sizes, 1)
    generation = measure(generate, model, prompt, answer)
    training = measure(train, model, prompt, answer)
    figures = f"{cells(generation, phases=2)} | {cells(training, phases=1)}"
    print(f"| {name}, {model.num_parameters() / 1e9:.2f}B | {contender} | {figures} |", flush=True)
    return [generation, training]


def difference(ours: Tensor, theirs: Tensor) -> float:
    return ((ours - theirs).norm() / theirs.norm()).item()


def agree(what: str, ours: Result | None, theirs: Result | None) -> bool:
    """Print how far two results lie apart, and return False if that is too far."""
    if ours is None or theirs is None:
        print(f"{what} are not compared, for lack of memory")
        return True
    whole = difference(torch.cat(list(ours.values.values())), torch.cat(list(theirs.values.values())))
    parts = {name: difference(part, theirs.values[name]) for name, part in ours.values.items()}
    worst = max(parts, key=parts.__getitem__)
    print(f"{what} differ from SDPA's by {whole:.2%}, and most in {worst}, by {parts[worst]:.2%}")
    return whole <= MAX_DIFFERENCE and parts[worst] <= MAX_DIFFERENCE_OF_A_PART


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--repo", type=Path, default=_tool.KERNEL, help="the kernel's folder, or a build of it")
    parser.add_argument("--seed", type=int, default=0, help="of the weights and the tokens")
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS), help="to measure")
    sizes = {
        "--tokens": (16384, 2, "in the prompt, and in the training step"),
        "--new-tokens": (16, 2, "to generate"),
        "--periods": (1, 1, "of the pattern of layers, which has 6 layers in Gemma 4 and 4 in Llama 4"),
        "--experts": (2, 1, "in each layer of Llama 4, beside the shared one"),
        "--vocabulary": (4096, 4, "of the models"),
        "--shrink": (1, 1, "divides the widths, the window and the chunks, but not the heads. At most 64"),
    }
    for flag, (default, _, meaning) in sizes.items():
        parser.add_argument(flag, type=int, default=default, help=meaning)
    arguments = parser.parse_args()
    for flag, (_, least, _) in sizes.items():
        if getattr(arguments, flag[2:].replace("-", "_")) < least:
            parser.error(f"{flag} must be at least {least}")
    if arguments.shrink > 64:  # In a narrower model, rounding alone can exceed MAX_DIFFERENCE.
        parser.error("--shrink must be at most 64")
    if not torch.cuda.is_available() and arguments.shrink == 1:
        parser.error("the full models need a GPU: try --shrink 64 --tokens 200 --new-tokens 3")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    kernel = _tool.load(arguments.repo)
    print(f"{card(device)}; torch {torch.__version__}; transformers {transformers.__version__}; bf16")
    print(f"{arguments.tokens:,} tokens, and {arguments.new_tokens} generated ones\n")
    print("| Model | Attention | Prompt, ms | Next token, ms | Peak, GiB | Training step, ms | Peak, GiB |")
    print("|---|---|--:|--:|--:|--:|--:|")
    results: dict[str, list[list[Result | None]]] = {name: [] for name in arguments.models}
    failed = []
    for name, contender in itertools.product(results, CONTENDERS):
        try:
            results[name].append(run_contender(name, contender, kernel, arguments, device))
        except Exception:  # The other rows are still worth their time on the GPU.
            traceback.print_exc()
            failed.append(f"{name} on {contender}")
    print()
    verdicts = [
        agree(f"{name}: hydra's {what}", ours, theirs)
        for name, contenders in results.items()
        if len(contenders) == len(CONTENDERS)
        for what, ours, theirs in zip(("logits", "gradients"), *contenders, strict=True)
    ]
    if failed:
        sys.exit(f"error: these runs failed: {', '.join(failed)}")
    if not all(verdicts):
        limits = f"{MAX_DIFFERENCE:.0%}, or a part of them by more than {MAX_DIFFERENCE_OF_A_PART:.0%}"
        sys.exit(f"error: hydra's results differ from SDPA's by more than {limits}")


if __name__ == "__main__":
    main()
