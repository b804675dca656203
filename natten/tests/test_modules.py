"""The layers, and training with them."""

import copy

import pytest
import torch
from support import assert_same_bits, bind, random_inputs, reference, with_gradients
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts


@pytest.mark.kernels_ci
@pytest.mark.parametrize("grid", [(12,), (5, 6), (4, 4, 5)], ids=str)
def test_a_checkpoint_in_nattens_format(kernel, device, grid):
    state = {"qkv.weight": (72, 24), "qkv.bias": (72,), "proj.weight": (24, 24), "proj.bias": (24,)}
    state = {name: torch.randn(shape, device=device) / 5 for name, shape in state.items()}
    layer = getattr(kernel, f"NeighborhoodAttention{len(grid)}D")(24, 2, 3, stride=2, qk_scale=0.4).to(device)
    assert list(layer.state_dict()) == list(state)
    layer.load_state_dict(state)

    x = torch.randn(1, *grid, 24, device=device)
    q, k, v = (part.unflatten(-1, (2, 12)) for part in (x @ state["qkv.weight"].T + state["qkv.bias"]).chunk(3, -1))
    out, _ = reference.masked_attention(q, k, v, reference.neighborhood_mask(grid, 3, 2), 0.4)
    torch.testing.assert_close(copy.deepcopy(layer)(x), out.flatten(-2) @ state["proj.weight"].T + state["proj.bias"])


def test_constructor_options(kernel):
    layer = kernel.NeighborhoodAttention2D(8, 2, 3, 1, (1, 2), True, False, None, 1.0)
    assert (layer.kernel_size, layer.dilation, layer.is_causal, layer.scale) == ((3, 3), (1, 2), (True, True), 0.5)
    assert "qkv.bias" not in layer.state_dict() and "dilation=(1, 2)" in repr(layer)
    x = torch.randn(1, 6, 6, 8)
    assert not layer(x).any() and layer.eval()(x).any()


def test_bad_layers(kernel):
    with pytest.raises(ValueError, match=r"num_heads .* got 3 and 8"):
        kernel.NeighborhoodAttention1D(8, 3, 3)
    with pytest.raises(ValueError, match="kernel_size"):
        kernel.NeighborhoodAttention2D(8, 2, (3, 3, 3))
    layer = kernel.NeighborhoodAttention2D(8, 2, 3)
    for shape in ((1, 6, 8), (1, 6, 6, 9)):
        with pytest.raises(ValueError, match="x must have shape"):
            layer(torch.zeros(shape))
    with pytest.raises(RuntimeError, match="rpb"):  # An old checkpoint's position bias is not dropped silently.
        layer.load_state_dict({**layer.state_dict(), "rpb": torch.zeros(2, 5, 5)})


def test_autocast_casts_mixed_inputs(kernel, device):
    q, k, v = random_inputs(device, (6, 6))
    function = bind(kernel.na2d, 3, return_lse=True)
    expected = with_gradients(function, [x.bfloat16() for x in (q, k, v)])
    with torch.autocast(device, torch.bfloat16):
        actual = with_gradients(function, [q, k, v.bfloat16()])
    assert [x.dtype for x in actual] == [torch.bfloat16, torch.float32, torch.float32, torch.float32, torch.bfloat16]
    assert_same_bits([x.float() for x in actual], [x.float() for x in expected])


def save_everything():
    return create_selective_checkpoint_contexts(lambda *_, **__: CheckpointPolicy.PREFER_SAVE)


@pytest.mark.parametrize(
    "options",
    [{"use_reentrant": True}, {"use_reentrant": False}, {"use_reentrant": False, "context_fn": save_everything}],
    ids=["reentrant", "plain", "selective"],
)
def test_activation_checkpointing(kernel, device, options):
    layer = kernel.NeighborhoodAttention2D(16, 1, 3).to(device)
    x, grads = torch.randn(1, 6, 6, 16, device=device, requires_grad=True), []
    for forward in (layer, lambda x: checkpoint(layer, x, **options)):
        layer.zero_grad()
        with torch.autocast(device, torch.bfloat16, cache_enabled=False):
            forward(x).float().square().sum().backward()
        grads.append([parameter.grad for parameter in layer.parameters()])
    assert_same_bits(*grads)
