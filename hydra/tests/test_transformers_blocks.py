"""MiniMax-M3's sparse layers, beyond what the sweep of families compares."""

import pytest
import torch
from tiny_models import BLOCKS, assert_close, generate, tiny_model, tiny_prompts, twins
from tiny_models import device as device
from tiny_models import repo as repo

KIND = "minimax_m3_vl_text"


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_prompt_in_parts_with_padding_between_its_tokens(repo, device, cache):
    models, inputs = twins(KIND, repo, device, **BLOCKS), tiny_prompts(device)
    inputs["attention_mask"][:2, 33:36] = 0
    options = {"tokens": 4, "cache_implementation": cache, "prefill_chunk_size": 13}
    expected, actual = (generate(model, inputs, **options) for model in models)
    assert_close(actual, expected)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_padding_in_a_single_row_is_not_taken_for_packing(repo, device, cache):
    models, inputs = twins(KIND, repo, device, **BLOCKS), tiny_prompts(device, (0,))
    inputs["attention_mask"][:, 20:24] = 0
    expected, actual = (generate(model, inputs, tokens=3, cache_implementation=cache) for model in models)
    assert_close(actual, expected)


@torch.no_grad()
def test_a_loaded_model_is_switched_there_and_back(kernel):
    model, inputs = tiny_model(KIND, "eager", "cpu", **BLOCKS), tiny_prompts("cpu")
    expected = model(**inputs).logits
    indexer = model.model.layers[1].self_attn.indexer
    indexer.forward = indexer.forward  # This is what spreading a model over several GPUs does.
    assert_close(kernel.use_in_transformers(model)(**inputs).logits, expected)
    model.set_attn_implementation("eager")
    assert torch.equal(model(**inputs).logits, expected)


@torch.no_grad()
def test_blocks_without_their_padding_are_refused(repo):
    model = tiny_model(KIND, repo, "cpu", **BLOCKS)
    attention = model.model.layers[1].self_attn
    attention.indexer.__class__ = type("Another", (type(attention.indexer),), {"__call__": torch.nn.Module.__call__})
    with pytest.raises(NotImplementedError, match=r'^hydra cannot serve .*cannot find the padding.*="eager"'):
        model(**tiny_prompts("cpu"))


@torch.no_grad()
def test_packed_sequences_that_the_blocks_would_mix_are_refused(repo):
    model, ids = tiny_model(KIND, repo, "cpu", **BLOCKS), tiny_prompts("cpu", (0,))["input_ids"]
    starts = torch.tensor([0, 25, 40]).int()
    for given in ({"position_ids": torch.arange(40)[None] % 25}, {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts}):
        with pytest.raises(NotImplementedError, match="may let packed sequences see each other"):
            model(ids, **given)
