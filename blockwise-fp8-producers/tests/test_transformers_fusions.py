"""A fusion is made only while nothing can tell: other readers, hooks, changes to the modules, and odd code."""

import copy
import gc
import inspect
import io
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import pytest
import torch
from fp8_models import (
    FP8Linear,
    Operators,
    assert_right,
    finegrained_fp8,
    logits_of,
    make_ids,
    make_model,
    quantisings,
    randomise,
    reference_kernels,
    row_errors,
    switched_and_plain,
)
from fp8_models import no_downloaded_kernels as no_downloaded_kernels
from torch import nn

LlamaRMSNorm = import_module("transformers.models.llama.modeling_llama").LlamaRMSNorm

FUSED = {"rms_norm": 2, "silu_mul": 1, "linear": 1}
PARTS = ["input_layernorm", "self_attn", "self_attn.k_proj", "mlp", "mlp.up_proj", "mlp.act_fn", "mlp.down_proj"]


def halve_input_in_place(module, args, kwargs):
    (args[0] if args else kwargs["hidden_states"]).mul_(0.5)


def add_pre_hook(module):
    module.register_forward_pre_hook(halve_input_in_place, with_kwargs=True)


def add_hook(module):
    def negate(module, args, kwargs, result):
        assert isinstance(args[0] if args else kwargs["hidden_states"], torch.Tensor)
        return (-result[0], *result[1:]) if isinstance(result, tuple) else -result

    module.register_forward_hook(negate, with_kwargs=True)


def wrap_forward(module):
    forward = module.forward

    def halved(*args, **kwargs):
        halve_input_in_place(module, args, kwargs)
        return forward(*args, **kwargs)

    module.forward = halved


@pytest.mark.filterwarnings("ignore:these FP8 layers stay")
@pytest.mark.parametrize("is_later", [False, True])
@pytest.mark.parametrize("change", [add_pre_hook, add_hook, wrap_forward])
@pytest.mark.parametrize("part", PARTS)
def test_hooks_and_wrappers_take_effect(kernel, part, change, is_later):
    model = make_model()
    plain = copy.deepcopy(model)
    if is_later:
        kernel.use_in_transformers(model)
    for each in (model, plain):
        change(each.model.layers[0].get_submodule(part))
    if not is_later:
        kernel.use_in_transformers(model)
    with reference_kernels():
        assert_right(model, plain, make_ids())


def test_a_global_hook_sees_each_module_and_fusions_return_without_it(kernel):
    model, plain = switched_and_plain(kernel, make_model())
    ids = make_ids()
    seen = []
    with nn.modules.module.register_module_forward_pre_hook(lambda x, args: seen.append((type(x), *map(type, args)))):
        logits_of(model, ids)
        count = len(seen)
        with reference_kernels():
            logits_of(plain, ids)
    assert seen[:count] == seen[count:]
    assert quantisings(model, ids) == FUSED


def test_hidden_states_and_attentions_are_recorded_without_ending_the_fusions(kernel, device):
    model, plain = switched_and_plain(kernel, make_model("llama", device))
    ids = make_ids(device)
    outputs = []
    for each in (model, plain):
        each.set_attn_implementation("eager")
        with torch.no_grad(), reference_kernels():
            output = each(ids, output_hidden_states=True, output_attentions=True)
        outputs.append([*output.hidden_states, *output.attentions])
    assert len(outputs[0]) == 3
    for result, wanted in zip(*outputs, strict=True):
        assert row_errors(result, wanted).median() <= 0.04
    assert quantisings(model, ids) == FUSED


@torch.no_grad()
def test_a_fused_norm_still_gives_other_callers_a_tensor(kernel):
    model, plain = switched_and_plain(kernel, make_model())
    x = torch.randn(3, 256, dtype=torch.bfloat16)
    assert torch.equal(model.model.layers[0].input_layernorm(x), plain.model.layers[0].input_layernorm(x))


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base

    def forward(self, x):
        return self.base(x) + x[..., :1]


def adapt(layer, patch):
    layer.self_attn.v_proj = Adapted(layer.self_attn.v_proj)
    layer.mlp.down_proj = Adapted(layer.mlp.down_proj)


def swap_activation(layer, patch):
    layer.mlp.act_fn = nn.Tanh()


def swap_norm(layer, patch):
    layer.input_layernorm = nn.Identity()


def change_eps(layer, patch):
    layer.input_layernorm.variance_epsilon = 3.0


def change_weights(layer, patch):
    layer.input_layernorm.weight.neg_()
    layer.mlp.up_proj.weight_scale_inv = nn.Parameter(layer.mlp.up_proj.weight_scale_inv * 3)


