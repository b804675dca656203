"""Tokens per second of transformers' continuous batching, on a model shaped like Llama 3 8B with random weights.

This is the loop behind `generate_batch`, which is called directly so that the answers can differ in length. There are
more requests than a batch holds, so new prompts join the requests that decode. Each contender first serves a short
stream that is not timed. The time includes capturing the graphs of batches whose sizes are new.
"""

import argparse
import math
import random
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import _tool
import torch
import transformers

from hub_kernels.bench.machine import card

PAGE_SIZE = 256
# A prompt has from 1/128 of the longest length to all of it, and an answer from 1/6.
PROMPT_SPREAD = 128
ANSWER_SPREAD = 6
WARM_UP_REQUESTS = 6
JUDGED_REQUESTS = 8
# In standard deviations of the logits. Rounding swaps tokens that nearly tie, and a random token costs 2 to 4.
MAX_SHORTFALL = 0.5

# By name, whether it runs on hydra, and its settings.
CONTENDERS: dict[str, tuple[bool, dict[str, Any]]] = {
    "hydra": (True, {}),
    "hydra, graphs only for decoding": (True, {"use_cuda_graph": (False, True)}),
    "SDPA": (False, {"auto_switch_to_flash": False, "max_blocks_per_request": 0}),
}


class Request(NamedTuple):
    prompt: list[int]
    new_tokens: int


def make_model(arguments: argparse.Namespace, device: torch.device) -> Any:
    config = transformers.LlamaConfig(
        num_hidden_layers=arguments.layers,
        hidden_size=arguments.heads * 128,
        intermediate_size=arguments.heads * 448,
        num_attention_heads=arguments.heads,
        num_key_value_heads=arguments.heads // 4,
        vocab_size=arguments.vocabulary,
        max_position_embeddings=131072,
        rope_parameters={"rope_type": "default", "rope_theta": 500000.0},
    )
    torch.manual_seed(arguments.seed)
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa", dtype=dtype).eval()


def make_stream(arguments: argparse.Namespace, count: int, seed: int) -> list[Request]:
    chance = random.Random(seed)
    stream = []
    for _ in range(count):
        length = math.ceil(arguments.prompt_tokens / PROMPT_SPREAD ** chance.random())
        new_tokens = chance.randint(math.ceil(arguments.new_tokens / ANSWER_SPREAD), arguments.new_tokens)
        stream.append(Request(chance.choices(range(arguments.vocabulary), k=length), new_tokens))
    return stream


def serve(manager: Any, stream: list[Request]) -> list[list[int]]:
    """Return each request's answer."""
    ids = [manager.add_request(request.prompt, max_new_tokens=request.new_tokens) for request in stream]
    answers: dict[str, Any] = {}
    while len(answers) < len(ids):
        result = manager.get_result(timeout=1)
        if result is None and not manager.is_running():
            sys.exit("error: transformers' generation loop has stopped")
        if result is not None and result.error:
            sys.exit(f"error: a request failed: {result.error}")
        if result is not None and result.is_finished():
            answers[result.request_id] = result.generated_tokens
    return [answers[each] for each in ids]


def measure(
    model: Any, stream: list[Request], arguments: argparse.Namespace, settings: dict[str, Any]
) -> tuple[float, list[list[int]]]:
    """Return the seconds that the stream takes, and its answers."""
    pages = math.ceil((arguments.prompt_tokens + arguments.new_tokens) / PAGE_SIZE) + 1
    config = transformers.ContinuousBatchingConfig(
        page_size=PAGE_SIZE,
        num_blocks=pages * arguments.batch,
        max_requests_per_batch=arguments.batch,
        max_batch_tokens=arguments.batch_tokens,
        **{"max_blocks_per_request": pages, **settings},
    )
    greedy = transformers.GenerationConfig(max_new_tokens=arguments.new_tokens, do_sample=False, eos_token_id=-1)
    with model.continuous_batching_context_manager(greedy, continuous_batching_config=config) as manager:
        # Its seed differs, or the timed stream would find its prompts in the cache.
        serve(manager, make_stream(arguments, WARM_UP_REQUESTS, seed=arguments.seed + 1))
        start = time.perf_counter()
        answers = serve(manager, stream)
        return time.perf_counter() - start, answers


