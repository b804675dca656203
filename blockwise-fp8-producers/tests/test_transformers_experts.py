"""FP8 experts by themselves, beside transformers' own loop over them."""

import pytest
import torch
from fp8_models import (
    FP8Experts,
    Operators,
    dequantise,
    make_config,
    make_model,
    randomise,
    reference_kernels,
    row_errors,
    switched_and_plain,
)
from fp8_models import no_downloaded_kernels as no_downloaded_kernels

COUNT = 6


def make_experts(device, **attributes):
    config = make_config("qwen3_moe", num_experts=COUNT)
    config._experts_implementation = "eager"
    experts = FP8Experts(config, block_size=(128, 128))
    for name, value in attributes.items():
        setattr(experts, name, value)
    if not experts.has_gate:
        experts.up_proj = torch.nn.Parameter(experts.gate_up_proj[:, :128].clone())
        experts.up_proj_scale_inv = torch.nn.Parameter(experts.gate_up_proj_scale_inv[:, :1].clone())
        del experts.gate_up_proj, experts.gate_up_proj_scale_inv
    return randomise(experts).eval().to(device)


def make_call(device, tokens=33, top_k=3, choices=COUNT, dtype=torch.bfloat16):
    index = torch.rand(tokens, choices).argsort(1)[:, :top_k]
    return torch.randn(tokens, 256).to(device, dtype), index.to(device), torch.rand(tokens, top_k).to(device)


@torch.no_grad()
def assert_like_the_loop(experts, plain, call):
    """Each token must be right. A GPU sums in another order, and if that moves a scale, all its codes round anew."""
    result = experts(*call)
    with reference_kernels():
        assert row_errors(result, plain(*call)).max() <= (0.07 if result.is_cuda else 0.02)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("tokens", "top_k", "choices"), [(1, 3, 6), (33, 3, 6), (300, 1, 1), (7, 6, 6), (5, 2, 7)])
def test_each_token_gets_its_experts(kernel, device, tokens, top_k, choices, dtype):
    """With 7 choices, some slots have the index that stands for no expert."""
    call = make_call(device, tokens, top_k, choices, dtype)
    assert_like_the_loop(*switched_and_plain(kernel, make_experts(device)), call)


def test_each_family_of_gpu_kernels_takes_the_sorted_rows(kernel, triton_path):
    experts, plain = switched_and_plain(kernel, make_experts(triton_path))
    assert_like_the_loop(experts, plain, make_call(triton_path, tokens=5, choices=COUNT + 1))


@pytest.mark.parametrize(
    ("attributes", "is_fused"),
    [
        ({"limit": 0.5}, True),
        ({"limit": 0.5, "limit_after_act": True}, False),
        ({"limit": 0.5, "swiglu_alpha": 1.702}, False),
        ({"gate_softcap": 0.5, "up_softcap": 1.0}, False),
        ({"act_fn": torch.nn.GELU()}, False),
        ({"_apply_gate": lambda x: x[:, ::2] * x[:, 1::2]}, False),
        ({"has_gate": False}, False),
    ],
)
def test_each_gate_is_the_modules_own(kernel, device, attributes, is_fused):
    experts, plain = switched_and_plain(kernel, make_experts(device, **attributes))
    assert_like_the_loop(experts, plain, make_call(device))
    assert ("SiLU fused" in experts.fp8_report.replaced[""]) == is_fused


def test_a_later_hook_on_the_activation_takes_effect(kernel):
    pair = switched_and_plain(kernel, make_experts("cpu"))
    for experts in pair:
        experts.act_fn.register_forward_hook(lambda module, args, result: result + 1)
    assert_like_the_loop(*pair, make_call("cpu"))


@torch.no_grad()
def test_no_tokens_and_a_nan_in_one_token(kernel, device):
    experts = kernel.use_in_transformers(make_experts(device))
    assert experts(*make_call(device, tokens=0)).shape == (0, 256)
    x, index, weights = make_call(device)
    x[4, 0] = torch.nan
    assert experts(x, index, weights).isnan().any(1).nonzero().tolist() == [[4]]


@pytest.mark.parametrize(("place", "name"), [(0, "hidden_states"), (1, "top_k_index"), (2, "top_k_weights")])
def test_a_bad_shape_is_named(kernel, place, name):
    call = list(make_call("cpu"))
    call[place] = call[place][None]
    with pytest.raises(ValueError, match=f"{name} must be"):
        kernel.use_in_transformers(make_experts("cpu"))(*call)


