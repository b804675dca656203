"""`use_in_transformers`: the results of whole models, what is fused in them, and what is left alone."""

import copy
import sys
from functools import partial
from types import MethodType
from unittest.mock import Mock

import pytest
import torch
from fp8_models import (
    FP8Linear,
    assert_as_accurate,
    assert_right,
    finegrained_fp8,
    logits_of,
    make_config,
    make_ids,
    make_model,
    quantisings,
    randomise,
    reference_kernels,
    row_errors,
    switched_and_plain,
    transformers,
)
from fp8_models import no_downloaded_kernels as no_downloaded_kernels
from kernels import Mode, kernelize, use_kernel_mapping

# How often a layer of each family quantises, and in which way. The models with latent attention have two layers.
LLAMA = {"rms_norm": 2, "silu_mul": 1, "linear": 1}
GEMMA = {"rms_norm": 2, "linear": 2}
NORM_APART = {"quantize": 2, "silu_mul": 1, "linear": 1}
MERGED = {"rms_norm": 2, "silu_mul_merged": 1, "linear": 1}
EXPERTS = {"rms_norm": 1, "quantize": 1, "silu_mul_merged": 1, "linear": 1}
SHARED_EXPERTS = EXPERTS | {"quantize": 2, "silu_mul": 1}
FAMILIES = {
    "arcee": GEMMA,
    "cohere": NORM_APART,
    "deepseek_v3": {"rms_norm": 3, "quantize": 2, "silu_mul": 2, "silu_mul_merged": 1, "linear": 6},
    "gemma": GEMMA,
    "gemma2": GEMMA,
    "gemma3_text": GEMMA,
    "glm4": MERGED,
    "glm4_moe": SHARED_EXPERTS,
    "granite": LLAMA,
    "helium": LLAMA,
    "llama": LLAMA,
    "mistral": LLAMA,
    "mixtral": EXPERTS,
    "olmo2": NORM_APART,
    "olmoe": EXPERTS,
    "phi3": MERGED,
    "qwen2": LLAMA,
    "qwen2_moe": SHARED_EXPERTS | {"linear": 2},
    "qwen3": LLAMA,
    "qwen3_moe": EXPERTS,
    "smollm3": LLAMA,
    "stablelm": NORM_APART,
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_is_fused_and_as_accurate_as_unfused(kernel, device, family):
    model, plain = switched_and_plain(kernel, make_model(family, device))
    ids = make_ids(device)
    assert_right(model, plain, ids)
    assert quantisings(model, ids) == FAMILIES[family]
    assert model.fp8_report.left_alone == {}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "helium", "phi3"])
def test_fusions_round_where_the_unfused_model_does(kernel, family, dtype):
    """Most tokens then get the very same codes. One rounding more or less moves them all, by over 1%."""
    model = make_model(family, dtype=dtype, rms_norm_eps=0.25, attention_bias=True, mlp_bias=True)
    model, plain = switched_and_plain(kernel, model)
    ids = make_ids(batch=32, tokens=1)
    with reference_kernels():
        assert row_errors(logits_of(model, ids), logits_of(plain, ids)).median() <= 0.002


