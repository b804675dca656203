"""`transformers_cache`, against transformers' own caches and eager attention."""

import copy

import pytest
import torch
from tiny_models import KINDS, assert_close, generate, tiny_model, tiny_prompts, transformers
from tiny_models import device as device

SMALL = {"sink_tokens": 2, "recent_tokens": 6, "page_size": 4}


@pytest.mark.parametrize("chunk", [None, 16])
@pytest.mark.parametrize("kind", KINDS)
def test_a_budget_that_covers_everything_gives_the_eager_logits(kernel, device, kind, chunk):
    model, inputs = tiny_model(kind, "eager", device), tiny_prompts(device)
    expected = generate(model, inputs)
    cache = kernel.transformers_cache(model, budget=48, max_tokens=64, offload=True, **SMALL)
    for _ in range(2):
        assert_close(generate(model, inputs, cache=cache, prefill_chunk_size=chunk), expected)
        cache.reset()


@pytest.mark.parametrize("budget", [8, 16])
def test_the_prompt_is_dense_and_the_answer_within_the_budget(kernel, device, budget):
    model, inputs = tiny_model("llama", "sdpa", device), tiny_prompts(device, (0, 13))
    dense, cache = generate(model, inputs), kernel.transformers_cache(model, budget=budget, **SMALL)
    logits = generate(model, inputs, cache=cache)
    assert_close(logits[:, 0], dense[:, 0])
    assert (logits[:, 1] - dense[:, 1]).abs().max() > 0.01
    assert all((layer.resident.tokens_read() >= 0).sum(-1).max() <= budget for layer in cache.layers)
    alone = {name: x[1:, 13:] for name, x in inputs.items()}
    cache = kernel.transformers_cache(model, budget=budget, **SMALL)
    assert_close(generate(model, alone, cache=cache), logits[1:])


def test_a_ring_is_a_mask_of_sinks_and_a_window(kernel, device):
    model, tokens = tiny_model("llama", "sdpa", device), torch.randint(3, 99, (1, 30), device=device)
    query, key = torch.arange(30, device=device)[:, None], torch.arange(30, device=device)
    mask = (key <= query) & ((query < 20) | (key < 2) | (query - key < 6))
    cache = kernel.transformers_cache(model, budget=8, **SMALL)
    with torch.no_grad():
        logits = [model(part, cache=cache).logits for part in tokens.split([20] + [1] * 10, 1)]
        assert_close(torch.cat(logits, 1), model(tokens, attention_mask=mask[None, None]).logits)


@torch.no_grad()
def test_a_prompt_can_be_copied_or_taken_over(kernel, device):
    model, inputs = tiny_model("llama", "sdpa", device), tiny_prompts(device, (0, 0))
    first, second = (kernel.transformers_cache(model, budget=16, offload=True, **SMALL) for _ in range(2))
    dense = model(inputs["input_ids"][:, :30]).cache
    model(inputs["input_ids"][:, :30], cache=first)
    for layer, filled in zip(second.layers, dense.layers, strict=True):
        layer.append(filled.keys, filled.values)
    results = [generate(model, inputs, cache=cache) for cache in (copy.deepcopy(first), first, second)]
    assert_close(results[1:], results[:1] * 2)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(("kind", "attention"), [("llama", "sdpa"), ("gemma2", "eager"), ("gpt_oss", "eager")])
def test_other_caches_work_as_before(kernel, kind, attention, cache):
    model, inputs = tiny_model(kind, attention, "cpu"), tiny_prompts("cpu")
    expected = generate(model, inputs, cache_implementation=cache)
    kernel.transformers_cache(model, budget=200)
    assert torch.equal(generate(model, inputs, cache_implementation=cache), expected)


@torch.no_grad()
def test_what_it_cannot_do_is_refused(kernel):
    model, inputs = tiny_model("gemma2", "eager", "cpu"), tiny_prompts("cpu")
    for name, value in (("budget", 143), ("max_tokens", 0), ("page_size", 3), ("offload", 1), ("model", None)):
        with pytest.raises((TypeError, ValueError), match=f"^{name} "):
            kernel.transformers_cache(**{"model": model, "budget": 200, name: value})
    assert model.config._attn_implementation == "eager"
    config = transformers.T5Config(vocab_size=9, d_model=8, d_ff=8, d_kv=8, num_layers=1, num_heads=1)
    with pytest.raises(ValueError, match=r"^model must be a decoder"):
        kernel.transformers_cache(transformers.T5ForConditionalGeneration(config), budget=200)

    cache = kernel.transformers_cache(model, budget=16, max_tokens=42, **SMALL)
    with pytest.raises(ValueError, match="max_tokens is 42"):
        generate(model, inputs, cache=cache)
    assert [layer.get_seq_length() for layer in cache.layers] == [42, 42]
    cache = kernel.transformers_cache(model, budget=16, **SMALL)
    with pytest.raises(ValueError, match=r"^attention_mask "):
        model(inputs["input_ids"], attention_mask=torch.zeros(3, 1, 40, 40), cache=cache)
    with pytest.raises(NotImplementedError, match="beam search"):
        generate(model, inputs, cache=cache, num_beams=2)
    model.set_attn_implementation("eager")
    with pytest.raises(ValueError, match="attn_implementation has changed"):
        model(**inputs, cache=cache)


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
    model = tiny_model(kind, "sdpa", "cpu", **changes)
    with pytest.raises(NotImplementedError, match=message):
        model(**tiny_prompts("cpu"), cache=kernel.transformers_cache(model, budget=200))


