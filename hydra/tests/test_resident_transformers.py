"""`transformers_cache`, against transformers' own caches and eager attention."""

import copy

import pytest
import torch
from tiny_models import KINDS, tiny_model, tiny_prompts, transformers

SMALL = {"sink_tokens": 2, "recent_tokens": 6, "page_size": 4}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def generate(model, inputs, **options):
    """The logits, `[B, tokens, vocabulary]`."""
    options = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False, "output_logits": True} | options
    return torch.stack(model.generate(**inputs, **options, return_dict_in_generate=True).logits, 1)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=2e-4)


@pytest.mark.parametrize("chunk", [None, 16])
@pytest.mark.parametrize("kind", KINDS)
def test_a_budget_that_covers_everything_gives_the_eager_logits(kernel, device, kind, chunk):
    model, inputs = tiny_model(kind, "eager", device).eval(), tiny_prompts(device)
    expected = generate(model, inputs)
    cache = kernel.transformers_cache(model, budget=48, max_tokens=64, offload=True, **SMALL)
    for _ in range(2):
        assert_close(generate(model, inputs, past_key_values=cache, prefill_chunk_size=chunk), expected)
        cache.reset()


@pytest.mark.parametrize("budget", [8, 16])
def test_the_prompt_is_dense_and_the_answer_within_the_budget(kernel, device, budget):
    model, inputs = tiny_model("llama", "sdpa", device).eval(), tiny_prompts(device, (0, 13))
    dense, cache = generate(model, inputs), kernel.transformers_cache(model, budget=budget, **SMALL)
    logits = generate(model, inputs, past_key_values=cache)
    assert_close(logits[:, 0], dense[:, 0])
    assert (logits[:, 1] - dense[:, 1]).abs().max() > 0.01
    assert all((layer.resident.tokens_read() >= 0).sum(-1).max() <= budget for layer in cache.layers)
    alone = {name: x[1:, 13:] for name, x in inputs.items()}
    cache = kernel.transformers_cache(model, budget=budget, **SMALL)
    assert_close(generate(model, alone, past_key_values=cache), logits[1:])


def test_a_ring_is_a_mask_of_sinks_and_a_window(kernel, device):
    model, tokens = tiny_model("llama", "sdpa", device).eval(), torch.randint(3, 99, (1, 30), device=device)
    query, key = torch.arange(30, device=device)[:, None], torch.arange(30, device=device)
    mask = (key <= query) & ((query < 20) | (key < 2) | (query - key < 6))
    cache = kernel.transformers_cache(model, budget=8, **SMALL)
    with torch.no_grad():
        logits = [model(part, past_key_values=cache).logits for part in tokens.split([20] + [1] * 10, 1)]
        assert_close(torch.cat(logits, 1), model(tokens, attention_mask=mask[None, None]).logits)


@torch.no_grad()
def test_a_prompt_can_be_copied_or_taken_over(kernel, device):
    model, inputs = tiny_model("llama", "sdpa", device).eval(), tiny_prompts(device, (0, 0))
    first, second = (kernel.transformers_cache(model, budget=16, offload=True, **SMALL) for _ in range(2))
    dense = model(inputs["input_ids"][:, :30]).past_key_values
    model(inputs["input_ids"][:, :30], past_key_values=first)
    for layer, filled in zip(second.layers, dense.layers, strict=True):
        layer.append(filled.keys, filled.values)
    results = [generate(model, inputs, past_key_values=cache) for cache in (copy.deepcopy(first), first, second)]
    assert_close(results[1:], results[:1] * 2)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(("kind", "attention"), [("llama", "sdpa"), ("gemma2", "eager"), ("gpt_oss", "eager")])
def test_other_caches_work_as_before(kernel, kind, attention, cache):
    model, inputs = tiny_model(kind, attention, "cpu").eval(), tiny_prompts("cpu")
    expected = generate(model, inputs, cache_implementation=cache)
    kernel.transformers_cache(model, budget=200)
    assert torch.equal(generate(model, inputs, cache_implementation=cache), expected)


@torch.no_grad()
def test_what_it_cannot_do_is_refused(kernel):
    model, inputs = tiny_model("gemma2", "eager", "cpu").eval(), tiny_prompts("cpu")
    for name, value in (("budget", 143), ("max_tokens", 0), ("page_size", 3), ("offload", 1), ("model", None)):
        with pytest.raises((TypeError, ValueError), match=f"^{name} "):
            kernel.transformers_cache(**{"model": model, "budget": 200, name: value})
    assert model.config._attn_implementation == "eager"
    config = transformers.T5Config(vocab_size=9, d_model=8, d_ff=8, d_kv=8, num_layers=1, num_heads=1)
    with pytest.raises(ValueError, match=r"^model must be a decoder"):
        kernel.transformers_cache(transformers.T5ForConditionalGeneration(config), budget=200)

    cache = kernel.transformers_cache(model, budget=16, max_tokens=42, **SMALL)
    with pytest.raises(ValueError, match="max_tokens is 42"):
        generate(model, inputs, past_key_values=cache)
    assert [layer.get_seq_length() for layer in cache.layers] == [42, 42]
    cache = kernel.transformers_cache(model, budget=16, **SMALL)
    with pytest.raises(ValueError, match=r"^attention_mask "):
        model(inputs["input_ids"], attention_mask=torch.zeros(3, 1, 40, 40), past_key_values=cache)
    with pytest.raises(NotImplementedError, match="beam search"):
        generate(model, inputs, past_key_values=cache, num_beams=2)
    model.set_attn_implementation("eager")
    with pytest.raises(ValueError, match="attn_implementation has changed"):
        model(**inputs, past_key_values=cache)


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("llama", {"sliding_window": 8}, "window"),
        ("llama", {"is_causal": False}, "causal"),
        ("mistral", {"sliding_window": 8, "is_causal": False}, "causal"),
        ("diffllama", {}, "reuses keys"),
    ],
)
@torch.no_grad()
def test_attention_that_it_would_get_wrong_is_refused(kernel, kind, changes, message):
    model = tiny_model(kind, "sdpa", "cpu", **changes).eval()
    with pytest.raises(NotImplementedError, match=message):
        model(**tiny_prompts("cpu"), past_key_values=kernel.transformers_cache(model, budget=200))


def test_phi3_keeps_the_cache_for_a_long_prompt(kernel):
    model = tiny_model("phi3", "sdpa", "cpu", original_max_position_embeddings=20).eval()
    cache = kernel.transformers_cache(model, budget=200)
    generate(model, tiny_prompts("cpu"), past_key_values=cache)
    assert cache.get_seq_length() == 47


def test_autocast_and_another_batch_after_a_reset(kernel):
    model = tiny_model("llama", "sdpa", "cpu").eval()
    cache = kernel.transformers_cache(model, budget=200)
    for inputs in (tiny_prompts("cpu"), tiny_prompts("cpu", (0,))):
        with torch.autocast("cpu"):
            logits, expected = (generate(model, inputs, past_key_values=each)[:, 0] for each in (cache, None))
        assert (logits - expected).norm() < 0.1 * expected.norm()
        cache.reset()