@pytest.mark.parametrize("scale_dtype", [torch.bfloat16, torch.float8_e8m0fnu])
def test_deepseek_with_narrow_scales(kernel, device, scale_dtype):
    scale_fmt = "float" if scale_dtype == torch.bfloat16 else "ue8m0"
    model = make_model("deepseek_v3", device, quantization={"scale_fmt": scale_fmt})
    for name, parameter in model.named_parameters():
        if name.endswith("_scale_inv"):
            parameter.data = parameter.data.to(scale_dtype)
    assert model.model.layers[0].self_attn.kv_a_proj_with_mqa.weight.shape == (576, 256)
    assert_right(*switched_and_plain(kernel, model), make_ids(device))


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "deepseek_v3"])
def test_generating_gives_the_logits_of_one_whole_pass(kernel, device, family):
    model, plain = switched_and_plain(kernel, make_model(family, device))
    options = {"max_new_tokens": 6, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    generated = model.generate(make_ids(device, batch=4, tokens=5), **options)
    steps = torch.stack(generated.logits, 1)
    assert_as_accurate(steps, lambda: logits_of(plain, generated.sequences)[:, 4:-1].float())


def test_the_report_says_what_happened_to_each_module(kernel):
    model = make_model("qwen3_moe", num_hidden_layers=2)
    assert kernel.use_in_transformers(model) is model
    report = model.fp8_report
    assert len(report.replaced) == 10
    assert report.replaced["model.layers.1.mlp.experts"] == "fp8_grouped_linear, with SiLU fused"
    assert report.fused["model.layers.0.input_layernorm"] == "RMSNorm for q_proj, k_proj, v_proj"
    assert "read by mlp" in report.not_fused["model.layers.0.post_attention_layernorm"]
    assert "\n  2 x model.layers.*.self_attn.o_proj: fp8_linear\n" in str(report)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize(
    ("quantization", "reason"),
    [
        ({"weight_block_size": None}, "one scale for each tensor"),
        ({"weight_block_size": (64, 128)}, r"its blocks are \[64, 128\]"),
        ({"activation_scheme": "static"}, "static scale"),
    ],
)
def test_other_quantisations_are_left_alone(kernel, family, quantization, reason):
    model = make_model(family, quantization=quantization)
    with pytest.warns(UserWarning, match=reason):
        kernel.use_in_transformers(model)
    assert model.fp8_report.replaced == model.fp8_report.fused == {}
    assert not any("forward" in vars(module) for module in model.modules())


class Doubled(FP8Linear):
    def forward(self, input):
        return 2 * super().forward(input)


class Shard(torch.nn.Parameter):
    pass


def subclass(layer):
    layer.__class__ = Doubled


def replace_forward(layer):
    layer.forward = partial(lambda layer, x: -FP8Linear.forward(layer, x), layer)


def add_scale(layer):
    layer.register_buffer("input_scale", torch.ones(1))


def keep_in_bf16(layer):
    layer.weight = torch.nn.Parameter(layer.weight.bfloat16() / 1024)


def widen_scales(layer):
    layer.weight_scale_inv.data = layer.weight_scale_inv.data.half()


def shard(layer):
    layer.weight_scale_inv = Shard(layer.weight_scale_inv.data)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (subclass, "it is a Doubled"),
        (replace_forward, "replaced its forward"),
        (add_scale, "its input_scale is unknown"),
        (keep_in_bf16, "its weight is torch.bfloat16"),
        (widen_scales, "its weight_scale_inv is torch.float16"),
        (shard, "is a Shard"),
    ],
)
def test_one_odd_layer_is_left_alone_and_gets_a_tensor(kernel, device, change, reason):
    model = make_model("llama", device)
    change(model.model.layers[0].self_attn.k_proj)
    ids = make_ids(device)
    with pytest.warns(UserWarning, match=f"k_proj: .*{reason}"):
        model, plain = switched_and_plain(kernel, model)
    assert list(model.fp8_report.left_alone) == ["model.layers.0.self_attn.k_proj"]
    with reference_kernels():
        assert_right(model, plain, ids)
        assert quantisings(model, ids)["rms_norm"] == 1


def test_a_width_that_is_no_multiple_of_128_is_left_alone(kernel, device):
    with pytest.warns(UserWarning, match=r"down_proj: its weight is \[256, 192\]"):
        model, plain = switched_and_plain(kernel, make_model("llama", device, intermediate_size=192))
    with reference_kernels() as calls:
        logits_of(model, make_ids(device))
        assert calls.call_count == 1
        assert_right(model, plain, make_ids(device))


def grouped_linear():
    return randomise(finegrained_fp8.FP8GroupedLinear(128, 256, n_groups=2, block_size=(128, 128)))


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: torch.nn.Sequential(grouped_linear()), "it is a FP8GroupedLinear"),
        (lambda: make_model(device="meta"), "offloaded"),
        (lambda: make_model(dtype=torch.float32), "neither bf16 nor fp16"),
        (lambda: make_model("qwen3_moe", moe_intermediate_size=192), r"its down_proj is \[4, 256, 192\]"),
        (lambda: make_model("qwen3_moe", quantization={"expert_dtype": "fp4"}), "its gate_up_proj is torch.int8"),
    ],
)
def test_what_cannot_be_served_keeps_its_forward(kernel, make, reason):
    model = make()
    with pytest.warns(UserWarning, match=reason):
        kernel.use_in_transformers(model)
    assert not any("forward" in vars(model.get_submodule(name)) for name in model.fp8_report.left_alone)


@pytest.mark.parametrize(("family", "name"), [("llama", "mlp.up_proj"), ("deepseek_v3", "self_attn.kv_b_proj")])
def test_an_input_in_fp32_goes_to_transformers_unless_autocast_is_on(kernel, device, family, name):
    layer = kernel.use_in_transformers(make_model(family, device)).model.layers[0].get_submodule(name)
    x = torch.randn(3, layer.in_features, device=device)
    with reference_kernels() as calls:
        assert layer(x).dtype == torch.float32
        with torch.autocast(device, torch.bfloat16):
            result = layer(x)
    assert calls.call_count == 1
    assert torch.equal(result, layer(x.bfloat16()))


