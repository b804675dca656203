"""As transformers' `attn_implementation`: training, generation, packing and compilation, against eager attention."""

import os

import pytest
import torch
from tiny_models import BLOCKS, KINDS, adapter, assert_close, generate, tiny_model, tiny_prompts, transformers, twins
from tiny_models import device as device
from tiny_models import repo as repo


def prompts(device, padding):
    inputs = tiny_prompts(device, (0, 0, 0) if padding == "none" else (0, 13, 37))
    if padding == "right":
        inputs["attention_mask"] = inputs["attention_mask"].flip(1)
    if padding == "between":
        inputs["attention_mask"][:2, 33:36] = 0
    return inputs


def logits_and_gradients(model, forward=None, **inputs):
    model.train().zero_grad()
    logits = (model if forward is None else forward)(**inputs).logits
    real = inputs["attention_mask"][:, -logits.shape[1] :].bool() if "attention_mask" in inputs else ...
    logits[real].square().mean().backward()
    return logits, {name: p.grad for name, p in model.named_parameters() if "attn" in name}


def compiling(device):
    """As `generate` compiles on a GPU, with CUDA graphs. The CPU only traces, to need no C++ compiler."""
    torch.compiler.reset()
    return {"mode": "reduce-overhead"} if device == "cuda" else {"backend": "aot_eager", "mode": None}


@pytest.mark.parametrize("padding", ["none", "left", "right", "between"])
@pytest.mark.parametrize("kind", KINDS)
def test_logits_and_gradients_equal_eager_ones(repo, device, kind, padding):
    expected, actual = (logits_and_gradients(model, **prompts(device, padding)) for model in twins(kind, repo, device))
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("padding", ["none", "left", "right", "between"])
@pytest.mark.parametrize("kind", KINDS)
def test_generation_gives_the_eager_logits(repo, device, kind, padding):
    (eager, ours), inputs = twins(kind, repo, device), prompts(device, padding)
    for cache, chunk in (("dynamic", None), ("dynamic", 13), ("static", None), ("static", 13)):
        options = {"cache_implementation": cache, "prefill_chunk_size": chunk}
        expected, actual = (generate(model, inputs, **options) for model in (eager, ours))
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


def test_beam_search_and_decoding_with_gradients(repo, device):
    models, inputs = twins("llama", repo, device), tiny_prompts(device)
    expected, actual = (generate(model, inputs, num_beams=2) for model in models)
    assert_close(actual, expected)
    prompt, results = {name: x[:, :-1] for name, x in inputs.items()}, []
    for model in models:
        last = {"input_ids": inputs["input_ids"][:, -1:], "cache": model(**prompt).cache}
        results.append(logits_and_gradients(model, **inputs | last))
    assert_close(results[1], results[0])


@pytest.mark.parametrize("told_by", ["positions", "positions with a cache", "cu_seq_lens", "both"])
@pytest.mark.parametrize("kind", KINDS)
def test_packed_sequences_stay_apart(repo, device, kind, told_by):
    eager, ours = twins(kind, repo, device)
    tokens, starts = torch.randint(3, 99, (1, 50), device=device), torch.tensor([0, 30, 31, 50], device=device).int()
    parts = tokens.split([30, 1, 19], 1)
    given = {"use_cache": told_by == "positions with a cache"}
    if told_by != "cu_seq_lens":
        given["position_ids"] = torch.cat([torch.arange(part.shape[1], device=device) for part in parts])[None]
    if told_by in ("cu_seq_lens", "both"):
        given |= {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts, "max_length_q": 30, "max_length_k": 30}
    assert_close(ours(tokens, **given).logits, torch.cat([eager(part).logits for part in parts], 1))


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(repo, device, reentrant):
    (eager, ours), inputs = twins("gemma2", repo, device), prompts(device, "left") | {"use_cache": False}
    ours.activation_checkpointing_enable({"use_reentrant": reentrant})
    assert_close(logits_and_gradients(ours, **inputs), logits_and_gradients(eager, **inputs))


