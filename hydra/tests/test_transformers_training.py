"""Models that train with a learned bias, an irregular mask or dropout."""

import pytest
import torch
from tiny_models import assert_close, tiny_model, tiny_prompts, twins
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


@pytest.mark.parametrize("kind", ["t5", "gemma4_text", "deepseek_v3", "deepseek_v32", "deepseek_v4", "doge"])
def test_gradients_are_eager_attentions(repo, device, kind):
    inputs = tiny_prompts(device, (0, 5), tokens=20)
    if kind == "t5":
        inputs["decoder_input_ids"] = inputs["input_ids"][:, :9]
    changes = {"num_hidden_layers": 4} if kind == "deepseek_v4" else {}
    models = twins(kind, repo, device, auto="AutoModel", **changes)
    expected, actual = (output_and_gradients(model, **inputs, use_cache=False) for model in models)
    assert_close(actual, expected)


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


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kind", ["llama", "doge"])
def test_checkpointing_drops_the_same_weights(repo, device, kind, reentrant):
    model, inputs = tiny_model(kind, repo, device, attention_dropout=0.3).train(), tiny_prompts(device)
    expected = output_and_gradients(model, **inputs, use_cache=False)
    with torch.no_grad():  # Left padding would take another plan then.
        torch.manual_seed(1)
        assert_close(model(**inputs, use_cache=False)[0], expected[0])
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    assert_close(output_and_gradients(model, **inputs, use_cache=False), expected)
    assert not torch.allclose(model.eval()(**inputs)[0], expected[0], atol=0.01)