def test_anything_but_an_fp8_model_is_refused(kernel):
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got str"):
        kernel.use_in_transformers("Qwen/Qwen3-8B-FP8")
    model = transformers.AutoModelForCausalLM.from_config(make_config("llama"))
    with pytest.raises(ValueError, match="model has none of transformers' FP8 layers"):
        kernel.use_in_transformers(model)
    assert not hasattr(model, "fp8_report")


def test_a_failure_while_planning_changes_nothing(kernel, monkeypatch):
    kernel.use_in_transformers(make_model())
    switching = sys.modules[f"{kernel.use_in_transformers.__module__}.switching"]
    monkeypatch.setattr(switching, "plan_norm", lambda *_: 1 / 0)
    model = make_model()
    with pytest.raises(ZeroDivisionError):
        kernel.use_in_transformers(model)
    assert not any("forward" in vars(module) for module in model.modules())


def test_other_models_in_the_process_stay_on_transformers_kernels(kernel):
    _, plain = switched_and_plain(kernel, make_model("deepseek_v3", first_k_dense_replace=2))
    with reference_kernels() as calls:
        logits_of(plain, make_ids())
    assert calls.call_count == 16


def lend_layer(kernel, model, device, monkeypatch):
    """Mark transformers' layer as `replace_kernel_forward_from_hub` does, but only for this test."""
    monkeypatch.setattr(FP8Linear, "kernel_layer_name", "FP8Linear", raising=False)
    repository = Mock(load=lambda: kernel.layers.FP8Linear, spec=["load"])
    with use_kernel_mapping({"FP8Linear": {device: repository}}, inherit_mapping=False):
        return kernelize(model, mode=Mode.INFERENCE, device=device)


@pytest.mark.filterwarnings("ignore:\\s*No kernel mapping")
def test_kernelize_replaces_each_layer_of_a_marked_class(kernel, device, monkeypatch):
    plain = make_model("llama", device, num_hidden_layers=2)
    model = lend_layer(kernel, copy.deepcopy(plain), device, monkeypatch)
    ids = make_ids(device)
    assert quantisings(model, ids) == {"linear": 14}
    assert_right(model, plain, ids)


class HubNorm(torch.nn.Module):
    def forward(self, hidden_states):
        return type(self).forward(self, hidden_states)


class HubSiLU(torch.nn.Module):
    def forward(self, input):
        return torch.nn.functional.silu(input)


class Repository:
    def __init__(self, layer):
        self.layer_name = layer.__name__
        self.layer = layer

    def load(self):
        return self.layer


@pytest.mark.filterwarnings("ignore:\\s*No kernel mapping")
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_the_hub_layers_of_a_loaded_model_are_fused_too(kernel, device, family, tmp_path):
    """On a GPU, `from_pretrained` kernelizes by default."""
    model, plain = switched_and_plain(kernel, make_model(family, device))
    mapping = {"RMSNorm": {device: Repository(HubNorm)}, "SiLU": {device: Repository(HubSiLU)}}
    with use_kernel_mapping(mapping, inherit_mapping=False):
        loaded = kernelize(copy.deepcopy(plain), mode=Mode.INFERENCE, device=device)
    norm = loaded.model.layers[0].input_layernorm
    assert norm.forward.__func__ is HubNorm.forward
    kernel.use_in_transformers(loaded)
    ids = make_ids(device)
    fused = quantisings(model, ids)
    assert loaded.fp8_report == model.fp8_report and quantisings(loaded, ids) == fused
    assert torch.equal(logits_of(torch.compile(loaded, fullgraph=True, backend="eager"), ids), logits_of(model, ids))

    torch.save(loaded, tmp_path / "model.pt")
    assert quantisings(torch.load(tmp_path / "model.pt", weights_only=False), ids) == fused

    norm.forward = MethodType(partial(HubNorm.forward), norm)
    assert quantisings(loaded, ids).get("rms_norm", 0) == fused["rms_norm"] - 1


def test_data_parallel_gets_no_replica_that_would_use_the_originals_weights(kernel):
    layer = kernel.use_in_transformers(make_model()).model.layers[0].mlp.down_proj
    with pytest.raises(NotImplementedError, match="DistributedDataParallel"):
        layer._replicate_for_data_parallel()


def test_kernelize_refuses_transformers_grouped_layer(kernel, monkeypatch):
    layer = lend_layer(kernel, grouped_linear(), "cpu", monkeypatch)
    with pytest.raises(ValueError, match="cannot stand in for FP8GroupedLinear"):
        layer(torch.randn(3, 2, 128, dtype=torch.bfloat16))
