"""`use_in_transformers`, and `generate_batch` on pages and in graphs, against plain generation with eager attention."""

from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from common import loading
from common.loading import internal
from tiny_models import GROUPED, assert_close, generate, tiny_model, tiny_prompts, transformers

NEW_TOKENS = 10
LENGTHS = (30, 1, 9, 21, 16)
# By family, whether hydra gets transformers' block tables, and whether it reads the pages in other batches.
FAMILIES = {"llama": (True, True), "mistral": (False, False), "gpt_oss": (False, True)}


def prompts(lengths=LENGTHS):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(3, 99, (length,), generator=generator).tolist() for length in lengths]


def switched(kernel, kind, device, **changes):
    model = tiny_model(kind, "eager", device, **changes)
    if kind == "gpt_oss":
        model.set_experts_implementation("batched_mm")  # In fp32, the default reads the routing on the host.
    return kernel.use_in_transformers(model)


def generate_batch(model, texts, tokens=NEW_TOKENS, persistent=False, **changes):
    """Return each text's answer. The batches are small enough to cut prompts into chunks and to make requests wait."""
    settings = transformers.GenerationConfig(max_new_tokens=tokens, do_sample=False, eos_token_id=-1)
    sizes = {"num_blocks": 64, "page_size": 16, "max_batch_tokens": 24, "max_requests_per_batch": 4}
    config = transformers.ContinuousBatchingConfig(**sizes | changes)
    name = model.config._attn_implementation
    answers = model.generate_batch(texts, settings, continuous_batching_config=config, persistent_manager=persistent)
    assert model.config._attn_implementation == name
    assert [(answer.prompt_ids, answer.error) for answer in answers.values()] == [(text, None) for text in texts]
    return [answer.generated_tokens for answer in answers.values()]


def plain_answers(kind, texts, device, tokens=NEW_TOKENS, **changes):
    eager = tiny_model(kind, "eager", device, **changes)
    inputs = [{"input_ids": torch.tensor([text], device=device)} for text in texts]
    return [generate(eager, each, tokens, eos_token_id=None)[0].argmax(1).tolist() for each in inputs]


@pytest.fixture(autouse=True)
def _no_warm_up_fails(monkeypatch):
    """transformers only logs such an error."""
    warnings = []
    monkeypatch.setattr(transformers.generation.continuous_batching.utils.logger, "warning", warnings.append)
    yield
    assert not [warning for warning in warnings if "Failed to warm up" in warning]


@pytest.fixture
def paths(kernel, monkeypatch):
    """Counts the calls on pages by the kind of their batch, and checks that padding gets no NaN."""
    pages = internal(kernel, "_transformers.pages")
    attend = pages.attend
    counts = Counter()

    @torch.compiler.disable
    def counted(*args, **kwargs):
        counts[type(kwargs["pages"].batch).__name__] += 1
        out = attend(*args, **kwargs)
        assert out.is_cuda or out.isfinite().all()
        return out

    monkeypatch.setattr(pages, "attend", counted)
    return counts


@pytest.fixture
def replays(monkeypatch):
    """Lists the replays of graphs, which transformers uses by default on a GPU.

    Without one, a stand-in replays the captured forward pass on the captured arguments. As in a graph, the inputs are
    padded, and only the tensors' contents are new.
    """
    replayed = []
    if torch.cuda.is_available():
        replay = torch.cuda.CUDAGraph.replay
        monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replayed.append(replay(graph)))
        return replayed

    def capture(runner, forward, stream, *args):
        forward(*args)
        graph = SimpleNamespace(replay=lambda: replayed.append(forward(*args)), reset=lambda: None)
        runner.inputs_and_outputs.set_graph(graph)

    def decide(cb_config, **_):
        cb_config.use_cuda_graph = (True, True)
        cb_config.use_async_batching = False

    batching = transformers.generation.continuous_batching
    monkeypatch.setattr(batching.initialization, "decide_use_cuda_graphs", decide)
    monkeypatch.setattr(batching.model_runner, "get_memory_pools", lambda: (None, None))
    monkeypatch.setattr(batching.model_runner.ModelRunner, "_capture_graph", capture)
    return replayed


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def model_device(request):
    if request.param == "cpu" and torch.cuda.is_available():
        pytest.skip("where there is a GPU, transformers captures graphs even for a model on the CPU")
    return request.param


