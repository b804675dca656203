"""What a `ResidentCache` costs a language model: passkeys found, and perplexity. Needs `transformers`; runs on the CPU.

Each text is attended densely once. Every contender then starts from those keys and values, and does the rest within its
budget. The sliding window is the cache's ring mode, with the same sinks.
"""

import argparse
import copy
import random
import sys
from collections.abc import Iterator
from inspect import signature
from pathlib import Path
from types import ModuleType
from typing import Any

import _tool
import torch
from capture_activations import MANUAL, MODEL
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

NEEDLE = "\nThe pass key is {0}. Remember it. {0} is the pass key.\n"
QUESTION, ANSWER = "\nWhat is the pass key?", "The pass key is"
ANSWER_TOKENS = 8
SCORED_TOKENS = 192  # at the end of each text

Contender = tuple[str, int]  # its kind and budget
DENSE = ("Dense", 0)


class Trials:
    def __init__(self, kernel: ModuleType, name: str, tokens: int, budgets: list[int]) -> None:
        self.kernel, self.tokens, self.budgets = kernel, tokens, budgets
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.manual = self.encode(MANUAL)

    def encode(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids

    def caches(self, prompt: Tensor) -> Iterator[tuple[Contender, Any]]:
        dense = DynamicCache()
        self.model.base_model(prompt, cache=dense)
        yield DENSE, copy.deepcopy(dense)
        sinks = signature(self.kernel.ResidentCache).parameters["sink_tokens"].default
        for budget in self.budgets:
            for kind, options in (("ResidentCache", {}), ("Sliding window", {"recent_tokens": budget - sinks})):
                room = self.tokens + ANSWER_TOKENS
                cache = self.kernel.transformers_cache(self.model, budget=budget, max_tokens=room, **options)
                for layer, filled in zip(cache.layers, dense.layers, strict=True):
                    layer.append(filled.keys, filled.values)
                yield (kind, budget), cache

    def passkey(self, depth: float, rng: random.Random) -> dict[Contender, bool]:
        """The prompt's last token is left out of the dense pass, so every token of the answer is within the budget."""
        key, chat = str(rng.randrange(10000, 100000)), [{"role": "user", "content": "\0" + QUESTION}]
        template = self.tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False) + ANSWER
        before, after, needle = map(self.encode, (*template.split("\0"), NEEDLE.format(key)))
        size = self.tokens - len(before) - len(after) - len(needle)
        text, at = self.manual[rng.randrange(len(self.manual) - size) :][:size], round(depth * size)
        prompt, found = torch.tensor([[*before, *text[:at], *needle, *text[at:], *after]]), {}
        for contender, cache in self.caches(prompt[:, :-1]):
            found[contender] = key in self.answer(prompt[:, -1:], cache)
        print(f"passkey at depth {depth:.2f}: missed by", [name for name in found if not found[name]], file=sys.stderr)
        return found

    def answer(self, token: Tensor, cache: Any) -> str:
        """Greedy decoding by hand, since `generate` would take `token` for a prompt and attend to it densely."""
        tokens: list[int] = []
        while len(tokens) < ANSWER_TOKENS and self.tokenizer.eos_token_id not in tokens:
            token = self.model(token, cache=cache).logits.argmax(-1)
            tokens.append(int(token))
        return self.tokenizer.decode(tokens)

    def perplexity(self, positions: list[float]) -> dict[Contender, float]:
        texts = torch.tensor(
            [self.manual[round(at * (len(self.manual) - self.tokens)) :][: self.tokens] for at in positions]
        )
        first, found = self.tokens - SCORED_TOKENS - 1, {}
        for contender, cache in self.caches(texts[:, :first]):
            print("perplexity with", *contender, file=sys.stderr)
            logits = [self.model(token, cache=cache).logits for token in texts[:, first:-1].split(1, 1)]
            found[contender] = cross_entropy(torch.cat(logits, 1).mT, texts[:, first + 1 :]).exp().item()
        return found


def spread(count: int) -> list[float]:
    return [(number + 0.5) / count for number in range(count)]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repo", type=Path, default=_tool.KERNEL, help="the kernel's folder, or a build of it")
    parser.add_argument("--model", default=MODEL, help="one with full attention only")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--budgets", type=int, nargs="+", default=[256, 512, 1024], metavar="TOKENS")
    parser.add_argument("--passkeys", type=int, default=40)
    parser.add_argument("--texts", type=int, default=8, help="for the perplexity")
    arguments = parser.parse_args()
    if min(arguments.passkeys, arguments.texts) < 1:
        parser.error("--passkeys and --texts must be at least 1")
    if not 256 <= arguments.tokens <= 65536 or min(arguments.budgets) < 144:
        parser.error("--tokens must be from 256 to 65536, and --budgets at least 144, the sinks and the recent tokens")
    trials, rng = (
        Trials(_tool.load(arguments.repo), arguments.model, arguments.tokens, arguments.budgets),
        random.Random(0),
    )
    found = [trials.passkey(depth, rng) for depth in spread(arguments.passkeys)]
    perplexity = trials.perplexity(spread(arguments.texts))
    print(f"| Attention | Budget | Passkeys of {len(found)} | Of those that dense finds | Perplexity | Over dense |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, value in perplexity.items():
        counts = sum(trial[name] for trial in found), sum(trial[name] and trial[DENSE] for trial in found)
        change = value / perplexity[DENSE] - 1
        print(f"| {name[0]} | {name[1] or ''} | {counts[0]} | {counts[1]} | {value:.2f} | {change:+.1%} |")


if __name__ == "__main__":
    main()