def widen_norm(layer, patch):
    layer.post_attention_layernorm.float()
    layer.mlp.register_forward_hook(lambda module, args, result: result.bfloat16())


def patch_norm_class(layer, patch):
    patch.setattr(type(layer.input_layernorm), "forward", lambda self, x: x.tanh())


def patch_mlp_class(layer, patch):
    patch.setattr(type(layer.mlp), "forward", lambda self, x: self.down_proj(self.up_proj(x)) - x)


@pytest.mark.parametrize("is_later", [False, True])
@pytest.mark.parametrize(
    "change",
    [adapt, swap_activation, swap_norm, change_eps, change_weights, widen_norm, patch_norm_class, patch_mlp_class],
)
def test_changes_to_a_model_take_effect(kernel, monkeypatch, change, is_later):
    model = make_model()
    plain = copy.deepcopy(model)
    if is_later:
        kernel.use_in_transformers(model)
    for each in (model, plain):
        change(each.model.layers[0], monkeypatch)
    if not is_later:
        kernel.use_in_transformers(model)
    with reference_kernels():
        assert_right(model, plain, make_ids())


def test_gemmas_helper_method_counts_as_its_code(kernel, monkeypatch):
    model, plain = switched_and_plain(kernel, make_model("gemma"))
    monkeypatch.setattr(type(model.model.norm), "_norm", lambda self, x: x.tanh())
    assert_right(model, plain, make_ids())
    assert "rms_norm" not in quantisings(model, make_ids())


def test_a_second_call_plans_anew(kernel):
    model = kernel.use_in_transformers(make_model())
    ids = make_ids()
    before = logits_of(model, ids)
    assert torch.equal(logits_of(kernel.use_in_transformers(model), ids), before)
    layer = model.model.layers[0].mlp.up_proj
    layer.activation_scheme = "static"
    with pytest.warns(UserWarning, match="up_proj: its activations have a static scale"):
        kernel.use_in_transformers(model)
    assert "forward" not in vars(layer)


def test_a_second_call_gives_back_the_projection_of_a_latent_cache(kernel):
    model, plain = switched_and_plain(kernel, make_model("deepseek_v3"))
    layers = [each.model.layers[0].self_attn.kv_b_proj for each in (model, plain)]
    for layer in layers:
        layer.activation_scale = nn.Parameter(torch.tensor(0.001), requires_grad=False)
    with pytest.warns(UserWarning, match="kv_b_proj"):
        kernel.use_in_transformers(model)
    x = torch.randn(3, 512, dtype=torch.bfloat16)
    with reference_kernels():
        assert torch.equal(layers[0](x), layers[1](x))


def test_a_process_that_only_unpickles_a_model_runs_all_of_it_on_the_kernel(kernel, monkeypatch):
    model = kernel.use_in_transformers(make_model("deepseek_v3"))
    ids = make_ids()
    wanted = logits_of(model, ids)
    latent = sys.modules[f"{kernel.use_in_transformers.__module__}.latent"]
    monkeypatch.setattr(finegrained_fp8, "fp8_linear", inspect.unwrap(finegrained_fp8.fp8_linear))
    latent._wrap_fp8_linear.cache_clear()
    assert torch.equal(logits_of(pickled(model), ids), wanted)


def pickled(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_is_fused_and_has_its_own_weights(kernel, device, duplicate):
    model = make_model("deepseek_v3")
    keys = list(model.state_dict())
    other = duplicate(kernel.use_in_transformers(model)).to(device)
    ids = make_ids(device)
    wanted = logits_of(model.to(device), ids)
    counts = quantisings(model, ids)
    for parameter in model.parameters():
        parameter.data = torch.zeros_like(parameter)
    assert torch.equal(logits_of(other, ids), wanted)
    assert quantisings(other, ids) == counts
    assert list(other.state_dict()) == keys


@pytest.mark.parametrize("duplicate", [lambda model: model, copy.deepcopy, pickled])
@pytest.mark.parametrize("family", ["cohere", "deepseek_v3"])
def test_dropping_a_model_frees_its_weights_at_once(kernel, device, family, duplicate):
    model = duplicate(kernel.use_in_transformers(make_model(family, device)))
    logits_of(model, make_ids(device))
    weights = [weakref.ref(x) for x in model.parameters()]
    gc.collect()
    gc.disable()
    try:
        del model
        assert sum(weight() is not None for weight in weights) == 0
    finally:
        gc.enable()


def test_a_forward_that_outlives_its_module_says_so(kernel):
    forward = kernel.use_in_transformers(make_model()).model.layers[0].mlp.forward
    gc.collect()
    with pytest.raises(ReferenceError, match="keep the module"):
        forward(torch.zeros(1, 256, dtype=torch.bfloat16))


def test_threads_share_a_model(kernel, device):
    model = kernel.use_in_transformers(make_model("qwen2_moe", device))
    prompts = [make_ids(device, tokens=3 + place % 3) for place in range(16)]
    wanted = [logits_of(model, ids) for ids in prompts]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda ids: logits_of(model, ids), prompts))
    assert all(map(torch.equal, results, wanted))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = LlamaRMSNorm(128)
        self.a = FP8Linear(128, 128, block_size=(128, 128))
        self.b = FP8Linear(128, 128, block_size=(128, 128))
        self.flag = False

    def forward(self, x):
        y = self.norm(x)
        return self.a(y) + self.b(input=y).view(y.size(0), y.shape[-1]).to(y.device, y.dtype)