@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize("bad", [-1, -COUNT, COUNT + 1, 2**32])
def test_an_index_that_names_no_expert_raises(kernel, bad, is_training):
    """On a GPU this is a device-side assertion, which no later test would survive."""
    experts = kernel.use_in_transformers(make_experts("cpu"))
    x, index, weights = make_call("cpu")
    index[4, 1] = bad
    with torch.set_grad_enabled(is_training), pytest.raises(RuntimeError, match=f"index {bad} is out of bounds"):
        experts(x, index, weights)


@torch.no_grad()
def test_compiled_experts_refuse_a_negative_index(kernel):
    experts = kernel.use_in_transformers(make_experts("cpu"))
    compiled = torch.compile(experts, fullgraph=True)
    x, index, weights = make_call("cpu", tokens=5, choices=COUNT + 1)
    assert row_errors(compiled(x, index, weights), experts(x, index, weights)).max() <= 0.01
    index[4, 1] = -2
    with pytest.raises(RuntimeError, match="top_k_index must not be negative"):
        compiled(x, index, weights)


@torch.no_grad()
def test_indices_are_int32_or_int64_and_may_repeat(kernel, device):
    experts, plain = switched_and_plain(kernel, make_experts(device))
    x, index, weights = make_call(device)
    index[:, 1] = index[:, 0]
    assert_like_the_loop(experts, plain, (x, index, weights))
    assert torch.equal(experts(x, index.int(), weights), experts(x, index, weights))
    with pytest.raises(ValueError, match=r"top_k_index must be torch\.int32 or torch\.int64, got torch\.float32"):
        experts(x, weights, index)


def test_experts_that_are_spread_over_processes_are_left_alone(kernel):
    with pytest.warns(UserWarning, match="spread over processes"):
        experts = kernel.use_in_transformers(make_experts("cpu", _is_expert_parallel=True))
    assert "forward" not in vars(experts)


def test_a_forward_that_was_patched_before_loading_is_kept(kernel, monkeypatch):
    """Loading puts a wrapper of transformers' own around the patch."""
    monkeypatch.setattr(FP8Experts, "forward", lambda self, x, index, weights: -x)
    with pytest.warns(UserWarning, match="experts: other code has replaced its forward"):
        experts = kernel.use_in_transformers(make_model("qwen3_moe")).model.layers[0].mlp.experts
    x, index, weights = make_call("cpu", choices=4)
    assert torch.equal(experts(x, index, weights), -x)


@torch.no_grad()
def test_the_host_reads_no_values_and_makes_few_calls(kernel):
    experts = kernel.use_in_transformers(make_model("qwen3_moe")).model.layers[0].mlp.experts
    call = make_call("cpu", choices=4)
    with Operators() as operators:
        experts(*call)
    assert operators.counts.total() <= 20
    assert experts.to("meta")(*(x.to("meta") for x in call)).shape == (33, 256)


def exact_experts(experts, x, index, weights):
    gate_up = torch.einsum("tsnk,tk->tsn", dequantise(experts.gate_up_proj, experts.gate_up_proj_scale_inv)[index], x)
    gate, up = gate_up.chunk(2, -1)
    down = dequantise(experts.down_proj, experts.down_proj_scale_inv)[index]
    return torch.einsum("tsnk,tsk,ts->tn", down, torch.nn.functional.silu(gate) * up, weights)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_gradients_reach_the_input_and_the_router(kernel, device, is_compiled):
    """The forward pass rounds to FP8 twice, by about 3% each time, and the gradients are taken at those values."""
    experts = kernel.use_in_transformers(make_experts(device))
    x, index, weights = make_call(device, choices=COUNT - 1)
    inputs = x.requires_grad_(), weights.requires_grad_()
    grad = torch.randn_like(x)
    run = torch.compile(experts, fullgraph=True, backend="aot_eager") if is_compiled else experts
    results = torch.autograd.grad(run(x, index, weights), inputs, grad)
    wanted = torch.autograd.grad(exact_experts(experts, x.float(), index, weights), inputs, grad.float())
    assert row_errors(results[0], wanted[0]).max() <= 0.06
    assert (results[1] - wanted[1]).norm() <= 0.08 * wanted[1].norm()


@pytest.mark.parametrize("name", ["gate_up_proj", "down_proj_scale_inv"])
def test_a_weight_that_wants_a_gradient_raises_in_the_backward_pass(kernel, device, name):
    experts = kernel.use_in_transformers(make_experts(device))
    getattr(experts, name).requires_grad_()
    result = experts(*make_call(device))
    with pytest.raises(NotImplementedError, match=r"FP8 experts .* requires_grad_\(False\)"):
        result.sum().backward()