@torch.no_grad()
def shortfall(model: Any, stream: list[Request], answers: list[list[int]]) -> float:
    """Return how far the last answers' tokens lie, on average, below the best logit of a plain pass with SDPA."""
    model.set_attn_implementation("sdpa")
    gaps = []
    for request, answer in list(zip(stream, answers, strict=True))[-JUDGED_REQUESTS:]:
        tokens = torch.tensor([request.prompt + answer[:-1]], device=model.device)
        logits = model(tokens, logits_to_keep=len(answer), use_cache=False).logits[0].float()
        gaps.append((logits.amax(1) - logits[range(len(answer)), answer]) / logits.std(1))
    return torch.cat(gaps).mean().item()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--repo", type=Path, default=_tool.KERNEL, help="the kernel's folder, or a build of it")
    parser.add_argument("--seed", type=int, default=0, help="of the weights and the stream")
    sizes = {
        "--layers": (32, "of the model"),
        "--heads": (32, "query heads, a multiple of 4. The model's widths follow them"),
        "--vocabulary": (128256, "of the model"),
        "--requests": (48, "in the stream"),
        "--prompt-tokens": (4096, "the most in a prompt"),
        "--new-tokens": (96, "the most in an answer"),
        "--batch": (24, "the most requests in a batch"),
        "--batch-tokens": (2048, "the most tokens in a batch"),
    }
    for flag, (default, meaning) in sizes.items():
        parser.add_argument(flag, type=int, default=default, help=meaning)
    arguments = parser.parse_args()
    for flag in sizes:
        if getattr(arguments, flag[2:].replace("-", "_")) < 1:
            parser.error(f"{flag} must be at least 1")
    if arguments.heads % 4:
        parser.error("--heads must be a multiple of 4")
    if not torch.cuda.is_available() and (arguments.layers, arguments.heads) == (32, 32):
        parser.error("the full model needs a GPU: try --layers 2 --heads 4 --vocabulary 1000 --prompt-tokens 200")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    kernel = _tool.load(arguments.repo)
    model = make_model(arguments, device)
    stream = make_stream(arguments, arguments.requests, arguments.seed)
    prompt_tokens = sum(len(request.prompt) for request in stream)
    new_tokens = sum(request.new_tokens for request in stream)
    print(f"{card(device)}; transformers {transformers.__version__}; {model.num_parameters() / 1e9:.2f}B parameters")
    print(f"{len(stream)} requests, with {prompt_tokens:,} tokens of prompts and {new_tokens:,} of answers\n")
    print("| Attention | Seconds | Generated tokens/s | All tokens/s |\n|---|--:|--:|--:|")
    for name, (on_hydra, settings) in CONTENDERS.items():
        if "use_cuda_graph" in settings and device.type != "cuda":
            continue
        if on_hydra:
            kernel.use_in_transformers(model)
        else:
            model.set_attn_implementation("sdpa")
        seconds, answers = measure(model, stream, arguments, settings)
        gap = shortfall(model, stream, answers)
        if [len(answer) for answer in answers] != [request.new_tokens for request in stream]:
            sys.exit(f"error: the answers with {name} are not as long as was asked")
        if not gap <= MAX_SHORTFALL:
            sys.exit(f"error: the tokens with {name} lie {gap:.2f} standard deviations below the best logit")
        rates = f"{new_tokens / seconds:,.0f} | {(prompt_tokens + new_tokens) / seconds:,.0f}"
        print(f"| {name} | {seconds:.2f} | {rates} |", flush=True)


if __name__ == "__main__":
    main()
