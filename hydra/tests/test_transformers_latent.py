"""Latent and sparse layers give eager attention's results without expanding their cache."""

from collections import Counter

import pytest
import torch
from common.loading import internal
from tiny_models import LATENT, assert_close, generate, latent_twins, tiny_prompts, transformers, twins
from tiny_models import device as device
from tiny_models import expansions as expansions
from tiny_models import repo as repo
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

SPARSE = ["deepseek_v32", "glm_moe_dsa"]
MAIN = ["deepseek_v3", *SPARSE]
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 40.0,
    "original_max_position_embeddings": 4096,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}


class Shapes(TorchDispatchMode):
    """It notes the shape of each tensor that an operator returns."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.seen.update(tuple(x.shape) for x in tree_leaves(result) if isinstance(x, torch.Tensor))
        return result


def padded(device, side):
    inputs = tiny_prompts(device, (0, 5, 17), tokens=20)
    mask = inputs["attention_mask"]
    return inputs | {"attention_mask": {"left": mask, "right": mask.flip(1), "between": mask.roll(2, 1)}[side]}


def gradients(model, forward=None, **inputs):
    """The loss leaves out the padding, where eager attention's gradients are not those of its result."""
    out = (model.train() if forward is None else forward)(**inputs, use_cache=False).logits
    weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(2)).to(out) / out.shape[1]
    out.backward(weights * inputs["attention_mask"][:, :, None] if "attention_mask" in inputs else weights)
    return out.detach(), {name: x.grad for name, x in model.named_parameters() if x.grad is not None}


def test_every_family_with_latent_attention_is_swept(kernel):
    assert sorted(LATENT) == sorted(internal(kernel, "_transformers.latent_layers").FAMILIES)


@pytest.mark.parametrize("family", LATENT)
@torch.no_grad()
def test_a_family_decodes_from_its_latent_cache(kernel, device, expansions, monkeypatch, family):
    """If a release of transformers has changed what hydra relies on in a layer, hydra logs that, and this fails."""
    eager, ours = latent_twins(kernel, family, device)
    indexer = internal(kernel, "_transformers.indexer")
    top_keys, chosen = indexer.top_keys, Counter()
    monkeypatch.setattr(indexer, "top_keys", lambda q, *a, **k: chosen.update([len(q)]) or top_keys(q, *a, **k))
    inputs = padded(device, "left")
    results = []
    for model in (eager, ours):
        expansions.clear()
        ids, mask = inputs.values()
        first = model(ids[:, :19], attention_mask=mask[:, :19], use_cache=True)
        in_the_prompt = len(expansions)
        results.append([first[0], model(ids[:, 19:], attention_mask=mask, cache=first.cache)[0]])
        assert (len(expansions) == in_the_prompt) == (model is ours)
    assert_close(results[1], results[0])
    layers = [x for x in ours.modules() if hasattr(x, "expand_kv")]
    dense = [x for x in layers if not hasattr(x, "indexer") or getattr(x, "sliding_window", None)]
    assert in_the_prompt == len(dense)
    indexers = sum(getattr(x, "indexer", None) is not None for x in layers)
    assert chosen[57] == chosen[3] == (0 if family in ("dots3_note", "glm5_next", "mistral_large4") else indexers)


@pytest.mark.parametrize("family", ["deepseek_v32", "youtu"])
def test_a_model_that_is_loaded_by_name_takes_the_same_path(repo, expansions, family):
    eager, ours = twins(family, repo, "cpu")
    inputs = padded("cpu", "left")
    expected = generate(eager, inputs, tokens=3)
    expansions.clear()
    assert_close(generate(ours, inputs, tokens=3), expected)
    assert len(expansions) == (0 if family in SPARSE else 2)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("side", ["left", "right", "between"])
@pytest.mark.parametrize("family", MAIN)
def test_generation(kernel, device, expansions, family, side, cache):
    eager, ours = latent_twins(kernel, family, device, rope_parameters=YARN)
    inputs = padded(device, side)
    expected = generate(eager, inputs, tokens=4, cache_implementation=cache)
    expansions.clear()
    assert_close(generate(ours, inputs, tokens=4, cache_implementation=cache), expected)
    assert len(expansions) <= (0 if family in SPARSE else 2)


