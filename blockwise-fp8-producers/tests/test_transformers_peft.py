"""Checkpoints, LoRA and several devices, through the real `from_pretrained`, PEFT and accelerate."""

import copy
from importlib import import_module

import pytest
import torch
from fp8_models import (
    assert_right,
    logits_of,
    make_ids,
    make_model,
    quantisings,
    reference_kernels,
    switched_and_plain,
    transformers,
)
from fp8_models import no_downloaded_kernels as no_downloaded_kernels

FineGrainedFP8HfQuantizer = import_module("transformers.quantizers.quantizer_finegrained_fp8").FineGrainedFP8HfQuantizer

hooks = pytest.importorskip("accelerate.hooks")
peft = pytest.importorskip("peft")


@pytest.mark.parametrize(
    ("family", "scale_fmt"), [("qwen3", "float"), ("qwen3_moe", "float"), ("deepseek_v3", "ue8m0")]
)
def test_a_switched_model_saves_a_checkpoint_that_loads_and_switches(
    kernel, device, tmp_path, monkeypatch, family, scale_fmt
):
    # Without a recent GPU, this would have the checkpoint dequantised.
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *args, **kwargs: None)
    model, plain = switched_and_plain(kernel, make_model(family, device, quantization={"scale_fmt": scale_fmt}))
    model.save_pretrained(tmp_path)
    options = {"dtype": torch.bfloat16, "device_map": device, "use_kernels": False}  # A GPU would download some.
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **options)
    kernel.use_in_transformers(loaded)
    ids = make_ids(device)
    assert loaded.fp8_report == model.fp8_report
    assert quantisings(loaded, ids) == quantisings(model, ids)
    assert_right(loaded, plain, ids)


def with_lora(model, targets):
    """The same seed gives each model the same adapters, and they start out with an effect."""
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False))


def lora_pair(kernel, model, targets, is_later):
    plain = with_lora(copy.deepcopy(model), targets)
    if is_later:
        return with_lora(kernel.use_in_transformers(model), targets), plain
    return kernel.use_in_transformers(with_lora(model, targets)), plain


def gradients(model, ids):
    model.train()(ids, labels=ids, use_cache=False).loss.backward()
    return {name: x.grad for name, x in model.named_parameters() if x.requires_grad}


@pytest.mark.parametrize("is_later", [False, True])
def test_adapters_take_effect_and_only_end_the_fusions_that_feed_them(kernel, device, is_later):
    model, plain = lora_pair(kernel, make_model("llama", device), ["q_proj", "v_proj"], is_later)
    ids = make_ids(device)
    assert_right(model.eval(), plain.eval(), ids)
    assert quantisings(model, ids) == {"rms_norm": 1, "silu_mul": 1, "linear": 4}


@pytest.mark.parametrize("is_later", [False, True])
@pytest.mark.parametrize(
    ("family", "targets"),
    [("llama", ["q_proj", "down_proj"]), ("qwen3_moe", ["v_proj"]), ("deepseek_v3", ["kv_a_proj_with_mqa"])],
)
def test_lora_gets_the_gradients_of_transformers_own_layers(kernel, device, family, targets, is_later):
    """Each token goes to all experts, so that no rounding changes the routing. On a GPU, most codes round anew."""
    model, plain = lora_pair(kernel, make_model(family, device, num_experts_per_tok=4), targets, is_later)
    ids = make_ids(device)
    results = gradients(model, ids)
    with reference_kernels():
        wanted = gradients(plain, ids)
    assert results.keys() == wanted.keys() != set()
    for name, result in results.items():
        assert (result - wanted[name]).norm() <= (0.2 if device == "cuda" else 0.1) * wanted[name].norm(), name


def test_lora_on_experts_says_which_targets_to_drop(kernel):
    model = with_lora(kernel.use_in_transformers(make_model("qwen3_moe")), "all-linear")
    with pytest.raises(NotImplementedError, match="keep them out of LoRA's target_modules"):
        gradients(model, make_ids())


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_does_not_change_the_gradients(kernel, device, use_reentrant):
    model = with_lora(kernel.use_in_transformers(make_model("qwen2_moe", device)), ["q_proj"])
    checkpointed = copy.deepcopy(model)
    checkpointed.activation_checkpointing_enable({"use_reentrant": use_reentrant})
    checkpointed.enable_input_require_grads()
    ids = make_ids(device)
    wanted = gradients(model, ids)
    results = gradients(checkpointed, ids)
    assert len(results) == 2
    for name, result in results.items():
        assert (result - wanted[name]).norm() <= 0.01 * wanted[name].norm(), name


def test_a_norms_weight_gets_its_gradient(kernel, device):
    pair = switched_and_plain(kernel, make_model("llama", device))
    ids = make_ids(device)
    results = []
    for model in pair:
        weight = model.model.layers[0].input_layernorm.weight.requires_grad_()
        with reference_kernels():
            results += torch.autograd.grad(model(ids, labels=ids).loss, weight)
    assert (results[0] - results[1]).norm() <= 0.1 * results[1].norm()


@pytest.mark.parametrize("is_later", [False, True])
def test_layers_run_behind_the_hooks_that_move_tensors_between_gpus(kernel, device, is_later):
    model = make_model("deepseek_v3", device)
    plain = copy.deepcopy(model)
    if is_later:
        kernel.use_in_transformers(model)
    hooks.attach_execution_device_hook(model, torch.device(device))
    if not is_later:
        kernel.use_in_transformers(model)
    ids = make_ids(device)
    assert_right(model, plain, ids)
    assert torch.equal(logits_of(model, ids.cpu()), logits_of(model, ids))


def test_offloaded_layers_are_left_alone(kernel):
    model = make_model()
    plain = copy.deepcopy(model)
    hooks.attach_align_device_hook(model.model.layers[0].mlp, torch.device("cpu"), offload=True)
    with pytest.warns(UserWarning, match="up_proj: its weight is offloaded"):
        kernel.use_in_transformers(model)
    assert len(model.fp8_report.left_alone) == 3
    with reference_kernels():
        assert_right(model, plain, make_ids())