@pytest.mark.parametrize("autocast", [False, True])
@torch.no_grad()
def test_bfloat16_is_as_accurate_as_eager_attention(repo, device, autocast):
    models, inputs = twins("gemma2", repo, device), tiny_prompts(device)
    exact = models[0](**inputs).logits
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        theirs, ours = (((model if autocast else model.bfloat16())(**inputs).logits - exact).norm() for model in models)
    assert ours < 2 * theirs


@pytest.mark.parametrize(("kind", "padding"), [("llama", "none"), ("llama", "left"), ("gemma2", "between")])
def test_a_static_cache_decodes_in_one_graph(repo, device, kind, padding):
    (eager, ours), inputs = twins(kind, repo, device), prompts(device, padding)
    config = transformers.CompileConfig(fullgraph=True, **compiling(device))
    config._compile_all_devices = True
    counters = torch._dynamo.utils.counters
    counters.clear()
    for _ in range(2):
        actual = generate(ours, inputs, tokens=12, cache_implementation="static", compile_config=config)
        assert_close(actual, generate(eager, inputs, tokens=12))
        inputs["input_ids"] = inputs["input_ids"].flip(1)
    # A sliding layer's cache counts its tokens in Python, and its padding leaves the window.
    assert 1 <= counters["stats"]["unique_graphs"] <= (1 if kind == "llama" else 4)
    assert kind != "llama" or not counters["inductor"]["cudagraph_skips"]


@pytest.mark.parametrize("padding", ["none", "between"])
@torch.no_grad()
def test_a_loop_of_ones_own_decodes_in_one_graph(repo, device, padding):
    (eager, ours), inputs = twins("llama", repo, device, num_hidden_layers=1), prompts(device, padding)
    ids, mask = inputs["input_ids"], None if padding == "none" else inputs["attention_mask"]
    expected, cache = eager(**inputs).logits, transformers.StaticCache(ours.config, max_cache_len=40)
    ours(ids[:, :37], attention_mask=mask, cache=cache)
    step = torch.compile(ours, fullgraph=True, **compiling(device))
    for at in range(37, 40):
        assert_close(step(ids[:, at : at + 1].clone(), attention_mask=mask, cache=cache).logits[:, 0], expected[:, at])


# By family, its changes and its graphs. A cache with a window or chunks counts its tokens in Python, so torch.compile
# traces the second step again, with any attention.
DECODING = {
    "deepseek_v3": ({"num_hidden_layers": 1}, 1),
    "deepseek_v32": ({"num_hidden_layers": 1}, 1),
    "gemma4_text": ({}, 2),
    "llama4_text": ({"no_rope_layers": [1, 0]}, 2),
    "minimax_m3_vl_text": (BLOCKS, 1),
}


@pytest.mark.parametrize("kind", DECODING)
@torch.no_grad()
def test_other_families_decode_without_a_graph_break(repo, kind):
    changes, graphs = DECODING[kind]
    (eager, ours), inputs = twins(kind, repo, "cpu", **changes), tiny_prompts("cpu", (0, 13))
    (ids, mask), traced, results = inputs.values(), [], []
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend=lambda graph, _: traced.append(graph) or graph)
    for model, step in ((eager, eager), (ours, compiled)):
        given = {"attention_mask": mask, "cache": transformers.StaticCache(model.config, max_cache_len=40)}
        model(ids[:, :30], **given)
        results.append([step(ids[:, at : at + 1].clone(), **given).logits for at in range(30, 35)])
    assert_close(results[1], results[0])
    assert len(traced) == graphs


@pytest.mark.parametrize("fullgraph", [False, True])
def test_compiled_training_on_packed_sequences(repo, device, fullgraph):
    eager, ours = twins("mistral", repo, device, num_hidden_layers=1)
    positions = torch.arange(40, device=device).expand(3, -1) % 17
    inputs = {"input_ids": tiny_prompts(device)["input_ids"], "position_ids": positions, "use_cache": False}
    forward = torch.compile(ours, fullgraph=fullgraph, backend=compiling(device).get("backend", "inductor"))
    assert_close(logits_and_gradients(ours, forward, **inputs), logits_and_gradients(eager, **inputs))