@pytest.mark.parametrize(("family", "side"), [("deepseek_v3", "left"), ("deepseek_v3", "right"), ("hy_v4", "left")])
def test_the_gpus_kernels_take_the_caches_two_parts(kernel, interpreter, family, side):
    inputs = {name: x[:2, -6:] if side == "left" else x[1:, :6] for name, x in padded("cpu", side).items()}
    inputs["attention_mask"][0, 0 if side == "left" else -1] = 0
    models = latent_twins(kernel, family, "cpu", **({"index_n_heads": 16} if family == "hy_v4" else {}))
    expected, actual = (generate(model, inputs, tokens=2) for model in models)
    assert_close(actual, expected)


@pytest.mark.parametrize("family", MAIN)
@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 3},
        {"prefill_chunk_size": 6},
        {"prefill_chunk_size": 6, "cache_implementation": "static"},
        {"prompt_lookup_num_tokens": 3},
    ],
    ids=lambda options: "-".join(options),
)
def test_other_ways_to_generate(kernel, device, family, options):
    inputs = padded(device, "left")
    if "prompt_lookup_num_tokens" in options:  # Each token comes twice, so each step has drafts, and crops them.
        inputs = {"input_ids": torch.arange(3, 99, device=device).repeat(1, 2)[:, :110]}
    expected, actual = (generate(model, inputs, tokens=5, **options) for model in latent_twins(kernel, family, device))
    assert_close(actual, expected)


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("family", MAIN)
@torch.no_grad()
def test_drafts_after_a_crop(kernel, device, expansions, family, static):
    ids, mask = tiny_prompts(device, (0, 5), tokens=20).values()
    results = []
    for model in latent_twins(kernel, family, device):
        cache = transformers.StaticCache(model.config, 32) if static else transformers.DynamicCache(config=model.config)
        model(ids.flip(0), attention_mask=mask, cache=cache)
        cache.crop(-4)
        expansions.clear()
        results.append(model(ids[:, 16:19], attention_mask=mask[:, :19], cache=cache).logits)
    assert_close(results[1], results[0])
    assert not expansions


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("family", MAIN)
@torch.no_grad()
def test_a_single_query_that_is_padding(kernel, device, family, static):
    ids, mask = tiny_prompts(device, (0, 20), tokens=20).values()
    results = []
    for model in latent_twins(kernel, family, device):
        cache = transformers.StaticCache(model.config, 32) if static else transformers.DynamicCache(config=model.config)
        model(ids[:, :19], attention_mask=mask[:, :19], cache=cache)
        results.append(model(ids[:, 19:], attention_mask=mask, cache=cache).logits)
    assert_close(results[1], results[0])


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("family", [*SPARSE, "hy_v4"])
def test_gradients(kernel, device, expansions, family, reentrant):
    eager, ours = latent_twins(kernel, family, device)
    if reentrant is not None:
        ours.activation_checkpointing_enable({"use_reentrant": reentrant})
    inputs = padded(device, "between")
    expected = gradients(eager, **inputs)
    expansions.clear()
    assert_close(gradients(ours, **inputs), expected)
    assert not expansions
    assert any("kv_b_proj" in name for name in expected[1])


@pytest.mark.parametrize("family", MAIN)
def test_gradients_through_a_cache(kernel, device, family):
    ids = tiny_prompts(device, (0, 0), tokens=20)["input_ids"]
    results = []
    for model in latent_twins(kernel, family, device):
        cache = model(ids[:, :19], use_cache=True).cache
        model(ids[:, 19:], cache=cache).logits.square().mean().backward()
        results.append({name: x.grad for name, x in model.named_parameters() if x.grad is not None})
    assert_close(results[1], results[0])


@pytest.mark.parametrize("family", SPARSE)
def test_packed_sequences(kernel, device, expansions, family):
    eager, ours = latent_twins(kernel, family, device)
    ids = tiny_prompts(device, (0,))["input_ids"]
    lengths = torch.tensor([25, 1, 2, 12])
    starts = torch.tensor([0, *lengths.cumsum(0)], dtype=torch.int32, device=device)
    positions = torch.cat([torch.arange(length) for length in lengths])[None].to(device)
    inputs = {"input_ids": ids, "position_ids": positions, "cu_seq_lens_q": starts, "cu_seq_lens_k": starts}
    expected = gradients(eager, **inputs)
    expansions.clear()
    assert_close(gradients(ours, **inputs), expected)
    with torch.no_grad():
        assert_close(ours.eval()(**inputs).logits[:, 28:], ours(ids[:, 28:]).logits)
        assert not expansions
        with pytest.raises(NotImplementedError, match="may let packed sequences see each other"):
            ours(**inputs, attention_mask={"indexed_attention": torch.arange(41, device=device)[None]})


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("family", SPARSE)
def test_nothing_has_an_entry_for_each_query_and_key(kernel, family, training):
    inputs = tiny_prompts("cpu", (0, 5), tokens=37)
    for model, is_eager in zip(latent_twins(kernel, family, "cpu"), (True, False), strict=True):
        with Shapes() as shapes, torch.set_grad_enabled(training):
            if training:
                gradients(model, **inputs)
            else:
                model(**inputs)
        assert any(shape.count(37) > 1 for shape in shapes.seen) == is_eager


