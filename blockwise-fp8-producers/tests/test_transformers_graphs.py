"""Switched models under `torch.compile` and in CUDA graphs."""

import pytest
import torch
from fp8_models import (
    assert_as_accurate,
    logits_of,
    make_ids,
    make_model,
    row_errors,
    switched_and_plain,
    transformers,
)
from fp8_models import no_downloaded_kernels as no_downloaded_kernels


@pytest.fixture(autouse=True)
def _forget_compiled_code():
    torch.compiler.reset()


@pytest.mark.parametrize(("family", "norms"), [("deepseek_v3", 3), ("gemma3_text", 2), ("olmo2", 0)])
def test_a_full_graph_holds_the_fusions(kernel, device, family, norms):
    model = kernel.use_in_transformers(make_model(family, device))
    graphs = []

    def backend(graph, inputs):
        graphs.append([str(node.target) for node in graph.graph.nodes])
        return graph

    ids = make_ids(device)
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    assert torch.equal(logits_of(compiled, ids), logits_of(model, ids))
    assert torch.equal(logits_of(compiled, ids.flip(1)), logits_of(model, ids.flip(1)))
    (targets,) = graphs
    assert sum(".rms_norm" in target for target in targets) == norms


def test_layers_that_are_compiled_one_by_one_share_a_graph(kernel):
    model = kernel.use_in_transformers(make_model(num_hidden_layers=3))
    ids = make_ids()
    wanted = logits_of(model, ids)
    for layer in model.model.layers:
        layer.compile(fullgraph=True, backend="eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert torch.equal(logits_of(model, ids), wanted)


def test_decoding_from_a_static_cache_compiles_once(kernel, device):
    model, plain = switched_and_plain(kernel, make_model("qwen3_moe", device))
    ids = make_ids(device, batch=4, tokens=12)
    cache = transformers.StaticCache(model.config, max_cache_len=16)
    step = torch.compile(model, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    with torch.no_grad(), torch._dynamo.config.patch(error_on_recompile=True):
        model(ids[:, :4], cache=cache)
        steps = [step(ids[:, place, None].clone(), cache=cache).logits for place in range(4, 12)]
    assert_as_accurate(torch.cat(steps, 1), lambda: logits_of(plain, ids)[:, 4:])


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "deepseek_v3"])
@torch.no_grad()
def test_a_cuda_graph_of_one_step_follows_new_tokens(kernel, family):
    model = kernel.use_in_transformers(make_model(family, "cuda"))
    ids = make_ids("cuda", batch=4, tokens=12)
    eager_cache = transformers.StaticCache(model.config, max_cache_len=16)
    graph_cache = transformers.StaticCache(model.config, max_cache_len=16)
    token = ids[:, 4:5].clone()
    for cache in (eager_cache, graph_cache):
        model(ids[:, :4], cache=cache)
        model(token, cache=cache)  # This compiles the kernels of a step.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = model(token, cache=graph_cache).logits
    for place in range(5, 12):
        token.copy_(ids[:, place, None])
        graph.replay()
        wanted = model(token, cache=eager_cache).logits
        assert row_errors(logits, wanted).median() <= 0.02
