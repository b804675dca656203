"""Models that train with a learned bias, an irregular mask or dropout."""

import pytest
import torch
from tiny_models import BLOCKS, assert_close, tiny_model, tiny_prompts, transformers, twins
from tiny_models import device as device
from tiny_models import repo as repo


def output_and_gradients(model, leaves=(), forward=None, **inputs):
    """For a loss with seeded weights, which leaves out padding. Dropout draws from a generator in a known state."""
    model.zero_grad()
    torch.manual_seed(1)
    out = (model if forward is None else forward)(**inputs)[0]
    weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(2)).to(out) / out.shape[1]
    real = inputs.get("attention_mask")
    out.backward(weights * real[:, -out.shape[1] :, None] if real is not None and real.ndim == 2 else weights)
    grads = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    return out.detach(), grads, [x.grad.clone() for x in leaves]


@pytest.mark.parametrize(
    "kind", ["t5", "gemma4_text", "deepseek_v3", "deepseek_v32", "deepseek_v4", "doge", "minimax_m3_vl_text"]
)
def test_gradients_are_eager_attentions(repo, device, kind):
    inputs = tiny_prompts(device, (0, 5), tokens=20)
    if kind == "t5":
        inputs["decoder_input_ids"] = inputs["input_ids"][:, :9]
    changes = {"deepseek_v4": {"num_hidden_layers": 4}, "minimax_m3_vl_text": BLOCKS}.get(kind, {})
    models = twins(kind, repo, device, auto="AutoModel", **changes)
    expected, actual = (output_and_gradients(model, **inputs, use_cache=False) for model in models)
    assert_close(actual, expected)


def test_the_loss_of_a_batch_that_is_padded_on_the_left_has_eager_attentions_gradients(repo, device):
    inputs, grads = tiny_prompts(device), []
    # The label of each row's first real token is left out, because padding predicts it.
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"].cumsum(1) <= 1, -100)
    for model in twins("llama", repo, device):
        model(**inputs, labels=labels).loss.backward()
        grads.append([weight.grad for weight in model.parameters()])
    assert_close(grads[1], grads[0])


@pytest.mark.parametrize("form", ["bias", "ones", "heads", "scattered", "learned zeros"])
@pytest.mark.parametrize("fullgraph", [False, True])
def test_any_mask_of_four_dims(repo, device, form, fullgraph):
    (eager, ours), ids = twins("llama", repo, device, num_hidden_layers=1), tiny_prompts(device)["input_ids"]
    hidden = torch.rand(3, 4 if form == "heads" else 1, 40, 40) < 0.5
    masks = {"bias": torch.randn(1, 4, 40, 40), "ones": torch.ones(1, 1, 40, 40).tril(), "learned zeros": 0.0 * hidden}
    mask = masks.get(form, hidden * torch.finfo(torch.float32).min).to(device)
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager") if fullgraph else None
    results = []
    for model, forward in ((eager, None), (ours, compiled)):
        own = mask.clone().requires_grad_(form in ("bias", "learned zeros"))
        leaves = [own] * own.requires_grad
        results.append(output_and_gradients(model, leaves, forward, input_ids=ids, attention_mask=own, use_cache=False))
    assert_close(results[1], results[0])


@torch.no_grad()
def test_a_position_bias_in_one_graph(repo, device):
    (eager, ours), ids = twins("t5", repo, device, auto="AutoModel", num_layers=1), tiny_prompts(device)["input_ids"]
    inputs = {"input_ids": ids, "decoder_input_ids": ids[:, :9], "use_cache": False}
    torch.compiler.reset()
    assert_close(torch.compile(ours, fullgraph=True, backend="aot_eager")(**inputs)[0], eager(**inputs)[0])


def test_berts_dropout_has_eager_attentions_mean_and_spread(repo, device):
    models = twins("bert", repo, device, auto="AutoModel", hidden_dropout_prob=0.0)
    assert models[1].config.attention_probs_dropout_prob == 0.1
    inputs = {name: x.flip(1).expand(400, -1) for name, x in tiny_prompts(device, (5,), tokens=20).items()}
    expected, actual = (model.train()(**inputs)[0][:, :15] for model in models)
    spread = expected.std(0)
    assert (actual.std(0) / spread).mean().item() == pytest.approx(1, abs=0.05)
    assert ((actual.mean(0) - expected.mean(0)) / spread).square().mean().sqrt() < 2 * (2 / 400) ** 0.5