@pytest.mark.parametrize("kind", FAMILIES)
def test_the_tokens_are_those_of_plain_generation(kernel, model_device, paths, kind):
    answers = generate_batch(switched(kernel, kind, model_device), prompts(), use_cuda_graph=False)
    assert answers == plain_answers(kind, prompts(), model_device)
    assert ("Decoding" in paths, "Mixed" in paths) == FAMILIES[kind]


def test_pages_of_an_odd_head_dim_are_read_in_place(kernel, model_device, paths):
    answers = generate_batch(switched(kernel, "llama", model_device, head_dim=12), prompts(), use_cuda_graph=False)
    assert answers == plain_answers("llama", prompts(), model_device, head_dim=12)
    assert set(paths) == {"Decoding", "Mixed"}


@pytest.mark.parametrize("kind", FAMILIES)
def test_graphs_serve_later_batches(kernel, model_device, paths, replays, kind):
    texts = prompts(LENGTHS * 2)
    assert generate_batch(switched(kernel, kind, model_device), texts) == plain_answers(kind, texts, model_device)
    assert ("Decoding" in paths, "Mixed" in paths) == FAMILIES[kind]
    assert len(replays) > NEW_TOKENS


@pytest.mark.parametrize("kind", FAMILIES)
def test_the_device_code_serves_padded_batches(kernel, interpreter, paths, replays, kind):
    texts = prompts((27, 1, 5))
    answers = generate_batch(switched(kernel, kind, "cpu"), texts, tokens=3)
    assert answers == plain_answers(kind, texts, "cpu", tokens=3)
    assert ("Decoding" in paths, "Mixed" in paths) == FAMILIES[kind]


@pytest.mark.parametrize("kind", FAMILIES)
@torch.no_grad()
def test_each_family_of_kernels_chooses_likely_tokens_in_half_precision(kernel, gpu_path, replays, kind):
    """Rounding may swap two tokens that nearly tie, so each is judged by its logit in fp32."""
    texts = prompts((700, 1, 90, 300, 16, 513))
    sizes = {"head_dim": 64, "initializer_range": 0.1}
    model = switched(kernel, kind, gpu_path, **sizes)
    for parameter in model.parameters():  # The rotary frequencies are buffers, and must keep their precision.
        parameter.data = parameter.data.half()
    eager = tiny_model(kind, "eager", gpu_path, **sizes)
    answers = generate_batch(model, texts, num_blocks=256, max_batch_tokens=512)
    shortfalls = []
    for text, answer in zip(texts, answers, strict=True):
        logits = eager(torch.tensor([text + answer[:-1]], device=gpu_path)).logits[0, -NEW_TOKENS:]
        shortfalls += (logits.amax(1) - logits[range(NEW_TOKENS), answer]).tolist()
    assert sum(shortfall > 0.05 for shortfall in shortfalls) <= (kind == "gpt_oss")  # Its router may swap experts.
    assert replays


@pytest.mark.parametrize(
    "changes",
    [{"page_size": 4}, {"page_size": 256}, {"max_blocks_per_request": 2}, {"max_blocks_per_request": 0}],
    ids=str,
)
def test_pages_and_tables_of_other_sizes(kernel, model_device, paths, replays, changes):
    """Requests outgrow a table of two pages, and some share the pages of their first tokens."""
    texts = prompts((40, 9, 21))
    texts += [texts[0][:35], texts[2], [*texts[0], 7]]
    answers = generate_batch(switched(kernel, "llama", model_device), texts, **changes)
    assert answers == plain_answers("llama", texts, model_device)
    assert ("Decoding" in paths) == (changes.get("max_blocks_per_request") != 0)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [("diffllama", GROUPED), ("jetmoe", {"kv_channels": 16})],
    ids=["attends twice", "repeats its keys"],
)
def test_a_model_that_cannot_read_pages_gets_its_keys_gathered(kernel, model_device, paths, kind, changes):
    answers = generate_batch(switched(kernel, kind, model_device, **changes), prompts(), use_cuda_graph=False)
    assert answers == plain_answers(kind, prompts(), model_device, **changes)
    assert not paths