def test_phi3_keeps_the_cache_for_a_long_prompt(kernel):
    model, inputs = tiny_model("phi3", "sdpa", "cpu", original_max_position_embeddings=20), tiny_prompts("cpu")
    expected, cache = generate(model, inputs), kernel.transformers_cache(model, budget=200)
    assert_close(generate(model, inputs, cache=cache), expected)
    assert cache.get_seq_length() == 47


def test_phi3_is_refused_where_it_would_drop_the_cache(kernel):
    model, inputs = tiny_model("phi3", "sdpa", "cpu", original_max_position_embeddings=43), tiny_prompts("cpu")
    expected = generate(model, inputs, tokens=4)
    assert_close(generate(model, inputs, tokens=4, cache=kernel.transformers_cache(model, budget=200)), expected)
    with pytest.raises(NotImplementedError, match="original_max_position_embeddings = 43"):
        generate(model, inputs, tokens=5, cache=kernel.transformers_cache(model, budget=200))


@pytest.mark.parametrize("max_tokens", [511, 512, 513])
def test_a_sliding_layer_is_exact_whatever_the_budget(kernel, device, max_tokens):
    model, inputs = tiny_model("mistral", "eager", device, sliding_window=512), tiny_prompts(device, (0, 9), tokens=400)
    expected = generate(model, inputs)
    cache = kernel.transformers_cache(model, budget=160, max_tokens=max_tokens)
    assert_close(generate(model, inputs, cache=cache), expected)


@pytest.mark.parametrize(("tokens", "chunk"), [(512, 256), (513, 256), (514, 256), (30, 1)])
def test_every_chunk_of_a_prompt_is_exact(kernel, device, tokens, chunk):
    model, inputs = tiny_model("llama", "eager", device), tiny_prompts(device, (0, 9), tokens=tokens)
    expected = generate(model, inputs, tokens=1)
    cache = kernel.transformers_cache(model, budget=16, max_tokens=600, **SMALL)
    assert_close(generate(model, inputs, tokens=1, cache=cache, prefill_chunk_size=chunk), expected)


@pytest.mark.parametrize("budget", [8, 11])
def test_a_ring_takes_a_prompt_only_while_it_holds_every_token(kernel, budget):
    model, inputs = tiny_model("llama", "eager", "cpu"), tiny_prompts("cpu", (0,), tokens=2 * budget)
    expected, cache = generate(model, inputs, tokens=1), kernel.transformers_cache(model, budget=budget, **SMALL)
    assert_close(generate(model, inputs, tokens=1, cache=cache, prefill_chunk_size=budget), expected)
    cache.reset()
    with pytest.raises(NotImplementedError, match="a prompt must see all earlier tokens"):
        generate(model, inputs, cache=cache, prefill_chunk_size=budget + 1)
    assert [layer.get_seq_length() for layer in cache.layers] == [budget + 1] * 2


def test_padding_between_tokens_is_refused_only_under_a_window(kernel):
    inputs = tiny_prompts("cpu")
    inputs["attention_mask"][0, 34:37] = 0
    model = tiny_model("llama", "eager", "cpu")
    expected = generate(model, inputs)
    assert_close(generate(model, inputs, cache=kernel.transformers_cache(model, budget=200)), expected)
    model = tiny_model("mistral", "eager", "cpu")
    with pytest.raises(NotImplementedError, match="pad on the left"):
        generate(model, inputs, cache=kernel.transformers_cache(model, budget=200))


@torch.no_grad()
def test_a_tensor_that_it_would_ignore_is_refused(kernel):
    model, inputs = tiny_model("llama", "eager", "cpu"), tiny_prompts("cpu", (0,))
    for name in ("novel_bias", "cu_seq_lens_q"):
        with pytest.raises(NotImplementedError, match=f"passes the tensor `{name}`"):
            model(**inputs, cache=kernel.transformers_cache(model, budget=200), **{name: torch.tensor([0, 9, 40])})


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_the_cache_can_be_passed_by_its_former_name(kernel):
    model, inputs = tiny_model("llama", "eager", "cpu"), tiny_prompts("cpu")
    expected, cache = generate(model, inputs), kernel.transformers_cache(model, budget=200)
    assert_close(generate(model, inputs, past_key_values=cache), expected)
    assert cache.get_seq_length() == 47


def test_autocast_and_another_batch_after_a_reset(kernel):
    model = tiny_model("llama", "sdpa", "cpu")
    cache = kernel.transformers_cache(model, budget=200)
    for inputs in (tiny_prompts("cpu"), tiny_prompts("cpu", (0,))):
        with torch.autocast("cpu"):
            logits, expected = (generate(model, inputs, cache=each)[:, 0] for each in (cache, None))
        assert (logits - expected).norm() < 0.1 * expected.norm()
        cache.reset()