DROPPING = {
    "llama": {"attention_dropout": 0.3},
    "doge": {"attention_dropout": 0.3},  # Its bias requires grad only in a reentrant checkpoint's second run.
    "mistral": {"attention_dropout": 0.3},
    "bert": {},  # These pass their mask by position, so a checkpoint hands on a copy without its plan.
    "gpt2": {},
}


@pytest.mark.parametrize("form", ["left", "right", "packed"])
@pytest.mark.parametrize("kind", DROPPING)
def test_checkpointing_drops_the_same_weights(repo, device, kind, form):
    model, inputs = tiny_model(kind, repo, device, auto="AutoModel", **DROPPING[kind]).train(), tiny_prompts(device)
    if form == "right":
        inputs["attention_mask"] = inputs["attention_mask"].flip(1)
    if form == "packed":
        inputs = {"input_ids": inputs["input_ids"][:1], "position_ids": torch.arange(40, device=device)[None] % 17}
    inputs["use_cache"] = False
    expected = output_and_gradients(model, **inputs)
    with torch.no_grad():
        torch.manual_seed(1)
        assert_close(model(**inputs)[0], expected[0])
    for reentrant, offload in ((False, False), (True, False), (False, True), (True, True)):
        model.activation_checkpointing_enable({"use_reentrant": reentrant}, offload=offload)
        assert_close(output_and_gradients(model, **inputs), expected)
    assert not torch.allclose(model.eval()(**inputs)[0], expected[0], atol=0.01)


@pytest.mark.parametrize("side", ["left", "right"])
def test_checkpointing_drops_the_same_weights_beside_a_position_bias(repo, device, side):
    model, inputs = tiny_model("t5", repo, device, auto="AutoModel").train(), tiny_prompts(device)
    if side == "right":
        inputs["attention_mask"] = inputs["attention_mask"].flip(1)
    inputs |= {"decoder_input_ids": inputs["input_ids"][:, :9], "use_cache": False}
    expected = output_and_gradients(model, **inputs)
    for reentrant, offload in ((False, False), (True, False), (True, True)):
        model.activation_checkpointing_enable({"use_reentrant": reentrant}, offload=offload)
        assert_close(output_and_gradients(model, **inputs), expected)


def test_checkpointing_drops_the_same_weights_around_a_full_graph(repo):
    model = tiny_model("bert", repo, "cpu", auto="AutoModel", num_hidden_layers=1).train()
    torch.compiler.reset()
    model.encoder.layer[0].attention.self.compile(fullgraph=True, backend="aot_eager")
    expected = output_and_gradients(model, **tiny_prompts("cpu"))
    for reentrant, offload in ((False, False), (True, False), (True, True)):
        model.activation_checkpointing_enable({"use_reentrant": reentrant}, offload=offload)
        assert_close(output_and_gradients(model, **tiny_prompts("cpu")), expected)


def test_a_checkpoint_that_took_a_learned_mask_for_a_plain_one_is_refused(repo):
    model, ids = tiny_model("llama", repo, "cpu", attention_dropout=0.3).train(), tiny_prompts("cpu")["input_ids"]
    bias, index = torch.zeros(40, requires_grad=True), torch.arange(40)
    mask = torch.zeros(1, 1, 40, 40).masked_fill(index // 9 != index[:, None] // 9, -torch.inf)
    model.model.layers[0].self_attn.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"attention_mask": mask + bias}), with_kwargs=True
    )
    model.activation_checkpointing_enable({"use_reentrant": True})
    with pytest.raises(NotImplementedError, match="a checkpoint may not repeat its dropout"):
        output_and_gradients(model, input_ids=ids, use_cache=False)
    bias.data.normal_()
    output_and_gradients(model, input_ids=ids, use_cache=False)