@pytest.mark.parametrize("kind", ["gemma2", "bloom"])
def test_a_mask_is_built_only_for_a_model_that_computes_with_it(repo, device, monkeypatch, kind):
    (eager, ours), inputs = twins(kind, repo, device), tiny_prompts(device)
    masks, built = adapter(repo, "masks"), []
    eager_mask = masks.eager_mask
    monkeypatch.setattr(masks, "eager_mask", lambda **given: built.append(given["q_length"]) or eager_mask(**given))
    monkeypatch.setattr(adapter(repo, "reading"), "ENTRIES_PER_PART", 1000)
    options = {"cache_implementation": "static", "prefill_chunk_size": 20}
    assert_close(generate(ours, inputs, **options), generate(eager, inputs, **options))
    ours.activation_checkpointing_enable({"use_reentrant": True})
    assert_close(*(logits_and_gradients(model, **inputs, use_cache=False) for model in (ours, eager)))
    assert (max(built) > 1) == (kind == "bloom")


@pytest.mark.parametrize("padding", ["left", "right", "between"])
def test_the_host_reads_a_mask_once_and_in_no_layer(repo, device, monkeypatch, padding):
    model, inputs = tiny_model("llama", repo, device, num_hidden_layers=3), prompts(device, padding)
    generate(model, inputs, tokens=3)  # A kernel's first launch may synchronise.
    reading, reads = adapter(repo, "reading"), []
    measure = reading.measure
    monkeypatch.setattr(reading, "measure", lambda *given: reads.append(1) or measure(*given))
    attention = adapter(repo, "attention").attention

    def without_synchronising(*arguments, **keywords):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return attention(*arguments, **keywords)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    if device == "cuda":
        monkeypatch.setitem(transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS, repo, without_synchronising)
    generate(model, inputs, tokens=3)
    assert len(reads) == 3


@pytest.mark.parametrize("kind", ["mistral", "llama", "gemma2", "granite_swa"])
def test_continuous_batching(repo, device, kind):
    eager, ours = twins(kind, repo, device)
    texts = [torch.randint(3, 99, (length,)).tolist() for length in (30, 1, 9, 21)]
    settings = transformers.GenerationConfig(max_new_tokens=12, do_sample=False, eos_token_id=-1)
    memory = transformers.ContinuousBatchingConfig(num_blocks=64, page_size=16, max_batch_tokens=24)
    answers = ours.generate_batch(texts, settings, continuous_batching_config=memory, progress_bar=False)
    assert ours.config._attn_implementation == repo
    assert sorted(answer.prompt_ids for answer in answers.values()) == sorted(texts)
    for answer in answers.values():
        logits = eager(torch.tensor([answer.prompt_ids + answer.generated_tokens], device=device)).logits
        assert logits[0, -13:-1].argmax(1).tolist() == answer.generated_tokens