class Nested(Block):
    def forward(self, x):
        return self.a(self.norm(x))


class BothBranches(Block):
    def forward(self, x):
        x = self.norm(x)
        if self.flag:
            return self.a(x)
        else:
            x = self.b(x)
        return x * 2


class OneBranch(Block):
    def forward(self, x):
        x = self.norm(x)
        if self.flag:
            x = self.a(x)
        return x * 2


class AfterBranch(Block):
    def forward(self, x):
        if not self.flag:
            x = self.norm(x)
            y = self.a(x)
        return x + y


class Residual(Block):
    def forward(self, x):
        x = self.norm(x)
        return x + self.a(x)


class InPlace(Block):
    def forward(self, x):
        first = self.a(x)
        x *= 2
        return first + self.b(x)


class Alias(Block):
    def forward(self, x):
        alias = y = self.norm(x)
        first = self.a(y)
        alias.neg_()
        return first + self.b(y)


class Loop(Block):
    def forward(self, x):
        y = x
        for _ in range(2):
            x = x + y
            y = self.norm(x)
            x = self.a(y)
        return x


class Closure(Block):
    def forward(self, x):
        def later():
            return y

        y = self.norm(x)
        return self.a(y) + later()


class Inherits(Block):
    def forward(self, x):
        return super().forward(x) + self.a(self.norm(x))


class Stores(Block):
    def forward(self, x):
        self.flag = True
        return self.a(self.norm(x))


class Twice(Block):
    def forward(self, x):
        return self.a(self.norm(x)) + self.norm(x)


@pytest.mark.parametrize(
    "kind",
    [
        Block,
        Nested,
        BothBranches,
        OneBranch,
        AfterBranch,
        Residual,
        InPlace,
        Alias,
        Loop,
        Closure,
        Inherits,
        Stores,
        Twice,
    ],
)
@torch.no_grad()
def test_a_value_is_quantised_early_only_if_linear_layers_alone_read_it(kernel, kind):
    block, plain = switched_and_plain(kernel, kind().apply(randomise).eval())
    x = torch.randn(9, 128, dtype=torch.bfloat16)
    with Operators() as operators:
        result = block(x.clone())
    with reference_kernels():
        assert row_errors(result, plain(x.clone())).median() <= 0.002
    assert operators.counts["rms_norm"] == (kind in (Block, Nested, BothBranches))
    assert operators.counts["quantize"] == 0
    assert block.flag == plain.flag


class WithGradients(Block):
    def forward(self, x):
        with torch.enable_grad():
            return self.a(x) + self.b(x) + self.norm.weight


class WithAutocast(Block):
    def forward(self, x):
        y = self.norm(x)
        with torch.autocast("cpu", torch.float16):
            return self.a(y)


def test_gradients_that_a_forward_turns_on_reach_its_input(kernel):
    block, plain = switched_and_plain(kernel, WithGradients().apply(randomise).eval())
    x = torch.randn(9, 128, dtype=torch.bfloat16, requires_grad=True)
    with torch.no_grad(), reference_kernels():
        results = [each(x) for each in (block, plain)]
    result, wanted = (torch.autograd.grad(y, x, x.detach())[0] for y in results)
    assert row_errors(result, wanted).max() <= 0.02


@torch.no_grad()
def test_autocast_that_a_forward_turns_on_takes_effect(kernel):
    block = kernel.use_in_transformers(WithAutocast().apply(randomise).eval())
    x = torch.randn(9, 128, dtype=torch.bfloat16)
    assert torch.equal(block(x), block.a(block.norm(x).half()))


def test_a_class_without_source_is_not_fused(kernel):
    kind = type("Typed", (Block,), {"forward": eval("lambda self, x: self.a(self.norm(x))")})
    block = kernel.use_in_transformers(kind().apply(randomise))
    assert "cannot be read" in block.fp8_report.not_fused["norm"]
    assert list(block.fp8_report.replaced) == ["a", "b"]