@pytest.mark.parametrize("offload", [False, True])
def test_a_bias_that_is_added_to_a_mask_in_place_gets_its_gradient_or_is_refused(repo, offload):
    eager, ours = twins("gpt2", repo, "cpu", auto="AutoModel", attn_pdrop=0.0)

    def gradient(model, reentrant, clone=False):
        model.train().activation_checkpointing_enable({"use_reentrant": reentrant}, offload=offload)
        bias = torch.zeros(40, requires_grad=True)
        mask = transformers.masking_utils.create_causal_mask(model.config, torch.empty(3, 40, 0), None, None)
        mask = mask.clone() if clone else mask
        mask.add_(bias)
        ids = tiny_prompts("cpu")["input_ids"]
        return output_and_gradients(model, [bias], input_ids=ids, attention_mask=mask, use_cache=False)[2]

    expected = gradient(eager, reentrant=True)
    if offload:
        with pytest.raises(torch.utils.checkpoint.CheckpointError):
            gradient(ours, reentrant=False)
    else:
        assert_close(gradient(ours, reentrant=False), expected)
    assert_close(gradient(ours, reentrant=True, clone=True), expected)
    with pytest.raises(NotImplementedError, match="loses the gradient of a mask that was changed in place"):
        gradient(ours, reentrant=True)


@pytest.mark.parametrize("by_starts", [False, True])
@torch.no_grad()
def test_packed_sequences_stay_apart_under_a_dense_mask_or_are_refused(repo, by_starts):
    (eager, ours), ids = twins("llama", repo, "cpu"), tiny_prompts("cpu", (0,))["input_ids"]
    index, starts = torch.arange(40), torch.tensor([0, 25, 40]).int()
    given = {"position_ids": index[None] % 25}
    if by_starts:
        given |= {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts}
    mixing = torch.randn(1, 1, 40, 40).masked_fill(index > index[:, None], -torch.inf)
    apart = mixing.masked_fill(index // 25 != index[:, None] // 25, -torch.inf)
    assert_close(ours(ids, attention_mask=apart, **given)[0], eager(ids, attention_mask=apart, **given)[0])
    with pytest.raises(NotImplementedError, match="may let packed sequences see each other"):
        ours(ids, attention_mask=mixing, **given)


@torch.no_grad()
def test_a_sparse_model_keeps_packed_sequences_apart(repo):
    model, ids = tiny_model("deepseek_v32", repo, "cpu"), tiny_prompts("cpu", (0,))["input_ids"]
    starts = torch.tensor([0, 25, 40]).int()
    given = {"position_ids": torch.arange(40)[None] % 25, "cu_seq_lens_q": starts, "cu_seq_lens_k": starts}
    assert_close(model(ids, use_cache=False, **given)[0][:, 25:], model(ids[:, 25:])[0])


@pytest.mark.parametrize("future, padding", [(-1e4, -1e4), (-1e9, -1e9), (-torch.inf, -1e30), (-1e30, -torch.inf)])
@torch.no_grad()
def test_padding_gets_eager_attentions_result_whatever_numbers_hide_its_keys(repo, device, future, padding):
    models, ids = twins("llama", repo, device, num_hidden_layers=1), tiny_prompts(device)["input_ids"]
    index = torch.arange(40, device=device)
    mask = torch.zeros(1, 1, 40, 40, device=device).masked_fill(index < 5, padding)
    mask = mask.masked_fill(index > index[:, None], future)
    expected, actual = (model(ids, attention_mask=mask)[0] for model in models)
    assert_close(actual[:, 5:], expected[:, 5:])
    # Beside -1e4, fp32 keeps only three decimals of a score.
    torch.testing.assert_close(actual[:, :5], expected[:, :5], rtol=0.01, atol=0.01)


@torch.no_grad()
def test_padding_under_a_dense_fp16_mask_gets_eager_attentions_mean(repo, device):
    models, ids = twins("llama", repo, device, num_hidden_layers=1), tiny_prompts(device)["input_ids"]
    mask = torch.randn(1, 1, 40, 40, device=device).half()
    mask[:, :, 3] = torch.finfo(torch.float16).min
    expected, actual = (model.half()(ids, attention_mask=mask)[0][:, 3] for model in models)
    torch.testing.assert_close(actual, expected, rtol=0.02, atol=0.02)