@torch.no_grad()
def test_a_mask_of_four_dims(repo, device):
    models, ids = twins("llama", repo, device), tiny_prompts(device)["input_ids"]
    index = torch.arange(40, device=device)
    mask = torch.zeros(1, 1, 40, 40, device=device)
    for prefix in (10, 25):  # The same tensor is refilled, in a way that its version counter misses.
        mask.data.zero_().masked_fill_((index > index[:, None]) & (index >= prefix), -torch.inf)
        expected, actual = (model(ids, attention_mask=mask).logits for model in models)
        assert_close(actual, expected)
        assert_close(models[1](ids, attention_mask=mask == 0).logits, expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_mask_that_is_changed_in_place_is_read_again(repo, mode):
    models, ids, results = twins("llama", repo, "cpu"), tiny_prompts("cpu")["input_ids"], []
    for model in models:
        with mode():
            mask = transformers.masking_utils.create_causal_mask(model.config, torch.empty(3, 40, 0), None, None)
            mask[0, :, :, :5] = 0
            results.append(model(ids, attention_mask=mask).logits)
    assert_close(results[1], results[0])


@pytest.mark.parametrize("source", ["attention_mask", "position_ids"])
def test_a_mask_keeps_its_values_when_its_source_is_refilled(repo, device, source):
    masks = []
    for model in twins("llama", repo, device, num_hidden_layers=1):
        sources = {
            "attention_mask": tiny_prompts(device)["attention_mask"].bool(),
            "position_ids": torch.arange(40, device=device).repeat(3, 1) % 17,
        }
        given = {"attention_mask": None, "cache": None, source: sources[source]}
        embeds = torch.empty(3, 40, 0, device=device)
        masks.append(transformers.masking_utils.create_causal_mask(model.config, embeds, **given))
        sources[source].fill_(1)
    assert torch.equal(*masks)


@torch.inference_mode()
def test_a_mask_that_is_changed_between_layers_is_read_again(repo):
    def hide_a_key(layer, arguments, keywords):
        keywords["attention_mask"][..., 20 + layer.self_attn.layer_idx] = torch.finfo(torch.float32).min

    models = twins("llama", repo, "cpu")
    for layer in (*models[0].model.layers, *models[1].model.layers):
        layer.register_forward_pre_hook(hide_a_key, with_kwargs=True)
    expected, actual = (model(**tiny_prompts("cpu")).logits for model in models)
    assert_close(actual, expected)


@torch.no_grad()
def test_a_graph_does_not_overlook_a_change_to_its_mask(repo):
    (eager, ours), ids = twins("llama", repo, "cpu", num_hidden_layers=1), tiny_prompts("cpu")["input_ids"]

    def changed_mask(model):
        mask = transformers.masking_utils.create_causal_mask(model.config, torch.empty(3, 40, 0), None, None)
        mask[0, :, :, :5] = 0
        return mask

    def forward(model, in_two_graphs=False):
        mask = changed_mask(model)
        if in_two_graphs:
            torch._dynamo.graph_break()
        return model(ids, attention_mask=mask).logits

    for in_two_graphs in (False, True):
        with pytest.raises(RuntimeError, match="Change a clone"):
            torch.compile(forward, backend="aot_eager")(ours, in_two_graphs)
    compiled = torch.compile(ours, backend="aot_eager")
    assert_close(compiled(ids, attention_mask=changed_mask(ours)).logits, forward(eager))
    assert_close(compiled(ids, attention_mask=changed_mask(ours).clone()).logits, forward(eager))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_decoding_across_chunks_reads_no_mask(repo, device, monkeypatch, cache):
    (eager, ours), inputs = twins("llama4_text", repo, device), tiny_prompts(device, (0, 0), tokens=5)
    reading, shapes = adapter(repo, "reading"), []
    measure = reading.measure
    monkeypatch.setattr(reading, "measure", lambda visible, shape: shapes.append(shape) or measure(visible, shape))
    assert_close(generate(ours, inputs, tokens=14, cache_implementation=cache), generate(eager, inputs, tokens=14))
    assert cache == "static" or [shape.queries for shape in shapes] == [5]


@pytest.mark.parametrize("kind", ["llama", "llama4_text"])
@torch.no_grad()
def test_sequences_that_the_mask_would_mix_are_refused(repo, kind):
    (eager, ours), ids = twins(kind, repo, "cpu"), tiny_prompts("cpu", (0,))["input_ids"]
    starts = torch.tensor([0, 19, 38, 40]).int()
    given = {"position_ids": torch.arange(40)[None] % 19, "cu_seq_lens_q": starts, "cu_seq_lens_k": starts}
    with pytest.raises(NotImplementedError, match="see each other"):
        ours(ids, attention_mask=(torch.arange(40)[None] < 38).long(), **given)
    assert_close(ours(ids, use_cache=False, **given).logits, eager(ids, use_cache=False, **given).logits)


@torch.no_grad()
def test_positions_that_may_or_may_not_pack_are_refused(repo):
    (eager, ours), ids = twins("llama", repo, "cpu"), tiny_prompts("cpu", (0,))["input_ids"]
    given = {"position_ids": torch.zeros_like(ids)}
    with pytest.raises(ValueError, match="Pass cu_seq_lens_q"):
        ours(ids, **given)
    assert_close(ours(ids, cu_seq_lens_q=torch.tensor([0, 40]).int(), **given).logits, eager(ids, **given).logits)


@torch.no_grad()
def test_an_exported_model(repo):
    (eager, ours), ids = twins("llama", repo, "cpu", num_hidden_layers=1), tiny_prompts("cpu")["input_ids"]
    exported = torch.export.export(ours, (ids,), {"use_cache": False}).module()
    assert_close(exported(ids, use_cache=False).logits, eager(ids).logits)


@pytest.mark.parametrize("batch", [1, 3])
def test_a_model_on_the_meta_device(repo, batch):
    model, ids = tiny_model("llama", repo, "cpu").to("meta"), torch.ones(batch, 40, dtype=torch.long, device="meta")
    assert (
        model(ids).logits.shape == model(ids, attention_mask=ids).logits.shape == (batch, 40, model.config.vocab_size)
    )


def test_what_it_cannot_honour_is_refused(repo):
    model, ids = tiny_model("llama", repo, "cpu"), tiny_prompts("cpu", (0,))["input_ids"]
    for given, reason in (
        ({"attention_mask": torch.ones(1, 1, 40, 40).long()}, "mask is torch.int64"),
        ({"indices": torch.zeros(1, 40, 4).long()}, "passes the tensor `indices`"),
        ({"position_bias": torch.ones(1, 4, 40, 40), "cu_seq_lens_q": torch.tensor([0, 9, 40])}, "position bias"),
        ({"attention_mask": torch.zeros(1, 1, 40, 41)}, r"mask is \[1, 1, 40, 41\]"),
        ({"novel_bias": torch.ones(1)}, "passes the tensor `novel_bias`"),
        ({"novel_bias": {"left": [torch.ones(1)]}}, "passes the tensor `novel_bias`"),
        ({"output_attentions": True}, "`output_attentions`"),
    ):
        with pytest.raises(NotImplementedError, match=f"^hydra cannot serve LlamaAttention: .*{reason}"):
            model(ids, **given)
    with pytest.raises(ValueError, match="run from 0 to the 40 tokens"):
        model(ids, cu_seq_lens_q=torch.tensor([0, 9, 30]))
    states = torch.randn(1, 40, 64)
    with pytest.raises(NotImplementedError, match="causal but has no mask"):
        model.model.layers[0](states, position_embeddings=model.model.rotary_emb(states, ids))


@pytest.mark.filterwarnings("ignore")
def test_a_trace_does_not_keep_the_padding_of_its_example(repo):
    model, inputs = tiny_model("llama", repo, "cpu").requires_grad_(False), tiny_prompts("cpu")
    with pytest.raises(NotImplementedError, match="a trace cannot record"):
        torch.jit.trace(lambda ids, mask: model(ids, mask).logits, tuple(inputs.values()))


def test_smollm2_says_what_it_does_with_sdpa(repo, device):
    name = os.environ.get("SMOLLM2", "HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    questions = ["Why is the sky blue?", "Write a Python function that reverses a string, and explain how it works."]
    chats = [[{"role": "user", "content": question}] for question in questions]
    padded = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    plain = tokenizer("The capital of France is", return_tensors="pt")
    sdpa, ours = (
        transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, attn_implementation=attention, allow_all_kernels=True
        ).to(device)
        for attention in ("sdpa", repo)
    )
    assert ours.config._attn_implementation == repo
    torch.compiler.reset()
    for inputs, tokens in ((padded.to(device), 24), (plain.to(device), 8)):
        options = {"max_new_tokens": tokens, "min_new_tokens": tokens, "do_sample": False}
        expected = sdpa.generate(**inputs, **options).tolist()
        for cache in ("dynamic", "static"):  # On a GPU, `generate` compiles for the static one.
            assert ours.generate(**inputs, **options, cache_implementation=cache).tolist() == expected
    assert tokenizer.decode(expected[0]).startswith("The capital of France is Paris.")