@torch.no_grad()
def test_a_long_prompt_goes_in_parts(kernel, device, monkeypatch):
    monkeypatch.setattr(internal(kernel, "_transformers.latent"), "QUERIES_PER_PART", 20)
    expected, actual = (model(**padded(device, "left")).logits for model in latent_twins(kernel, SPARSE[0], device))
    assert_close(actual, expected)


@pytest.mark.parametrize("family", MAIN)
@torch.no_grad()
def test_decoding_compiles_to_one_graph(kernel, device, family):
    eager, ours = latent_twins(kernel, family, device)
    ids, mask = tiny_prompts(device, (0, 13)).values()
    graphs, results = [], []
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    for model, step in ((eager, eager), (ours, compiled)):
        given = {"attention_mask": mask, "cache": transformers.StaticCache(model.config, max_cache_len=40)}
        model(ids[:, :30], **given)
        results.append([step(ids[:, at : at + 1].clone(), **given).logits for at in range(30, 33)])
    assert_close(results[1], results[0])
    (graph,) = graphs
    values = [node.meta.get("example_value") for node in graph.graph.nodes]
    assert (2, 4, 40) not in [x.shape[:3] for x in values if isinstance(x, torch.Tensor)]  # No key has four heads.


@pytest.mark.parametrize("family", MAIN[:2])
@torch.no_grad()
def test_a_growing_cache_is_not_traced_again_for_each_length(kernel, family):
    eager, ours = latent_twins(kernel, family, "cpu", num_hidden_layers=1)
    ids = tiny_prompts("cpu", (0, 0), tokens=14)["input_ids"]
    graphs = []
    torch.compiler.reset()
    step = torch.compile(ours, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    cache = ours(ids[:, :10]).cache
    steps = [step(ids[:, at : at + 1].clone(), cache=cache).logits for at in range(10, 14)]
    assert_close(torch.cat(steps, 1), eager(ids).logits[:, 10:])
    assert len(graphs) == 2


def test_compiled_sparse_training(kernel, device):
    eager, ours = latent_twins(kernel, "glm_moe_dsa", device)
    inputs = padded(device, "left")
    torch.compiler.reset()
    compiled = torch.compile(ours.train(), fullgraph=True, backend="aot_eager")
    assert_close(gradients(ours, compiled, **inputs), gradients(eager, **inputs))


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("family", MAIN)
@torch.no_grad()
def test_bf16_with_deepseeks_widths(kernel, device, expansions, family, autocast):
    """Each query chooses all its keys here, since rounding would change a choice."""
    widths = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64, "initializer_range": 0.05}
    eager, ours = latent_twins(kernel, family, device, **widths, **({"index_topk": 20} if family in SPARSE else {}))
    ids, mask = padded(device, "left").values()
    expected = eager(ids, attention_mask=mask).logits[:, 19:]
    ours = ours if autocast else ours.bfloat16()
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        cache = ours(ids[:, :19], attention_mask=mask[:, :19]).cache
        expansions.clear()
        actual = ours(ids[:, 19:], attention_mask=mask, cache=cache).logits
    assert not expansions
    assert (actual - expected).norm() < 0.03 * expected.norm()


@pytest.mark.gpu
@pytest.mark.parametrize("family", MAIN)
@torch.no_grad()
def test_a_cuda_graph_follows_the_cache(kernel, family):
    eager, ours = latent_twins(kernel, family, "cuda")
    ids = tiny_prompts("cuda", (0, 0))["input_ids"]
    cache = transformers.StaticCache(ours.config, max_cache_len=40)
    ours(ids[:, :29], cache=cache)
    token = ids[:, 29:30].clone()
    ours(token, cache=cache)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = ours(token, cache=cache).logits
    expected = eager(ids).logits
    for at in range(30, 34):
        token.copy_(ids[:, at : at + 1])
        graph.replay()
        assert_close(logits[:, 0], expected[:, at])
