"""A latent layer that somebody has changed gives eager attention's result too, on whichever path is safe for it."""

import copy
import inspect
import io
import runpy
import sys
from functools import partial, wraps
from importlib import import_module
from textwrap import dedent

import pytest
import torch
from common.loading import internal
from tiny_models import assert_close, generate, latent_twins, tiny_prompts, transformers
from tiny_models import expansions as expansions
from torch.nn.utils import parametrize

finegrained_fp8 = import_module("transformers.integrations.finegrained_fp8")
DeepseekV32Attention = import_module("transformers.models.deepseek_v32.modeling_deepseek_v32").DeepseekV32Attention

pytestmark = pytest.mark.usefixtures("_no_gradients")
FAMILIES = ["deepseek_v3", "deepseek_v32"]
BLOCK = 8


@pytest.fixture
def _no_gradients():
    with torch.no_grad():
        yield


class LowRank(torch.nn.Module):
    """Like PEFT's layers, it shows the weight and the bias of the layer that it wraps."""

    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down = torch.nn.Linear(base.in_features, 2)
        self.up = torch.nn.Linear(2, base.out_features)

    weight = property(lambda self: self.base.weight)
    bias = None

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


class Doubling(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Scaled(torch.Tensor):
    """Like a quantised or a sharded weight, it means something else than its storage holds."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **(kwargs or {}))
        return 2 * result if function is torch.nn.functional.linear else result


def replace_weight(projection, weight):
    del projection.weight
    projection.weight = weight


def offload(layer):
    weight = layer.kv_b_proj.weight
    layer.kv_b_proj.weight = torch.nn.Parameter(weight.to("meta"))
    layer.kv_b_proj.forward = partial(torch.nn.functional.linear, weight=weight)


def subclass(layer):
    class Halving(type(layer)):
        def expand_kv(self, *latents):
            return [x / 2 for x in super().expand_kv(*latents)]

    layer.__class__ = Halving


def wrap_expansion(layer):
    expand = layer.expand_kv
    layer.expand_kv = lambda *latents: [x / 2 for x in expand(*latents)]


CHANGES = {
    "adapter": lambda layer: setattr(layer, "kv_b_proj", LowRank(layer.kv_b_proj)),
    "subclass": lambda layer: setattr(layer.kv_b_proj, "__class__", Doubling),
    "bias": lambda layer: setattr(
        layer.kv_b_proj, "bias", torch.nn.Parameter(torch.randn(len(layer.kv_b_proj.weight)))
    ),
    "hook": lambda layer: layer.kv_b_proj.register_forward_hook(lambda _, x, out: out.tanh()),
    "pre-hook": lambda layer: layer.kv_b_proj.register_forward_pre_hook(lambda _, x: x[0].relu()),
    "parametrisation": lambda layer: parametrize.register_parametrization(layer.kv_b_proj, "weight", torch.nn.Tanh()),
    "tensor subclass": lambda layer: replace_weight(layer.kv_b_proj, layer.kv_b_proj.weight.data.as_subclass(Scaled)),
    "offloading": offload,
    "layer subclass": subclass,
    "wrapped expansion": wrap_expansion,
}


def layers(model):
    return [layer.self_attn for layer in model.model.layers]


def decode(model):
    return generate(model, tiny_prompts("cpu", (0, 5), tokens=12), tokens=3)


def is_absorbed(model, expansions):
    """Only a dense model's prompt may be expanded."""
    expansions.clear()
    decode(model)
    return len(expansions) == (0 if hasattr(layers(model)[0], "indexer") else len(layers(model)))


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_change_after_the_first_call(kernel, family, change):
    models = latent_twins(kernel, family, "cpu")
    before = decode(models[1])
    for model in models:
        torch.manual_seed(1)
        CHANGES[change](layers(model)[0])
    expected, actual = map(decode, models)
    assert_close(actual, expected)
    assert torch.allclose(actual, before, atol=1e-2) == (change == "offloading")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_hook_on_all_modules(kernel, family):
    models = latent_twins(kernel, family, "cpu")
    projections = [layer.kv_b_proj for model in models for layer in layers(model)]
    register = torch.nn.modules.module.register_module_forward_hook
    with register(lambda module, _, out: out.tanh() if module in projections else None):
        assert_close(decode(models[1]), decode(models[0]))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_weight_that_changes_behind_autograds_back(kernel, expansions, family):
    models = latent_twins(kernel, family, "cpu")
    decode(models[1])
    for model in models:
        layers(model)[0].kv_b_proj.weight.data.neg_()
    assert_close(decode(models[1]), decode(models[0]))
    assert is_absorbed(models[1], expansions)


@pytest.mark.parametrize("form", ["blocks", "e8m0", "static"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_projection_in_fp8(kernel, expansions, monkeypatch, family, form):
    """transformers' FP8 product needs a GPU, so this one stands for it. Only a static scale changes its input."""

    def product(x, weight, scales, block_size, bias, input_scale, *_):
        x = x if input_scale is None else x.clamp(-input_scale, input_scale)
        return x @ (weight.float() * torch.kron(scales.float(), torch.ones(block_size))).T

    monkeypatch.setattr(finegrained_fp8, "fp8_linear", product)
    models = latent_twins(kernel, family, "cpu")
    options = {"e8m0": {"scale_fmt": "ue8m0"}, "static": {"activation_scheme": "static"}}.get(form, {})
    for model in models:
        torch.manual_seed(1)
        for layer in layers(model):
            weight = layer.kv_b_proj.weight
            layer.kv_b_proj = finegrained_fp8.FP8Linear(*weight.T.shape, block_size=(2 * BLOCK, BLOCK), **options)
            layer.kv_b_proj.weight.copy_(weight)
            layer.kv_b_proj.weight_scale_inv.copy_(torch.rand(layer.kv_b_proj.weight_scale_inv.shape) + 0.4)
    assert_close(decode(models[1]), decode(models[0]))
    assert is_absorbed(models[1], expansions) == (form != "static")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_on_several_devices(kernel, expansions, monkeypatch, family):
    """accelerate gives each module a `forward` of its own, which moves its inputs and calls the one that it found."""

    def new_forward(module, *args, **kwargs):
        return module._old_forward(*args, **kwargs)

    new_forward.__module__ = "accelerate.hooks"
    eager, ours = latent_twins(kernel, family, "cpu")
    earlier = internal(kernel, "_transformers.latent_layers")._indexer_forwards
    for module in ours.model.layers.modules():
        module._hf_hook = type("AlignDevicesHook", (), {})()
        module._old_forward = earlier.get(type(module), type(module).forward).__get__(module)
        module.forward = partial(new_forward, module)
    expected = decode(eager)
    kernel.use_in_transformers(ours)
    monkeypatch.setattr(torch.nn.functional, "relu", None)  # transformers' own indexer would need it.
    assert_close(decode(ours), expected)
    assert is_absorbed(ours, expansions)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_hook_that_lists_a_key_twice_or_one_that_is_not_there(kernel, in_place):
    def hook(indexer, arguments, indices):
        indices = indices if in_place else indices.clone()
        indices.copy_(indices.sort().values)  # The two attentions list their keys in different orders.
        indices[..., 0] = indices[..., 3]
        indices[..., 1] = 14
        return indices

    models = latent_twins(kernel, "glm_moe_dsa", "cpu")
    for model in models:
        layers(model)[0].indexer.register_forward_hook(hook)
    assert_close(decode(models[1]), decode(models[0]))


def test_a_choice_that_is_replaced_later(kernel, monkeypatch):
    models = latent_twins(kernel, "deepseek_v32", "cpu")
    family = sys.modules[type(models[0]).__module__]
    select = family.select_topk_indices
    monkeypatch.setattr(family, "select_topk_indices", lambda scores, budget: select(scores, budget - 2))
    assert_close(decode(models[1]), decode(models[0]))


def test_dropout_takes_the_expanded_keys(kernel, expansions):
    _, ours = latent_twins(kernel, "deepseek_v32", "cpu", attention_dropout=0.5)
    assert is_absorbed(ours, expansions)
    ids = tiny_prompts("cpu")["input_ids"]
    assert not torch.allclose(ours.train()(ids).logits, ours(ids).logits, atol=1e-2)


@pytest.mark.parametrize("family", FAMILIES)
def test_copying_saving_and_switching_back(kernel, expansions, tmp_path, family):
    eager, ours = latent_twins(kernel, family, "cpu")
    expected = decode(eager)
    file = io.BytesIO()
    torch.save(ours, file)
    copies = [copy.deepcopy(ours), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    ours.save_pretrained(tmp_path)
    ours.set_attn_implementation("eager")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    for model in (ours, loaded):
        assert torch.equal(decode(model), expected)
    for layer in layers(ours):
        layer.kv_b_proj.weight.zero_()
    for model in copies:
        assert_close(decode(model), expected)
        assert is_absorbed(model, expansions)


def test_a_digest_follows_only_what_code_does(kernel):
    def first(x, scale=1):
        return x * scale

    def reworded(x: int, scale: int = 1) -> int:
        """It is the same."""
        return x * scale  # So is this.

    def other(x, scale=2):
        return x * scale

    digest = internal(kernel, "_transformers.vouching").digest
    assert digest(first) == digest(reworded) == digest(torch.no_grad()(first)) != digest(other)
    assert digest(wraps(first)(lambda x: -first(x))) is digest(len) is digest(None) is None


LOOKUP = "attention_interface: Callable = "
OUTPUT = "attn_output = self.o_proj("


@pytest.mark.parametrize(
    ("old", "new", "harmless"),
    [
        ("cache.update(", "cache.append(", True),
        ("scaling=self.scaling", "scaling=self.scaling, softcap=None", True),
        (LOOKUP, f"query_states = 2 * query_states; {LOOKUP}", True),
        (LOOKUP, f"value_states = 2 * value_states; {LOOKUP}", False),
        (LOOKUP, f"attention_mask = attention_mask.triu(-9); {LOOKUP}", False),
        (LOOKUP, f"topk_indices = topk_indices[..., :2]; {LOOKUP}", False),
        (OUTPUT, f"self.seen = key_states.shape[2]; {OUTPUT}", False),
        (OUTPUT, f"self.keys = self.expand_kv(k_pass, k_rot)[0]; {OUTPUT}", False),
        (OUTPUT, f"self.mask = attention_mask; {OUTPUT}", False),
        (" indices=topk_indices,", " indices=topk_indices[..., :2],", False),
        ("self.config._attn_implementation", "'eager'", False),
    ],
)
def test_what_another_release_may_change_in_a_layer(kernel, tmp_path, old, new, harmless):
    source = dedent(inspect.getsource(DeepseekV32Attention.forward))
    source = source[source.index("def forward") :]
    assert source.count(old) == 1
    (tmp_path / "layer.py").write_text("from __future__ import annotations\n" + source.replace(old, new))
    forward = runpy.run_path(tmp_path / "layer.py")["forward"]
    assert internal(kernel, "_transformers.vouching").only_hands_on(forward) == harmless


def test_a_layer_of_another_release_is_left_alone(kernel, caplog, monkeypatch):
    family = type(sys)("family")

    class Attention(torch.nn.Module):
        def expand_kv(self, latent, rope):
            return latent, rope

        def forward(self, x):
            return x

    class Indexer(torch.nn.Module):
        forward = Attention.forward

    vars(family).update(Attention=Attention, Indexer=Indexer)
    before = Attention.expand_kv, Indexer.forward
    monkeypatch.setattr(transformers.logging.get_logger("transformers"), "propagate", True)
    internal(kernel, "_transformers.latent_layers").extend_family("deepseek_v32", family)
    assert (Attention.expand_kv, Indexer.forward) == before
    assert all(f"hydra does not know the code of {name}" in caplog.text for name in ("Attention", "Indexer"))
