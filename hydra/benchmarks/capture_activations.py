"""Save the q, k and v that a language model computes on real text, for `accuracy.py`. Needs `transformers`."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer
from transformers.integrations.sdpa_attention import sdpa_attention_forward

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Python's own manual is a long text that needs no download.
MANUAL = "\n".join(topics[name] for name in sorted(topics))


def capture(model_id: str, text: str, tokens: int, layers: int | None) -> dict[int, tuple[Tensor, ...]]:
    """`(q, k, v)` after the rotary embedding, in bf16, for so many evenly spaced layers, or for all."""
    seen: dict[int, tuple[Tensor, ...]] = {}

    def record(module: Any, q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Any:
        seen[module.layer_idx] = tuple(x.to(torch.bfloat16) for x in (q, k, v))
        return sdpa_attention_forward(module, q, k, v, *args, **kwargs)

    AttentionInterface.register("record", record)
    model = AutoModelForCausalLM.from_pretrained(model_id, dtype=torch.float32, attn_implementation="record")
    ids = AutoTokenizer.from_pretrained(model_id)(
        text, return_tensors="pt", truncation=True, max_length=tokens
    ).input_ids
    with torch.no_grad():
        model.base_model(ids)
    return {
        layer: seen[layer] for layer in torch.linspace(0, len(seen) - 1, layers or len(seen)).round().int().tolist()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the .pt file to create")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--layers", type=int, default=4)
    args = parser.parse_args()
    if args.out.exists() or not args.out.parent.is_dir():
        parser.error(f"out must be a new file in an existing directory, got {args.out}")
    if min(args.tokens, args.layers) < 1:
        parser.error("--tokens and --layers must be at least 1")
    torch.save(capture(args.model, MANUAL, args.tokens, args.layers), args.out)


if __name__ == "__main__":
    main()
