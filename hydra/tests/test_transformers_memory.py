"""Causal, sliding, chunked, padded and packed masks take no memory that grows with the square of the tokens."""

import pytest
import torch
from tiny_models import adapter, generate, tiny_model, tiny_prompts
from tiny_models import repo as repo
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

TOKENS = 200  # No width of these models is as great.
MODELS = {
    "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"], "attention_dropout": 0.1},
    "llama4_text": {"attention_dropout": 0.1, "attention_chunk_size": 60, "num_hidden_layers": 1},
    "bert": {},  # It has dropout by default, and passes its mask by position.
}


class Squares(TorchDispatchMode):
    """Notes each operator whose result holds an entry for every pair of tokens. hydra's own are single operators."""

    def __init__(self):
        super().__init__()
        self.found = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        for x in tree_leaves(result):
            long_dims = sum(size >= TOKENS for size in getattr(x, "shape", ()))
            if long_dims > 1 and x.untyped_storage().nbytes() >= TOKENS**2:
                self.found.add(str(operator))
        return result


def inputs_of(form):
    inputs = tiny_prompts("cpu", (0, 70), tokens=TOKENS)
    if form == "right":
        inputs["attention_mask"] = inputs["attention_mask"].flip(1)
    if form == "between":
        inputs["attention_mask"][:, 100:110] = 0
    if form in ("plain", "packed"):
        del inputs["attention_mask"]
    if form == "packed":
        inputs["position_ids"] = torch.arange(TOKENS).expand(2, -1) % 90
    return inputs


@pytest.mark.parametrize("form", ["plain", "left", "right", "between", "packed"])
@pytest.mark.parametrize("kind", MODELS)
def test_no_tensor_has_an_entry_for_each_pair_of_tokens(repo, monkeypatch, kind, form):
    auto = "AutoModelForMaskedLM" if kind == "bert" else "AutoModelForCausalLM"
    model, inputs = tiny_model(kind, repo, "cpu", auto=auto, **MODELS[kind]), inputs_of(form)
    monkeypatch.setattr(adapter(repo, "reading"), "QUERIES_PER_PART", TOKENS // 2)
    with Squares() as squares:
        if kind != "bert" and form != "packed":
            generate(model, inputs, tokens=2, cache_implementation="static")
        with torch.no_grad():
            model(**inputs, use_cache=False)
        model.train().activation_checkpointing_enable({"use_reentrant": form == "left"})
        model(**inputs, use_cache=False).logits.sum().backward()
    assert not squares.found


@torch.no_grad()
def test_the_mask_of_sdpa_is_noticed(repo):
    model = tiny_model("bert", "sdpa", "cpu", auto="AutoModel")
    with Squares() as squares:
        model(**inputs_of("left"))
    assert squares.found


@torch.no_grad()
def test_a_graph_break_does_not_build_a_padded_mask(repo, monkeypatch):
    model, sizes = tiny_model("llama", repo, "cpu", num_hidden_layers=1), []

    def note_sizes(graph, _):
        # The mask's stand-in is an input of the later graphs.
        values = tree_leaves([node.meta.get("example_value") for node in graph.graph.nodes if node.op != "placeholder"])
        sizes.extend(x.shape for x in values if isinstance(x, torch.Tensor))
        return graph

    torch.compiler.reset()
    monkeypatch.setattr(adapter(repo, "carriers").Deferred, "in_full", lambda mask: pytest.fail("the mask was built"))
    torch.compile(model, backend=note_sizes, dynamic=False)(**inputs_of("left"), use_cache=False)
    assert sizes and not [size for size in sizes if size[-2:] == (TOKENS, TOKENS)]