def test_an_unfamiliar_cache_is_left_to_gather(kernel, model_device, paths, monkeypatch):
    paged_cache = internal(kernel, "_transformers.paged_cache")
    monkeypatch.setattr(paged_cache, "UPDATE_PARAMETERS", ["self", "something_new"])
    monkeypatch.setattr(paged_cache, "extend", paged_cache.extend.__wrapped__)
    answers = generate_batch(switched(kernel, "llama", model_device), prompts())
    assert answers == plain_answers("llama", prompts(), model_device)
    assert not paths


def test_a_compiled_forward_pass_reads_the_pages(kernel, model_device, paths):
    torch.compiler.reset()
    compiling = transformers.CompileConfig(backend="aot_eager", mode=None, options={}, fullgraph=False, dynamic=True)
    model = switched(kernel, "llama", model_device)
    answers = generate_batch(model, prompts(), varlen_compile_config=compiling, decode_compile_config=compiling)
    assert answers == plain_answers("llama", prompts(), model_device)
    assert set(paths) == {"Decoding", "Mixed"}


def test_other_attention_is_left_alone_and_its_kept_manager_is_dropped(kernel, model_device, paths):
    expected = plain_answers("llama", prompts(), model_device)
    model = switched(kernel, "llama", model_device)
    assert generate_batch(model, prompts()) == expected
    paths.clear()
    model.set_attn_implementation("sdpa")
    assert generate_batch(model, prompts(), persistent=True) == expected
    assert not paths
    for _ in range(2):
        assert generate_batch(kernel.use_in_transformers(model), prompts(), persistent=True) == expected
    assert set(paths) == {"Decoding", "Mixed"}


@pytest.mark.parametrize("step", ["resolve_continuous_batching_config", "hook_cached_tensor_meta"])
def test_a_failed_start_gives_the_model_its_name_back(kernel, model_device, paths, monkeypatch, step):
    def fail(*arguments, **keywords):
        raise MemoryError

    model = switched(kernel, "llama", model_device)
    name = model.config._attn_implementation
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(transformers.generation.continuous_batching.continuous_api, step, fail)
        generate_batch(model, prompts())
    assert model.config._attn_implementation == name
    assert generate_batch(model, prompts()) == plain_answers("llama", prompts(), model_device)
    assert set(paths) == {"Decoding", "Mixed"}


def test_a_copy_of_hydra_under_any_name_sees_masks(kernel, tmp_path):
    copy = loading.load_copy(next(iter(kernel.__path__)), tmp_path, "flash_sdpa_2")
    models = [switched(each, "llama", "cpu") for each in (kernel, copy)]
    assert models[0].config._attn_implementation != models[1].config._attn_implementation
    expected = generate(tiny_model("llama", "eager", "cpu"), tiny_prompts("cpu"))
    for model in models:
        assert_close(generate(model, tiny_prompts("cpu"), cache_implementation="static"), expected)
        assert generate_batch(model, prompts(), use_cuda_graph=False) == plain_answers("llama", prompts(), "cpu")


def test_what_cannot_be_switched_is_refused(kernel):
    with pytest.raises(TypeError, match=r"must be a transformers\.PreTrainedModel, got Linear"):
        kernel.use_in_transformers(torch.nn.Linear(1, 1))
    model = tiny_model("bloom", "eager", "cpu")
    with pytest.raises(NotImplementedError, match=r"cannot serve BloomForCausalLM.*stays eager"):
        kernel.use_in_transformers(model)
    assert model.config._attn_implementation == "eager"
